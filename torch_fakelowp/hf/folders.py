"""Checks a folder that has just been written, before its files take the place of the old ones."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..storage.replacing import replacing_folder
from .config import our_entry

ROLES = "fakelowp_roles.json"
_ADAPTER = "adapter_config.json"
# transformers puts a variant's name before a shard's number, or after the word "index".
_WEIGHTS = re.compile(
    r"(?:model|pytorch_model)(?:\.(?P<variant>.+?))??(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)"
    r"(?:\.index(?:\.(?P<indexed>.+))?\.json)?"
)


def variants_in(names: Set[str]) -> set[str]:
    """The variants whose weights are among these files. The usual one is the empty string."""
    matches = filter(None, map(_WEIGHTS.fullmatch, names))
    return {match["variant"] or match["indexed"] or "" for match in matches}


def names_in(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()


def listed_in(config_file: Path) -> dict[str, Any] | None:
    """The list of packed layers in this file, if there is one."""
    try:
        return our_entry(json.loads(config_file.read_bytes()))
    except (OSError, ValueError):
        return None


def _is_stale(old: str, written: Set[str]) -> bool:
    """Whether a file could be read in place of the weights just written, or along with them."""
    if old == ROLES:
        return bool(variants_in(written))
    return ".safetensors" in old and bool(variants_in({old}) & variants_in(written))


def _check_what_stays(new: Path, old: Path) -> None:
    written = names_in(new)
    kept = names_in(old) - written
    if not variants_in(written):
        return
    if _ADAPTER in kept:
        raise FileExistsError(
            f"{old} holds an adapter, which from_pretrained would apply to the new weights. Save "
            f"to another folder, or remove its {_ADAPTER}"
        )
    others = variants_in(kept) - variants_in(written)
    if others and listed_in(new / "config.json") != listed_in(old / "config.json"):
        raise FileExistsError(
            f"{old} holds another variant of the weights, which would not load with the new "
            "config.json. Save to another folder"
        )


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Gives a folder to save a model to. Other files in ``folder``, as a tokenizer's, stay."""
    with replacing_folder(folder, keep_unless=_is_stale) as staging:
        yield staging
        for new in (staging, *filter(Path.is_dir, staging.rglob("*"))):
            _check_what_stays(new, folder / new.relative_to(staging))


def check_loads(load: Callable[[], nn.Module], state: Mapping[str, Any], folder: object) -> None:
    """Every packed layer of ``state`` has to come back as it is."""
    problem = f"{folder} was left as it was, since the model would not load from it"
    advice = "Make the model's config agree with its layers, or use torch_fakelowp.save"
    try:
        with torch.random.fork_rng([]):
            loaded = load().state_dict()
    except Exception as error:  # loading runs the model's own code, which may raise anything
        raise RuntimeError(f"{problem} ({error!r}). {advice}") from error
    # Float tensors may be left out on purpose, but not where random ones would take their place.
    lost = state.keys() - loaded.keys() if loaded.keys() - state.keys() else set()
    for key, tensor in state.items():
        is_ours = key.rpartition(".")[2] in ("packed", "options") and tensor.dtype == torch.uint8
        if key in lost or (is_ours and not (key in loaded and torch.equal(loaded[key], tensor))):
            raise RuntimeError(f"{problem}: {key} would be lost. {advice}")
