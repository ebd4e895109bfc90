"""Imports transformers, which is an optional dependency."""

import sys
from typing import Any

from ..version import OLDEST_TRANSFORMERS_TO_LOAD, check_transformers


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("transformers is not installed; run: pip install transformers") from None
    check_transformers(transformers.__version__, OLDEST_TRANSFORMERS_TO_LOAD)
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
