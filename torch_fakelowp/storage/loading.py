"""Rebuilds a saved model from its architecture."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..conversion.copying import copy_model
from ..conversion.finding import Survey, join
from ..conversion.planning import Plan, Swap, plain_attributes
from ..conversion.swapping import carry_out
from ..layers.packed import PackedModule
from .file import open_file
from .manifest import LayerEntry, Manifest
from .tensors import tensors_of


def plan_for(survey: Survey, entries: Mapping[str, LayerEntry], reasons: Mapping[str, str]) -> Plan:
    """Converts the layers that were converted in the saved model."""
    layers = {found.name: found for found in survey.layers}
    swaps = {}
    for name, entry in entries.items():
        if name not in layers:
            raise ValueError(f"the model has no linear layer {name!r}")
        found = layers[name]
        if found.packed:
            continue  # its options are checked against the file's later
        if obstacle := found.obstacle():
            raise ValueError(f"layer {name!r} cannot be converted: {obstacle}")
        swaps[found] = Swap.of(found, entry.config, entry.epilogue)
    return Plan(survey, swaps, {layers[name]: reasons[name] for name in reasons if name in layers})


def _copy_on_meta(survey: Survey) -> nn.Module:
    stand_ins = {}
    for tensor in tensors_of(survey.model).values():
        empty = torch.empty_like(tensor, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        stand_ins[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    return copy_model(survey, stand_ins)


def _check_names(expected: set[str], found: set[str]) -> None:
    for names, problem in ((expected - found, "it lacks"), (found - expected, "the model lacks")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"{problem} {min(names)}{more}")


def _fill(survey: Survey, reader: Any, manifest: Manifest) -> None:
    """Puts the file's tensors in the place of the model's."""
    model = survey.model
    placeholders: dict[str, Tensor | None] = dict(tensors_of(model))
    found = {*reader.keys(), *manifest.aliases}
    for module, names in survey.modules.items():
        # Such an attribute is a cache, which the saved model had filled.
        unset = [name for name, value in vars(module).items() if value is None]
        placeholders |= dict.fromkeys(found.intersection(join(p, n) for p in names for n in unset))
    _check_names(set(placeholders), found)
    loaded: dict[str, Tensor] = {}
    parameters: dict[str, Tensor] = {}
    weights: dict[nn.Module, dict[str, Tensor]] = {}
    for name, placeholder in placeholders.items():
        stored_name = manifest.aliases.get(name, name)
        if stored_name not in loaded:
            loaded[stored_name] = reader.get_tensor(stored_name)
        tensor = loaded[stored_name]
        owner_name, _, attribute = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        if isinstance(owner, PackedModule) and attribute in ("packed", "options"):
            weights.setdefault(owner, {})[attribute] = tensor
            continue
        if placeholder is not None and tensor.shape != placeholder.shape:
            theirs, ours = tuple(tensor.shape), tuple(placeholder.shape)
            raise ValueError(f"its {name} has shape {theirs}, but the model's has {ours}")
        if isinstance(placeholder, nn.Parameter):
            tensor = parameters.setdefault(
                stored_name, nn.Parameter(tensor, placeholder.requires_grad)
            )
        setattr(owner, attribute, tensor)

    for layer in survey.layers:
        if layer.packed:
            stored = manifest.layers.get(layer.name)
            dtype = None if stored is None else LayerEntry.from_dict(stored).dtype
            try:
                layer.packed.load_entries(weights[layer.packed], assign=True, dtype=dtype)
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"layer {layer.name!r}: {error}") from None
    for host in survey.hosts:
        if not host.hidden_layers:
            host.kind.finish(host.module)


def _check_nothing_is_left_on_meta(survey: Survey) -> None:
    for prefix, name in plain_attributes(survey, Tensor):
        leaves = tree_leaves(vars(survey.model.get_submodule(prefix))[name])
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves):
            raise ValueError(
                f"{join(prefix, name)} holds meta tensors that are not saved; "
                "register them as buffers, or build the model on the CPU"
            )


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Returns the model that `save` wrote.

    ``model`` gives the architecture and is not changed; built on the meta device, it costs no
    memory. A module is in eval mode if it is in ``model``, or was when saved.
    """
    architecture = Survey(model)
    reader, manifest = open_file(Path(path))
    with reader:
        try:
            entries = {name: LayerEntry.from_dict(entry) for name, entry in manifest.layers.items()}
            plan = plan_for(architecture, entries, manifest.reasons)
            result = carry_out(plan, _copy_on_meta(architecture), {})
            skeleton = Survey(result)
            _fill(skeleton, reader, manifest)
            _check_nothing_is_left_on_meta(skeleton)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot load {path}: {error}") from None
    training = set(manifest.training)
    for name, module in result.named_modules():
        module.training &= name in training
    return result
