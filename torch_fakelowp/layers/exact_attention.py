"""Attention modules whose two products and softmax are ours: one exact operator, or emulated.

transformers looks up its attention function by name on each call. Ours takes the name "sdpa", so
that models build their masks as before, and it passes on every call from a module that is not ours.
Emulation does not go by that name, since "eager" is a different function for each model.
"""

import dis
import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..schemes import Config
from .attention import MultiheadAttention
from .attention_products import AttentionProducts, RedirectedProducts
from .stand_ins import StandIn

ATTENTION = "attention"


class AttentionStandIn(StandIn):
    """With a config, it has the child ``products`` and attends through that."""

    _role = ATTENTION

    def _configure(self, config: Config | None) -> None:
        self._modules["products"] = AttentionProducts(config).train(self.training)

    def _config(self) -> Config | None:
        products: Any = self._modules.get("products")
        return products and products.qk.config

    def _hand_back(self) -> None:
        self._modules.pop("products", None)
        super()._hand_back()


class ExactMultiheadAttention(AttentionStandIn, MultiheadAttention):
    _original_type = MultiheadAttention
    _is_exact = True


class ExactAttention(AttentionStandIn):
    """For a module of transformers."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        is_joined = hasattr(cls, "_original_type")
        if is_joined and _functions().get("sdpa") is _stock().sdpa_attention_forward:
            _functions().register("sdpa", _sdpa)

    def _configure(self, config: Config | None) -> None:
        super()._configure(config)
        self._become_emulated()

    def _become_emulated(self) -> None:
        self.__class__ = self._original_type  # type: ignore[assignment]
        EmulatedAttention._take_over(self)

    def _switches(self) -> list[tuple[dict[str, Any], str]]:
        """The entries that choose its attention function. Reading them is quicker than asking."""
        functions, config = _functions(), vars(self).get("config", self)
        registered = [(functions._global_mapping, "sdpa"), (functions._local_mapping, "sdpa")]
        return [*registered, (vars(config), "_attn_implementation_internal")]

    def _why_idle(self) -> str | None:
        if (name := implementation_of(self)) != "sdpa":
            return f"the model's attention implementation is {name!r}, and not 'sdpa'"
        return None if _functions()["sdpa"] is _sdpa else "another function is registered as 'sdpa'"


class EmulatedAttention(ExactAttention):
    """Runs the original's code with its products redirected, and raises if they were not."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if reason := why_unemulated(self):
            raise RuntimeError(f"cannot emulate {type(self).__name__}: {reason}")
        name = implementation_of(self)
        redirected = RedirectedProducts(self.products, written_out=name != "sdpa")
        with redirected:
            result = self._original_type.forward(self, *args, **kwargs)
        if not redirected.has_attended:
            raise RuntimeError(
                f"cannot emulate {type(self).__name__}: under {name!r}, it computed attention in a "
                'way of its own. Try the other of "sdpa" and "eager", or leave "attention" out of '
                "kinds"
            )
        return result

    def _why_idle(self) -> str | None:
        return why_unemulated(self)


def implementation_of(module: nn.Module) -> str:
    return getattr(vars(module).get("config"), "_attn_implementation", "sdpa") or "eager"


def why_unemulated(module: nn.Module) -> str | None:
    if (name := implementation_of(module)) in ("sdpa", "eager"):
        return None
    return (
        f"the model's attention implementation is {name!r}; choose "
        '"sdpa" or "eager" with set_attn_implementation'
    )


def looks_up_its_attention(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@cache
def writes_out_attention(cls: Any) -> bool:
    """Whether ``forward`` names torch's attention, or both a softmax and a matrix product.

    The methods that it names count too, and so do the functions of its own file.
    """
    functions = [inspect.unwrap(inspect.getattr_static(cls, "forward"))]
    words: set[str] = set()
    for function in filter(inspect.isfunction, functions):
        for name in set(function.__code__.co_names) - words:
            helper: Any = function.__globals__.get(name)
            is_near = inspect.isfunction(helper) and helper.__module__ == function.__module__
            functions.append(
                inspect.unwrap(helper if is_near else inspect.getattr_static(cls, name, cls))
            )
        words.update(function.__code__.co_names)
        words.update(step.argrepr or step.opname for step in dis.get_instructions(function))
    products = {"matmul", "bmm", "baddbmm", "einsum", "@", "BINARY_MATRIX_MULTIPLY"}
    has_both = bool(words & products) and any(word.lower() == "softmax" for word in words)
    return has_both or "scaled_dot_product_attention" in words


def _functions() -> Any:
    """transformers has been imported by the time that one of its modules is taken over."""
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS


def _stock() -> Any:
    return sys.modules["transformers.integrations.sdpa_attention"]


def _sdpa(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    is_exact = isinstance(module, ExactAttention) and not isinstance(module, EmulatedAttention)
    mixed = _attend(module, *args, **kwargs) if is_exact else None
    if mixed is None:
        return _stock().sdpa_attention_forward(module, *args, **kwargs)
    return mixed, None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """``None`` for a call that needs torch's function, or its complaint."""
    if dropout or options.get("output_attentions"):
        return None
    if options.get("softcap") is not None or query.dim() != 4:
        return None
    if query.shape[0] != key.shape[0] or key.shape[1] != value.shape[1]:
        return None
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal) and attention_mask is None
    queries = query.shape[2]
    if causal and queries > 1 and key.shape[2] != queries:
        if key.shape[2] < queries:
            return None
        # The rest is the empty part of a static cache.
        key, value = key[:, :, :queries], value[:, :, :queries]
        position_bias = None if position_bias is None else position_bias[..., :queries]
    if position_bias is not None:
        attention_mask = _stock().create_position_bias_mask(
            position_bias, attention_mask, False, query, key
        )
    return torch.ops.fakelowp.attention(
        query, key, value, attention_mask, causal=causal, scale=scaling
    )
