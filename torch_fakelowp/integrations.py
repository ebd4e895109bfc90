"""Teaches other libraries to save packed layers, or stops them from losing the weights.

Their ``save_pretrained`` writes whatever the state dict holds, and their loaders skip the keys that
they do not know. The folder would then load with random weights and no error. A packed layer can
sit anywhere in such a model, put there by hand, so the method is wrapped on the library's base
class. For a model without packed layers the wrapper does nothing.

No library is imported for this. Each is met when the program has imported it, before or after us.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import nn

from .layers.packed import has_packed_layers
from .version import OLDEST_TRANSFORMERS_TO_SHARE, is_at_least


def _refuse_to_save(class_name: str, library: str, module: ModuleType) -> None:
    base = getattr(module, class_name)
    original = base.save_pretrained

    @wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, nn.Module) and has_packed_layers(self):
            raise RuntimeError(
                f"{library} cannot load torch_fakelowp's packed layers back. Use "
                "torch_fakelowp.save and load, or call save_pretrained on "
                "torch_fakelowp.to_float(model)"
            )
        return original(self, *args, **kwargs)

    base.save_pretrained = save_pretrained


def _plug_in(name: str, module: ModuleType, oldest: tuple[int, int] = (0, 0)) -> bool:
    """Returns whether the libraries are new enough for that module of ours."""
    library = sys.modules[module.__name__.partition(".")[0]]
    transformers = importlib.import_module("transformers")
    versions = (
        (library.__version__, oldest),
        (transformers.__version__, OLDEST_TRANSFORMERS_TO_SHARE),
    )
    return all(is_at_least(*pair) for pair in versions) and bool(
        importlib.import_module(name, __package__)
    )


def _meet_transformers(module: ModuleType) -> None:
    if not _plug_in(".hf", module):
        _refuse_to_save("PreTrainedModel", "transformers 4", module)


_PENDING: dict[str, Callable[[ModuleType], object]] = {
    "transformers.modeling_utils": _meet_transformers,
    "transformers.trainer": partial(_plug_in, ".hf.trainer"),
    "peft": partial(_plug_in, ".hf.adapters", oldest=(0, 19)),
    "sentence_transformers": partial(_plug_in, ".hf.sentence_models", oldest=(5, 4)),
    "diffusers.models.modeling_utils": partial(_refuse_to_save, "ModelMixin", "diffusers"),
    "huggingface_hub.hub_mixin": partial(_refuse_to_save, "ModelHubMixin", "huggingface_hub"),
}


class _AfterImport:
    """An import hook, which has the usual loader run a module and then meets that module."""

    def __init__(self, loader: Any = None) -> None:
        self._loader, self._searching = loader, set[str]()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _PENDING or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None:
            spec.loader = _AfterImport(spec.loader)
        return spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if meet := _PENDING.pop(module.__name__, None):
            meet(module)


def meet_libraries() -> None:
    sys.meta_path.insert(0, _AfterImport())
    for name in [name for name in _PENDING if sys.modules.get(name)]:
        _PENDING.pop(name)(sys.modules[name])
