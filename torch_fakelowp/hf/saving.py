"""Makes ``save_pretrained`` write packed layers in a form that ``from_pretrained`` can read.

The files are written beside the folder's old ones, loaded as a check, and only then moved in.
"""

import inspect
import json
from functools import partial, wraps
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..conversion.finding import Survey, join
from ..conversion.restoring import forget_folder
from ..conversion.roles import roles_of
from ..layers.attention import MultiheadAttention
from ..layers.expert_hosts import ExpertsHost
from ..layers.recurrent import RecurrentHost
from ..layers.trainable.loans import LENDS
from ..layers.weight.tensor import PackedWeight
from .config import GUARD, QuantizationConfig, our_entry
from .folders import check_loads, listed_in, names_in, replacing_model, variants_in

_save_pretrained = PreTrainedModel.save_pretrained
_to_json_file = PreTrainedConfig.to_json_file


def _as_stored(survey: Survey, state_dict: dict[str, Any]) -> dict[str, Any]:
    stored = {k: v.unpacked() if isinstance(v, PackedWeight) else v for k, v in state_dict.items()}
    for name in (name for found in survey.layers if found.packed for name in found.names):
        stored.pop(join(name, "options"), None)
        if isinstance(packed := stored.pop(join(name, "packed"), None), Tensor):
            stored[join(name, "weight")] = packed
    return stored


def _check_that_a_shape_differs(survey: Survey) -> None:
    """That is what stops transformers from loading the weights under a float model's config."""
    under_new_keys: set[Any] = set()
    for module in (host.module for host in survey.hosts if LENDS not in vars(host.module)):
        if isinstance(module, MultiheadAttention):
            under_new_keys |= {module.q_proj, module.k_proj, module.v_proj}
        elif isinstance(module, (ExpertsHost, RecurrentHost)):
            under_new_keys |= set(module.modules())
    if under_new_keys and all(
        found.layer in under_new_keys for found in survey.layers if found.packed
    ):
        raise ValueError(
            "only experts, recurrent layers or the input projections of attention are converted, "
            "so a program without torch_fakelowp would load random ones and no error; convert "
            "out_proj too, or any other layer"
        )


def _can_be_built(model: Any) -> bool:
    """Whether the config is all that it takes. A user's own class may have been given more."""
    _, *others = inspect.signature(type(model)).parameters.values()
    if not type(model).__module__.startswith("transformers."):
        return not others
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in others
    )


def _write(survey: Survey, call: inspect.BoundArguments) -> None:
    model: Any = survey.model
    given, folder = call.arguments, Path(call.arguments["save_directory"])
    state = model.state_dict() if given.get("state_dict") is None else given["state_dict"]
    # The original format may split or fuse weights, which cannot be done to packed bytes.
    given.update(state_dict=_as_stored(survey, state), save_original_format=False)
    with replacing_model(folder) as staging:
        given["save_directory"] = str(staging)
        _save_pretrained(*call.args, **call.kwargs)
        # In a distributed run, only one of the processes writes.
        if variants_in(names_in(staging)) and _can_be_built(model):
            options = {"variant": given.get("variant"), "local_files_only": True}
            check_loads(partial(type(model).from_pretrained, staging, **options), state, folder)


@wraps(_save_pretrained)
def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    survey = Survey(self)
    call = inspect.signature(_save_pretrained).bind(self, *args, **kwargs)
    folder = Path(call.arguments["save_directory"])
    is_float = not any(found.packed for found in survey.layers) and not roles_of(survey)
    if is_float:
        forget_folder(self.config)  # a float model can be built from the config of a packed one
        if not listed_in(folder / "config.json"):
            return _save_pretrained(self, *args, **kwargs)
    if call.arguments.get("push_to_hub"):  # it would go by the name of the folder that it writes to
        call.arguments.setdefault("kwargs", {}).setdefault("repo_id", folder.name)
    # Of a model with an adapter, transformers writes the adapter alone.
    if is_float or getattr(self, "_hf_peft_config_loaded", False):
        with replacing_model(folder) as staging:
            call.arguments["save_directory"] = str(staging)
            return _save_pretrained(*call.args, **call.kwargs)
    survey.check_is_whole()
    _check_that_a_shape_differs(survey)
    # Another plug-in, such as the reader of GGUF files, has no say over the weights any longer.
    vars(self).pop("hf_quantizer", None)
    before = dict(vars(self.config))
    # The list stays in the config, so that saving or passing that config keeps it too.
    self.config.quantization_config = QuantizationConfig.of(survey).to_dict()
    try:
        return _write(survey, call)
    except BaseException:
        vars(self.config).clear()
        vars(self.config).update(before)
        raise


def _mark(stored: dict[str, Any], config: Any, listed: dict[str, Any] | None) -> None:
    """A part's config is marked too, since a tower of a model such as CLIP can be loaded alone."""
    if listed:
        stored.update(GUARD, quantization_config=listed)
    elif our_entry(stored):
        del stored["quantization_config"]
    for name in getattr(config, "sub_configs", ()):
        if isinstance(stored.get(name), dict):
            _mark(stored[name], getattr(config, name), listed)


@wraps(_to_json_file)
def to_json_file(self: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
    """transformers drops the guard from every config that it saves, so it is added to the file."""
    path, own = Path(json_file_path), our_entry(vars(self))
    # The list describes the weights that lie beside it, and several models may share one config.
    stays = path.name == "config.json" and path.exists() and variants_in(names_in(path.parent))
    listed = listed_in(path) if stays else own
    _to_json_file(self, json_file_path, *args, **kwargs)
    if listed or own:
        _mark(stored := json.loads(path.read_bytes()), self, listed)
        path.write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")


PreTrainedModel.save_pretrained = save_pretrained
PreTrainedConfig.to_json_file = to_json_file
