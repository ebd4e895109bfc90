"""Loads Hugging Face models for the command line. transformers is an optional dependency."""

from typing import Any

import torch
from torch import Tensor, nn


def load_text_model(name: str) -> tuple[nn.Module, Any]:
    """A float32 model with the head that it was saved with, and its tokenizer."""
    try:
        import transformers
    except ImportError:
        raise ImportError("transformers is not installed; run: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architectures = transformers.AutoConfig.from_pretrained(name).architectures or [""]
    model_type = getattr(transformers, architectures[0], transformers.AutoModel)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return model_type.from_pretrained(name, dtype=torch.float32).eval(), tokenizer


def tokenize(model: Any, tokenizer: Any, texts: list[str], limit: int = 512) -> dict[str, Tensor]:
    """The model's keyword arguments for a batch of texts, each cut to ``limit`` tokens."""
    limits = (
        limit,
        tokenizer.model_max_length,
        getattr(model.config, "max_position_embeddings", 0),
    )
    options = {"truncation": True, "max_length": min(size for size in limits if size > 0)}
    inputs = dict(tokenizer(texts, padding=len(texts) > 1, return_tensors="pt", **options))
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return inputs


def embed(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    """One vector for each text: the model's first output, averaged over real tokens."""
    output = model(**inputs)[0]
    if output.dim() == 2:
        return output
    mask = inputs["attention_mask"].unsqueeze(-1)
    return (output * mask).sum(1) / mask.sum(1)
