"""Makes ``from_pretrained`` rebuild packed layers.

Before the weights are read, each such layer gets an empty uint8 ``weight``, which transformers
fills with the packed bytes. Afterwards the layer is replaced, and takes those bytes. No float
weight is ever filled in.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..conversion.finding import FoundLayer, Survey, join
from ..conversion.fusing import INTEGERS, MODE
from ..conversion.kinds import EVERY_KIND
from ..conversion.planning import Plan
from ..conversion.roles import Roles, give_roles
from ..conversion.swapping import carry_out, finish_hosts
from ..layers.loading import encode_options
from ..storage.loading import plan_for
from ..storage.manifest import LayerEntry
from .memory import UnmappedReader
from .ties import tied_keys

Part = TypeVar("Part")


def _renamings_in(conversions: Iterable[Any]) -> list[Any]:
    """Other conversions split or fuse the weights of older formats, which no folder of ours has."""
    return [step for step in conversions if isinstance(step, WeightRenaming)]


def _in_this_model(
    saved_names: Iterable[str], model: Any, known: Mapping[str, Part]
) -> dict[str, Part]:
    """A folder may be loaded with another head than it was saved with, or as one of its parts."""
    prefix = f"{model.base_model_prefix}."
    renamings = _renamings_in(get_model_conversion_mapping(model))
    matched = {}
    for name in saved_names:
        renamed = rename_source_key(join(name, "weight"), renamings, [])[0].removesuffix(".weight")
        options = (renamed, renamed.removeprefix(prefix), prefix + renamed, name)
        if found := next((known[option] for option in options if option in known), None):
            matched[name] = found
    return matched


def _roles_in_this_model(saved: Roles, survey: Survey) -> Roles:
    first_names = {name: names[0] for names in survey.modules.values() for name in names}
    roles: Roles = {
        role: {
            ours: reasons[name]
            for name, ours in _in_this_model(reasons, survey.model, first_names).items()
        }
        for role, reasons in saved.items()
    }
    if "" in saved.get(INTEGERS, ()):
        roles[INTEGERS][""] = None
    return roles | {MODE: {"": None}} if "" in saved.get(MODE, ()) else roles


def _dtype_for(name: str, model: Any, asked: torch.dtype) -> torch.dtype:
    """A model may insist on float32 for some layers, as T5 does for those that overflow."""
    is_early = not hasattr(model, "_get_dtype_plan")  # as transformers 5.0 is
    exceptions = (model.dtype_plan if is_early else model._get_dtype_plan(asked)).items()
    return next((dtype for part, dtype in exceptions if f".{part}." in f".{name}."), asked)


def _heads_that_the_folder_lacks(
    model: Any,
    layers: Mapping[str, FoundLayer],
    entries: Mapping[str, LayerEntry],
    reasons: Mapping[str, str],
) -> dict[str, LayerEntry]:
    """A layer that is tied to a packed table, and was not in the saved model, shares that table."""
    added = {}
    for keys in model.all_tied_weights_keys.items():
        target, source = (layers.get(key.removesuffix(".weight")) for key in keys)
        if target and source and source.name in entries and target.name not in {*entries, *reasons}:
            added[target.name] = entries[source.name]
    return added


def _keep_ties_between_equals(model: Any, forms: dict[str, object]) -> None:
    """Unties weights that are stored in different forms. ``forms`` has each packed one's config."""
    ties: dict[str, str] = {}
    for names in tied_keys(model):
        firsts: dict[object, str] = {}
        for name in names:
            if (first := firsts.setdefault(forms.get(name), name)) != name:
                ties[name] = first
    model.all_tied_weights_keys = ties


def _check_names(model: Any, listed: Set[str], matched: Set[str], in_files: Set[str]) -> None:
    """A model may lack stored layers, as with another head, fewer layers or no pooler."""
    name = type(model).__name__
    if unlisted := in_files - listed:
        raise ValueError(
            f"the folder's config.json does not list its packed layer {min(unlisted)!r}"
        )
    # A tied layer has no tensor of its own, and only the saved class is sure to have that layer.
    is_saved_class = name in (model.config.architectures or ())
    unknown = listed - matched - in_files if matched else listed
    if unknown and (is_saved_class or not matched):
        raise ValueError(
            f"the folder's config.json lists the packed layer {min(unknown)!r}, which "
            f"this {name} does not have. Load it with the class and the settings that it was "
            "saved with"
        )


class PackedFolder:
    """The steps of ``from_pretrained`` for a folder that holds packed weights."""

    # What `prepare` leaves for `finish`. By the layer's name:
    _entries: dict[str, LayerEntry]
    _reasons: dict[str, str]
    _saved_keys: dict[str, str]
    _float_weights: dict[str, nn.Parameter]  # on the meta device
    # By the weight's key:
    _forms: dict[str, object]
    _all_ties: dict[str, str]

    _roles: Roles

    def __init__(self, files: list[str]) -> None:
        self._reader = UnmappedReader(files)

    def prepare(self, model: Any, config: Any, dtype: Any) -> None:
        survey, saved = Survey(model, EVERY_KIND), config.entries()
        layers = {name: found for found in survey.layers for name in found.names}
        matched = _in_this_model(saved, model, layers)
        _check_names(model, saved.keys(), matched.keys(), self._reader.packed_layers())
        # transformers reports a head of another size, or draws a new one if it is told to.
        matched = {
            name: found
            for name, found in matched.items()
            if found.hidden_in
            or found.sides() == (saved[name].out_features, saved[name].in_features)
        }
        self._saved_keys = {found.name: join(name, "weight") for name, found in matched.items()}
        # The layers keep their own dtypes unless the user asked for another one.
        same_dtype = str(dtype).removeprefix("torch.") == config.model_dtype
        self._entries = {
            found.name: saved[name]
            if same_dtype
            else replace(saved[name], dtype=_dtype_for(found.name, model, dtype))
            for name, found in matched.items()
        }
        self._reasons = {
            found.name: config.reasons[name]
            for name, found in _in_this_model(config.reasons, model, layers).items()
        }
        self._entries |= _heads_that_the_folder_lacks(model, layers, self._entries, self._reasons)
        self._roles = _roles_in_this_model(config.roles, survey)
        plan_for(survey, self._entries, {})  # for its checks
        hosts = [found.hidden_in for found in matched.values() if found.hidden_in]
        carry_out(Plan(survey, {}, {}, also_open=hosts, roles=self._roles), model, {})

        self._float_weights, self._forms = {}, {}
        for found in (layers[name] for name in self._entries):
            layer = model.get_submodule(found.name)
            self._float_weights[found.name] = layer.weight
            layer.weight = nn.Parameter(torch.empty(0, dtype=torch.uint8, device="meta"), False)
            self._forms |= {
                join(name, "weight"): self._entries[found.name].config for name in found.names
            }
        self._all_ties = dict(model.all_tied_weights_keys)
        _keep_ties_between_equals(model, self._forms)
        model.initialize_weights = partial(self._initialize_the_rest, model)

    def _initialize_the_rest(self, model: Any) -> None:
        """A model fills its buffers next, and must not take bytes for the type of its weights."""
        layers = {name: model.get_submodule(name) for name in self._entries}
        stored = {name: layer.weight for name, layer in layers.items()}
        for name, layer in layers.items():
            entry, shape = self._entries[name], self._float_weights[name].shape
            # Some models index a convolution's kernel. The far larger matrices can stay empty.
            sizes = shape if len(shape) > 2 else (entry.out_features, 0)
            layer.weight = nn.Parameter(torch.empty(sizes, dtype=entry.dtype))
            layer.weight._is_hf_initialized = True
            # A new bias, or a buffer such as Gemma's embedding scale, still has to be filled in.
            rest = (*layer.parameters(), *layer.buffers())
            layer._is_hf_initialized = all(hasattr(each, "_is_hf_initialized") for each in rest)
        del model.initialize_weights
        model.initialize_weights()
        for name, layer in layers.items():
            layer.weight = stored[name]

    def weight_conversions(self, conversions: list[Any]) -> list[Any]:
        return _renamings_in(conversions)

    def handles(self, key: str) -> bool:
        """True turns off the check of its shape. The layer makes a better one."""
        return key in self._forms

    def finish(self, model: Any) -> None:
        stored = self._take_packed_weights(model)
        plan = plan_for(Survey(model, EVERY_KIND), self._entries, self._reasons)
        carry_out(plan, model, {swap.weight_key: stored[swap.names[0]] for swap in plan.swaps})
        for name, entry in self._entries.items():
            entries = {
                "packed": stored[name],
                "options": encode_options(entry.config, entry.epilogue),
            }
            try:
                model.get_submodule(name).load_entries(entries, assign=True, dtype=entry.dtype)
            except (ValueError, RuntimeError) as error:
                raise ValueError(
                    f"cannot load layer {name!r} of {model.name_or_path}: {error}"
                ) from None
            model.get_submodule(name).weight._is_hf_initialized = True
        finish_hosts(plan, model)
        give_roles(model, self._roles)
        model.all_tied_weights_keys = self._all_ties

    def _take_packed_weights(self, model: Any) -> dict[str, Tensor]:
        """Gives each layer its meta weight back."""
        by_parameter: dict[Tensor, Tensor] = {}
        stored = {}
        for name, float_weight in self._float_weights.items():
            layer, key = model.get_submodule(name), join(name, "weight")
            if layer.weight.numel() == 0:
                raise ValueError(f"{model.name_or_path} lacks the packed weight {key}")
            if layer.weight not in by_parameter:
                by_parameter[layer.weight] = self._reader.copy_of(
                    layer.weight.data, self._saved_keys.get(name)
                )
            stored[name] = by_parameter[layer.weight]
            # Tying pads a head's bias to the rows of its weight, and packed bytes have one more.
            if getattr(layer, "bias", None) is not None:
                layer.bias.data = layer.bias.data[: self._entries[name].out_features]
            layer.weight = float_weight
        return stored
