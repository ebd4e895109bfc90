"""The plug-in that ``from_pretrained`` calls."""

from functools import wraps
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from ..conversion.restoring import forget_folder
from ..layers.loading import aligned
from ..layers.weight.tensor import PackedWeight
from .config import GUARD, METHOD
from .converting import FloatFolder
from .loading import PackedFolder
from .memory import UnmappedReader

_load_weights = PreTrainedModel._load_pretrained_model


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """This is the last step before transformers looks for the weights' file."""
        if vars(config).items() >= GUARD.items():
            del config.transformers_weights
        for name in config.sub_configs:
            forget_folder(getattr(config, name, None))
        return config

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        files = [str(file) for file in options.get("checkpoint_files") or ()]
        self._folder = PackedFolder(files) if self.pre_quantized else FloatFolder()
        self._folder.prepare(model, self.quantization_config, dtype)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        return self._folder.weight_conversions(conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._folder.handles(param_name)

    def get_quantize_ops(self) -> Any:
        return self._folder

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves the model as `convert` or `optimize` would have, but for the folder's list."""
        self._folder.finish(model)
        # Float weights lie wherever the file has them, and ATen's last bits depend on addresses.
        for tensor in (*model.parameters(), *model.buffers()):
            if not isinstance(tensor, PackedWeight):
                tensor.data = aligned(tensor.data)
        for name in ("hf_quantizer", "_weight_conversions"):
            vars(model).pop(name, None)
        del model.config.quantization_config
        if self.pre_quantized:
            model.config.quantization_config = self.quantization_config.to_dict()


@wraps(_load_weights)
def load_weights(
    model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
) -> Any:
    """A float model's config calls no plug-in, and a flag would then let random weights in."""
    has_list = hasattr(getattr(model.config, "quantization_config", None), "layers")
    if not has_list and UnmappedReader(map(str, checkpoint_files or ())).has_packed_weights():
        raise ValueError(
            f"the weights of {model.name_or_path} are packed, but the config does not list any "
            "packed layer. Load them with the config that they were saved with"
        )
    return _load_weights(model, state_dict, checkpoint_files, *args, **kwargs)


PreTrainedModel._load_pretrained_model = staticmethod(load_weights)
