"""Release 0.2 wrote our own class's name into the config of sentence-transformers' ``Dense``."""

from typing import Any

from ..fusion import exact


def restore_activation(dense: Any, config: dict[str, Any]) -> None:
    """sentence-transformers does not trust that name, and has put ``nn.Tanh`` there."""
    module, _, name = str(config.get("activation_function")).rpartition(".")
    if module == exact.__name__ and name in ("ExactGELU", "ExactSiLU", "ExactTanh"):
        dense.activation_function = getattr(exact, name)()
