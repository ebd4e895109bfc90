"""Carries out a plan: builds each new layer, and puts it in the old one's places."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor, nn

from ..display.progress import progress
from ..layers.packed import PackedModule
from ..program.runner import attributes_without_mode, has_integer_attention, is_fused, leave_mode_in
from ..schemes.rotation import pack_together
from .finding import REASON, UNFINISHED
from .fusing import enter_mode, set_attention
from .kinds import HostKind
from .planning import Plan, Swap

# Packed weights by `Swap.weight_key`.
PackedWeights = dict[object, Tensor]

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


def carry_over(old: nn.Module, new: nn.Module) -> None:
    # The same dictionaries, so that the user's hook handles still work.
    vars(new).update({name: vars(old)[name] for name in _CALL_HOOKS})
    ours = old.own_attributes() if isinstance(old, PackedModule) else set()
    for name, value in attributes_without_mode(old).items():
        if name not in (REASON, UNFINISHED) and name not in ours and not hasattr(new, name):
            vars(new)[name] = value
    new.training = old.training
    # transformers draws anew any weight that lacks this mark.
    marked = getattr(old._parameters.get("weight"), "_is_hf_initialized", False)
    if marked and (weight := new._parameters.get("weight")) is not None:
        weight._is_hf_initialized = True  # type: ignore[attr-defined]


def put(root: nn.Module, names: Iterable[str], module: nn.Module) -> nn.Module:
    for name in names:
        if not name:
            return module
        parent, _, child = name.rpartition(".")
        root.get_submodule(parent)._modules[child] = module
    return root


def build_layer(layer: nn.Module, swap: Swap, packed: PackedWeights) -> PackedModule:
    """Packs the weight unless ``packed`` has it, and adds it there."""
    parts = swap.kind.read(layer)
    parts = replace(parts, epilogue=swap.epilogue or parts.epilogue)
    try:
        built = swap.kind.build(
            layer, parts, swap.config, packed.get(swap.weight_key), swap.names[0]
        )
    except RuntimeError as error:
        raise RuntimeError(f"cannot convert layer {swap.names[0]!r}: {error}") from None
    packed[swap.weight_key] = built.packed
    return built


def pack_group(
    group: list[tuple[nn.Module, Swap]], packed: PackedWeights, moments: Tensor | None = None
) -> None:
    """Adds the weights of these float layers to ``packed``. ``moments`` are of their one input."""
    pairs = [(swap.config, swap.kind.read(layer).weight) for layer, swap in group]
    # Otherwise each is packed by itself later, so that an error names its layer.
    if all(config.surely_packs(weight) for config, weight in pairs):
        for (_, swap), tensor in zip(group, pack_together(pairs, moments), strict=True):
            packed.setdefault(swap.weight_key, tensor)


def replace_module(root: nn.Module, names: list[str], new: nn.Module, is_held: bool) -> nn.Module:
    """Puts ``new`` in all the places of the module with these names, and returns the root.

    If a list, a closure or any other object holds the old module too, that module is turned into
    the new one, which reaches every holder at once.
    """
    old = root.get_submodule(names[0])
    if new is old:
        return root
    leave_mode_in(new)  # which it has if it was made as a copy of the old one
    carry_over(old, new)
    was_fused, in_integers = is_fused(old), has_integer_attention(old)
    if not is_held:
        root = put(root, names, new)
    else:
        object.__setattr__(old, "__class__", type(new))
        object.__setattr__(old, "__dict__", vars(new))
    if was_fused:
        enter_mode(root.get_submodule(names[0]))
        set_attention(root.get_submodule(names[0]), in_integers)
    return root


def open_host(root: nn.Module, kind: HostKind, names: list[str], is_held: bool) -> nn.Module:
    """Returns the root."""
    host = root.get_submodule(names[0])
    before = set(host.modules())
    root = replace_module(root, names, kind.open(host), is_held)
    # transformers knows nothing of the new layers, and would draw their weights anew.
    if vars(host).get("_is_hf_initialized"):
        for layer in set(root.get_submodule(names[0]).modules()) - before:
            vars(layer)["_is_hf_initialized"] = True
    return root


def carry_out(plan: Plan, root: nn.Module, packed: PackedWeights) -> nn.Module:
    """Changes ``root`` one layer at a time, so that each float weight is freed on the way.

    Returns the new root, which differs if the model is itself a layer or a host.
    """
    for kind, names in plan.hosts:
        root = open_host(root, kind, names, names[0] in plan.held)
    waiting = {swap.names[0]: swap for swap in plan.swaps}
    for swap in progress(plan.swaps, "Converting"):
        name = swap.names[0]
        if swap.group and swap.weight_key not in packed and waiting.keys() >= set(swap.group):
            pack_group([(root.get_submodule(n), waiting[n]) for n in swap.group], packed)
        del waiting[name]
        built = build_layer(root.get_submodule(name), swap, packed)
        root = replace_module(root, swap.names, built, name in plan.held)
    for name, reason in plan.reasons.items():
        vars(root.get_submodule(name))[REASON] = reason
    return root


@contextmanager
def marked_until_done(model: nn.Module) -> Iterator[None]:
    """The mark stays after an interruption, since going on from there would give other bits."""
    vars(model)[UNFINISHED] = True
    yield
    vars(model).pop(UNFINISHED, None)


def finish_hosts(plan: Plan, root: nn.Module) -> None:
    for kind, names in plan.hosts:
        kind.finish(root.get_submodule(names[0]))
