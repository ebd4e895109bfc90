"""The folder that `fakelowp convert` writes. A record in it lets a second run replace it safely."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from ..storage.replacing import contents_of

RECORD = "fakelowp.json"


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _source(model: str) -> str:
    """Of a local folder only the name is kept, since the result may be published."""
    return Path(model).resolve().name if Path(model).exists() else model


def _files_in(folder: Path) -> dict[str, Path]:
    paths = (path for entry in contents_of(folder) for path in (entry, *entry.rglob("*")))
    return {
        path.relative_to(folder).as_posix(): path
        for path in paths
        if path.is_symlink() or not path.is_dir()
    }


def write_record(folder: Path, model: str) -> None:
    files = {name: _digest(path) for name, path in sorted(_files_in(folder).items())}
    (folder / RECORD).write_text(json.dumps({"source": _source(model), "files": files}, indent=2))


def _why_kept(folder: Path, model: str) -> str | None:
    source, digests = None, {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / RECORD).read_bytes())
        source, digests = record["source"], dict(record["files"])
    if source is None:
        return "it is not empty"
    if source != _source(model):
        return f"it holds a conversion of {source}"
    for name, path in _files_in(folder).items():
        if name != RECORD and not (name in digests and digests[name] == _digest(path)):
            return f"its file {name} was added or changed after converting"
    return None


def check_output_folder(folder: Path, model: str) -> None:
    """It may be new, empty, or an untouched conversion of the same model."""
    nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {folder}: {nearest} is read-only")
    if folder.is_dir() and contents_of(folder) and (reason := _why_kept(folder, model)):
        raise FileExistsError(f"will not overwrite {folder}: {reason}. Name a new folder")
