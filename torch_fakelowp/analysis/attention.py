"""What `compare` needs to know about attention."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..conversion.finding import Survey, join
from ..conversion.roles import find_attention, roles_of
from ..layers.emulated_attention import ATTENTION, AttentionStandIn, implementation_of


def emulated_attention(model: nn.Module) -> dict[str, AttentionStandIn]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, AttentionStandIn) and module._config() and not module._why_idle()
    }


def products_in(model: nn.Module) -> Iterator[str]:
    for name in emulated_attention(model):
        yield from (join(name, "products.qk"), join(name, "products.pv"))


def expose_products(reference: nn.Module, converted: nn.Module) -> None:
    """Has a working copy of the reference call float products where ``converted`` emulates them."""
    modules: dict[str, Any] = dict(reference.named_modules(remove_duplicate=False))
    for name, emulated in emulated_attention(converted).items():
        module = modules.get(name)
        if not isinstance(module, AttentionStandIn):
            stand_in = None if module is None else find_attention(module)
            if stand_in is None or isinstance(stand_in, str):
                raise ValueError(f"reference has no attention {name!r}, but converted has")
            stand_in._take_over(module)
        if modules[name]._config() is None:
            modules[name]._configure(None)
        if config := vars(module).get("config"):  # so that the two make the same calls
            config._attn_implementation_internal = implementation_of(emulated)


def unemulated_note(converted: nn.Module) -> str:
    names = roles_of(Survey(converted)).get(ATTENTION, {})
    modules = {name: converted.get_submodule(name) for name in names}
    reasons = (
        module._why_idle() if isinstance(module, AttentionStandIn) else names[name]
        for name, module in modules.items()
    )
    if reason := next(filter(None, reasons), None):
        why = f"The reason is: {reason}"
    elif emulated_attention(converted) or not any(map(find_attention, converted.modules())):
        why = "The model computes it with code of its own, which convert cannot reach"
    else:
        why = 'Convert the float model with kinds="all" to emulate it'
    return (
        "attention, or another product of two activations, was not emulated, so an overflow in it "
        f"would not show here. {why}"
    )
