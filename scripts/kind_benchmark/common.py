"""How each part measures, and writes its cells."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from benchmark.timing import Call, time_in_turns, use_threads
from model_benchmark.common import OURS, THREADS

Rows = Iterator[list[str]]  # the first is the header
Times = list[dict[str, float]]  # for each thread count


def time_on_each_count(calls: Mapping[str, Call], seconds: float) -> Times:
    times = []
    for threads in THREADS:
        use_threads(threads)
        times.append(time_in_turns(calls, seconds))
    return times


def milliseconds(times: Times) -> str:
    return " / ".join(f"{1e3 * each[OURS]:.1f}" for each in times)


def speed_over(peer: str, times: Times) -> str:
    return " / ".join(f"{each[peer] / each[OURS]:.2f}x" for each in times)


def error(actual: Any, expected: torch.Tensor) -> str:
    return f"{(torch.as_tensor(actual) - expected).norm() / expected.norm():.2%}"
