"""Lets hooks watch a model's layers, without touching the user's own model."""

from collections.abc import Container
from typing import Any

from torch import nn

from ..copying import copy_model
from ..finding import Survey
from ..planning import Plan
from ..swapping import carry_out
from .borrowing import borrow


def observable_copy(model: nn.Module, kinds: Container[str] = ("linear",)) -> nn.Module:
    """A copy in eval mode that borrows the weights, and calls every layer of these kinds."""
    survey = Survey(model, kinds)
    packed = [found.packed.packed for found in survey.layers if found.packed]
    copied = copy_model(survey, {id(w): borrow(w) for w in (*model.parameters(), *packed)})
    hosts = [h for h in survey.hosts if not (h.hidden_layers and h.obstacle())]
    return carry_out(Plan(survey, {}, {}, also_open=hosts), copied, {}).eval()


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a hook's layer was called with. A table of positions may take a size, or nothing."""
    return args[0] if args else next(iter(kwargs.values()), None)
