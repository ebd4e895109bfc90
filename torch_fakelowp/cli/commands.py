"""The command line's arguments, and how it reports errors."""

import argparse
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError

from ..display.tables import printable
from ..native.library import isa
from .bench import run_bench
from .checkpoint import TASKS
from .compare import OPTIMIZED, SCHEMES, run_compare
from .convert import run_convert
from .demo import DEFAULT_MODEL, run_demo
from .info import run_info

_MODEL = "a Hugging Face name or folder, or a .gguf file"
_MOST_ROWS = 1 << 17


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_ROWS:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 to {_MOST_ROWS:,}")
    return int(text)


def _pattern(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the pattern is empty")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fakelowp", description="Low-precision layers and models for PyTorch on the CPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    convert = commands.add_parser("convert", help="optimize a model, and save it as a folder")
    bench = commands.add_parser("bench", help="show a model's time, size and error, optimized")
    for command, takes in ((convert, _MODEL), (bench, f"{_MODEL}; it may be converted already")):
        command.add_argument("model", metavar="MODEL", help=takes)
        command.add_argument("--bits", type=int, choices=(8, 4), help="default: 8")
    convert.add_argument("folder", metavar="FOLDER", type=Path, help="a new or empty folder")
    convert.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        help="one sample a line; up to 8 measure the error, and the others calibrate 4 bits",
    )
    convert.add_argument(
        "--exclude",
        metavar="PATTERN",
        action="append",
        type=_pattern,
        help="layers to leave in float, such as '*.mlp.down_proj'; it can be given again",
    )
    convert.add_argument(
        "--attention",
        choices=("int", "float32"),
        default="int",
        help="the arithmetic of attention and its cache; default: int",
    )
    convert.add_argument(
        "--task",
        choices=TASKS,
        metavar="TASK",
        help=f"the head to keep: {', '.join(TASKS)}; default: the one that it was saved with",
    )
    convert.set_defaults(
        run=lambda given: run_convert(
            given.model,
            given.folder,
            given.bits or 8,
            given.text,
            given.task,
            exclude=given.exclude,
            attention=given.attention,
        )
    )
    bench.add_argument("--batch", metavar="N", type=_positive, help="time one call with N rows")
    bench.add_argument("--length", metavar="N", type=_positive, help="time texts of N tokens")
    bench.set_defaults(
        run=lambda given: run_bench(given.model, given.bits, given.batch, given.length)
    )

    demo = commands.add_parser("demo", help="time a model in float32, optimized and converted")
    demo.add_argument("--model", metavar="NAME_OR_FOLDER", help=f"default: {DEFAULT_MODEL}")
    demo.set_defaults(run=lambda given: run_demo(given.model))

    info = commands.add_parser("info", help="show versions and kernels, or a saved model's layers")
    info.add_argument(
        "path",
        metavar="PATH",
        nargs="?",
        type=Path,
        help="a folder from convert, or a file from save()",
    )
    info.set_defaults(run=lambda given: run_info(given.path))

    compare = commands.add_parser("compare", help="report a scheme's errors on a text model")
    compare.add_argument("model", metavar="MODEL", help=_MODEL)
    compare.add_argument(
        "--scheme",
        choices=[*OPTIMIZED, *SCHEMES],
        default="optimize",
        metavar="SCHEME",
        help=f"{', '.join([*OPTIMIZED, *SCHEMES])}; default: optimize, as convert has it",
    )
    compare.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        required=True,
        help="one sample a line; each is cut to 512 tokens",
    )
    compare.add_argument(
        "--json",
        metavar="FILE",
        type=Path,
        nargs="?",
        const=Path("-"),
        help="write JSON; without FILE, print it in place of the table",
    )
    compare.add_argument("--plot", metavar="FILE", type=Path, help="draw a .png, .svg or .pdf")
    compare.set_defaults(
        run=lambda given: run_compare(given.model, given.scheme, given.text, given.json, given.plot)
    )
    return parser


def _one_line(message: object) -> str:
    return printable(" ".join(str(message).split()))


def _show_warning(message: object, *_: object, **__: object) -> None:
    """Each further line of a warning is an item of a list."""
    print("Warning:", "\n  ".join(map(_one_line, str(message).split("\n"))), file=sys.stderr)


def _describe(error: BaseException) -> str:
    # torch and the system report a lack of memory with errors of other types.
    if isinstance(error, MemoryError) or re.search("allocate memory|bad_alloc", str(error)):
        return "out of memory; the whole model has to fit in float32"
    is_worded = (ImportError, OSError, RuntimeError, SafetensorError, ValueError)
    return str(error) if isinstance(error, is_worded) else f"{type(error).__name__}: {error}"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    stops = []

    def stop(number: int, _: object) -> None:
        """So that a command which is told to stop cleans up. A library may wrap the exception."""
        stops.append(number)
        raise KeyboardInterrupt

    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {s: signal.signal(s, stop) for s in signals if signal.getsignal(s) != signal.SIG_IGN}
    try:
        isa()  # so that a bad FAKELOWP_ISA is not taken for a fault of the model
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
    except BaseException as error:  # a panic in a tokenizer is no Exception
        is_stopped = stops or isinstance(error, KeyboardInterrupt)
        message = "stopped" if is_stopped else _one_line(_describe(error))
        print(f"fakelowp {arguments.command}: {message}", file=sys.stderr)
        return 130 if is_stopped else 1  # as shells report it
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 0
