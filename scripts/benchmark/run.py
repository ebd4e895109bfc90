"""Runs the whole benchmark and writes its results."""

import json
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

import torch_fakelowp as flp
from torch_fakelowp.native.processor import cpu_name

from . import checks, grid, report
from .targets import target_rows


@torch.no_grad()
def run_benchmark(quick: bool, only: str, output: Path) -> None:
    warnings.simplefilter("ignore")  # the peers are deprecated, and say so at length
    torch.manual_seed(0)
    output.mkdir(parents=True, exist_ok=True)
    missing: dict[str, str] = {}
    batches, weights = ([1, 16, 128], [(768, 3072)]) if quick else (grid.BATCHES, grid.WEIGHTS)
    points = grid.measure_grid(batches, weights, only, missing)
    ragged = (
        [] if quick else grid.measure_grid(grid.RAGGED_BATCHES, grid.RAGGED_WEIGHTS, only, missing)
    )

    title = f"{cpu_name()}, {flp.isa()} kernels, torch {torch.__version__}"
    sections = [title, report.markdown(target_rows(points, ragged)), report.batch_table(points)]
    sections.append(report.peaks_line(points))
    rows = []
    if not quick and not only:
        torch.set_num_threads(1)
        rows = [
            *checks.overhead(),
            *checks.sizes(weights),
            *checks.packing(),
            *checks.growth(),
            *checks.models(),
        ]
        sections.append(report.markdown([checks.HEADER, *rows]))
    sections += [f"Not measured: {name} ({reason})." for name, reason in missing.items()]

    text = "\n\n".join(sections) + "\n"
    (output / "results.md").write_text(text)
    data = {"machine": title, "points": [asdict(p) for p in points + ragged], "checks": rows}
    (output / "results.json").write_text(json.dumps(data, indent=1))
    report.plot(points, title, output / "speed.png")
    print(text)
