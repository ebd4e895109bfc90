"""Loads a folder that has just been written, before it takes the place of the old one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn


def check_loads(load: Callable[[], nn.Module], state: Mapping[str, Any], folder: object) -> None:
    """Every packed layer of ``state`` has to come back as it is."""
    problem = f"{folder} was left as it was, since the model would not load from it"
    try:
        with torch.random.fork_rng([]):
            loaded = load().state_dict()
    except Exception as error:  # loading runs the model's own code, which may raise anything
        raise RuntimeError(f"{problem} ({error}). Use torch_fakelowp.save instead") from error
    for key, tensor in state.items():
        is_ours = key.rpartition(".")[2] in ("packed", "options") and tensor.dtype == torch.uint8
        if is_ours and not (key in loaded and torch.equal(loaded[key], tensor)):
            raise RuntimeError(f"{problem}: {key} would be lost. Use torch_fakelowp.save instead")
