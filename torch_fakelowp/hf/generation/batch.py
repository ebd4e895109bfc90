"""The sequences that a model is working on, with their cache and their other inputs."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ...program.loop import Loop
from . import caches
from .plainness import BY_SEQUENCE, is_plain


def _extended(model: Any, outputs: Any, inputs: dict[str, Any], count: int = 1) -> dict[str, Any]:
    more = {"num_new_tokens": count} if count > 1 else {}
    return model._update_model_kwargs_for_generation(
        outputs, dict(inputs), is_encoder_decoder=model.config.is_encoder_decoder, **more
    )


def _step(model: Any, tokens: Tensor, /, **inputs: Any) -> tuple[Tensor, dict[str, Any]]:
    """All of it becomes one program, with transformers' work before and after the model's."""
    prepared = model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **inputs)
    outputs = model(**prepared, return_dict=True)
    return outputs.logits, _extended(model, outputs, inputs)


def _check(model: Any, tokens: Tensor, unread: Tensor, /, **inputs: Any) -> Tensor:
    """The logits after each of ``unread``. It is a tensor so that one program takes any length."""
    prepared = model.prepare_inputs_for_generation(
        tokens, next_sequence_length=unread.shape[1], **inputs
    )
    return model(**prepared, return_dict=True).logits


def _with_rows(inputs: dict[str, Any], rows: Any) -> dict[str, Any]:
    """All but the cache."""
    picked = {name: inputs[name][rows] for name in BY_SEQUENCE if inputs.get(name) is not None}
    if encoded := inputs.get("encoder_outputs"):
        picked["encoder_outputs"] = type(encoded)(**{key: x[rows] for key, x in encoded.items()})
    return inputs | picked


class Batch:
    """``rows`` says where each sequence stood in the first batch."""

    def __init__(
        self, model: Any, tokens: Tensor, config: Any, inputs: dict[str, Any], may_change: bool
    ) -> None:
        """``may_change`` says whether the model may be changed between two steps."""
        self.tokens, self.rows = tokens, list(range(len(tokens)))
        self._model, self._config = model, config
        self._loop, self._guesses = Loop(model, inputs, may_change), 0
        self.is_plain = is_plain(model, inputs)
        is_users = getattr(self.cache, "_is_user_defined", False)
        self.can_shrink = self.is_plain and not (is_users or config.return_dict_in_generate)

    @property
    def cache(self) -> Any:
        return self._loop.state.get("cache")

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: Any) -> None:
        """Brings the cache up to date, which the user may hold, however the loop has ended."""
        _ = self._loop.state

    def read_prompts(self) -> Tensor:
        model, config, inputs = self._model, self._config, self._loop.state
        copies, length = max(config.num_beams, config.num_return_sequences), self.tokens.shape[1]
        if copies > 1 and self.can_shrink:
            # With a cache of its own, since only the result shows whether it can be repeated.
            once = _with_rows(inputs, slice(None, None, copies)) | {"cache": deepcopy(self.cache)}
            outputs = model._prefill(self.tokens[::copies], config, once)
            if caches.is_filled(outputs.get("cache"), length):
                self._loop.state = _extended(model, outputs, inputs)
                caches.repeat(self.cache, copies, are_beams=config.num_beams > 1)
                return outputs.logits[:, -1:].repeat_interleave(copies, 0)
        outputs = model._prefill(self.tokens, config, inputs)
        self._loop.state = _extended(model, outputs, inputs)
        self.is_plain = self.is_plain and caches.is_filled(self.cache, length)
        self.can_shrink &= self.is_plain
        return outputs.logits

    def step(self, guesses: list[int]) -> Tensor:
        """The logits after the last token, and after each guess. Those join ``tokens``."""
        if not guesses:
            return self._loop.step(_step, self.tokens)
        self.tokens = torch.cat([self.tokens, torch.tensor([guesses])], 1)
        inputs = _extended(self._model, {}, self._loop.state, len(guesses))
        inputs.pop("logits_to_keep", None)
        logits = self._loop.call(_check, self.tokens, self.tokens[:, -1 - len(guesses) :], **inputs)
        self._guesses = len(guesses)
        return logits

    def go_on_from(self, tokens: Tensor, length: int) -> None:
        """Takes back the guesses that the first ``length`` of these tokens have no place for."""
        if self._guesses:
            wrong = self.tokens.shape[1] + 1 - length
            caches.rewind(self.cache, wrong)
            self._loop.state = _extended(
                self._model, {}, self._loop.state, self._guesses + 1 - wrong
            )
        self.tokens, self._guesses = tokens, 0

    def keep(self, places: list[int]) -> None:
        caches.select(self.cache, places, len(self.rows))
        self._loop.state = _with_rows(self._loop.state, places)
        self.tokens, self.rows = self.tokens[places], [self.rows[place] for place in places]

    def branch(self, parents: list[int], last: list[int]) -> None:
        """Each sequence becomes its parent and one more token.

        If the batch can shrink, a parent has to be its own parent.
        """
        model, order = self._model, torch.tensor(parents)
        if self.can_shrink:
            caches.follow_parents(self.cache, self.tokens, parents)
        elif self.cache is not None and hasattr(model, "_reorder_cache"):
            self._loop.state["cache"] = model._reorder_cache(self.cache, order)
        elif self.cache is not None:
            self.cache.reorder_cache(order)
        self.tokens = torch.cat([self.tokens[order], torch.tensor(last)[:, None]], 1)
