"""Release 0.2 wrote our own class's name into the config of sentence-transformers' ``Dense``."""

from typing import Any

from . import torch_stand_ins


def restore_activation(dense: Any, config: dict[str, Any]) -> None:
    """sentence-transformers does not trust that name, and has put ``nn.Tanh`` there."""
    module, _, name = str(config.get("activation_function")).rpartition(".")
    if module == "torch_fakelowp.fusion.exact" and name in ("ExactGELU", "ExactSiLU", "ExactTanh"):
        dense.activation_function = getattr(torch_stand_ins, name)()
