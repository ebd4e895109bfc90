"""The command line's arguments, and how it reports errors."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError

from ..display.tables import printable
from ..native.library import isa
from .bench import run_bench
from .compare import SCHEMES, run_compare
from .convert import run_convert
from .demo import DEFAULT_MODEL, run_demo
from .info import run_info


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fakelowp", description="Low-precision layers and models for PyTorch on the CPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    convert = commands.add_parser("convert", help="optimize a model, and save it as a folder")
    bench = commands.add_parser("bench", help="show a model's time, size and error, optimized")
    for command in (convert, bench):
        command.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder")
        command.add_argument("--bits", type=int, choices=(8, 4), default=8, help="default: 8")
    convert.add_argument("folder", metavar="FOLDER", type=Path, help="a new or empty folder")
    convert.add_argument(
        "--text",
        metavar="FILE",
        type=Path,
        help="one sample a line; up to 8 measure the error, and the others calibrate 4 bits",
    )
    convert.set_defaults(
        run=lambda given: run_convert(given.model, given.folder, given.bits, given.text)
    )
    bench.set_defaults(run=lambda given: run_bench(given.model, given.bits))

    demo = commands.add_parser("demo", help="time a model in float32, optimized and converted")
    demo.add_argument("--model", metavar="NAME_OR_FOLDER", help=f"default: {DEFAULT_MODEL}")
    demo.set_defaults(run=lambda given: run_demo(given.model))

    info = commands.add_parser("info", help="show versions and kernels, or a saved file's layers")
    info.add_argument("file", metavar="FILE", nargs="?", type=Path, help="written by save()")
    info.set_defaults(run=lambda given: run_info(given.file))

    compare = commands.add_parser("compare", help="report a scheme's errors on a text model")
    compare.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder")
    compare.add_argument("--scheme", choices=SCHEMES, default="int8", help="default: int8")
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


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # So that a command which is told to stop cleans up, as it does after Ctrl-C.
    stops = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) is signal.SIG_DFL]
    for stop in stops:
        signal.signal(stop, signal.default_int_handler)
    try:
        isa()  # so that a bad FAKELOWP_ISA is not taken for a fault of the model
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"Warning: {_one_line(message)}", file=sys.stderr
            )
            arguments.run(arguments)
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        print(
            f"fakelowp {arguments.command}: {_one_line(error)}",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130  # as shells report it
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)
    return 0
