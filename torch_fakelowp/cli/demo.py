"""Runs one model in float32, optimized, and with each kind of layer, and compares them."""

import copy
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..conversion.convert import convert
from ..conversion.summary import summary
from ..display.tables import format_bytes, format_table, printable
from ..fusion.optimize import optimize
from ..native.processor import machine_summary
from ..schemes import Fp16Config, SparseConfig
from ..training.pruning import prune
from .pretrained import embed, load_text_model, tokenize

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# A small sentence encoder stays useful only up to about here.
SPARSITY = 0.3
ROUNDS = 7
SENTENCES = [
    "The night train to Vienna was late again, so we played cards on the platform.",
    "Add the flour slowly, and keep stirring until the sauce begins to thicken.",
    "The committee will publish its report on river pollution early next spring.",
    "My laptop restarts whenever I plug in the second monitor at the office.",
    "She scored twice in the last ten minutes and the crowd went wild.",
    "Interest rates stayed where they were, which surprised nobody in the market.",
    "A small telescope is enough to see the four largest moons of Jupiter.",
    "The film is too long, but its final scene is worth the wait.",
]


@dataclass(frozen=True)
class Subject:
    label: str
    model: nn.Module
    run: Callable[[nn.Module], Tensor]
    calibration: list[Any]


def _calibration_texts() -> list[list[str]]:
    """Batches of sentences, none of which is scored."""
    lines = resources.files(__package__).joinpath("calibration.txt").read_text().splitlines()
    return [lines[start : start + 32] for start in range(0, len(lines), 32)]


def _pretrained(name: str) -> Subject:
    model, tokenizer = load_text_model(name)
    inputs = tokenize(model, tokenizer, SENTENCES)
    calibration = [tokenize(model, tokenizer, texts) for texts in _calibration_texts()]
    label = f"{name}, on {len(SENTENCES)} sentences ({inputs['input_ids'].numel()} tokens)"
    return Subject(label, model, lambda version: embed(version, inputs), calibration)


def _built_in() -> Subject:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)).eval()
    x = torch.randn(128, 384)
    return Subject(
        "a built-in MLP with random weights, on random input",
        model,
        lambda m: m(x),
        [torch.randn(2048, 384)],
    )


def _load_subject(name: str | None) -> Subject:
    try:
        return _pretrained(name or DEFAULT_MODEL)
    except (ImportError, OSError) as error:
        if name not in (None, DEFAULT_MODEL):
            raise  # a stand-in would not answer a question about this model
        print(f"Cannot load {DEFAULT_MODEL}: {str(error).splitlines()[0]}")
        print("Running a small built-in model instead.\n")
        return _built_in()


def _best_times(subject: Subject, versions: dict[str, nn.Module]) -> dict[str, float]:
    """The versions take turns, so that a noisy moment hits them alike."""
    best = dict.fromkeys(versions, float("inf"))
    for _ in range(ROUNDS):
        for name, version in versions.items():
            start = time.perf_counter()
            subject.run(version)
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def _weight_bytes(model: nn.Module) -> int:
    found = summary(model)
    return found.nbytes + sum(weight.nbytes for weight in found.other_weights)


@torch.no_grad()
def run_demo(model_name: str | None = None) -> None:
    subject = _load_subject(model_name)
    pruned = copy.deepcopy(subject.model)
    prune(pruned, SPARSITY, calibration=subject.calibration)
    with warnings.catch_warnings():
        # The table and the lines below it say both.
        warnings.filterwarnings("ignore", ".*(mostly dense|weight bytes in float)")
        versions = {
            "float32": subject.model,
            "optimized": optimize(subject.model),
            "int8 layers alone": convert(subject.model),
            "fp16 sums (emulated)": convert(subject.model, Fp16Config()),
            f"sparse int8, {SPARSITY:.0%} pruned": convert(pruned, SparseConfig()),
        }
    expected = subject.run(subject.model)
    times = _best_times(subject, versions)
    rows = [["version", "time", "speed-up", "weights", "cosine to float32"]]
    for name, version in versions.items():
        cosine = F.cosine_similarity(subject.run(version), expected, dim=-1).mean()
        speed = [f"{times[name] * 1e3:.1f} ms", f"{times['float32'] / times[name]:.2f}x"]
        rows.append([name, *speed, format_bytes(_weight_bytes(version)), f"{cosine:.5f}"])
    print(
        f"Model: {printable(subject.label)}\n{machine_summary()}\n\n{format_table(rows, '<>>>>')}"
    )
    print("\nThe optimized model comes from flp.optimize(model), and the rest from flp.convert.")
    print("Sparse layers beat int8 from about 50% zeros, which few models take without tuning.")
