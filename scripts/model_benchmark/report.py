"""The tables, the picture and the targets."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmark.goals import Goal
from benchmark.timing import THREADS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from .common import DYNAMIC, FLOAT, OPENVINO, ORT, OURS, Result
from .decoders import BY_BITS, FORMS, GENERATING, PROMPT, Entrant

Rows = Iterator[list[str]]  # the first is the header

_ENCODERS = [FLOAT, DYNAMIC, ORT, OPENVINO, OURS]
_DECODERS = [FLOAT, DYNAMIC, FORMS["Q8_0"], BY_BITS[8], FORMS["Q4_K_M"], FORMS["Q4_0"], BY_BITS[4]]
_COLOURS = {DYNAMIC: "tab:gray", ORT: "tab:green", OPENVINO: "tab:purple", OURS: "tab:red"}
_COLOURS |= dict(zip(FORMS.values(), ("navy", "tab:blue", "tab:cyan"), strict=True))
_COLOURS |= {BY_BITS[8]: "tab:red", BY_BITS[4]: "tab:orange"}
# By the bits of ours: the form that we are held against, and the speed wanted on prompts.
_RIVALS = {8: (FORMS["Q8_0"], 4), 4: (FORMS["Q4_0"], 2.5)}


def _both(values: Iterable[float]) -> str:
    return " / ".join(f"{value:.{int(value < 100)}f}" for value in values)


def encoder_times(results: list[Result]) -> Rows:
    yield ["Model", "Batch x tokens", *_ENCODERS]
    for result in results:
        cells = (_both(1e3 * each[who] for each in result.seconds) for who in _ENCODERS)
        yield [result.model, result.work, *cells]


def encoder_errors(results: list[Result]) -> Rows:
    yield ["Model", *_ENCODERS[1:]]
    for model in dict.fromkeys(result.model for result in results):
        errors = [[r.errors[who] for r in results if r.model == model] for who in _ENCODERS[1:]]
        yield [model, *(f"{100 * min(each):.1f} to {max(each):.1%}" for each in errors)]


def decoder_speeds(results: list[Result]) -> Rows:
    yield ["Model", "Work", *_DECODERS]
    for result in results:
        cells = (_both(1 / t[who] for t in result.seconds if who in t) for who in _DECODERS)
        yield [result.model, result.work, *cells]


def decoder_sizes(entrants: dict[str, dict[str, Entrant]]) -> Rows:
    yield ["Model", "Version", "File, MB", "KL", "Seconds to optimize"]
    for model, versions in entrants.items():
        for who in _DECODERS:
            if (each := versions.get(who)) and each.kl is not None:
                seconds = "" if each.seconds is None else f"{each.seconds:.0f}"
                yield [model, who, f"{each.nbytes / 1e6:.0f}", f"{each.kl:.4f}", seconds]


def _speed_goals(
    what: str, results: list[Result], ours: str, rival: str, mean: float, worst: float = 0
) -> Iterator[Goal]:
    speeds = [result.speeds(ours, rival) for result in results if ours in result.seconds[0]]
    for threads, ratios in zip(THREADS, zip(*speeds, strict=True), strict=False):
        label = f"speed over {rival}, {what}, on {threads} thread(s)"
        yield Goal(f"Mean {label}", geometric_mean(ratios), mean)
        yield Goal(f"Worst {label}", min(ratios), worst)


def goals_of(encoded: list[Result], decoded: list[Result]) -> Iterator[Goal]:
    yield from _speed_goals("encoding", encoded, OURS, OPENVINO, 1.15, 1)
    yield from _speed_goals("encoding", encoded, OURS, ORT, 1.3)
    generating, reading = ([r for r in decoded if (r.work == PROMPT) == b] for b in (False, True))
    for bits, (rival, on_prompts) in _RIVALS.items():
        yield from _speed_goals("generating", generating, BY_BITS[bits], rival, 1)
        yield from _speed_goals("reading prompts", reading, BY_BITS[bits], rival, on_prompts)
    if ratios := [result.errors[OPENVINO] / result.errors[OURS] for result in encoded]:
        yield Goal("OpenVINO's error over ours, at worst", min(ratios), 2)


def plot(encoded: list[Result], decoded: list[Result], title: str, path: Path) -> None:
    """Each model is a shape, and each library a colour."""
    panels = {
        ("Encoding one text of 128 tokens, or one image", "error of the output, %", 100): [
            result for result in encoded if result.work in ("1 x 128", "1 x 197")
        ],
        ("Generating text", "KL divergence from float32", 1): [
            result for result in decoded if result.work == GENERATING and result.errors
        ],
    }
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    for axes, ((name, unit, scale), results) in zip(
        figure.subplots(1, 2), panels.items(), strict=True
    ):
        keys = {FLOAT: axes.axhline(1, color="black", linewidth=1, linestyle="--")}
        for result, shape in zip(results, "os^Dv", strict=False):
            for who in filter(result.errors.__contains__, _COLOURS):
                place = scale * result.errors[who], result.speeds(who, FLOAT)[-1]
                axes.plot(*place, shape, color=_COLOURS[who], markersize=9)
                keys[who] = Line2D([], [], color=_COLOURS[who], linewidth=6)
        for result, shape in zip(results, "os^Dv", strict=False):
            keys[result.model] = Line2D(
                [], [], linestyle="", marker=shape, color="k", fillstyle="none"
            )
        axes.set(title=name, xlabel=f"{unit} (less is better)", xscale="log", ylim=0)
        axes.set_ylabel("speed over float32 (more is better)")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15)}
        axes.legend(keys.values(), keys, fontsize=8, ncols=3, frameon=False, **below)
    figure.suptitle(f"{title}, {THREADS[-1]} threads", fontsize=10)
    figure.savefig(path, dpi=110)
