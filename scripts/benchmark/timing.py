"""Timing on a noisy machine."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key")
Call = Callable[[], object]
TURN_SECONDS = 0.002


def use_threads(threads: int) -> None:
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
        # A thread that has just woken shares its waker's core until the scheduler moves it.
        busy, end = torch.ones(1 << 17), time.perf_counter() + 0.03 * (threads > 1)
        while time.perf_counter() < end:
            busy.neg_()


def _turn(call: Call, warm: bool) -> float:
    """The median time of a call. Warming refills the caches and lets others' threads go idle."""
    medians = []
    for _ in range(1 + warm):
        times: list[float] = []
        end = time.perf_counter() + TURN_SECONDS
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        medians.append(statistics.median(times))
    return medians[-1]


def time_in_turns(
    calls: Mapping[Key, Call], seconds: float, threads_of: Callable[[Key], int] | None = None
) -> dict[Key, float]:
    """Each call's median turn, over at least three rounds and about ``seconds``."""
    turns: dict[Key, list[float]] = {name: [] for name in calls}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        # A new order each round, so that no call always follows the same neighbour.
        shuffled = random.sample(list(calls), len(calls))
        for name in sorted(shuffled, key=threads_of) if threads_of else shuffled:
            if threads_of:
                use_threads(threads_of(name))
            is_long = min(turns[name], default=0) > 10 * TURN_SECONDS
            turns[name].append(_turn(calls[name], warm=not is_long))
    return {name: statistics.median(times) for name, times in turns.items()}
