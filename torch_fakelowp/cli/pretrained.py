"""Loads a text model with its tokenizer, and runs it on text."""

from typing import Any

from torch import Tensor, nn

from .checkpoint import Checkpoint

# Some tokenizers that were given no vocabulary have a token or two beside their special ones.
_FEW_TOKENS = 2
# No token is longer, so the rest of a text can be cut before the slow work of tokenizing it.
_MOST_CHARACTERS_A_TOKEN = 128


def check_tokenizer(name: str, tokenizer: Any) -> None:
    """Without its files, a tokenizer still loads, and turns every word into the unknown token."""
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + _FEW_TOKENS:
        raise ValueError(f"{name} has no tokenizer; save one beside the model")


def load_text_model(name: str) -> tuple[nn.Module, Any]:
    checkpoint = Checkpoint(name)
    tokenizer = checkpoint.load_processor("AutoTokenizer")
    check_tokenizer(name, tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return checkpoint.load_model(), tokenizer


def tokenize(model: Any, tokenizer: Any, texts: list[str], limit: int = 512) -> dict[str, Tensor]:
    """The model's keyword arguments for a batch of texts, each cut to ``limit`` tokens."""
    limits = (
        limit,
        tokenizer.model_max_length,
        getattr(model.config, "max_position_embeddings", 0),
    )
    options = {"truncation": True, "max_length": min(size for size in limits if size > 0)}
    texts = [text[: limit * _MOST_CHARACTERS_A_TOKEN] for text in texts]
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
