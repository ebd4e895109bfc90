"""Progress bars, and the steps of a command."""

import sys
from typing import Any

from tqdm.auto import tqdm

from .tables import printable


def progress(items: Any, description: str, unit: str = "layer", total: int | None = None) -> Any:
    """A bar that shows only on a terminal, and only once the work has proved slow."""
    return tqdm(items, description, total, unit=unit, delay=2, disable=None, leave=False)


def announce(step: str) -> None:
    print(f"{printable(step)} ...", file=sys.stderr, flush=True)
