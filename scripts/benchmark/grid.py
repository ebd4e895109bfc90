"""Times every contestant on each shape."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn
from tqdm import tqdm

from torch_fakelowp.layers.linear import PackedLinear

from .contestants import BASELINE, OURS, PEERS, Layer, trained_like
from .limits import Limits
from .timing import Call, time_in_turns, use_threads

THREADS = (1, 2)
BATCHES = [1, 4, 16, 64, 128, 512]
WEIGHTS = [(384, 1536), (768, 768), (768, 3072), (3072, 768), (4096, 4096)]
RAGGED_BATCHES = [3, 37, 201]
RAGGED_WEIGHTS = [(500, 1001), (1531, 333)]


@dataclass
class Point:
    m: int
    k: int
    n: int
    threads: int
    seconds: dict[str, float]
    limits: dict[str, float] = field(default_factory=dict)  # least possible times, on one thread
    peaks: dict[str, float] = field(default_factory=dict)  # products a second


Built = dict[str, tuple[nn.Linear, Callable[[int], Layer]]]


def _build(dense: nn.Linear, only: str, missing: dict[str, str], earlier: Built) -> Built:
    """A peer may fix its thread count as it is built; ours are reused from ``earlier``."""
    built = {name: earlier[name] for name in earlier if name in OURS}
    for name, contestant in (OURS | PEERS).items():
        if name in built or (name != BASELINE and not re.search(only, name)):
            continue
        layer = contestant.float_layer(dense)
        try:
            built[name] = layer, contestant.build(layer)
        except (ImportError, AttributeError, RuntimeError) as error:
            if name in OURS:
                raise
            missing[name] = str(error).splitlines()[0]
    return built


def _checked_layers(x: torch.Tensor, built: Built) -> dict[str, Layer]:
    layers = {name: for_batch(len(x)) for name, (_, for_batch) in built.items()}
    expected = {plain: plain(x) for plain in {plain for plain, _ in built.values()}}
    for name, layer in layers.items():
        truth = expected[built[name][0]]
        error = (layer(x) - truth).norm() / truth.norm()
        if not error <= (OURS | PEERS)[name].tolerance:
            raise RuntimeError(f"{name} is wrong for x of {x.shape}: relative error {error:.3g}")
    return layers


def _measure(m: int, k: int, n: int, built: dict[int, Built], limits: Limits | None) -> list[Point]:
    """Both thread counts take turns too, so that their ratio means something."""
    x = torch.randn(m, k)
    calls: dict[tuple[int, str], Call] = {}
    for threads in THREADS:
        use_threads(threads)
        layers = _checked_layers(x, built[threads])
        calls |= {(threads, name): partial(layer, x) for name, layer in layers.items()}
        if limits:
            calls |= {(threads, name): call for name, call in limits.peaks(threads).items()}
    ours = {name: layer for name, layer in layers.items() if isinstance(layer, PackedLinear)}
    if limits:
        calls |= {(1, f"read {name}"): limits.reading(ours[name].packed) for name in ours}
    seconds = time_in_turns(calls, 1.2, threads_of=lambda key: key[0])

    points = [Point(m, k, n, t, {name: seconds[t, name] for name in layers}) for t in THREADS]
    if limits:
        for point in points:
            products = limits.products.items()
            point.peaks = {
                name: point.threads * count / seconds[point.threads, name]
                for name, count in products
            }
        for name, layer in ours.items():
            is_integer = layer.config.scheme in ("int8", "sparse")
            peak = points[0].peaks["int8 peak" if is_integer else "float peak"]
            multiplying = m * k * n * (1 - OURS[name].sparsity) / peak
            points[0].limits[name] = max(multiplying, seconds[1, f"read {name}"])
    return points


def measure_grid(
    batches: list[int], weights: list[tuple[int, int]], only: str, missing: dict[str, str]
) -> list[Point]:
    """Peers that cannot be built here are added to ``missing``, with the reason."""
    limits, points = Limits() if Limits.available() else None, []
    with tqdm(desc="Shapes", total=len(weights) * len(batches), leave=False) as bar:
        for k, n in weights:
            dense = trained_like(k, n)
            built: dict[int, Built] = {}
            for threads in THREADS:
                use_threads(threads)
                built[threads] = _build(dense, only, missing, built.get(1, {}))
            for m in batches:
                points += _measure(m, k, n, built, limits)
                bar.update()
    return points
