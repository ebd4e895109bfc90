"""Turns a model into the fastest form that stays accurate."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..conversion.decision import act_on
from ..conversion.selection import Patterns
from .choices import decide


def check_bits(bits: object) -> None:
    if type(bits) is not int or bits != 8:
        raise ValueError(f"bits is {bits!r}, expected 8")


def optimize(
    model: nn.Module,
    *,
    bits: int = 8,
    calibration: Iterable[Any] | None = None,
    exclude: Patterns = None,
    inplace: bool = False,
) -> nn.Module:
    """Returns ``model`` with rotated int8 layers and tables, our attention, and fused blocks.

    The choices follow from the architecture, never from the CPU. `summary` shows each of them.

    Args:
        bits: of each weight.
        calibration: must be ``None``, since 8-bit weights need none.
        exclude: patterns of modules to leave as they are, as for `convert`.
        inplace: change ``model`` itself, freeing each float weight on the way. Otherwise the
            result shares no tensor with it.
    """
    check_bits(bits)
    if calibration is not None:
        raise ValueError("calibration was given, but 8-bit weights use none")
    return act_on("optimize", lambda: decide(model, exclude), inplace)
