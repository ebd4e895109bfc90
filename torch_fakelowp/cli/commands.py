"""The command line."""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from ..analysis.comparison import compare_on_batches
from ..analysis.report import check_plot_path
from ..conversion.calibration.batches import Batch
from ..conversion.convert import convert
from ..display.tables import format_bytes, format_table, printable
from ..native.library import available_isas, isa, library_path
from ..native.processor import cpu_name
from ..schemes import (
    Config,
    FloatConfig,
    Fp16Config,
    Int4Config,
    Int8Config,
    SparseConfig,
    TensorCoreConfig,
)
from ..storage.file import ModelFile
from ..version import __version__
from .demo import DEFAULT_MODEL, run_demo
from .pretrained import load_text_model, tokenize

SCHEMES: dict[str, Config] = {
    "int8": Int8Config(),
    "int8-rotated": Int8Config(rotate=True),
    "int8-row": Int8Config(activations="row"),
    "int8-int16": Int8Config(activations="int16"),
    "int8-acc16": Int8Config(accumulate="int16"),
    "int4": Int4Config(),
    "sparse": SparseConfig(),
    "fp16": Fp16Config(),
    "fp16-acc32": Fp16Config(accumulate="fp32"),
    "float": FloatConfig(),
    "float16": FloatConfig(torch.float16),
    "bfloat16": FloatConfig(torch.bfloat16),
    "h100": TensorCoreConfig(),
    "h100-acc16": TensorCoreConfig(accumulate="fp16"),
    "h100-e4m3": TensorCoreConfig(inputs="e4m3"),
}


def read_samples(path: Path) -> list[str]:
    """One for each line that is not blank."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with or without a mark
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot decode {path} ({error}); save it as UTF-8 or UTF-16") from None
    if "\0" in text:
        raise ValueError(f"cannot decode {path}: it holds NUL bytes; save it as UTF-8 or UTF-16")
    samples = [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()]
    if not samples:
        raise ValueError(f"{path} holds no text")
    return samples


def _info(arguments: argparse.Namespace) -> None:
    if arguments.file is None:
        rows = [
            ["torch_fakelowp", __version__],
            ["torch", torch.__version__],
            ["CPU", cpu_name()],
            ["threads", str(torch.get_num_threads())],
            ["kernel set", isa()],
            ["available", ", ".join(available_isas())],
            ["library", library_path()],
        ]
        print(format_table(rows, "<<"))
        return
    if arguments.file.is_dir():
        raise IsADirectoryError(f"{arguments.file} is a folder; info reads a file from save()")
    with ModelFile(arguments.file) as file:
        manifest = file.manifest
        try:
            file.verify()
        except ValueError as error:
            raise ValueError(f"{arguments.file}: {error}") from None
    rows = [["layer", "in", "out", "runs as"]]
    for name, entry in manifest.layers.items():
        sizes = [str(entry.in_features), str(entry.out_features)]
        rows.append([name or "(model)", *sizes, entry.config.label()])
    left = (item for item in manifest.reasons.items() if item[0] not in manifest.layers)
    rows += [[name, "", "", f"unchanged: {reason}"] for name, reason in left]
    size = format_bytes(arguments.file.stat().st_size)
    print(f"{printable(str(arguments.file))}: format version {manifest.version}, {size}\n")
    print(format_table(rows, "<>><"))


def _check_outputs(text: Path, json_path: Path | None, plot: Path | None) -> None:
    """Before the run, which can take minutes."""
    taken = {"--text": text}
    for option, path in (
        ("--json", None if json_path == Path("-") else json_path),
        ("--plot", plot),
    ):
        if path is None:
            continue
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
        if path.is_dir():
            raise IsADirectoryError(f"cannot write {path}: it is a folder")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise PermissionError(f"cannot write {path}: it is read-only")
        for other_option, other in taken.items():
            if (
                path.samefile(other)
                if path.exists() and other.exists()
                else path.resolve() == other.resolve()
            ):
                raise ValueError(f"{option} and {other_option} are the same file, {path}")
        taken[option] = path
    if plot is not None:
        check_plot_path(plot)


def _compare(arguments: argparse.Namespace) -> None:
    samples = read_samples(arguments.text)
    _check_outputs(arguments.text, arguments.json, arguments.plot)
    model, tokenizer = load_text_model(arguments.model)
    # One sample at a time, so that no padding is measured.
    batches = [Batch((), tokenize(model, tokenizer, [sample])) for sample in samples]
    report = compare_on_batches(model, convert(model, SCHEMES[arguments.scheme]), batches)
    if arguments.json == Path("-"):
        print(report.to_json())
    else:
        print(f"{printable(arguments.model)} as {arguments.scheme}, on {len(samples)} sample(s)")
        print(report)
        if arguments.json:
            arguments.json.write_text(report.to_json() + "\n")
    if arguments.plot:
        report.plot(arguments.plot)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fakelowp", description="Low-precision layers and models for PyTorch on the CPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="time a model in float32, optimized and converted")
    demo.add_argument("--model", metavar="NAME_OR_FOLDER", help=f"default: {DEFAULT_MODEL}")
    demo.set_defaults(run=lambda arguments: run_demo(arguments.model))

    info = commands.add_parser("info", help="show versions and kernels, or a saved file's layers")
    info.add_argument("file", metavar="FILE", nargs="?", type=Path, help="written by save()")
    info.set_defaults(run=_info)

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
    compare.set_defaults(run=_compare)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        isa()  # so that a bad FAKELOWP_ISA is not taken for a fault of the model
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"Warning: {message}", file=sys.stderr
            )
            arguments.run(arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(
            f"fakelowp {arguments.command}: {printable(' '.join(str(error).split()))}",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130  # as shells report it
    return 0
