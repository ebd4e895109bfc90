"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from .demo import DEFAULT_MODEL, run_demo


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fakelowp", description="Low-precision linear layers for PyTorch on the CPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="time a model in float32, int8, fp16 and sparse form")
    demo.add_argument("--model", metavar="NAME_OR_FOLDER", help=f"default: {DEFAULT_MODEL}")
    demo.set_defaults(run=lambda arguments: run_demo(arguments.model))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"fakelowp {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0
