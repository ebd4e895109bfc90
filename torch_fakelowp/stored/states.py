"""Release 0.2's ``to_float`` gave a ``Conv1D`` a row for each output, and marked its state so."""

from typing import Any

from ..layers.packed import PackedModule

_ROW_FOR_EACH_OUTPUT = 1001
_load = PackedModule._load_from_state_dict


def _load_either_way(
    self: PackedModule, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    if self._layout == "transposed" and metadata.get("version") == _ROW_FOR_EACH_OUTPUT:
        state = state | {prefix + "weight": state[prefix + "weight"].t()}
    _load(self, state, prefix, metadata, *rest)


PackedModule._load_from_state_dict = _load_either_way  # type: ignore[method-assign, assignment]
