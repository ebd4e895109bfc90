"""What peft needs beyond a packed weight's being a parameter."""

import copy
from collections.abc import Iterator
from functools import wraps
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_target_module_exists
from peft.utils.other import ModulesToSaveWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..conversion.finding import Survey, join
from ..conversion.restoring import to_float
from ..conversion.selection import vocabulary_ends
from ..layers.expert_hosts import ExpertsHost
from ..layers.packed import PackedModule, has_packed_layers
from ..layers.weight.sources import LEAST_KEPT, MERGE_IN_FLOAT, kept_share

_update = ModulesToSaveWrapper.update
_inject_adapter = BaseTuner.inject_adapter


@wraps(_update)
def update(self: Any, adapter_name: str, tied_module: Any = None, **kwargs: Any) -> None:
    """A module that peft trains whole, such as a classifier, gets a float copy."""
    is_copied = tied_module is None and adapter_name not in self.modules_to_save
    if is_copied and has_packed_layers(self.original_module):
        self.modules_to_save[adapter_name] = to_float(self.original_module).requires_grad_(False)
    _update(self, adapter_name, tied_module=tied_module, **kwargs)


def _add_float_vocabulary(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """An adapter may carry the table and the head, and has to load on a float model too."""
    if not hasattr(model, "peft_config"):
        return
    survey = Survey(model)
    getters = ("get_input_embeddings", "get_output_embeddings")
    ends = (end for getter in getters for end in vocabulary_ends(survey, getter))
    for layer in {m for end in ends for m in end.modules() if isinstance(m, PackedModule)}:
        keys = {prefix + join(name, "weight") for name in survey.modules[layer]} - state.keys()
        state.update(dict.fromkeys(keys, layer.unpacked_weight() if keys else None))


def _watch_state(model: nn.Module) -> None:
    if _add_float_vocabulary not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_add_float_vocabulary)


def _on_wrapping(parent: nn.Module, name: str, _child: nn.Module | None) -> None:
    if isinstance(parent, PeftModel) and name == "base_model":
        _watch_state(parent)


def _packed_parameters(model: nn.Module) -> Iterator[str]:
    """Their names in the float model."""
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            yield join(name, "weight")
        elif isinstance(module, ExpertsHost) and has_packed_layers(module):
            yield from (join(name, stored.weight) for stored in module._layout(module).values())
        elif isinstance(module, nn.MultiheadAttention) and has_packed_layers(module):
            yield join(name, "in_proj_weight")
        elif isinstance(module, nn.RNNBase) and has_packed_layers(module):
            yield from (join(name, own) for direction in module._all_weights for own in direction)


@wraps(_inject_adapter)
def inject_adapter(
    self: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """peft would pass over a parameter that it cannot find, and drop that part of an adapter."""
    if has_packed_layers(model):
        config = copy.deepcopy(self.peft_config[adapter_name])
        convert_peft_config_for_transformers(config, model, None)
        targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
        for name in _packed_parameters(model):
            if f".{name}".replace(".base_layer", "").endswith(targets):
                raise ValueError(
                    f"the adapter changes the parameter {name}, which is packed. Merge it into "
                    "the float model and convert the result, or exclude that module when you "
                    "convert. For a new adapter, name linear layers in target_modules instead"
                )
        # LN tuning trains a copy of each module that it names, and would not load a packed one.
        for name, module in model.named_modules() if config.peft_type == "LN_TUNING" else ():
            is_named = config.target_modules and check_target_module_exists(config, name)
            if is_named and has_packed_layers(module):
                raise ValueError(f"LN tuning cannot train {name}, which is packed; exclude it")
        _watch_state(model)
    return _inject_adapter(self, model, adapter_name, *args, **kwargs)


def _survives_merging(layer: Any, adapter_names: list[str] | None) -> bool:
    exact: Any = to_float(layer)
    rounded = copy.deepcopy(layer)
    before = layer.get_base_layer().unpacked_weight()
    exact.merge(adapter_names=adapter_names)
    try:
        rounded.merge(adapter_names=adapter_names)
    except RuntimeError:  # the weight itself has refused, since the same worked in float
        return False
    wanted, after = exact.get_base_layer().weight, rounded.get_base_layer().unpacked_weight()
    return kept_share(before, wanted.detach(), after) >= LEAST_KEPT


def _check_before(method: str, position: int) -> None:
    """Every layer is tried first, so that a refusal leaves the whole adapter as it was."""
    original = getattr(BaseTuner, method)

    @wraps(original)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        adapter_names = args[position] if position < len(args) else kwargs.get("adapter_names")
        for name, layer in self.model.named_modules():
            if not isinstance(layer, BaseTunerLayer) or layer.merged:
                continue
            is_packed = isinstance(layer.get_base_layer(), PackedModule)
            if is_packed and not _survives_merging(layer, adapter_names):
                raise RuntimeError(
                    f"cannot merge: layer {name!r} is packed, and rounding would undo the "
                    f"adapter's small change to it. {MERGE_IN_FLOAT}"
                )
        return original(self, *args, **kwargs)

    setattr(BaseTuner, method, checked)


ModulesToSaveWrapper.update = update  # type: ignore[method-assign]
BaseTuner.inject_adapter = inject_adapter  # type: ignore[method-assign]
_check_before("merge_adapter", position=0)
_check_before("merge_and_unload", position=2)
register_module_module_registration_hook(_on_wrapping)
