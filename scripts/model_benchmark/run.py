"""Runs the whole-model benchmark, and checks its targets."""

import logging
import re
import warnings
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

import torch
import transformers
from benchmark.report import markdown

from torch_fakelowp import isa
from torch_fakelowp.native.processor import cpu_name

from . import decoders, encoders
from .common import OURS, THREADS, Result
from .decoders import LLAMA_CPP, PROMPT
from .encoders import OPENVINO, ORT


def _rows(results: list[Result], peers: list[str], error_format: str) -> list[list[str]]:
    """One for each piece of work, with a figure for each thread count in every cell."""
    rows = [["Model", "Work", "Ours, ms", *(f"Over {peer}" for peer in peers), "Errors"]]
    for first in range(0, len(results), len(THREADS)):
        alike = results[first : first + len(THREADS)]
        cells = [
            [f"{1e3 * result.seconds[OURS]:.1f}" for result in alike],
            *([f"{result.speed_over(peer):.2f}x" for result in alike] for peer in peers),
            [error_format.format(alike[0].errors[who]) for who in (OURS, *peers)],
        ]
        rows.append([alike[0].model, alike[0].work, *map(" / ".join, cells)])
    return rows


def _target(name: str, ratios: list[float], mean: float, worst: float = 0) -> list[str]:
    if not ratios:
        return []
    goal = f"{mean}x" + (f", none under {worst}x" if worst else "")
    is_met = geometric_mean(ratios) >= mean and min(ratios) >= worst
    return [
        name,
        goal,
        f"{geometric_mean(ratios):.2f}x",
        f"{min(ratios):.2f}x",
        "yes" if is_met else "**no**",
    ]


def _targets(encoded: list[Result], decoded: list[Result]) -> list[list[str]]:
    rows = [["Measure", "Target", "Mean", "Worst", "Met"]]
    for threads in THREADS:
        on = f", {threads} thread(s)"
        own = [result for result in encoded if result.threads == threads]
        speeds = [(r.work, r.speed_over(LLAMA_CPP)) for r in decoded if r.threads == threads]
        rows += [
            _target(f"Encoders over OpenVINO{on}", [r.speed_over(OPENVINO) for r in own], 1, 0.8),
            _target(f"Encoders over ORT{on}", [r.speed_over(ORT) for r in own], 1.3),
            _target(
                f"Generating over llama.cpp{on}", [s for work, s in speeds if work != PROMPT], 1
            ),
            _target(f"Prompts over llama.cpp{on}", [s for work, s in speeds if work == PROMPT], 4),
        ]
    ratios = [result.errors[OPENVINO] / result.errors[OURS] for result in encoded]
    return list(filter(None, [*rows, _target("OpenVINO's error over ours", ratios, 2, 2)]))


@torch.no_grad()
def run_benchmark(only: str, seconds: float, output: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    output.mkdir(parents=True, exist_ok=True)
    encoded, decoded = (
        [r for label in models if re.search(only, label) for r in measure(label, output, seconds)]
        for models, measure in (
            (encoders.MODELS, encoders.measure_encoder),
            (decoders.MODELS, decoders.measure_decoder),
        )
    )
    libraries = ("torch", "transformers", "openvino", "nncf", "onnxruntime", "llama-cpp-python")
    sections = [
        f"{cpu_name()}, {isa()} kernels; "
        + ", ".join(f"{name} {version(name)}" for name in libraries),
        markdown(_targets(encoded, decoded)),
        "Each speed is for one thread / two. Errors are ours / each peer's.",
        markdown(_rows(encoded, [OPENVINO, ORT], "{:.1%}")),
        markdown(_rows(decoded, [LLAMA_CPP], "KL {:.4f}")),
    ]
    (output / "results.md").write_text("\n\n".join(sections) + "\n")
    print(*sections, sep="\n\n")
