"""The ``quantization_config`` entry of a folder's config.json."""

import json
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..conversion.finding import Survey
from ..storage.manifest import LayerEntry

METHOD = "torch_fakelowp"
VERSION = 1


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Says which layers of a saved model are packed, and how. ``save_pretrained`` writes it."""

    def __init__(self, **stored: Any) -> None:
        version = stored.get("version")
        if "layers" not in stored:
            raise ValueError(
                "this QuantizationConfig lists no layers. To convert a float model, load it and "
                "call torch_fakelowp.convert"
            )
        if version != VERSION:
            raise ValueError(
                f"the folder has torch_fakelowp's format version {version!r}, but this build has "
                f"version {VERSION}; upgrade torch_fakelowp"
            )
        self.quant_method, self.version = METHOD, VERSION
        # Layers that are alike share one entry, which has their "names".
        self.layers: list[dict[str, Any]] = stored["layers"]
        self.reasons: dict[str, str] = stored.get("reasons", {})
        self.model_dtype: str | None = stored.get("model_dtype")

    @classmethod
    def of(cls, survey: Survey) -> "QuantizationConfig":
        alike: dict[str, dict[str, Any]] = {}
        for found in survey.layers:
            if found.packed:
                entry = LayerEntry.of(found.packed).to_dict()
                alike.setdefault(json.dumps(entry), entry | {"names": []})["names"].append(
                    found.name
                )
        reasons = {f.name: f.recorded_reason for f in survey.layers if f.recorded_reason}
        dtype = str(survey.model.dtype).removeprefix("torch.")
        return cls(version=VERSION, layers=list(alike.values()), reasons=reasons, model_dtype=dtype)

    def entries(self) -> dict[str, LayerEntry]:
        entries: dict[str, LayerEntry] = {}
        for stored in self.layers:
            entry = LayerEntry.from_dict({k: v for k, v in stored.items() if k != "names"})
            entries |= dict.fromkeys(stored["names"], entry)
        return entries
