"""The plug-in that ``from_pretrained`` calls."""

from typing import Any

from transformers.quantizers import HfQuantizer, register_quantizer

from ..layers.loading import aligned
from .config import METHOD
from .converting import FloatFolder
from .loading import PackedFolder


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        self._files = [str(file) for file in options.get("checkpoint_files") or ()]
        self._folder = PackedFolder() if self.pre_quantized else FloatFolder()
        self._folder.prepare(model, self.quantization_config, dtype)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        return self._folder.weight_conversions(conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._folder.handles(param_name)

    def get_quantize_ops(self) -> Any:
        return self._folder

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves the model as `convert` or `optimize` would have, with no mark of this plug-in."""
        self._folder.finish(model, self._files)
        # Float weights lie wherever the file has them, and ATen's last bits depend on addresses.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = aligned(tensor.data)
        for owner, name in (
            (model, "hf_quantizer"),
            (model, "_weight_conversions"),
            (model.config, "quantization_config"),
        ):
            vars(owner).pop(name, None)
