"""Saves a converted model, and rebuilds it from its architecture."""

import os
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..conversion.finding import find_layers, join
from ..conversion.swapping import (
    REASON,
    Replacement,
    copy_model,
    memory_key,
    plain_attributes,
    record_reasons,
    replace_layers,
)
from ..layers.attention import MultiheadAttention
from ..layers.opaque_weight import OpaqueWeight
from ..layers.packed_linear import PackedLinear
from ..schemes.configs import config_from_dict
from .file import Manifest, open_file, write_file


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensor attributes: a model on the meta device needs them all."""
    tensors: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in chain(
            module._parameters.items(), module._buffers.items(), vars(module).items()
        ):
            if isinstance(value, Tensor) and not isinstance(value, OpaqueWeight):
                tensors[join(prefix, name)] = value
    return tensors


def _layer_entry(layer: PackedLinear) -> dict[str, Any]:
    return {
        "config": layer.config.to_dict(),
        "relu": layer.relu,
        "dtype": str(layer.weight.dtype).removeprefix("torch."),
        "in_features": layer.in_features,
        "out_features": layer.out_features,
    }


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes ``model`` and its layers' configs to one safetensors file, atomically."""
    sites = find_layers(model)
    tensors = _tensors_of(model)
    if unsupported := sorted(model.state_dict().keys() - tensors.keys()):
        raise ValueError(f"cannot save {unsupported[0]}: it is neither a parameter nor a buffer")

    stored: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[object, str] = {}
    storages: set[int] = set()
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"cannot save {name}: it is on the meta device")
        if (first := first_names.setdefault(memory_key(tensor), name)) != name:
            aliases[name] = first
            continue
        # safetensors refuses different views of one storage.
        storage = tensor.untyped_storage().data_ptr()
        stored[name] = (
            tensor.detach().clone() if storage in storages else tensor.detach()
        ).contiguous()
        storages.add(storage)

    layers = {s.name: _layer_entry(s.layer) for s in sites if isinstance(s.layer, PackedLinear)}
    reasons = {
        s.name: reason for s in sites if (reason := vars(s.attention or s.layer).get(REASON))
    }
    training = [name for name, module in model.named_modules() if module.training]
    write_file(Path(path), stored, Manifest(layers, reasons, aliases, training))


def _skeleton(model: nn.Module, manifest: Manifest) -> nn.Module:
    """A copy of ``model`` on the meta device, with the manifest's layers converted."""
    stand_ins = {}
    for tensor in _tensors_of(model).values():
        empty = torch.empty_like(tensor, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        stand_ins[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    skeleton = copy_model(model, stand_ins)

    sites = {site.name: site for site in find_layers(skeleton)}
    replacements = []
    for name, entry in manifest.layers.items():
        if name not in sites:
            raise ValueError(f"the model has no linear layer {name!r}")
        if sites[name].converted:
            continue  # its options are checked against the file's later
        if obstacle := sites[name].obstacle():
            raise ValueError(f"layer {name!r} cannot be converted: {obstacle}")
        replacements.append(
            Replacement(sites[name].names, config_from_dict(entry["config"]), entry["relu"])
        )
    return replace_layers(skeleton, replacements)


def _check_names(expected: set[str], found: set[str]) -> None:
    for names, problem in ((expected - found, "it lacks"), (found - expected, "the model lacks")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"{problem} {min(names)}{more}")


def _fill(model: nn.Module, reader: Any, manifest: Manifest) -> None:
    placeholders: dict[str, Tensor | None] = dict(_tensors_of(model))
    found = {*reader.keys(), *manifest.aliases}
    for prefix, module in model.named_modules(remove_duplicate=False):
        # Such an attribute is a cache, which the saved model had filled.
        unset = (join(prefix, name) for name, value in vars(module).items() if value is None)
        placeholders |= dict.fromkeys(found.intersection(unset))
    _check_names(set(placeholders), found)
    loaded: dict[str, Tensor] = {}
    parameters: dict[str, Tensor] = {}
    for name, placeholder in placeholders.items():
        stored_name = manifest.aliases.get(name, name)
        if stored_name not in loaded:
            loaded[stored_name] = reader.get_tensor(stored_name)
        tensor = loaded[stored_name]
        owner_name, _, attribute = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        checked_below = isinstance(owner, PackedLinear) and attribute != "bias"
        if placeholder is not None and not checked_below and tensor.shape != placeholder.shape:
            theirs, ours = tuple(tensor.shape), tuple(placeholder.shape)
            raise ValueError(f"its {name} has shape {theirs}, but the model's has {ours}")
        if isinstance(placeholder, nn.Parameter):
            tensor = parameters.setdefault(
                stored_name, nn.Parameter(tensor, placeholder.requires_grad)
            )
        setattr(owner, attribute, tensor)

    for name, entry in manifest.layers.items():
        layer = model.get_submodule(name)
        assert isinstance(layer, PackedLinear)
        try:
            layer._checked_packed({"packed": layer.packed, "options": layer.options})
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"layer {name!r}: {error}") from None
        layer._describe_weight(getattr(torch, entry["dtype"]))
    for module in model.modules():
        if isinstance(module, MultiheadAttention):
            module._describe_fused_weights()


def _check_nothing_is_left_on_meta(model: nn.Module) -> None:
    for prefix, module, name in plain_attributes(model, Tensor):
        if any(
            isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(vars(module)[name])
        ):
            raise ValueError(
                f"{join(prefix, name)} holds meta tensors that are not saved; "
                "register them as buffers, or build the model on the CPU"
            )


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Returns the model that `save` wrote.

    ``model`` gives the architecture and is not changed; built on the meta device, it costs no
    memory. A module is in eval mode if it is in ``model``, or was when saved.
    """
    find_layers(model)
    reader, manifest = open_file(Path(path))
    with reader:
        try:
            result = _skeleton(model, manifest)
            _fill(result, reader, manifest)
            _check_nothing_is_left_on_meta(result)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot load {path}: {error}") from None
    record_reasons(result, manifest.reasons)
    training = set(manifest.training)
    for name, module in result.named_modules():
        module.training &= name in training
    return result
