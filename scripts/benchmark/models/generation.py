"""Times `generate` against llama.cpp and CTranslate2, which it installs, and measures guessing.

Each time is that of a whole call, with its prompt or its encoder. Only "guessing" makes guesses.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_fakelowp as flp

from ..installing import install_missing, install_peers
from ..parts import Options
from ..results import Goal, Results, cell
from ..timing import THREADS, WARM_CALLS, time_in_long_turns, timed, use_threads
from .common import optimized_folder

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
def _optimized(name: str, bits: int, output: Path) -> Any:
    folder = optimized_folder(name, bits, output)
    if not folder.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        fast: Any = flp.optimize(model, bits=bits)
        fast.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _llamas(output: Path, name: str, form: str, sequences: int = 1) -> list[Any]:
    """With each of its two attention kernels. The faster one counts."""
    from .llama import LlamaCpp, write_gguf

    file = output / f"{name.partition('/')[2].removesuffix('-Instruct')}-{form}.gguf"
    if not file.exists():
        write_gguf(transformers.AutoModelForCausalLM.from_pretrained(name), form, file)
    return [LlamaCpp(file, flash, 256 * sequences, sequences) for flash in (False, True)]


def _warm(call: Callable[..., Any], times: int = WARM_CALLS) -> None:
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


def _decoders(output: Path) -> Iterator[Goal]:
    install_peers()
    goals = []
    for name, (bits, form) in product(DECODERS, FORMS.items()):
        prompt, llamas = _prompts(name, 1), _llamas(output, name, form)
        ours = partial(
            _optimized(name, bits, output).generate, prompt, guess_ahead=False, **_exactly(STEPS)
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
            seconds, way = times.pop("ours"), "Sampled" if samples else "Greedy"
            figure = partial(
                cell, "generation", f"SmolLM2-{name.split('-')[1]}, {bits} bits", threads=threads
            )
            if not samples:
                goals.append(figure("Tokens a second", STEPS / seconds, form="{:.0f}"))
            goals.append(figure(way, min(times.values()) / seconds, least=1.1))
    yield from _with_average("Speed over llama.cpp", goals, 1.3)


def _batches(output: Path) -> Iterator[Goal]:
    install_peers()
    name, count = DECODERS[0], STEPS // 2
    for bits, form in FORMS.items():
        model, prompts, llamas = (
            _optimized(name, bits, output),
            _prompts(name, 8),
            _llamas(output, name, form, 8),
        )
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
            peer = min(times["0"], times["1"])
            figure = partial(cell, "generation", f"SmolLM2-135M, {bits} bits", threads=threads)
            yield figure("Eight sequences in transformers' loop", before := peer / times["theirs"])
            yield figure("Eight sequences", peer / times["ours"], least=before)


def _guessing(output: Path) -> Iterator[Goal]:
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
        model = _optimized(DECODERS[0], bits, output)
        quote = partial(answer, model, QUOTING)
        for _ in range(5):  # which makes the program that checks guesses
            quote()
        for threads in THREADS:
            figure = partial(cell, "guessing", f"{bits} bits", threads=threads)
            calls = with_and_without(quote) | {"prompt": partial(quote, **_exactly(1))}
            on, off, prompt = _times(calls, threads).values()
            yield figure("Quoting, after the prompt", (off - prompt) / (on - prompt), least=2.5)
            yield figure("Quoting, the whole call", off / on)
            writes = [partial(answer, model, each, do_sample=True, **SAMPLING) for each in PROSE]
            times = [_times(with_and_without(write), threads, rounds=7) for write in writes]
            on, off = (sum(each[way] for each in times) for way in ("on", "off"))
            yield figure("Prose", off / on, least=0.98)


def _t5(output: Path) -> tuple[Callable[..., Any], Callable[[int], Callable[..., Any]]]:
    from .ctranslate import convert, translating

    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    text = f"translate English to German: {PASSAGE[:185]}"
    source = tokenizer(text, return_tensors="pt")
    model: Any = flp.optimize(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
    )
    peer = partial(translating, convert(T5, output), source=source.tokens(), count=STEPS)
    return partial(model.generate, **source), peer


def _whisper(output: Path) -> tuple[Callable[..., Any], Callable[[int], Callable[..., Any]]]:
    """Half a minute of noise will do, since the number of tokens is fixed."""
    from .ctranslate import convert, transcribing

    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    sound = torch.randn(30 * 16000).numpy() / 10
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype=torch.float32)
    peer = partial(
        transcribing,
        convert(WHISPER, output),
        features=features,
        prompt=processor.tokenizer.convert_tokens_to_ids(start),
        end=processor.tokenizer.eos_token_id,
        count=STEPS,
    )
    fast: Any = flp.optimize(model)
    return partial(fast.generate, features, language="en", task="transcribe"), peer


def _encoder_decoders(output: Path) -> Iterator[Goal]:
    install_missing(["ctranslate2"])
    goals = []
    for label, prepare in {"flan-t5-small": _t5, "whisper-tiny": _whisper}.items():
        generate, peer_on = prepare(output)
        for beams, threads in product((1, BEAMS), THREADS):
            ours = partial(generate, num_beams=beams, guess_ahead=False, **_exactly(STEPS))
            # CTranslate2 can lose speed by a second thread, so it is also tried with fewer.
            peers = {
                f"theirs on {count}": partial(peer_on(count), beam_size=beams)
                for count in THREADS
                if count <= threads
            }
            _warm(ours, WARM_CALLS if threads == THREADS[0] else 0)
            if {len(peer()) for peer in peers.values()} != {STEPS} or not (
                STEPS <= ours().shape[1] <= STEPS + 1
            ):
                raise RuntimeError(f"{label} has not made {STEPS} tokens in both libraries")
            times = _times({"ours": ours, **peers}, threads)
            theirs = min(map(times.__getitem__, peers))
            figure = partial(cell, "encoder-decoders", label, threads=threads)
            if beams == 1:
                goals.append(figure("Tokens a second", STEPS / times["ours"], form="{:.0f}"))
            way = "Greedy" if beams == 1 else "Five beams"
            goals.append(figure(way, theirs / times["ours"], least=1.2))
    yield from _with_average("Speed over CTranslate2", goals, 1.5)


def generation(options: Options) -> Results:
    use_threads(max(THREADS))
    for measure in (_decoders, _batches, _guessing, _encoder_decoders):
        yield from measure(options.output)
