"""Rebuilds a saved model from its architecture."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ..conversion.copying import copy_model
from ..conversion.finding import Survey, join
from ..conversion.kinds import EVERY_KIND
from ..conversion.planning import Plan, Swap
from ..conversion.roles import Roles, give_roles
from ..conversion.swapping import carry_out, finish_hosts
from ..layers.loading import aligned
from ..layers.packed import PackedModule
from .file import ModelFile
from .manifest import LayerEntry
from .tensors import attribute_tensors, held_tensors, put_back


def plan_for(
    survey: Survey,
    entries: Mapping[str, LayerEntry],
    reasons: Mapping[str, str],
    roles: Roles | None = None,
) -> Plan:
    """Converts the layers that were converted in the saved model."""
    layers = {found.name: found for found in survey.layers}
    swaps = {}
    for name, entry in entries.items():
        if name not in layers:
            raise ValueError(f"the model has no layer {name!r}")
        found = layers[name]
        if found.packed:
            continue  # its options are checked against the file's later
        if obstacle := found.obstacle():
            raise ValueError(f"layer {name!r} cannot be converted: {obstacle}")
        swaps[found] = Swap.of(found, entry.config, entry.epilogue)
    known = {layers[name]: reasons[name] for name in reasons if name in layers}
    return Plan(survey, swaps, known, roles=roles)


def _check_names(expected: set[str], found: set[str]) -> None:
    for names, problem in ((expected - found, "it lacks"), (found - expected, "the model lacks")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"{problem} {min(names)}{more}")


class _Tensors:
    """The file's tensors. Each is read once, so that its names share it."""

    def __init__(self, file: ModelFile) -> None:
        file.check_names()
        self._file = file
        self._read: dict[str, Tensor] = {}
        self._parameters: dict[str, Tensor] = {}
        self.held = set(file.manifest.held)
        self.attributes = {*file.names, *file.manifest.aliases} - self.held

    def get(self, name: str) -> Tensor:
        stored_name = self._file.manifest.aliases.get(name, name)
        if stored_name not in self._read:
            if stored_name not in self.attributes and stored_name not in self.held:
                raise ValueError(f"it lacks {stored_name}")
            tensor = self._file.read(stored_name)
            self._read[stored_name] = aligned(tensor) if tensor.dtype == torch.uint8 else tensor
        return self._read[stored_name]

    def in_place_of(self, name: str, placeholder: Tensor) -> Tensor:
        tensor = self.get(name)
        if tensor.shape != placeholder.shape:
            theirs, ours = tuple(tensor.shape), tuple(placeholder.shape)
            raise ValueError(f"its {name} has shape {theirs}, but the model's has {ours}")
        if not isinstance(placeholder, nn.Parameter):
            return tensor
        stored_name = self._file.manifest.aliases.get(name, name)
        return self._parameters.setdefault(
            stored_name, nn.Parameter(tensor, placeholder.requires_grad)
        )


def _skeleton(architecture: Survey, tensors: _Tensors, has_held: bool) -> nn.Module:
    """A copy on the meta device. What lists and plain objects hold is filled in by the copying."""
    stand_ins = {}
    for tensor in attribute_tensors(architecture.model).values():
        empty = torch.empty_like(tensor, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        stand_ins[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    held = held_tensors(architecture)
    for name in held.keys() & tensors.held:
        is_parameter = isinstance(held[name], nn.Parameter)
        stand_ins[id(held[name])] = (
            tensors.in_place_of(name, held[name]) if is_parameter else tensors.get(name)
        )
    if has_held and (unsaved := held.keys() - tensors.held):
        raise ValueError(
            f"it lacks {min(unsaved)}, which the model holds. If that is a cache, pass a model "
            "that has not been run yet"
        )
    skeleton = copy_model(architecture, stand_ins)
    added = {name: tensors.get(name) for name in tensors.held - held.keys()}
    if added and (homeless := put_back(Survey(skeleton), added)):
        warnings.warn(
            f"load skipped {len(homeless)} tensor(s), such as {homeless[0]!r}, since the model "
            "lacks the list, dict or object that held them. That is harmless only for a cache",
            stacklevel=3,
        )
    return skeleton


def _fill(survey: Survey, tensors: _Tensors, entries: Mapping[str, LayerEntry]) -> None:
    """Puts the file's tensors in the place of the model's."""
    placeholders: dict[str, Tensor | None] = dict(attribute_tensors(survey.model))
    for module, names in survey.modules.items():
        # Such an attribute is a cache, which the saved model had filled.
        unset = (join(p, n) for n, value in vars(module).items() if value is None for p in names)
        placeholders |= dict.fromkeys(tensors.attributes.intersection(unset))
    _check_names(set(placeholders), tensors.attributes)
    for name, placeholder in placeholders.items():
        owner_name, _, attribute = name.rpartition(".")
        owner = survey.model.get_submodule(owner_name)
        if not (isinstance(owner, PackedModule) and attribute in ("packed", "options")):
            tensor = (
                tensors.get(name) if placeholder is None else tensors.in_place_of(name, placeholder)
            )
            setattr(owner, attribute, tensor)

    for found in survey.layers:
        if layer := found.packed:
            stored = {key: tensors.get(join(found.name, key)) for key in ("packed", "options")}
            entry = entries.get(found.name)
            try:
                layer.load_entries(stored, assign=True, dtype=entry.dtype if entry else None)
            except (ValueError, RuntimeError) as error:
                raise ValueError(f"layer {found.name!r}: {error}") from None


def _check_nothing_is_left_on_meta(survey: Survey) -> None:
    for name, held in survey.held:
        if isinstance(held, Tensor) and held.is_meta:
            raise ValueError(
                f"{name} holds meta tensors that are not saved; "
                "register them as buffers, or build the model on the CPU"
            )


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Returns the model that `save` wrote.

    ``model`` gives the architecture and is not changed; built on the meta device, it costs no
    memory. A module is in eval mode if it is in ``model``, or was when saved.
    """
    architecture = Survey(model, EVERY_KIND)
    with ModelFile(Path(path)) as file:
        manifest = file.manifest
        try:
            tensors = _Tensors(file)
            plan = plan_for(architecture, manifest.layers, manifest.reasons, manifest.roles)
            result = carry_out(plan, _skeleton(architecture, tensors, manifest.version > 1), {})
            skeleton = Survey(result)
            _fill(skeleton, tensors, manifest.layers)
            finish_hosts(plan, result)
            _check_nothing_is_left_on_meta(skeleton)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
    training = set(manifest.training)
    for name, module in result.named_modules():
        module.training &= name in training
    give_roles(result, plan.roles)
    return result
