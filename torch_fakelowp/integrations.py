"""Teaches other libraries to save packed layers, or stops them from losing the weights.

Their ``save_pretrained`` writes whatever the state dict holds, and their loaders skip the keys that
they do not know. The folder would then load with random weights and no error. A packed layer can
sit anywhere in such a model, put there by hand, so the method is wrapped on the library's base
class. For a model without packed layers the wrapper does nothing.

No library is imported for this. Each is wrapped when a packed layer is made or placed, if the
program has imported that library by then.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .layers.packed import NEW_LAYER_HOOKS, PackedModule
from .version import OLDEST_TRANSFORMERS_TO_SHARE, is_at_least


def _refuse_to_save(module_name: str, class_name: str, library: str) -> None:
    base = getattr(sys.modules[module_name], class_name)
    original = base.save_pretrained

    @wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, nn.Module) and any(isinstance(m, PackedModule) for m in self.modules()):
            raise RuntimeError(
                f"{library} cannot load torch_fakelowp's packed layers back. Use "
                "torch_fakelowp.save and load, or call save_pretrained on "
                "torch_fakelowp.to_float(model)"
            )
        return original(self, *args, **kwargs)

    base.save_pretrained = save_pretrained


def _register_with_transformers() -> None:
    version = sys.modules["transformers"].__version__
    if is_at_least(version, OLDEST_TRANSFORMERS_TO_SHARE):
        importlib.import_module(".hf", __package__)
    else:
        _refuse_to_save("transformers.modeling_utils", "PreTrainedModel", f"transformers {version}")


def _plug_in(module_name: str, ours: str) -> tuple[str, Callable[[], object]]:
    return module_name, partial(importlib.import_module, ours, __package__)


def _refusal(module_name: str, class_name: str) -> tuple[str, Callable[[], None]]:
    return module_name, partial(
        _refuse_to_save, module_name, class_name, module_name.partition(".")[0]
    )


# By the module whose import shows that the library is in use.
_PENDING: dict[str, Callable[[], object]] = dict(
    [
        ("transformers.modeling_utils", _register_with_transformers),
        _plug_in("sentence_transformers.base.modules.module", ".hf.sentence_modules"),
        _plug_in("peft.utils.other", ".hf.trained_modules"),
        _plug_in("peft.peft_model", ".hf.prompts"),
        _refusal("diffusers.models.modeling_utils", "ModelMixin"),
        _refusal("huggingface_hub.hub_mixin", "ModelHubMixin"),
    ]
)


def _meet_imported_libraries() -> None:
    for module_name in [name for name in _PENDING if name in sys.modules]:
        if register := _PENDING.pop(module_name, None):
            register()


def _on_placing(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    # These two may have been imported after the last packed layer was made, or before the first.
    is_building = type(parent).__module__.startswith(("peft.", "sentence_transformers."))
    if is_building or isinstance(child, PackedModule):
        _meet_imported_libraries()


NEW_LAYER_HOOKS.append(_meet_imported_libraries)
register_module_module_registration_hook(_on_placing)
