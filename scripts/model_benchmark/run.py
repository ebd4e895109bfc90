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
from .decoders import FORMS, LLAMA_CPP, PROMPT, Quality
from .encoders import OPENVINO, ORT

_PROMPT_TARGETS = {8: 4, 4: 2.5}


def _rows(results: list[Result], peers: list[str]) -> list[list[str]]:
    """One for each piece of work, with a figure for each thread count in every cell."""
    has_errors = any(result.errors for result in results)
    rows = [
        ["Model", "Work", "Ours, ms", *(f"Over {peer}" for peer in peers), *["Errors"] * has_errors]
    ]
    for first in range(0, len(results), len(THREADS)):
        alike = results[first : first + len(THREADS)]
        cells = [
            [f"{1e3 * result.seconds[OURS]:.1f}" for result in alike],
            *([f"{result.speed_over(peer):.2f}x" for result in alike] for peer in peers),
            *[[f"{error:.1%}" for error in alike[0].errors.values()]] * has_errors,
        ]
        rows.append([alike[0].model, alike[0].work, *map(" / ".join, cells)])
    return rows


def _quality_rows(qualities: list[Quality]) -> list[list[str]]:
    rows = [["Model", "Version", "File, MB", "KL", "Seconds to optimize"]]
    for each in sorted(qualities, key=lambda each: each.model):
        seconds = "" if each.seconds is None else f"{each.seconds:.0f}"
        rows.append(
            [each.model, each.version, f"{each.nbytes / 1e6:.1f}", f"{each.kl:.4f}", seconds]
        )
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


def _targets(encoded: list[Result], decoded: dict[int, list[Result]]) -> list[list[str]]:
    rows = [["Measure", "Target", "Mean", "Worst", "Met"]]
    for threads in THREADS:
        on = f", {threads} thread(s)"
        own = [result for result in encoded if result.threads == threads]
        rows += [
            _target(f"Encoders over OpenVINO{on}", [r.speed_over(OPENVINO) for r in own], 1, 0.8),
            _target(f"Encoders over ORT{on}", [r.speed_over(ORT) for r in own], 1.3),
        ]
        for bits, results in decoded.items():
            speeds = [(r.work, r.speed_over(LLAMA_CPP)) for r in results if r.threads == threads]
            generating = [speed for work, speed in speeds if work != PROMPT]
            reading = [speed for work, speed in speeds if work == PROMPT]
            rows += [
                _target(f"Generating over {FORMS[bits][0]}{on}", generating, 1),
                _target(f"Prompts over {FORMS[bits][0]}{on}", reading, _PROMPT_TARGETS[bits]),
            ]
    ratios = [result.errors[OPENVINO] / result.errors[OURS] for result in encoded]
    return list(filter(None, [*rows, _target("OpenVINO's error over ours", ratios, 2, 2)]))


@torch.no_grad()
def run_benchmark(only: str, seconds: float, output: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    output.mkdir(parents=True, exist_ok=True)
    encoded: list[Result] = []
    decoded: dict[int, list[Result]] = {bits: [] for bits in FORMS}
    qualities: list[Quality] = []
    for label in filter(re.compile(only).search, encoders.MODELS):
        encoded += encoders.measure_encoder(label, output, seconds)
    for bits, labels in decoders.MODELS.items():
        for label in (label for label in labels if re.search(only, f"{label} {bits} bits")):
            decoded[bits] += decoders.measure_decoder(label, bits, output, seconds, qualities)
    libraries = ("torch", "transformers", "openvino", "nncf", "onnxruntime", "llama-cpp-python")
    sections = [
        f"{cpu_name()}, {isa()} kernels; "
        + ", ".join(f"{name} {version(name)}" for name in libraries),
        markdown(_targets(encoded, decoded)),
        "Each speed is for one thread / two. Errors are ours / each peer's.",
        markdown(_rows(encoded, [OPENVINO, ORT])),
        *(
            f"{bits} bits, against {FORMS[bits][0]}:\n\n{markdown(_rows(results, [LLAMA_CPP]))}"
            for bits, results in decoded.items()
        ),
        markdown(_quality_rows(qualities)),
    ]
    (output / "results.md").write_text("\n\n".join(sections) + "\n")
    print(*sections, sep="\n\n")
