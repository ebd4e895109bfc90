"""Measures integer attention against float32: the operator, a long context, and the error.

The error is measured only with FAKELOWP_DATA_DIR.
"""

import os
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from accuracy import BERT, ENCODER, LANGUAGE_MODELS
from evaluation import kl_divergence, prose_tokens
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import torch_fakelowp as flp

from ..installing import install_peers
from ..parts import Options
from ..results import Goal, Results, cell
from ..timing import THREADS, time_in_long_turns, time_on_each_count, use_threads
from .common import english_tokens

ops = torch.ops.fakelowp
SMOL, PYTHIA = LANGUAGE_MODELS["SmolLM2-135M"], LANGUAGE_MODELS["Pythia-70M"]
KINDS = ("int", "float32")
PROMPT, STEPS = 2500, 32


def operator() -> Iterator[Goal]:
    """The heads lie as a linear layer gives them. The portable set gets only the short ones."""
    for isa, tokens, size in product(flp.available_isas(), (16, 512, 2048), (64, 128)):
        if isa == "portable" and tokens > 16:
            continue
        ops._use_isa(isa)
        heads = torch.randn(3, 1, tokens, 768 // size, size).transpose(2, 3)
        calls = {
            "int": partial(ops.integer_attention, *heads),
            "float32": partial(ops.attention, *heads),
        }
        has_vnni = isa in ("avx_vnni", "avx512", "amx")
        for threads, times in zip(THREADS, time_on_each_count(calls, seconds=1), strict=True):
            speed, least = times["float32"] / times["int"], 1.6 if has_vnni and tokens > 16 else 1
            yield cell(
                "attention",
                f"{isa}, {tokens} tokens",
                f"Heads of {size}",
                speed,
                threads,
                least=least,
            )


def long_context(output: Path) -> Iterator[Goal]:
    """llama.cpp is timed with both of its attention kernels, and the faster one counts."""
    install_peers()
    from .decoders import prepare_work
    from .llama import LlamaCpp, write_gguf

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokens = english_tokens(AutoTokenizer.from_pretrained(SMOL))
    file = output / "SmolLM2-135M-Q8_0.gguf"
    write_gguf(model, "Q8_0", file)
    llamas = {f"llama.cpp {flash}": LlamaCpp(file, flash, PROMPT + 256) for flash in (False, True)}
    ours: dict[str, Any] = {kind: flp.optimize(model, attention=kind) for kind in KINDS}
    for fast, _ in product(ours.values(), range(5)):  # which makes their programs
        prepare_work(fast, tokens[:16], 0, 4)()
    works = {
        "Reading the prompt": (0, PROMPT, 1, 5),
        "Generating after it": (PROMPT, 1, STEPS, 1.5),
    }
    for work, (cached, read, count, target) in works.items():
        use_threads(max(THREADS))
        runs = {
            name: prepare_work(each, tokens[: cached + read], cached, count)
            for name, each in (ours | llamas).items()
        }
        for threads in THREADS:
            for llama in llamas.values():
                llama.use_threads(threads)
            times = time_in_long_turns(runs, threads, seconds=10, rounds=3)
            theirs = min(map(times.__getitem__, llamas))
            figure = partial(cell, "long-context", work, threads=threads)
            yield figure("Tokens a second", max(read, count) / times["int"], form="{:.0f}")
            yield figure("Over float32 attention", times["float32"] / times["int"])
            yield figure("Over Q8_0", theirs / times["int"], least=target)


def error() -> Iterator[Goal]:
    """Decoders read 2,048 tokens of prose at once. Encoders read 14 windows of 512, since any
    rounding can move BERT's error on a single one by half."""
    use_threads(max(THREADS))
    for name in (SMOL, PYTHIA, ENCODER, BERT):
        is_decoder, label = name in (SMOL, PYTHIA), name.partition("/")[2]
        kind = AutoModelForCausalLM if is_decoder else AutoModel
        model = kind.from_pretrained(name, dtype=torch.float32)
        context, windows = (2048, 1) if is_decoder else (512, 14)
        tokens = prose_tokens(AutoTokenizer.from_pretrained(name), context, context * windows)
        expected, errors = model(tokens)[0], {}
        for attention in KINDS:
            y = flp.optimize(model, attention=attention)(tokens)[0]
            relative = float((y - expected).norm() / expected.norm())
            errors[attention] = 1e3 * kl_divergence(expected, y) if is_decoder else 100 * relative
        measure = "KL x 1,000" if is_decoder else "error in %"
        yield Goal(f"{label}: {measure}", errors["int"], most=5 if name == SMOL else torch.inf)
        ratio = errors["int"] / errors["float32"]
        yield Goal(
            f"{label}: that over float32 attention's",
            ratio,
            most=torch.inf if name == SMOL else 1.1,
        )


def attention(options: Options) -> Results:
    yield from long_context(options.output)
    if "FAKELOWP_DATA_DIR" in os.environ:
        yield from error()
    yield from operator()  # last, since it changes the kernel set
