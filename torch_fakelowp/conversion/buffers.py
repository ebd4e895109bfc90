"""Computes anew the buffers that no checkpoint holds, such as rotary frequencies.

Each machine computes those when it builds the model, with operators whose last bits vary.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..exactness.mode import exact
from ..program.runner import attributes_without_mode

Fill = Callable[[nn.Module], object]


def _filled_anew(module: nn.Module, names: list[str], fill: Fill) -> dict[str, Any]:
    """On a copy that has no children, and no values but these buffers'."""

    def blank(tensor: Tensor | None) -> Any:
        return tensor if tensor is None else torch.empty(tensor.shape, device="meta")

    blank_module = object.__new__(type(module))
    vars(blank_module).update(
        attributes_without_mode(module),
        _modules={},
        _parameters={name: blank(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: blank(tensor) for name, tensor in module._buffers.items()},
        _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
    )
    blank_module._buffers.update({n: torch.zeros_like(module.get_buffer(n)) for n in names})
    with torch.no_grad(), torch.random.fork_rng([]), suppress(AttributeError):  # of a child
        fill(blank_module)
    return blank_module._buffers


def _recompute(module: nn.Module, fill: Fill) -> None:
    present: dict[str, Any] = {
        n: module._buffers.get(n) for n in module._non_persistent_buffers_set
    }
    names = [
        n for n, x in present.items() if type(x) is Tensor and x.is_floating_point() and x.is_cpu
    ]
    if not names:
        return
    usual = _filled_anew(module, names, fill)
    with exact():
        ours = _filled_anew(module, names, fill)
    for name in names:
        # One that the user has changed stays as it is.
        old, new = present[name], usual[name]
        is_alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        if is_alike and torch.allclose(old, new, rtol=1e-6, atol=0) and not old.equal(ours[name]):
            module._buffers[name] = ours[name]


def recompute_buffers(module: nn.Module, fill: Fill | None = None) -> None:
    """With the methods that transformers and timm have for a model that was built on the meta
    device."""
    if hasattr(type(module), "initialize_weights"):
        fill = getattr(module, "_init_weights", fill)
    if own := getattr(type(module), "init_non_persistent_buffers", fill):
        _recompute(module, own)
    for child in module.children():
        recompute_buffers(child, fill)
