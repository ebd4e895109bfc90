"""Runs the whole-model benchmark, and writes its results."""

import json
import logging
import re
import warnings
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from benchmark.goals import list_misses
from benchmark.report import markdown

from torch_fakelowp import isa
from torch_fakelowp.native.processor import cpu_name

from . import decoders, encoders, report
from .common import Result

_LIBRARIES = ("torch", "transformers", "openvino", "nncf", "onnxruntime", "llama-cpp-python")


@torch.no_grad()
def run_benchmark(only: str, seconds: float, output: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    output.mkdir(parents=True, exist_ok=True)
    encoded: list[Result] = []
    decoded: list[Result] = []
    entrants = {}
    for label in filter(re.compile(only).search, encoders.MODELS):
        encoded += encoders.measure_encoder(label, output, seconds)
    for label in filter(re.compile(only).search, decoders.MODELS):
        results, entrants[label] = decoders.measure_decoder(label, output, seconds)
        decoded += results
    (output / "results.json").write_text(json.dumps([asdict(r) for r in encoded + decoded]))

    goals = list(report.goals_of(encoded, decoded))
    tables = {
        "Milliseconds, on one thread / two": report.encoder_times(encoded),
        "Errors": report.encoder_errors(encoded),
        "Tokens a second, on one thread / two": report.decoder_speeds(decoded),
        "Sizes and errors": report.decoder_sizes(entrants),
        "In sum": [["Measure", "Value"], *([goal.what, f"{goal.value:.2f}"] for goal in goals)],
    }
    machine = f"{cpu_name()}, {isa()} kernels"
    sections = [
        f"{machine}; " + ", ".join(f"{name} {version(name)}" for name in _LIBRARIES),
        *(f"{title}:\n\n{markdown(list(rows))}" for title, rows in tables.items()),
        list_misses(goals),
    ]
    (output / "results.md").write_text("\n\n".join(sections) + "\n")
    print(*sections, sep="\n\n")
    report.plot(encoded, decoded, machine, output / "models.png")
