"""The inputs, the timing and the result type that the benchmarks of models share."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from benchmark.timing import use_threads
from sklearn.datasets import load_sample_images
from torch import Tensor

OURS = "optimize"
THREADS = (1, 2)
# Runs once, and returns the seconds that count.
Timed = Callable[[], float]


@dataclass
class Result:
    model: str
    work: str
    threads: int
    seconds: dict[str, float]
    errors: dict[str, float]

    def speed_over(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds[OURS]


def english_tokens(tokenizer: Any) -> Tensor:
    """From Python's own manual, which every machine has."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[:150_000]
    return tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids[0]


def photographs(batch: int) -> Tensor:
    """Crops of scikit-learn's two, with values from 0 to 1."""
    photos = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    corners = torch.randint(200, (batch, 2)).tolist()
    return torch.stack([photos[y % 2][:, y : y + 224, 2 * x : 2 * x + 224] for y, x in corners])


def timed(call: Callable[[], object]) -> Timed:
    def run() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return run


def take_turns(runs: Mapping[str, Timed], threads: int, seconds: float) -> dict[str, float]:
    """Each one's median turn, over at least five rounds in shuffled order."""
    use_threads(threads)
    turns: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds
    while len(turns[OURS]) < 5 or time.perf_counter() < end:
        for name in random.sample(list(runs), len(runs)):
            time.sleep(0.02)  # for the last contestant's threads to stop spinning
            times = [runs[name]()]
            while sum(times) < 0.1:
                times.append(runs[name]())
            turns[name].append(statistics.median(times[1:] or times))  # the first warms the caches
    return {name: statistics.median(times) for name, times in turns.items()}
