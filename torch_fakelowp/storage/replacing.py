"""Replaces a file or a folder whole, or not at all."""

import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# It is given an old file's name, and the names that were just written to the same subfolder.
IsStale = Callable[[str, Set[str]], bool]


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
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != "lock":
            entry.unlink()


def _hidden_name(target: Path) -> str:
    return f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.partial"


@contextmanager
def _hidden_folder(place: Path, target: Path) -> Iterator[Path]:
    """Its name follows from ``target``, so the next save removes whatever a killed one left."""
    folder = place / _hidden_name(target)
    with _lock(folder):
        try:
            _clear(folder)
            yield folder
        finally:
            _clear(folder)
            (folder / "lock").unlink()
            with suppress(OSError):  # the next save has moved in
                folder.rmdir()


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes ``path`` at the end."""
    target = path.resolve()
    with _hidden_folder(target.parent, target) as hidden:
        partial = hidden / "file"
        partial.touch()
        mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
        yield partial
        _sync(partial)
        partial.chmod(mode)
        partial.replace(target)


def contents_of(folder: Path) -> list[Path]:
    """The folder's entries, less the one that `replacing_folder` keeps there while it works."""
    return [entry for entry in folder.iterdir() if entry.name != _hidden_name(folder.resolve())]


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Makes every move, or none if one of them fails or the user interrupts."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise


def _files_to_exchange(
    target: Path, partial: Path, is_stale: IsStale
) -> tuple[list[Path], list[Path]]:
    """Returns the old files and the new ones, and makes the subfolders that the new ones need."""
    old = []
    for folder in (partial, *filter(Path.is_dir, partial.rglob("*"))):
        (twin := target / folder.relative_to(partial)).mkdir(exist_ok=True)
        written = {entry.name for entry in folder.iterdir()}
        files = (entry for entry in twin.iterdir() if not entry.is_dir())
        old += [file for file in files if file.name in written or is_stale(file.name, written)]
    return old, list(filter(Path.is_file, partial.rglob("*")))


@contextmanager
def replacing_folder(path: Path, keep_unless: IsStale | None = None) -> Iterator[Path]:
    """Gives a folder to fill, which becomes ``path`` at the end.

    A folder that exists may be a mount point or someone's working directory. So it stays, and only
    its contents are exchanged. Every old file goes, unless ``keep_unless`` is given. Then only
    those go that are written anew, or that it finds stale.
    """
    target = path.resolve()
    place = next(folder for folder in (target, *target.parents) if folder.exists())
    if not place.is_dir():
        raise NotADirectoryError(f"cannot save {path}: {place} is a file")
    with _hidden_folder(place, target) as hidden:
        (partial := hidden / "new").mkdir()
        yield partial
        # safetensors would leave its file unreadable to a server that runs as another user.
        usual_mode = stat.S_IMODE(partial.stat().st_mode) & 0o666
        for file in filter(Path.is_file, partial.rglob("*")):
            file.chmod(usual_mode)
            _sync(file)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.rename(target)
            return
        old, new = contents_of(target), list(partial.iterdir())
        if keep_unless is not None:
            old, new = _files_to_exchange(target, partial, keep_unless)
        moves = [(entry, hidden / f"old {number}") for number, entry in enumerate(old)]
        _move_all(moves + [(entry, target / entry.relative_to(partial)) for entry in new])
