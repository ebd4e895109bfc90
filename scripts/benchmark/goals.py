"""A figure with the value that it should reach. Only the misses are listed, after the tables."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    what: str
    value: float
    least: float = 0
    most: float = math.inf


def list_misses(goals: Iterable[Goal]) -> str:
    lines = [
        f"- {goal.what} is {goal.value:.2f}, and should be "
        + (
            f"at least {goal.least:.2f}."
            if goal.value < goal.least
            else f"at most {goal.most:.2f}."
        )
        for goal in goals
        if not goal.least <= goal.value <= goal.most
    ]
    return "\n".join(["Targets that were missed:\n", *lines]) if lines else "Every target was met."
