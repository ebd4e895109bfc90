"""Merges a peft adapter into its base model."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from .source_files import has_weights

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Adapter:
    """``base`` is the model that it names, or None if that model's weights lie beside it."""

    def __init__(self, name: str) -> None:
        try:
            import peft
        except ImportError:
            raise ImportError(f"{name} holds an adapter; run: pip install peft") from None
        self.name, self.config = name, peft.PeftConfig.from_pretrained(name)
        if self.config.is_prompt_learning or self.config.is_adaption_prompt:
            raise ValueError(
                f"{name} holds a learned prompt, which cannot be merged into weights. Convert its "
                "base model, and load the adapter on the result"
            )
        self.base = None if has_weights(Path(name)) else self.config.base_model_name_or_path
        self.revision = self.config.revision if self.base else None
        if not (self.base or has_weights(Path(name))):
            raise ValueError(f"{name} names no base model; set base_model_name_or_path in {CONFIG}")
        stored = peft.load_peft_weights(name, device="cpu")
        self.shapes = {key.removeprefix(_PREFIX): value.shape for key, value in stored.items()}

    @contextmanager
    def base_alone(self) -> Iterator[str]:
        """transformers would load an adapter beside the weights, and report only on its keys."""
        with TemporaryDirectory() as links:
            for entry in () if self.base else Path(self.name).iterdir():
                if entry.name != CONFIG:
                    Path(links, entry.name).symlink_to(entry.resolve())
            yield self.base or links

    def fit(self, config: Any) -> None:
        """Gives the base's config the head that the adapter was trained with."""
        recorded = (self.config.auto_mapping or {}).get("base_model_class")
        if class_name := recorded or _CLASSES.get(self.config.task_type or ""):
            config.architectures = [class_name]
        for key, shape in self.shapes.items():
            is_head = re.fullmatch(r"(classifier(\.out_proj)?|score)\.weight", key)
            if is_head and shape[0] != config.num_labels:
                config.num_labels = shape[0]

    def merge_into(self, model: Any) -> tuple[Any, list[str], list[str]]:
        """Also returns the keys that the adapter lacks, and those of its own that went unread."""
        import peft

        tables = {n: m for n, m in model.named_modules() if isinstance(m, nn.Embedding)}
        for name, table in tables.items():
            shape = self.shapes.get(f"{name}.weight", self.shapes.get(f"{name}.base_layer.weight"))
            if shape and shape != table.weight.shape and table is model.get_input_embeddings():
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about ties and keys, which are checked here
            adapted = peft.get_peft_model(model, self.config)
            found = adapted.load_adapter(self.name, "default", torch_device="cpu")
            # Merging writes into a weight, which must not reach a layer that is tied to it.
            for module in adapted.modules():
                if (layer := getattr(module, "base_layer", None)) and hasattr(layer, "weight"):
                    layer.weight = nn.Parameter(layer.weight.detach().clone())
            merged = adapted.merge_and_unload(safe_merge=True)
        self._settle_ties(merged)
        return merged, found.missing_keys, found.unexpected_keys

    def _settle_ties(self, model: Any) -> None:
        ties = [map(model.get_parameter, keys) for keys in model.all_tied_weights_keys.items()]
        if all(torch.equal(*pair) for pair in ties):
            model.tie_weights()
        elif model.config.is_encoder_decoder:
            raise ValueError(
                f"{self.name} changes only some of the layers that share the embeddings, so it "
                "cannot be merged. Convert its base model, and load the adapter on the result"
            )
        else:
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
            model.all_tied_weights_keys = {}
