"""The stand-in for a float layer that is being trained under a scheme.

The layer's own ``forward`` still runs. Its parameter is a `TrainableWeight`, whose products are the
scheme's. So a subclass, or a parent that multiplies by the weight itself, gets the bits that it
will get once the model is frozen.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...exactness.compiling import compiled_only_inline
from ...schemes import Config, SparseConfig
from ...schemes.base import SchemeOptions
from ..experts import ExpertsLinear, add_shares
from ..float_layers import layout_of
from ..stand_ins import StandIn
from ..weight.spec import WeightSpec
from . import gradients, zeros
from .loans import loans_of
from .source import Packer, TrainableSource
from .weight import TrainableWeight

TRAINABLE = "trainable"
CANNOT_SCRIPT = (
    "TorchScript takes a trainable model only whole, as convert returned it. To script a part of "
    "one, or a module around it, freeze that first with torch_fakelowp.convert(module)"
)


class Trainable(StandIn):
    _role = TRAINABLE
    config: Config
    _name: str  # in the model that was converted, for messages

    def _configure(self, config: Config) -> None:
        weight: Any = self._parameters["weight"]
        spec = WeightSpec(config, tuple(weight.shape), weight.dtype, layout_of(self), self._name)
        # Tied layers share the parameter, and so its packing.
        packer = getattr(weight, "packer", None)
        self.config, self._packer = (
            config,
            packer if packer and packer.spec == spec else Packer(spec),
        )
        self._packer.is_table |= isinstance(self, nn.Embedding)
        if type(weight) is nn.Parameter and not loans_of(self):
            TrainableWeight.adopt(weight, self._packer)
        if self._block():
            zeros.keep_zeros_of(self)

    def _config(self) -> Config:
        return self.config

    def _hand_back(self) -> None:
        weight: Any = self._parameters["weight"]
        if type(weight) is TrainableWeight and weight.plain is None:
            weight.release()
        del self.config, self._name, self._packer
        zeros.forget(self)
        super()._hand_back()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._configure(self.config)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and param is not None:
            self._configure(self.config)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with torch._C.DisableTorchFunctionSubclass():  # so that it gets a plain tensor
            super()._save_to_state_dict(destination, prefix, keep_vars)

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
        weight: Any = self._parameters["weight"]
        if isinstance(weight, TrainableWeight) and weight.packer is self._packer:
            return weight
        return TrainableWeight.around(self._packer, self._float_weight())

    @property
    def _scheme_options(self) -> SchemeOptions:
        return self.config.scheme_options()

    def _block(self) -> tuple[int, int] | None:
        return self.config.block if isinstance(self.config, SparseConfig) else None

    def _owner(self) -> Any:
        """The parameter that the weight is, or is part of."""
        loans = loans_of(self)
        return loans["weight"].whole() if loans else self._parameters["weight"]

    def _float_weight(self) -> Tensor:
        """As a plain tensor, through which gradients reach the parameter."""
        weight: Any = self._parameters["weight"]
        if not isinstance(weight, TrainableWeight):
            return weight
        with torch._C.DisableTorchFunctionSubclass():
            return weight._plain().view_as(weight._plain())

    def _source(self) -> TrainableSource:
        weight = self._float_weight()
        return TrainableSource(self._packer, weight, weight)

    def _packed(self) -> Tensor:
        return self._source().packed()

    def _advice(self) -> str | None:
        if self._owner().is_meta:
            return None
        if self._block() and not self._float_weight().any():
            return "is all zeros, and a sparse layer keeps its zeros, so it will never learn"
        return self.config.advice(self._packed())


class TrainableExperts(Trainable, ExpertsLinear):  # type: ignore[misc]
    _original_type = ExpertsLinear

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor | None = None) -> Tensor:
        count, options = self.num_experts, self.config.operator_options()
        # The frozen layer adds up its shares before it rounds to a narrower type.
        rows = x if shares is None else x.float()
        source = self._source()
        y = torch.ops.fakelowp.experts_linear(
            rows, source.packed(), self.bias, experts, count, **options
        )
        rule = partial(gradients.of_experts, count)
        y = gradients.with_weight_gradient(y, source.trained(), rule, rows, experts)
        return y if shares is None else add_shares(y, shares, experts, count).to(x.dtype)
