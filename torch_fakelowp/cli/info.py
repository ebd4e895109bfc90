"""Shows the versions and kernels in use, or the layers of a saved file."""

from pathlib import Path

import torch

from ..display.tables import format_bytes, format_table, printable
from ..native.library import available_isas, isa, library_path
from ..native.processor import cpu_name
from ..storage.file import ModelFile
from ..version import __version__


def run_info(path: Path | None) -> None:
    if path is None:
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
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; info reads a file from save()")
    with ModelFile(path) as file:
        manifest = file.manifest
        try:
            file.verify()
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    rows = [["layer", "in", "out", "runs as"]]
    for name, entry in manifest.layers.items():
        sizes = [str(entry.in_features), str(entry.out_features)]
        rows.append([name or "(model)", *sizes, entry.config.label()])
    left = (item for item in manifest.reasons.items() if item[0] not in manifest.layers)
    rows += [[name, "", "", f"unchanged: {reason}"] for name, reason in left]
    size = format_bytes(path.stat().st_size)
    print(f"{printable(str(path))}: format version {manifest.version}, {size}\n")
    print(format_table(rows, "<>><"))
