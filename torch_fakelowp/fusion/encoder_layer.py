"""``nn.TransformerEncoderLayer``, fused."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..conversion.families import TORCH_ENCODER
from ..exactness.forward import is_fused
from ..layers.attention_core import merged_mask
from .block import FusedBlock
from .operands import Operands, exact_gelu


class FusedEncoderLayer(FusedBlock, nn.TransformerEncoderLayer):
    """Once scripted it runs unfused, since TorchScript cannot look for hooks."""

    _original_type = nn.TransformerEncoderLayer
    _family = TORCH_ENCODER

    @classmethod
    def _take_over(cls, module: Any) -> None:
        if module.activation is F.gelu and not is_fused(module):
            module.activation = exact_gelu
        super()._take_over(module)

    def _hand_back(self) -> None:
        if self.activation is exact_gelu:
            self.activation = F.gelu
        super()._hand_back()

    def _obstacle(self) -> str | None:
        reason = super()._obstacle()
        if not reason and (self.self_attn.bias_k is not None or self.self_attn.add_zero_attn):
            return "self_attn adds positions of its own"
        return reason

    def _fused(
        self, operands: Operands, src: Tensor, mask: Tensor | None, padding: Tensor | None
    ) -> Tensor:
        is_batch_first = self.self_attn.batch_first
        x = src if is_batch_first else src.transpose(0, 1)
        scores = (x.size(0), self.self_attn.num_heads, x.size(1), x.size(1))
        y = operands.run(x, merged_mask(mask, padding, x, scores))
        return y if is_batch_first else y.transpose(0, 1).contiguous()

    def _try_both_ways(self, operands: Operands, x: Tensor, hidden: Tensor) -> tuple[Any, Any]:
        src = x if self.self_attn.batch_first else x.transpose(0, 1)
        return self._fused(operands, src, None, hidden), super().forward(src, None, hidden)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if not torch.jit.is_scripting():
            operands = self._operands_for(src, (src_mask, src_key_padding_mask))
            # Without its mask, `is_causal` is an error, which the original reports.
            if operands is not None and src.dim() == 3 and not (is_causal and src_mask is None):
                return self._fused(operands, src, src_mask, src_key_padding_mask)
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        # TorchScript has no super(), so these are the original's steps.
        elif self.norm_first:
            x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal)
            return x + self._ff_block(self.norm2(x))
        else:
            x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal))
            return self.norm2(x + self._ff_block(x))
