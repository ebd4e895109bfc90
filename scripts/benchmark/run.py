"""Runs the whole benchmark and writes its results."""

import json
import random
import re
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

import torch_fakelowp as flp
from torch_fakelowp.native.processor import cpu_name

from . import checks, report, shapes
from .contestants import BASELINE, OURS, PEERS
from .experts import experts_against_dense
from .grid import Point, measure_weights
from .targets import AVX2_TARGETS, TARGETS, target_rows


def _target_tables(points: list[Point], is_held_back: bool) -> list[str]:
    """On a CPU that has no more than AVX2, one run serves both."""
    tables = {} if is_held_back else {"Every library at its best": TARGETS}
    tables |= {"All held to AVX2": AVX2_TARGETS} if flp.isa() == "avx2" else {}
    return [
        f"{title}:\n\n{report.markdown(target_rows(targets, points))}"
        for title, targets in tables.items()
    ]


@torch.no_grad()
def run_benchmark(avx2: bool, quick: bool, only: str, seed: int | None, output: Path) -> None:
    warnings.simplefilter("ignore")  # the peers are deprecated, and say so at length
    torch.manual_seed(0)
    output.mkdir(parents=True, exist_ok=True)
    seed = random.randrange(10**6) if seed is None else seed
    weights = [*shapes.GRID, *shapes.random_weights(seed), shapes.memory_weight()]
    is_held_back = avx2 and flp.available_isas()[-1] != "avx2"
    names = [name for name in OURS | PEERS if name == BASELINE or re.search(only, name)]
    names = [name for name in names if not (is_held_back and name.startswith("ORT"))]
    missing: dict[str, str] = {}
    points = measure_weights(shapes.QUICK if quick else weights, names, missing)
    on_grid = [point for point in points if point.source == "grid"]

    title = f"{cpu_name()}, {flp.isa()} kernels, torch {torch.__version__}"
    sections = [f"{title}, seed {seed}", *_target_tables(points, is_held_back)]
    sections += [report.batch_table(on_grid), report.peaks_line(on_grid)]
    rows = []
    if not quick and not only:
        torch.set_num_threads(1)
        rows = [
            *checks.overhead(),
            *checks.sizes([(weight.k, weight.n) for weight in shapes.GRID]),
            *checks.packing(),
            *checks.growth(),
            *experts_against_dense(),
            *checks.models(),
        ]
        sections.append(report.markdown([checks.HEADER, *rows]))
    sections += [f"Not measured: {name} ({reason})." for name, reason in missing.items()]

    text = "\n\n".join(sections) + "\n"
    (output / "results.md").write_text(text)
    data = {"machine": title, "points": [asdict(p) for p in points], "checks": rows}
    (output / "results.json").write_text(json.dumps(data, indent=1))
    report.plot(on_grid, title, output / "speed.png")
    print(text)
