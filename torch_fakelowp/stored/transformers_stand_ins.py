"""The stand-ins that release 0.2 gave transformers' norms, functions and rotary positions."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..layers.stand_ins import StandIn, qualified_name
from .torch_stand_ins import EXACT, ExactFunction, ExactNorm

_FUNCTIONS = {
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
}


class ExactActivation(ExactFunction):
    _function_name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._function_name = _FUNCTIONS[qualified_name(cls._original_type)]

    def _function(self) -> str:
        return self._function_name


class ExactLlamaNorm(ExactNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return torch.ops.fakelowp.norm(
            hidden_states, self.weight, None, self.variance_epsilon, False
        )


class _PowersInFloat64(TorchFunctionMode):
    """ATen's float32 power differs by CPU. One that is rounded from float64 all but never does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__rpow__:
            return func(args[0].double(), args[1]).to(torch.result_type(args[0], 1.0))
        return func(*args, **kwargs or {})


class ExactRotary(StandIn):
    _role = EXACT

    @classmethod
    def _take_over(cls, module: Any) -> None:
        """No checkpoint holds the frequencies, so each machine computes them for itself."""
        compute = module.compute_default_rope_parameters
        if module.rope_type != "default":
            compute = sys.modules[type(module).__module__].ROPE_INIT_FUNCTIONS[module.rope_type]
        with _PowersInFloat64():
            frequencies, present = compute(module.config)[0], module.inv_freq
        is_alike = (present.shape, present.dtype, present.device) == (
            frequencies.shape,
            frequencies.dtype,
            frequencies.device,
        )
        if is_alike and torch.allclose(present, frequencies, rtol=1e-6, atol=0):
            module.inv_freq = frequencies
        super()._take_over(module)

    def forward(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        if position_ids.is_floating_point():
            return self._original_type.forward(self, x, position_ids)
        cos, sin = torch.ops.fakelowp.rotary_tables(
            position_ids, self.inv_freq, self.attention_scaling
        )
        return cos.to(x.dtype), sin.to(x.dtype)


class _OurFunctions(TorchFunctionMode):
    _NAMES: ClassVar[dict[Callable[..., Any], str]] = {F.gelu: "gelu", torch.tanh: "tanh"}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._NAMES and not kwargs:
            return torch.ops.fakelowp.apply_function(*args, self._NAMES[func])
        return func(*args, **kwargs or {})


class ExactHead(StandIn):
    """For a module that calls a function itself, and has no child for it."""

    _role = EXACT

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _OurFunctions():
            return self._original_type.forward(self, *args, **kwargs)


def _in_transformers(model: str, part: str) -> str:
    return f"transformers.models.{model.lower()}.modeling_{model.lower()}.{model}{part}"


_LLAMAS = ("Llama", "Mistral", "Qwen2", "Qwen3")
_STAND_INS: dict[str, type[StandIn]] = {
    **dict.fromkeys(_FUNCTIONS, ExactActivation),
    **{_in_transformers(model, "RMSNorm"): ExactLlamaNorm for model in _LLAMAS},
    **{_in_transformers(model, "RotaryEmbedding"): ExactRotary for model in _LLAMAS},
    _in_transformers("Roberta", "LMHead"): ExactHead,
    _in_transformers("Roberta", "ClassificationHead"): ExactHead,
}


def find_for_transformers(module: Any) -> type[StandIn] | str | None:
    stand_in = _STAND_INS.get(qualified_name(type(module)))
    if stand_in is ExactRotary and (
        "dynamic" in module.rope_type or module.rope_type == "longrope"
    ):
        return "its frequencies change with the input's length"
    return stand_in
