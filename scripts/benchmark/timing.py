"""Timing on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Key = TypeVar("Key")
Call = Callable[[], object]
TURN_SECONDS = 0.002


def _turn(call: Call, warm: bool) -> float:
    """The median time of a call. Warming refills the caches and lets others' threads go idle."""
    medians = []
    for _ in range(1 + warm):
        times, end = [], time.perf_counter() + TURN_SECONDS
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return medians[-1]


def time_in_turns(
    calls: Mapping[Key, Call], seconds: float, prepare: Callable[[Key], None] = lambda _: None
) -> dict[Key, float]:
    """Each call's median turn, over at least three rounds and about ``seconds``."""
    turns: dict[Key, list[float]] = {name: [] for name in calls}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        for name, call in calls.items():
            prepare(name)
            is_long = min(turns[name], default=0) > 10 * TURN_SECONDS
            turns[name].append(_turn(call, warm=not is_long))
    return {name: statistics.median(times) for name, times in turns.items()}
