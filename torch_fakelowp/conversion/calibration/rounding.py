"""Packs the weights whose scheme can round better if it knows their inputs."""

import torch
from torch import nn

from ...display.tables import printable
from ..decision import Decision
from ..finding import FoundLayer
from ..swapping import build_layer, pack_group, replace_module
from .batches import Batch
from .statistics import statistics_by_stage


def layers_to_calibrate(decision: Decision) -> list[FoundLayer]:
    """A table is left out, with any head that shares it: its rows are also read one by one."""
    swaps = decision.swaps
    tables = {swap.weight_key for found, swap in swaps.items() if found.kind.name == "embedding"}
    return [
        f
        for f, swap in swaps.items()
        if swap.config.uses_calibration and swap.weight_key not in tables
    ]


def check_calibration_is_used(decision: Decision) -> None:
    if not layers_to_calibrate(decision):
        raise ValueError("calibration was given, but only int4 layers other than tables use it")


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def round_with_calibration(
    decision: Decision, observed: nn.Module, batches: list[Batch]
) -> str | None:
    """Adds to ``decision.packed``, and returns what is worth a warning.

    ``observed`` is a private copy of the model. It gets each rounded layer, so that the later ones
    meet the inputs that they will really have.
    """
    by_name = {found.name: (found.layer, swap) for found, swap in decision.swaps.items()}
    packed, unseen = decision.packed, []
    stages = statistics_by_stage(observed, layers_to_calibrate(decision), batches, "Calibrating")
    for layers, statistics in stages:
        for found in layers:
            swap = decision.swaps[found]
            if found.name not in statistics:
                unseen.append(found.name)
                continue
            if swap.weight_key not in packed:
                group = [by_name[name] for name in swap.group or [found.name]]
                pack_group(group, packed, statistics[found.name].trusted_moments())
            replace_module(observed, swap.names, build_layer(found.layer, swap, packed), False)
    if not unseen:
        return None
    return (
        f"rounded {len(unseen)} layer(s) without calibration, which gave them no input, or only "
        f"zeros; the first is {printable(unseen[0]) or 'the model'}"
    )
