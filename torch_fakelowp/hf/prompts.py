"""Lets peft's prompt tuning find a packed table, which it looks for among the parameters."""

from functools import wraps
from typing import Any

from peft import PeftModel

from ..layers.embedding import PackedEmbedding

_setup = PeftModel._setup_prompt_encoder


@wraps(_setup)
def _setup_prompt_encoder(self: Any, *args: Any, **kwargs: Any) -> None:
    tables: list[Any] = [m for m in self.base_model.modules() if isinstance(m, PackedEmbedding)]
    for table in tables:
        table._parameters["weight"] = table.weight
    try:
        _setup(self, *args, **kwargs)
    finally:
        for table in tables:
            del table._parameters["weight"]


PeftModel._setup_prompt_encoder = _setup_prompt_encoder  # type: ignore[method-assign]
