"""Times a Hugging Face model in float32 and optimized."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..display.progress import announce
from ..display.tables import format_bytes, format_table, printable
from ..native.processor import machine_summary
from .checkpoint import Checkpoint
from .measures import best_times, relative_error, results_of, weight_bytes
from .samples import SENTENCES
from .subject import Inputs, Subject

ROUNDS = 5
NEW_TOKENS = 16


def _run_each(model: Any, inputs: list[Inputs]) -> None:
    for arguments in inputs:
        model(**arguments)


def _generate(model: Any, inputs: list[Inputs]) -> None:
    """With no token that ends a text, so that every version does the same work."""
    prompt = {name: value for name, value in inputs[0].items() if name != "decoder_input_ids"}
    model.generate(
        **prompt, max_new_tokens=NEW_TOKENS, do_sample=False, num_beams=1, eos_token_id=-1
    )


def _jobs(subject: Subject) -> dict[str, Callable[..., None]]:
    jobs: dict[str, Callable[..., None]] = {f"on {subject.describe(SENTENCES)}": _run_each}
    if subject.reads_text and subject.model.can_generate():
        jobs[f"generating {NEW_TOKENS} tokens"] = _generate
    return jobs


@torch.no_grad()
def run_bench(name: str, bits: int) -> None:
    announce(f"Loading {name}")
    subject = Subject(Checkpoint(name))
    inputs = subject.inputs(SENTENCES)
    expected = subject.float_results(inputs)
    announce(f"Optimizing to {bits} bits")
    fast = subject.optimize(bits)
    versions = {"float32": subject.model, f"optimized, {bits} bits": fast}
    rows = [["", *versions, "gain"]]
    announce("Timing")
    for label, job in _jobs(subject).items():
        calls = {version: partial(job, model, inputs) for version, model in versions.items()}
        slow, quick = best_times(calls, ROUNDS).values()
        times = [f"{seconds * 1e3:.1f} ms" for seconds in (slow, quick)]
        rows.append([f"time {label}", *times, f"{slow / quick:.2f}x"])
    large, small = map(weight_bytes, versions.values())
    rows.append(["weights", format_bytes(large), format_bytes(small), f"{large / small:.2f}x"])
    error = relative_error(results_of(fast, inputs), expected)
    rows.append(["error of the output", "", f"{error:.2%}", ""])
    print(f"Model: {printable(name)}\n{machine_summary()}\n\n{format_table(rows, '<>>>')}")
