"""Language models, against llama.cpp's Q8_0."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from evaluation import kl_divergence
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import torch_fakelowp as flp

from .common import OURS, THREADS, Result, english_tokens, take_turns, timed
from .llama import LlamaCpp, write_gguf

LLAMA_CPP = "llama.cpp"
MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
PROMPT = "prompt of 256"
# Each piece of work: the tokens in the cache, those that are read at once, and those generated.
WORK = {
    "32 tokens after 16": (16, 1, 32),
    "32 tokens after 1,000": (1000, 1, 32),
    PROMPT: (0, 256, 1),
}


def _time_ours(model: Any, cache: Any, prompt: Tensor, count: int) -> float:
    """The whole of ``generate``, its setting up included."""
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    generate = partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)
    return timed(partial(generate, cache=copy.deepcopy(cache)))()


def _time_llama(llama: LlamaCpp, cached: int, prompt: list[int], count: int) -> float:
    llama.keep_first(cached)
    return timed(partial(llama.generate, prompt, count))()


def _divergences(model: Any, fast: Any, llama: LlamaCpp, tokens: Tensor) -> dict[str, float]:
    """They also show that llama.cpp was given the same model."""
    llama.keep_first(0)
    theirs = torch.stack([llama.read([token]).clone() for token in tokens.tolist()])
    expected, ours = (each(tokens[None]).logits for each in (model, fast))
    return {OURS: kl_divergence(expected, ours), LLAMA_CPP: kl_divergence(expected, theirs)}


def measure_decoder(label: str, folder: Path, seconds: float) -> Iterator[Result]:
    model = AutoModelForCausalLM.from_pretrained(MODELS[label], dtype=torch.float32)
    tokens = english_tokens(AutoTokenizer.from_pretrained(MODELS[label]))
    if not (path := folder / f"{label}-q8_0.gguf").exists():
        write_gguf(model, path)
    fast: Any = flp.optimize(model)
    # llama.cpp is timed with both of its attention kernels, and the faster one counts.
    llamas = {"plain": LlamaCpp(path, False), "flash": LlamaCpp(path, True)}
    llamas["plain"].use_threads(1)
    errors = _divergences(model, fast, llamas["plain"], tokens[:128])
    for work, (cached, read, count) in WORK.items():
        cache = DynamicCache(config=fast.config)
        for llama in llamas.values():
            llama.use_threads(max(THREADS))
            llama.keep_first(0)
        if cached:
            fast(tokens[None, :cached], cache=cache, logits_to_keep=1)
            for llama in llamas.values():
                llama.read(tokens[:cached].tolist())
        prompt = tokens[: cached + read]
        runs = {OURS: partial(_time_ours, fast, cache, prompt[None], count)}
        for name, llama in llamas.items():
            runs[name] = partial(_time_llama, llama, cached, prompt[cached:].tolist(), count)
        for threads in THREADS:
            for llama in llamas.values():
                llama.use_threads(threads)
            times = take_turns(runs, threads, seconds)
            best = {OURS: times.pop(OURS), LLAMA_CPP: min(times.values())}
            yield Result(label, work, threads, best, errors)
    for llama in llamas.values():
        llama.close()
