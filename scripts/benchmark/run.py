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
from .goals import Goal, list_misses
from .grid import measure_weights
from .targets import AVX2_TARGETS, TARGETS, comparison_rows, goals_of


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
    # On a CPU that has no more than AVX2, one run serves both.
    targets = TARGETS * (not is_held_back) + AVX2_TARGETS * (flp.isa() == "avx2")
    sections = [f"{title}, seed {seed}", report.markdown(comparison_rows(targets, points))]
    sections += [report.batch_table(on_grid), report.peaks_line(on_grid)]
    checked: list[Goal] = []
    if not quick and not only:
        torch.set_num_threads(1)
        checked = [
            *checks.overhead(),
            *checks.sizes([(weight.k, weight.n) for weight in shapes.GRID]),
            *checks.packing(),
            *checks.growth(),
            *experts_against_dense(),
            *checks.models(),
        ]
        rows = [[goal.what, f"{goal.value:.2f}"] for goal in checked]
        sections.append(report.markdown([["Measure", "Value"], *rows]))
    sections.append(list_misses([*goals_of(targets, points), *checked]))
    sections += [f"Not measured: {name} ({reason})." for name, reason in missing.items()]

    text = "\n\n".join(sections) + "\n"
    (output / "results.md").write_text(text)
    data: dict[str, object] = {"machine": title, "points": [asdict(p) for p in points]}
    data["checks"] = [[goal.what, goal.value] for goal in checked]
    (output / "results.json").write_text(json.dumps(data, indent=1))
    report.plot(on_grid, title, output / "speed.png")
    print(text)
