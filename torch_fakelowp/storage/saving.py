"""Saves a converted model."""

import os
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from ..conversion.copying import memory_key
from ..conversion.finding import Survey
from ..conversion.kinds.embedding import is_quantized_table
from ..conversion.kinds.recurrent import is_quantized_recurrent
from ..conversion.roles import roles_of
from ..layers.weight.tensor import PackedWeight
from .file import write_file
from .manifest import LayerEntry, Manifest
from .replacing import check_replaceable
from .tensors import attribute_tensors, held_tensors


@cache
def _is_storable(dtype: torch.dtype) -> bool:
    try:
        return bool(safetensors.torch.save({"": torch.empty(1, dtype=dtype, device="cpu")}))
    except (KeyError, safetensors.SafetensorError):
        return False


def _check_storable(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(f"cannot save {name}: it is on the meta device")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"cannot save {name}: it is sparse, nested or quantized, and not dense")
    if not _is_storable(tensor.dtype):
        raise ValueError(f"cannot save {name}: safetensors cannot hold {tensor.dtype}")


def _order_of(tensor: Tensor) -> list[int] | None:
    """Its dimensions by falling stride, if it is a contiguous tensor's permutation."""
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return order if order != sorted(order) and tensor.permute(order).is_contiguous() else None


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes ``model`` and its layers' configs to one safetensors file, atomically."""
    survey = Survey(model)
    survey.check_is_whole()
    check_replaceable(Path(path))
    for module, names in survey.modules.items():
        if is_quantized_recurrent(module) or is_quantized_table(module):
            raise ValueError(
                f"cannot save {names[0] or 'the model'}: it is still one of torch's quantized "
                'modules; convert it with kinds="all", or with optimize'
            )
    tensors = attribute_tensors(model)
    weights = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    if unsupported := sorted(model.state_dict().keys() - tensors.keys() - weights):
        raise ValueError(f"cannot save {unsupported[0]}: it is neither a parameter nor a buffer")
    held = {name: tensor for name, tensor in held_tensors(survey).items() if not tensor.is_meta}

    stored: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    orders: dict[str, list[int]] = {}
    first_names: dict[object, str] = {}
    storages: set[int] = set()
    for name, tensor in (tensors | held).items():
        _check_storable(name, tensor)
        if (first := first_names.setdefault(memory_key(tensor), name)) != name:
            aliases[name] = first
            continue
        if order := _order_of(tensor):
            orders[name] = order
        with torch._C.DisableTorchFunctionSubclass():  # a trainable weight gives its float values
            plain = tensor.unpacked() if isinstance(tensor, PackedWeight) else tensor.detach()
        plain = plain.resolve_conj().resolve_neg().contiguous()
        # safetensors refuses different views of one storage.
        storage = plain.untyped_storage().data_ptr()
        stored[name] = plain.clone() if storage in storages else plain
        storages.add(storage)

    layers = {f.name: LayerEntry.of(f.packed) for f in survey.layers if f.packed}
    reasons = survey.recorded_reasons()
    training = [name for name, module in model.named_modules() if module.training]
    manifest = Manifest(layers, reasons, aliases, training, list(held), orders, roles_of(survey))
    write_file(Path(path), stored, manifest)
