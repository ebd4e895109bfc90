"""Saves a converted model."""

import os
from pathlib import Path

from torch import Tensor, nn

from ..conversion.copying import memory_key
from ..conversion.finding import Survey
from .file import write_file
from .manifest import LayerEntry, Manifest
from .tensors import tensors_of


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes ``model`` and its layers' configs to one safetensors file, atomically."""
    survey = Survey(model)
    tensors = tensors_of(model)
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

    layers = {f.name: LayerEntry.of(f.packed).to_dict() for f in survey.layers if f.packed}
    reasons = {f.name: f.recorded_reason for f in survey.layers if f.recorded_reason}
    training = [name for name, module in model.named_modules() if module.training]
    write_file(Path(path), stored, Manifest(layers, reasons, aliases, training))
