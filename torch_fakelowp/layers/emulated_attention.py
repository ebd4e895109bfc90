"""Attention modules whose two products are emulated, with our softmax between them."""

import dis
import inspect
from functools import cache
from typing import Any

from torch import nn

from ..schemes import Config
from .attention_products import AttentionProducts, RedirectedProducts
from .stand_ins import StandIn, original_type

ATTENTION = "attention"
# The implementation that hf/soft_caps.py registers. It is "eager" for all but integer attention.
WITH_SOFT_CAPS = "fakelowp"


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


class EmulatedAttention(AttentionStandIn):
    """For a module of transformers. It runs the original's code with its products redirected, and
    raises if they were not."""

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


def caps_its_scores(module: nn.Module) -> bool:
    return bool(vars(module).get("attn_logit_softcapping")) and looks_up_its_attention(module)


def why_unemulated(module: nn.Module) -> str | None:
    if (name := implementation_of(module)) in ("sdpa", "eager", WITH_SOFT_CAPS):
        return None
    return (
        f"the model's attention implementation is {name!r}; choose "
        '"sdpa" or "eager" with set_attn_implementation'
    )


def looks_up_its_attention(module: nn.Module) -> bool:
    forward = inspect.getattr_static(original_type(module), "forward")
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@cache
def _words_of(cls: Any) -> set[str]:
    """In ``forward``, in the methods that it names, and in the functions of its own file."""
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
    return words


def calls_torchs_attention(cls: Any) -> bool:
    return "scaled_dot_product_attention" in _words_of(cls)


def writes_out_attention(cls: Any) -> bool:
    """Whether its code names torch's attention, or both a softmax and a matrix product."""
    words = _words_of(cls)
    products = {"matmul", "bmm", "baddbmm", "einsum", "@", "BINARY_MATRIX_MULTIPLY"}
    has_both = bool(words & products) and any(word.lower() == "softmax" for word in words)
    return has_both or calls_torchs_attention(cls)
