"""Runs a whole sentence-transformers model, with its pooling, routes and other modules."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .source_files import read_json


def sentence_results(name: str, root: Path, texts: Sequence[str]) -> list[Tensor] | None:
    """The embeddings or scores of each route for text, or None without that library."""
    try:
        import sentence_transformers as library
    except ImportError:
        return None
    kind = read_json(root / "config_sentence_transformers.json").get("model_type", "")
    model = getattr(library, kind, library.SentenceTransformer)(
        name, device="cpu", model_kwargs={"dtype": torch.float32}
    )
    options = {"convert_to_tensor": True, "show_progress_bar": False}
    if isinstance(model, library.CrossEncoder):
        return [model.predict([(texts[0], text) for text in texts], **options)]
    routes = [
        {"task": task}
        for task, modules in getattr(model[0], "sub_modules", {}).items()
        if getattr(modules[0], "tokenizer", None) is not None
    ]
    return [
        model.encode(text, **route, **options).to_dense()
        for route in routes or [{}]
        for text in texts
    ]
