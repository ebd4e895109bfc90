"""Language models, against llama.cpp's Q8_0 and Q4_0."""

import copy
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from benchmark.timing import use_threads
from evaluation import kl_divergence, prose_tokens
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig

import torch_fakelowp as flp

from .common import OURS, THREADS, Result, english_tokens, take_turns, timed
from .llama import LlamaCpp, write_gguf

LLAMA_CPP = "llama.cpp"
# By the bits of ours. We are timed against the first form.
FORMS = {8: ["Q8_0"], 4: ["Q4_0", "Q4_K_M"]}
PRETRAINED = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
MODELS = {8: [*PRETRAINED], 4: [*PRETRAINED, "Random 1B"]}
# Llama 3.2 1B's.
_1B_SHAPE: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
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


@dataclass
class Quality:
    model: str
    version: str
    nbytes: int
    kl: float
    seconds: float | None = None  # that optimizing took


def _evaluation_text(tokenizer: Any) -> Tensor:
    has_prose = "FAKELOWP_DATA_DIR" in os.environ
    return (
        prose_tokens(tokenizer, 512) if has_prose else english_tokens(tokenizer)[:1024].view(2, -1)
    )


def _gguf_file(model: Any, label: str, form: str, folder: Path) -> Path:
    if not (path := folder / f"{label}-{form}.gguf").exists():
        write_gguf(model, form, path)
    return path


def _pretrained(
    label: str, bits: int, folder: Path, qualities: list[Quality]
) -> tuple[Any, Tensor]:
    """Ours, and some text. The divergences also show that llama.cpp was given the same model."""
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED[label], dtype=torch.float32)
    tokenizer, start = AutoTokenizer.from_pretrained(PRETRAINED[label]), time.perf_counter()
    fast: Any = flp.optimize(model, bits=bits)
    seconds, text = time.perf_counter() - start, _evaluation_text(tokenizer)
    flp.save(fast, file := folder / "ours.safetensors")
    expected = model(text).logits
    kl = kl_divergence(expected, fast(text).logits)
    qualities.append(Quality(label, f"{OURS}, {bits} bits", file.stat().st_size, kl, seconds))
    for form in FORMS[bits]:
        llama = LlamaCpp(file := _gguf_file(model, label, form, folder), False)
        llama.use_threads(max(THREADS))
        kl = kl_divergence(expected, torch.stack([llama.all_logits(row) for row in text.tolist()]))
        qualities.append(Quality(label, f"{LLAMA_CPP} {form}", file.stat().st_size, kl))
        llama.close()
    return fast, english_tokens(tokenizer)


def _random(label: str, bits: int, folder: Path) -> tuple[Any, Tensor]:
    """Inside another module, it skips calibration, which speed does not need."""
    model = AutoModelForCausalLM.from_config(LlamaConfig(**_1B_SHAPE), dtype=torch.float32).eval()
    _gguf_file(model, label, FORMS[bits][0], folder)
    flp.optimize(nn.Sequential(model), bits=bits, inplace=True)
    return model, torch.randint(1000, 20000, (2048,))


def measure_decoder(
    label: str, bits: int, folder: Path, seconds: float, qualities: list[Quality]
) -> Iterator[Result]:
    use_threads(max(THREADS))
    fast, tokens = (
        _pretrained(label, bits, folder, qualities)
        if label in PRETRAINED
        else _random(label, bits, folder)
    )
    path = folder / f"{label}-{FORMS[bits][0]}.gguf"
    # llama.cpp is timed with both of its attention kernels, and the faster one counts.
    llamas = {"plain": LlamaCpp(path, False), "flash": LlamaCpp(path, True)}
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
            yield Result(label, work, threads, best, {})
    for llama in llamas.values():
        llama.close()
