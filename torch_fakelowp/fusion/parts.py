"""Reads the norms and the attention of a transformer's block, as its operators take them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..conversion.families import LLAMAS, in_transformers
from ..exactness.forward import is_fused
from ..layers.emulated_attention import implementation_of, looks_up_its_attention
from ..layers.exact_attention import attention_functions
from ..layers.stand_ins import StandIn, qualified_name

_LLAMA_NORMS = {in_transformers(model, "RMSNorm") for model in LLAMAS}
# The modules that define transformers' function for "sdpa", and ours.
_SDPA_HOMES = ("transformers.integrations.sdpa_attention", "torch_fakelowp.layers.exact_attention")


class NormOperands(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    center: bool


def norm_operands(norm: Any) -> NormOperands | None:
    if isinstance(norm, StandIn):  # in a stored model
        return norm._operands()  # type: ignore[operator]
    if not isinstance(norm, nn.Module) or not is_fused(norm):
        return None
    if qualified_name(type(norm)) in _LLAMA_NORMS:
        return NormOperands(norm.weight, None, norm.variance_epsilon, False)  # type: ignore[arg-type]
    if type(norm) is nn.LayerNorm and len(norm.normalized_shape) == 1:
        return NormOperands(norm.weight, norm.bias, norm.eps, True)
    if type(norm) is nn.RMSNorm and len(norm.normalized_shape) == 1:
        return NormOperands(norm.weight, None, 2.0**-23 if norm.eps is None else norm.eps, False)
    return None


def attention_switches(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The entries that choose its attention function. Reading them is quicker than asking."""
    if not looks_up_its_attention(module):
        return []
    functions, config = attention_functions(), vars(module).get("config", module)
    registered = [(functions._global_mapping, "sdpa"), (functions._local_mapping, "sdpa")]
    return [*registered, (vars(config), "_attn_implementation_internal")]


def why_not_our_attention(module: nn.Module) -> str | None:
    if isinstance(module, StandIn):
        return module._why_idle()
    if not is_fused(module):
        return "its attention does not use our operator"
    if isinstance(module, nn.MultiheadAttention):
        return None
    if (name := implementation_of(module)) != "sdpa":
        return f"the model's attention implementation is {name!r}, and not 'sdpa'"
    is_stock = (
        getattr(attention_functions()["sdpa"], "__globals__", {}).get("__name__") in _SDPA_HOMES
    )
    return None if is_stock else "another function is registered as 'sdpa'"
