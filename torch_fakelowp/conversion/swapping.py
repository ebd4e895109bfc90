"""Swaps layers inside a model, keeping what the user attached to them."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from tqdm.auto import tqdm

from ..layers.attention import PROJECTIONS, MultiheadAttention
from ..layers.float_layers import read_weight
from ..layers.linear import layer_type_for
from ..layers.packed_linear import PackedLinear
from ..schemes.configs import Config
from .finding import find_layers, is_torch_attention

_CALL_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
)
# Set on a layer that `convert` left, for `summary`.
REASON = "_fakelowp_reason"


@dataclass(frozen=True)
class Replacement:
    names: list[str]
    config: Config
    relu: bool = False
    # Equal for layers that share a weight.
    weight_key: object = None


def memory_key(tensor: Tensor) -> object:
    """Equal for tensors that are the same values in the same memory."""
    if tensor.is_meta or tensor.numel() == 0:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def progress(items: Any, description: str, unit: str = "layer") -> Any:
    """A bar that shows only on a terminal, and only once the work has proved slow."""
    return tqdm(items, description, unit=unit, delay=2, disable=None, leave=False)


def copy_model(model: nn.Module, stand_ins: dict[int, Any]) -> nn.Module:
    """A deep copy, in which the tensor with each given ``id`` is replaced instead of copied."""
    for name, module in model.named_modules():
        if isinstance(vars(module).get("forward"), FunctionType) and any(module.children()):
            raise ValueError(
                f"cannot copy {name or 'the model'}: its forward was replaced by a function, which "
                "would go on calling the original's layers; undo that, or convert in place"
            )
    memo = dict(stand_ins)
    for value in chain.from_iterable(vars(module).values() for module in model.modules()):
        # weight_norm and pruning leave such a tensor behind, and deepcopy refuses it.
        if isinstance(value, Tensor) and not value.is_leaf:
            memo.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(model, memo)


def carry_over(old: nn.Module, new: nn.Module) -> None:
    # The same dictionaries, so that the user's hook handles still work.
    vars(new).update({name: vars(old)[name] for name in _CALL_HOOKS})
    for name, value in vars(old).items():
        if name != REASON and not hasattr(new, name):
            vars(new)[name] = value
    new.training = old.training


def plain_attributes(root: nn.Module, holding: type) -> Iterator[tuple[str, nn.Module, str]]:
    """The unregistered attributes that are, or hold in a list or dict, an instance of ``holding``.

    Each comes as its module's name, the module, and the attribute's name.
    """
    registries = ("_modules", "_parameters", "_buffers")
    for prefix, module in root.named_modules():
        for name, value in vars(module).items():
            if name not in registries and any(
                isinstance(leaf, holding) for leaf in tree_leaves(value)
            ):
                yield prefix, module, name


def _rebind(holders: list[tuple[str, nn.Module, str]], old: nn.Module, new: nn.Module) -> None:
    """A plain list of layers would otherwise go on calling the float ones."""
    for _, module, name in holders:
        if any(leaf is old for leaf in tree_leaves(vars(module)[name])):
            vars(module)[name] = tree_map(
                lambda leaf: new if leaf is old else leaf, vars(module)[name]
            )


def put(root: nn.Module, names: Iterable[str], module: nn.Module) -> nn.Module:
    for name in names:
        if not name:
            return module
        parent, _, child = name.rpartition(".")
        root.get_submodule(parent)._modules[child] = module
    return root


def open_attention(root: nn.Module, names: list[str]) -> nn.Module:
    """If the named layer is a projection of torch's attention, puts ours in its place."""
    parent = root.get_submodule(names[0].rpartition(".")[0])
    if not (isinstance(parent, nn.MultiheadAttention) and is_torch_attention(parent)):
        return root
    if names[0].rpartition(".")[2] not in PROJECTIONS:
        return root
    ours = MultiheadAttention._around(parent)
    carry_over(parent, ours)
    places = [
        name for name, module in root.named_modules(remove_duplicate=False) if module is parent
    ]
    _rebind(list(plain_attributes(root, nn.Module)), parent, ours)
    return put(root, places, ours)


def turn_off_fused_paths(module: nn.Module) -> None:
    """torch's encoder has a path that reads the weights and never calls the layers."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def build_layer(
    layer: nn.Module, replacement: Replacement, packed: Tensor | None = None
) -> PackedLinear:
    config = replacement.config
    try:
        return layer_type_for(config)._from_weight(
            read_weight(layer), config, replacement.relu, packed
        )
    except RuntimeError as error:
        raise RuntimeError(f"cannot convert layer {replacement.names[0]!r}: {error}") from None


def replace_layers(root: nn.Module, replacements: list[Replacement]) -> nn.Module:
    """Replaces one layer at a time, so that each float weight is freed as the next is packed."""
    shared: dict[object, Tensor] = {}
    holders = list(plain_attributes(root, nn.Module))
    for replacement in progress(replacements, "Converting"):
        root = open_attention(root, replacement.names)
        old = root.get_submodule(replacement.names[0])
        key = (replacement.weight_key, replacement.config)
        new = build_layer(old, replacement, shared.get(key))
        if replacement.weight_key is not None:
            shared[key] = new.packed
        carry_over(old, new)
        root = put(root, replacement.names, new)
        _rebind(holders, old, new)
        del old
    for module in root.modules():
        if isinstance(module, MultiheadAttention):
            module._release_fused_parameters()
        is_encoder = isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerEncoder))
        if is_encoder and any(isinstance(child, PackedLinear) for child in module.modules()):
            turn_off_fused_paths(module)
    return root


def record_reasons(root: nn.Module, reasons: dict[str, str]) -> None:
    for site in find_layers(root):
        if site.name in reasons:
            vars(site.attention or site.layer)[REASON] = reasons[site.name]
