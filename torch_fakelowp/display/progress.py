"""Progress bars."""

from typing import Any

from tqdm.auto import tqdm


def progress(items: Any, description: str, unit: str = "layer", total: int | None = None) -> Any:
    """A bar that shows only on a terminal, and only once the work has proved slow."""
    return tqdm(items, description, total, unit=unit, delay=2, disable=None, leave=False)
