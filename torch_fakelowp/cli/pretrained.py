"""Loads Hugging Face models for the command line. transformers is an optional dependency."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ..version import OLDEST_TRANSFORMERS_TO_LOAD, check_transformers

# Some tokenizers that were given no vocabulary have a token or two beside their special ones.
_FEW_TOKENS = 2
# No token is longer, so the rest of a text can be cut before the slow work of tokenizing it.
_MOST_CHARACTERS_A_TOKEN = 128
# wav2vec2 and its relatives use this only in training, and most of their checkpoints lack it.
_NOT_NEEDED = "masked_spec_embed"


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


def load_config(name: str) -> Any:
    if Path(name).is_file():
        raise NotADirectoryError(f"{name} is a file; name the model's folder")
    try:
        config = import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if Path(name).exists():
            raise
        raise OSError(f"{name} is no folder, and no model that can be fetched: {error}") from None
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantized already; name the float model that it came from")
    return config


def load_tokenizer(name: str) -> Any:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    check_tokenizer(name, tokenizer)
    return tokenizer


def check_tokenizer(name: str, tokenizer: Any) -> None:
    """Without its files, a tokenizer still loads, and turns every word into the unknown token."""
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + _FEW_TOKENS:
        raise ValueError(f"{name} has no tokenizer; save one beside the model")


def load_weights(name: str, config: Any) -> Any:
    """A float32 model, with the head that it was saved with."""
    transformers = import_transformers()
    model_type = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    try:
        model, found = model_type.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are truncated or damaged ({error})") from None
    # transformers draws these at random.
    _refuse_weights(
        f"{name} lacks", [key for key in found["missing_keys"] if not key.endswith(_NOT_NEEDED)]
    )
    _refuse_weights(
        f"{name} has the wrong shape for",
        [key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]],
    )
    return model.eval()


def load_text_model(name: str) -> tuple[nn.Module, Any]:
    config, tokenizer = load_config(name), load_tokenizer(name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return load_weights(name, config), tokenizer


def _refuse_weights(problem: str, keys: Iterable[str]) -> None:
    if names := sorted(keys):
        more = f", and {len(names) - 5} more" if len(names) > 5 else ""
        raise ValueError(f"{problem} {len(names)} weight(s): {', '.join(names[:5])}{more}")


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
