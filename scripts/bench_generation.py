"""Times `generate` against llama.cpp and CTranslate2, which it installs, and measures guessing.

Each time is that of a whole call, with its prompt or its encoder. Only "guessing" makes guesses.
Run it with nothing else going on.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from benchmark.goals import Goal, list_misses
from benchmark.report import markdown
from benchmark.timing import THREADS, time_in_long_turns, timed, use_threads
from model_benchmark.installing import install_missing, install_peers

import torch_fakelowp as flp
from torch_fakelowp.native.processor import cpu_name

FOLDER = Path("build/bench_models")
DECODERS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
FORMS = {8: "Q8_0", 4: "Q4_0"}
T5, WHISPER = "google/flan-t5-small", "openai/whisper-tiny"
PROMPT, STEPS, BEAMS = 16, 64, 5
SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
PASSAGE = (
    "The harbour lies at the mouth of a slow river, where the fishing boats come in before dawn. "
    "Its wall was built of granite in the year after the great storm, and has been mended twice. "
    "On market days the quay fills with carts, and the smell of tar mixes with that of bread. "
    "Children run between the stalls while their parents argue over the price of herring, and by "
    "noon the gulls have taken whatever was dropped. In winter the whole town sleeps early."
)
QUOTING = f"Repeat this text word for word.\n\n{PASSAGE}"
PROSE = ["Write a story about a lighthouse keeper.", "Why is the sky blue? Explain it at length."]

Calls = Mapping[str, Callable[[], Any]]


def _exactly(count: int) -> dict[str, Any]:
    return {"min_new_tokens": count, "max_new_tokens": count}


@cache
def _optimized(name: str, bits: int) -> Any:
    """Calibrating takes minutes, so the result is kept."""
    folder = FOLDER / f"{name.partition('/')[2]}-{bits}-bits"
    if not folder.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        fast: Any = flp.optimize(model, bits=bits)
        fast.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _llamas(name: str, form: str, sequences: int = 1) -> list[Any]:
    """With each of its two attention kernels. The faster one counts."""
    from model_benchmark.llama import LlamaCpp, write_gguf

    file = FOLDER / f"{name.partition('/')[2].removesuffix('-Instruct')}-{form}.gguf"
    if not file.exists():
        write_gguf(transformers.AutoModelForCausalLM.from_pretrained(name), form, file)
    return [LlamaCpp(file, flash, 256 * sequences, sequences) for flash in (False, True)]


def _warm(call: Callable[..., Any], times: int = 5) -> None:
    """So that its programs are made."""
    for _ in range(times):
        call(min_new_tokens=4, max_new_tokens=4)


def _times(calls: Calls, threads: int, rounds: int = 3) -> dict[str, float]:
    return time_in_long_turns({who: timed(call) for who, call in calls.items()}, threads, 0, rounds)


def _with_average(what: str, goals: list[Goal], least: float) -> list[Goal]:
    mean = statistics.geometric_mean(goal.value for goal in goals if goal.least)
    return [*goals, Goal(f"{what}: geometric mean", mean, least)]


def _from_the_start(llama: Any, prompt: list[int], samples: bool) -> None:
    llama.keep_first(0)
    llama.sample(prompt, STEPS, **SAMPLING) if samples else llama.generate(prompt, STEPS)


def _prompts(name: str, count: int) -> Any:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(PASSAGE, return_tensors="pt")
    return tokens.input_ids[0].unfold(0, PROMPT, 8)[:count].contiguous()


def decoders() -> Iterator[Goal]:
    install_peers()
    goals = []
    for name, (bits, form) in product(DECODERS, FORMS.items()):
        prompt, llamas = _prompts(name, 1), _llamas(name, form)
        ours = partial(
            _optimized(name, bits).generate, prompt, guess_ahead=False, **_exactly(STEPS)
        )
        _warm(ours)
        for threads, samples in product(THREADS, (False, True)):
            calls: dict[str, Any] = {
                "ours": partial(ours, do_sample=samples, **SAMPLING if samples else {})
            }
            for i, llama in enumerate(llamas):
                llama.use_threads(threads)
                calls[str(i)] = partial(_from_the_start, llama, prompt[0].tolist(), samples)
            times = _times(calls, threads)
            seconds, way = times.pop("ours"), "sampled" if samples else "greedy"
            what = f"{name.split('-')[1]}, {bits} bits, {way}, {threads} thread(s)"
            goals.append(Goal(f"{what}: tokens a second", STEPS / seconds))
            goals.append(Goal(f"{what}: speed over {form}", min(times.values()) / seconds, 1.1))
    yield from _with_average("Speed over llama.cpp", goals, 1.3)


def batches() -> Iterator[Goal]:
    install_peers()
    name, count = DECODERS[0], STEPS // 2
    for bits, form in FORMS.items():
        model, prompts, llamas = _optimized(name, bits), _prompts(name, 8), _llamas(name, form, 8)
        loops = {"ours": model.generate, "theirs": partial(type(model).generate, model)}
        calls: dict[str, Any] = {
            who: partial(loop, prompts, **_exactly(count)) for who, loop in loops.items()
        }
        for call in calls.values():
            _warm(call)
        for threads in THREADS:
            for i, llama in enumerate(llamas):
                llama.use_threads(threads)
                calls[str(i)] = partial(llama.generate_together, prompts.tolist(), count)
            times = _times(calls, threads)
            peer, what = min(times["0"], times["1"]), f"Eight sequences, {threads} thread(s)"
            before = peer / times["theirs"]
            yield Goal(f"{what}: speed over {form} with transformers' loop", before)
            yield Goal(f"{what}: speed over {form}", peer / times["ours"], before)


def guessing() -> Iterator[Goal]:
    """Prose is sampled as in a chat, since greedy search would make a small model repeat itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODERS[0])

    def answer(model: Any, request: str, **options: Any) -> None:
        torch.manual_seed(0)
        chat = [{"role": "user", "content": request}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        start = tokenizer(PASSAGE).input_ids[:3] if request == QUOTING else []
        model.generate(torch.tensor([prompt + start]), **_exactly(96) | options)

    def with_and_without(call: Callable[..., Any]) -> dict[str, Any]:
        return {"on": call, "off": partial(call, guess_ahead=False)}

    for bits in FORMS:
        model = _optimized(DECODERS[0], bits)
        quote = partial(answer, model, QUOTING)
        for _ in range(5):  # which makes the program that checks guesses
            quote()
        for threads in THREADS:
            what = f"{bits} bits, {threads} thread(s)"
            calls = with_and_without(quote) | {"prompt": partial(quote, **_exactly(1))}
            on, off, prompt = _times(calls, threads).values()
            yield Goal(f"Quoting, {what}: speed of the whole call over not guessing", off / on)
            yield Goal(
                f"Quoting, {what}: rate after the prompt", (off - prompt) / (on - prompt), 2.5
            )
            writes = [partial(answer, model, each, do_sample=True, **SAMPLING) for each in PROSE]
            times = [_times(with_and_without(write), threads, rounds=7) for write in writes]
            on, off = (sum(each[way] for each in times) for way in ("on", "off"))
            yield Goal(f"Prose, {what}: speed over not guessing", off / on, 0.98)


def _t5() -> tuple[Callable[..., Any], Callable[[int], Callable[..., Any]]]:
    from model_benchmark.ctranslate import convert, translating

    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    text = f"translate English to German: {PASSAGE[:185]}"
    source = tokenizer(text, return_tensors="pt")
    model: Any = flp.optimize(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
    )
    peer = partial(translating, convert(T5, FOLDER), source=source.tokens(), count=STEPS)
    return partial(model.generate, **source), peer


def _whisper() -> tuple[Callable[..., Any], Callable[[int], Callable[..., Any]]]:
    """Half a minute of noise will do, since the number of tokens is fixed."""
    from model_benchmark.ctranslate import convert, transcribing

    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    sound = torch.randn(30 * 16000).numpy() / 10
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=torch.float32)
    peer = partial(
        transcribing,
        convert(WHISPER, FOLDER),
        features=features,
        prompt=processor.tokenizer.convert_tokens_to_ids(start),
        end=processor.tokenizer.eos_token_id,
        count=STEPS,
    )
    fast: Any = flp.optimize(model)
    return partial(fast.generate, features, language="en", task="transcribe"), peer


def encoder_decoders() -> Iterator[Goal]:
    install_missing(["ctranslate2"])
    goals = []
    for label, prepare in {"flan-t5-small": _t5, "whisper-tiny": _whisper}.items():
        generate, peer_on = prepare()
        for beams, threads in product((1, BEAMS), THREADS):
            ours = partial(generate, num_beams=beams, guess_ahead=False, **_exactly(STEPS))
            theirs = partial(peer_on(threads), beam_size=beams)
            _warm(ours, 5 if threads == THREADS[0] else 0)
            if len(theirs()) != STEPS or not STEPS <= ours().shape[1] <= STEPS + 1:
                raise RuntimeError(f"{label} has not made {STEPS} tokens in both libraries")
            times = _times({"ours": ours, "theirs": theirs}, threads)
            what = f"{label}, {beams} beam(s), {threads} thread(s)"
            goals.append(Goal(f"{what}: tokens a second", STEPS / times["ours"]))
            goals.append(
                Goal(f"{what}: speed over CTranslate2", times["theirs"] / times["ours"], 1.2)
            )
    yield from _with_average("Speed over CTranslate2", goals, 1.5)


PARTS = {part.__name__: part for part in (decoders, batches, guessing, encoder_decoders)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    parts = parser.parse_args().only
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    FOLDER.mkdir(parents=True, exist_ok=True)
    use_threads(max(THREADS))
    goals = [goal for part in parts for goal in PARTS[part]()]
    print(f"{cpu_name()}, {flp.isa()} kernels\n")
    print(markdown([["Measure", "Value"], *([goal.what, f"{goal.value:.2f}"] for goal in goals)]))
    print(f"\n{list_misses(goals)}")


if __name__ == "__main__":
    main()
