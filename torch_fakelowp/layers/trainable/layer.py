"""The stand-in for a float layer that is being trained under a scheme.

The layer's own ``forward`` still runs. But while any ``forward`` is running, ``.weight`` is a
`TrainableWeight`, whose products are the scheme's. So a subclass, or a parent that multiplies by
the weight itself, gets the bits that it will get once the model is frozen. At all other times
``.weight`` is the parameter, as optimizers and initializers expect.
"""

import sys
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from ...schemes import Config, PlainWeight, SparseConfig
from ...schemes.base import SchemeOptions
from ..conv import plain_kernel
from ..experts import ExpertsLinear, add_shares
from ..float_layers import is_transposed_linear
from ..stand_ins import StandIn
from ..traced_weight import compiled_only_inline, is_tracing, traced_weight
from . import gradients, zeros
from .loans import loans_of
from .source import TrainableSource
from .weight import TracedTrainableWeight, TrainableWeight

TRAINABLE = "trainable"
CANNOT_SCRIPT = (
    "TorchScript takes a trainable model only whole, as convert returned it. To script a part of "
    "one, or a module around it, freeze that first with torch_fakelowp.convert(module)"
)


@dataclass(frozen=True)
class _Packing:
    made_from: tuple[Any, ...]
    packed: Tensor


# Outside the layers, so that no copy, file or state dict holds it.
_LAST_PACKINGS: "WeakKeyDictionary[Trainable, _Packing]" = WeakKeyDictionary()


def _is_inside_a_forward() -> bool:
    """A checkpoint counts too, since it runs part of a forward again during the backward pass."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" or frame.f_globals is vars(checkpoint):
            return True
        frame = frame.f_back
    return False


def _has_values() -> bool:
    return not (is_tracing() or torch._C._are_functorch_transforms_active())


class Trainable(StandIn):
    _role = TRAINABLE
    config: Config
    _name: str  # in the model that was converted, for messages

    def _configure(self, config: Config) -> None:
        self.config = config
        if self._block():
            zeros.keep_zeros_of(self)

    def _config(self) -> Config:
        return self.config

    def _hand_back(self) -> None:
        del self.config, self._name
        _LAST_PACKINGS.pop(self, None)
        zeros.forget(self)
        super()._hand_back()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._configure(self.config)

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(CANNOT_SCRIPT)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"config={self.config}, trainable"]))

    @property
    @compiled_only_inline
    def weight(self) -> Tensor:
        if "weight" not in self._parameters:
            raise RuntimeError(
                f"layer {self._name!r} is trainable, so its weight has to stay a plain parameter. "
                "For pruning, use torch_fakelowp.prune and apply_masks"
            )
        if not (torch.compiler.is_dynamo_compiling() or _is_inside_a_forward()):
            return self._parameters["weight"]  # type: ignore[return-value]
        source, transposed = TrainableSource(self, self._trained()), is_transposed_linear(self)
        if _has_values():
            return TrainableWeight.of(source, source.trained.t() if transposed else source.trained)
        return traced_weight(source, source.dtype, transposed, TracedTrainableWeight)

    @property
    def _scheme_options(self) -> SchemeOptions:
        return self.config.scheme_options()

    def _block(self) -> tuple[int, int] | None:
        return self.config.block if isinstance(self.config, SparseConfig) else None

    def _owner(self) -> Any:
        """The parameter that the weight is, or is part of."""
        loans = loans_of(self)
        return loans["weight"].whole() if loans else self._parameters["weight"]

    def _by_output(self) -> Tensor:
        """The float weight, with its inputs after its outputs."""
        weight: Any = self._parameters["weight"]
        return weight.t() if is_transposed_linear(self) else weight

    def _trained(self) -> Tensor:
        """The same, for a gradient to flow into."""
        weight, block = self._by_output(), self._block()
        return zeros.without_gradient_at_zeros(weight, block) if block else weight

    def _pack(self, weight: Tensor) -> Tensor:
        if isinstance(self, nn.modules.conv._ConvNd):
            return self.config.pack(plain_kernel(weight))
        by_row = isinstance(self, nn.EmbeddingBag)
        return self.config.pack(PlainWeight(weight.flatten(0, -2), by_row=by_row))

    @compiled_only_inline
    def _packed(self) -> Tensor:
        """A write through ``.data`` leaves no trace on a tensor, so this checks the values."""
        weight = self._by_output().detach()
        if not _has_values() or weight.is_meta:
            return self._pack(weight)
        with _disable_current_modes():  # checkpointing expects the same calls when it recomputes
            form = weight.shape, weight.stride(), weight.dtype
            state = torch.ops.fakelowp._fingerprint(weight), *form, self.config
            last = _LAST_PACKINGS.get(self)
            if last is None or last.made_from != state:
                try:
                    last = _LAST_PACKINGS[self] = _Packing(state, self._pack(weight))
                except RuntimeError as error:
                    raise RuntimeError(f"cannot pack layer {self._name!r}: {error}") from None
        return last.packed

    def _advice(self) -> str | None:
        if self._owner().is_meta:
            return None
        if self._block() and not self._by_output().any():
            return "is all zeros, and a sparse layer keeps its zeros, so it will never learn"
        return self.config.advice(self._packed())


class TrainableExperts(Trainable, ExpertsLinear):  # type: ignore[misc]
    _original_type = ExpertsLinear

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor | None = None) -> Tensor:
        count, options = self.num_experts, self.config.operator_options()
        # The frozen layer adds up its shares before it rounds to a narrower type.
        rows = x if shares is None else x.float()
        y = torch.ops.fakelowp.experts_linear(
            rows, self._packed(), self.bias, experts, count, **options
        )
        rule = partial(gradients.of_experts, count)
        y = gradients.with_weight_gradient(y, self._trained(), rule, rows, experts)
        return y if shares is None else add_shares(y, shares, experts, count).to(x.dtype)
