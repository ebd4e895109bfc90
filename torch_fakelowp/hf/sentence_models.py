"""Lets sentence-transformers save and load its own modules, such as ``Dense``, with ours inside."""

import inspect
import json
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules.module import Module
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from ..conversion.finding import Survey
from ..conversion.fusing import enter_mode
from ..conversion.restoring import to_float
from ..conversion.roles import checked_roles, give_roles, roles_of
from ..conversion.states import take_stored_forms
from ..layers.packed import has_packed_layers
from ..layers.watching import runs_only_its_forward
from ..native.library import ops
from ..program.calls import leaving_out
from ..program.runner import is_fused
from ..stored.sentence_folders import restore_activation
from .folders import ROLES, check_loads, replacing_model

_init, _save = BaseModel.__init__, BaseModel.save
_encode = SentenceTransformer.encode
_ENCODE = inspect.signature(_encode)
_save_static = StaticEmbedding.save
_save_torch_weights = Module.save_torch_weights
_load_torch_weights = Module.load_torch_weights.__func__


@wraps(_init)
def init(self: Any, *args: Any, **kwargs: Any) -> None:
    """Pooling has no file to say that it was fused, so it follows the model's first module."""
    _init(self, *args, **kwargs)
    if len(self) > 0 and any(map(is_fused, (self[0], *self[0].children()))):
        enter_mode(self)


@wraps(_encode)
def encode(self: Any, *args: Any, **kwargs: Any) -> Any:
    """A program can skip the padding if it knows that only the pooled vectors will be read."""
    is_called_plainly = type(self).__call__ is SentenceTransformer.__call__
    if not is_fused(self) or not is_called_plainly or not runs_only_its_forward(self):
        return _encode(self, *args, **kwargs)
    given = _ENCODE.bind(self, *args, **kwargs).arguments if args[1:] else kwargs
    is_pooled = given.get("output_value", "sentence_embedding") == "sentence_embedding"
    with leaving_out(*["token_embeddings"] * is_pooled):
        return _encode(self, *args, **kwargs)


def _write_roles(module: Any, folder: str) -> bool:
    if roles := roles_of(Survey(module)):
        Path(folder, ROLES).write_text(json.dumps(roles))
    return bool(roles)


def _read_roles(module: Any, place: str, **options: Any) -> None:
    if roles := type(module).load_file_path(place, ROLES, **options):
        give_roles(module, checked_roles(json.loads(Path(roles).read_bytes())))


@wraps(_save_static)
def save_static(self: Any, output_path: str, *args: Any, **kwargs: Any) -> None:
    _save_static(self, output_path, *args, **kwargs)
    _write_roles(self, output_path)


@wraps(_save)
def save(self: Any, path: str | None, *args: Any, **kwargs: Any) -> None:
    if path is None or not has_packed_layers(self):
        return _save(self, path, *args, **kwargs)
    stock = next(c for c in type(self).__mro__ if c.__module__.startswith("sentence_transformers."))
    with replacing_model(Path(path)) as staging:
        _save(self, str(staging), *args, **kwargs)
        if not any(hasattr(module, "peft_config") for module in self.modules()):
            # The folder's code, if it has any, is that of the model in memory.
            load = partial(stock, str(staging), device="cpu", trust_remote_code=True)
            check_loads(load, self.state_dict(), path)
    return None


@wraps(_save_torch_weights)
def save_torch_weights(self: Any, output_path: str, *args: Any, **kwargs: Any) -> None:
    _save_torch_weights(self, output_path, *args, **kwargs)
    if _write_roles(self, output_path):
        to_float(self).save_config(output_path)  # type: ignore[operator]  # it names classes


@wraps(_load_torch_weights)
def load_torch_weights(*args: Any, **kwargs: Any) -> Any:
    """A module that builds itself from the weights gets float ones, and is packed afterwards."""
    given = inspect.signature(_load_torch_weights).bind(*args, **kwargs).arguments
    cls, place, model = given.pop("cls"), given.pop("model_name_or_path"), given.pop("model", None)
    state = _load_torch_weights(cls, place, **given)
    packed = [key for key in state if key.endswith(".packed") and state[key].dtype == torch.uint8]
    if model is None:
        return state | {key.replace(".packed", ".weight"): ops.unpack(state[key]) for key in packed}
    if packed:
        take_stored_forms(True, model, state, "")
    _load_torch_weights(*args, **kwargs)
    _read_roles(model, place, **given)
    if hasattr(model, "activation_function"):
        restore_activation(model, cls.load_config(place, **given))
    return model


def _pack_after(load: Callable[..., Any]) -> Any:
    @wraps(load)
    def load_and_pack(cls: Any, model_name_or_path: str, subfolder: str = "", **kwargs: Any) -> Any:
        model = load(cls, model_name_or_path, subfolder, **kwargs)
        names = ("token", "cache_folder", "revision", "local_files_only")
        options = {name: kwargs[name] for name in names if name in kwargs}
        state = _load_torch_weights(cls, model_name_or_path, subfolder, **options)
        take_stored_forms(True, model, state, "")
        _read_roles(model, model_name_or_path, subfolder=subfolder, **options)
        return model

    return load_and_pack


BaseModel.__init__, BaseModel.save = init, save
SentenceTransformer.encode = encode
StaticEmbedding.save = save_static
Module.save_torch_weights = save_torch_weights
Module.load_torch_weights = classmethod(load_torch_weights)
StaticEmbedding.load = classmethod(_pack_after(StaticEmbedding.load.__func__))
