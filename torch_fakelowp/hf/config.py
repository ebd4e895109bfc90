"""The ``quantization_config`` entry of a folder's config.json."""

import json
from collections.abc import Mapping
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..conversion.finding import Survey
from ..conversion.roles import checked_roles, roles_of
from ..conversion.selection import Patterns
from ..exactness.mode import check_attention
from ..fusion.optimize import check_bits
from ..storage.manifest import LayerEntry

METHOD = "torch_fakelowp"
VERSION = 1
# transformers takes this entry of a config for the name of the weights' file, and refuses it by
# quoting it. No flag gets past that, and our plug-in removes the entry first.
GUARD = {
    "transformers_weights": "torch_fakelowp wrote this model; run `import torch_fakelowp.hf` first"
}


def our_entry(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The list of packed layers among a config's entries, if it has one."""
    entry = config.get("quantization_config")
    is_ours = isinstance(entry, dict) and entry.get("quant_method") == METHOD and "layers" in entry
    return entry if is_ours else None


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """``QuantizationConfig(bits=8)`` has ``from_pretrained`` optimize a float model as it loads.

    With ``bits=4`` the float model is loaded whole first, since calibration has to run it.

    ``exclude`` and ``attention`` are as for `optimize`. In a saved folder, this config says how
    each layer is packed.
    """

    def __init__(
        self,
        bits: int | None = None,
        exclude: Patterns = None,
        attention: str = "int",
        **stored: Any,
    ) -> None:
        self.quant_method = METHOD
        if "layers" in stored:
            self._read(stored)
            return
        if unknown := stored.keys() - {"quant_method"}:
            raise TypeError(
                f"QuantizationConfig takes bits, exclude and attention, and not {min(unknown)}"
            )
        self.bits = 8 if bits is None else bits
        self.exclude = exclude if exclude is None or isinstance(exclude, str) else list(exclude)
        self.attention = attention
        check_bits(self.bits)
        check_attention(attention)

    def _read(self, stored: dict[str, Any]) -> None:
        version = stored.get("version")
        if version != VERSION:
            raise ValueError(
                f"the folder has torch_fakelowp's format version {version!r}, but this build has "
                f"version {VERSION}; upgrade torch_fakelowp"
            )
        self.version = VERSION
        # Layers that are alike share one entry, which has their "names".
        self.layers: list[dict[str, Any]] = stored["layers"]
        self.reasons: dict[str, str] = stored.get("reasons", {})
        self.roles = checked_roles(stored.get("roles", {}))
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
        reasons = survey.recorded_reasons()
        dtype = str(survey.model.dtype).removeprefix("torch.")
        return cls(
            version=VERSION,
            layers=list(alike.values()),
            reasons=reasons,
            roles=roles_of(survey),
            model_dtype=dtype,
        )

    def entries(self) -> dict[str, LayerEntry]:
        entries: dict[str, LayerEntry] = {}
        for stored in self.layers:
            entry = LayerEntry.from_dict({k: v for k, v in stored.items() if k != "names"})
            entries |= dict.fromkeys(stored["names"], entry)
        return entries
