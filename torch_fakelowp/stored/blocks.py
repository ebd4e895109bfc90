"""Release 0.2 gave fused blocks classes of their own. Each gets its class back."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import nn

from ..conversion.fusing import MODE, enter_mode
from ..conversion.roles import RENAMED

RENAMED["fused"] = MODE
exact_gelu = F.gelu  # which it equals in the mode


class FusedTransformersBlock(nn.Module):
    _original_type: ClassVar[type[nn.Module]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = self._original_type  # type: ignore[assignment]
        self.__setstate__({n: x for n, x in state.items() if n not in ("_verdict", "_has_passed")})
        enter_mode(self)


FusedImageBlock = FusedTransformersBlock


class FusedEncoderLayer(FusedTransformersBlock, nn.TransformerEncoderLayer):
    _original_type = nn.TransformerEncoderLayer
