"""Shows the versions and kernels in use, or the layers of a saved file or folder."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ..conversion.fusing import INTEGERS, MODE
from ..conversion.planning import Roles
from ..display.tables import format_bytes, format_table, merge_numbered, printable
from ..native.library import available_isas, isa, library_path
from ..native.processor import cpu_name
from ..storage.file import ModelFile
from ..storage.manifest import LayerEntry
from ..version import __version__
from .library import import_transformers
from .output_folder import RECORD, Record
from .source_files import SourceFiles, read_json

_ADVICE = "convert the model into a new folder"


def _machine() -> str:
    rows = [
        ["torch_fakelowp", __version__],
        ["torch", torch.__version__],
        ["CPU", cpu_name()],
        ["threads", str(torch.get_num_threads())],
        ["kernel set", isa()],
        ["available", ", ".join(available_isas())],
        ["library", library_path()],
    ]
    return format_table(rows, "<<")


def _layer_table(layers: dict[str, LayerEntry], reasons: dict[str, str], roles: Roles) -> str:
    rows = [
        [name, str(entry.in_features), str(entry.out_features), entry.config.label()]
        for name, entry in layers.items()
    ]
    rows += [
        [name, "", "", f"unchanged: {why}"] for name, why in reasons.items() if name not in layers
    ]
    table = format_table([["layer", "in", "out", "runs as"], *merge_numbered(rows)], "<>><")
    if MODE not in roles:  # only a fused model has the choice
        return table
    return f"{table}\n\nAttention: {'int' if INTEGERS in roles else 'float32'}"


def _describe_file(path: Path) -> Iterator[str]:
    with ModelFile(path) as file:
        manifest = file.manifest
        try:
            file.verify()
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    size = format_bytes(path.stat().st_size)
    yield f"{printable(str(path))}: format version {manifest.version}, {size}\n"
    yield _layer_table(manifest.layers, manifest.reasons, manifest.roles)


def _describe_folder(folder: Path) -> Iterator[str]:
    import_transformers()
    from ..hf.config import QuantizationConfig, our_entry

    record = Record.of(folder)
    if record is None and (folder / RECORD).exists():
        raise ValueError(f"{folder / RECORD} is damaged; {_ADVICE}")
    if record and (damage := record.damage(folder)):
        raise ValueError(f"{folder} is not as convert wrote it: {damage}. If by mistake, {_ADVICE}")
    entries = {
        p: our_entry(read_json(folder / p / "config.json")) for p in SourceFiles(str(folder)).models
    }
    if not any(entries.values()) or not any(folder.rglob("*.safetensors")):
        raise ValueError(f"{folder} holds no converted model; make one with fakelowp convert")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    yield f"{printable(str(folder))}: {format_bytes(size)}"
    if record:
        yield from map(printable, [f"Source: {record.source.name}", *record.measured])
    else:
        yield "Not checked for damage, since it has no record from fakelowp convert"
    for path, entry in entries.items():
        if entry:
            config = QuantizationConfig(**entry)
            yield f"\n{printable(str(path))}:" if path.name else ""
            yield _layer_table(config.entries(), config.reasons, config.roles)


def run_info(path: Path | None) -> None:
    if path is None:
        print(_machine())
    elif not path.exists():
        raise FileNotFoundError(f"{path} does not exist; name a local folder or file")
    else:
        print("\n".join(_describe_folder(path) if path.is_dir() else _describe_file(path)))
