"""Replaces a file in one step, or not at all."""

import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


def check_replaceable(path: Path) -> None:
    """Before any work is done. The messages name the path as the user gave it."""
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot save {path}: its folder does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot save {path}: it is a device, pipe or socket, not a regular file")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"cannot save {path}: it is read-only")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot save {path}: its folder is read-only")


def _lock(folder: Path) -> IO[str]:
    """Waits for another save to the same path. The system unlocks for one that was killed."""
    while True:
        folder.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # the other save has just removed the folder
            lock = (folder / "lock").open("a")
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock.fileno()).st_nlink:
                return lock
            lock.close()


def _clear(folder: Path) -> None:
    for file in folder.iterdir():
        if file.name != "lock":
            file.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes ``path`` at the end.

    It lies in a hidden folder whose name follows from ``path``, so the next save finds and removes
    whatever a killed one left.
    """
    target = path.resolve()
    folder = target.with_name(
        f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.partial"
    )
    with _lock(folder):
        try:
            _clear(folder)
            partial = folder / "file"
            partial.touch()
            mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)
            partial.replace(target)
        finally:
            _clear(folder)
            (folder / "lock").unlink()
            with suppress(OSError):  # the next save has moved in
                folder.rmdir()
