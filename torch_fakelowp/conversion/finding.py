"""Finds a model's linear-like layers, and says which of them cannot be replaced."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn
from torch.nn.utils import parametrize

from ..layers.attention import MultiheadAttention, projections_of
from ..layers.float_layers import is_dynamically_quantized, is_linear_like, is_scripted_linear
from ..layers.packed_linear import PackedLinear

_STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_ATTENTION_STATE = frozenset(
    "in_proj_weight in_proj_bias q_proj_weight k_proj_weight v_proj_weight "
    "bias_k bias_v out_proj".split()
)
# A subclass may define these and still compute what its base does.
_HARMLESS = frozenset(
    "__module__ __doc__ __init__ __annotations__ __firstlineno__ __static_attributes__ "
    "__dict__ __weakref__ __slotnames__ __repr__ extra_repr "
    "reset_parameters _reset_parameters".split()
)


@dataclass
class FoundLayer:
    """A linear-like layer. A shared one has several names."""

    layer: nn.Module
    # torch's attention, if this is one of its projections. The layer is then a view of it.
    attention: nn.MultiheadAttention | None = None
    names: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def converted(self) -> bool:
        return isinstance(self.layer, PackedLinear)

    def obstacle(self) -> str | None:
        """Why replacing the layer would change its meaning, if it would."""
        if self.attention is not None and (reason := _obstacle(self.attention)):
            return f"its attention module {reason}"
        if self.attention is not None:
            out = self.attention.out_proj
            if out._forward_hooks or out._forward_pre_hooks:
                return "its attention module has hooks on out_proj, which would start to fire"
        reason = _obstacle(self.layer)
        return reason and f"it {reason}"


def is_torch_attention(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) and not isinstance(module, MultiheadAttention)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _is_stock(cls: type) -> bool:
    if cls.__module__.startswith("torch.ao."):
        return ".dynamic." in cls.__module__
    return cls in (nn.Linear, nn.MultiheadAttention) or (
        cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
    )


def _obstacle(module: nn.Module) -> str | None:
    if is_scripted_linear(module):
        return "is scripted already; convert first"
    if parametrize.is_parametrized(module):
        return "is parametrized; remove_parametrizations() bakes the weight in"
    for cls in type(module).__mro__:
        if _is_stock(cls):
            break
        if defined := sorted(vars(cls).keys() - _HARMLESS):
            name = "forward" if "forward" in defined else defined[0]
            return f"is a {type(module).__name__}, a subclass with its own {name}"
    if "forward" in vars(module):
        return "has a forward of its own"
    if is_dynamically_quantized(module):
        return None
    expected = _ATTENTION_STATE if is_torch_attention(module) else {"weight", "bias"}
    if extra := sorted({*module._parameters, *module._buffers, *module._modules} - expected):
        return f"holds {', '.join(extra)}, which a packed layer would lose"
    if any(getattr(module, hooks) for hooks in _STATE_HOOKS):
        return "has state-dict hooks, which expect a float weight"
    return None


def _walk(
    module: nn.Module, name: str, views: dict[nn.Module, dict[str, nn.Linear]]
) -> Iterator[tuple[str, FoundLayer]]:
    children: dict[str, nn.Module | None] = dict(module._modules.items())
    if is_linear_like(module):
        yield name, FoundLayer(module)
    elif isinstance(module, nn.MultiheadAttention) and is_torch_attention(module):
        for child_name, layer in views.setdefault(module, projections_of(module)).items():
            children.pop(child_name, None)
            yield join(name, child_name), FoundLayer(layer, module)
    for child_name, child in children.items():
        if child is not None:
            yield from _walk(child, join(name, child_name), views)


def find_layers(model: nn.Module) -> list[FoundLayer]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected an nn.Module")
    sites: dict[nn.Module, FoundLayer] = {}
    for name, site in _walk(model, "", {}):
        sites.setdefault(site.layer, site).names.append(name)
    return list(sites.values())


def module_names(model: nn.Module) -> list[str]:
    """Every name that a pattern may match, attention projections included."""
    names = [name for site in find_layers(model) for name in site.names]
    return names + [name for name, _ in model.named_modules(remove_duplicate=False)]
