"""The sequences that a model is working on, with their cache and their other inputs."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ...program.loop import Loop
from . import caches
from .independence import BY_SEQUENCE, is_independent


def _extended(model: Any, outputs: Any, inputs: dict[str, Any], count: int = 1) -> dict[str, Any]:
    more = {"num_new_tokens": count} if count > 1 else {}
    return model._update_model_kwargs_for_generation(
        outputs, dict(inputs), is_encoder_decoder=model.config.is_encoder_decoder, **more
    )


def _step(model: Any, tokens: Tensor, /, **inputs: Any) -> tuple[Tensor, dict[str, Any]]:
    """All of it becomes one program, with transformers' work before and after the model's."""
    unread = 1 if inputs["use_cache"] else None
    prepared = model.prepare_inputs_for_generation(tokens, next_sequence_length=unread, **inputs)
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
    """``rows`` says where each sequence stood in the first batch. ``tokens`` ends with ``guesses``.

    If it ``can_rearrange``, its cache is the loop's own, and no sequence depends on another.
    """

    def __init__(
        self, model: Any, tokens: Tensor, config: Any, inputs: dict[str, Any], may_change: bool
    ) -> None:
        """``may_change`` says whether the user's code runs between two steps."""
        self.tokens, self.rows, self.guesses = tokens, list(range(len(tokens))), 0
        self._model, self._config, self._may_change = model, config, may_change
        self._loop, self._can_rewind = Loop(model, inputs, may_change), False
        self._is_independent = is_independent(model, inputs, len(tokens))
        is_users = getattr(self.cache, "_is_user_defined", False)
        self.can_rearrange = self._is_independent and not (
            is_users or config.return_dict_in_generate
        )
        # That code could read the guesses in a cache that it holds.
        self.can_guess = not (is_users and may_change)

    @property
    def cache(self) -> Any:
        return self._loop.state.get("cache")

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: Any) -> None:
        """However the loop has ended, the cache is up to date, and holds no unchecked guess."""
        cache = self.cache
        if self._can_rewind:
            caches.rewind(cache, self.tokens.shape[1] - self.guesses - 1)

    def read_prompts(self) -> Tensor:
        model, config, inputs = self._model, self._config, self._loop.state
        copies, length = max(config.num_beams, config.num_return_sequences), self.tokens.shape[1]
        if copies > 1 and self.can_rearrange:
            # Each prompt is read once. If the cache then turns out to be one that cannot be
            # repeated, all copies are read after all, for which the empty one is kept.
            once = _with_rows(inputs, slice(None, None, copies)) | {"cache": deepcopy(self.cache)}
            outputs = model._prefill(self.tokens[::copies], config, once)
            if caches.is_filled(outputs.get("cache"), length):
                self._loop.state = _extended(model, outputs, inputs)
                caches.repeat(self.cache, copies, are_beams=config.num_beams > 1)
                return outputs.logits[:, -1:].repeat_interleave(copies, 0)
        outputs = model._prefill(self.tokens, config, inputs)
        self._loop.state = _extended(model, outputs, inputs)
        self._is_independent = self._is_independent and caches.is_filled(self.cache, length)
        self.can_rearrange &= self._is_independent
        self.can_guess &= self._is_independent
        return outputs.logits

    def step(self, guesses: list[int]) -> Tensor:
        """The logits after the last token, and after each guess that it has checked."""
        self._can_rewind = self._is_independent and self._config.num_beams == 1
        if guesses and self._may_change:
            self.can_guess = is_independent(self._model, self._loop.state, len(self.rows))
        if guesses and self.can_guess:
            known = self.tokens
            try:
                return self._check(guesses)
            except Exception:
                # A guess may go where the text never would, as past the last position.
                caches.rewind(self.cache, known.shape[1] - 1)
                self.tokens, self.guesses, self.can_guess = known, 0, False
        return self._loop.step(_step, self.tokens)

    def _check(self, guesses: list[int]) -> Tensor:
        tokens = torch.cat([self.tokens, self.tokens.new_tensor([guesses])], 1)
        self.tokens, self.guesses = tokens, len(guesses)
        inputs = _extended(self._model, {}, self._loop.state, len(guesses))
        inputs.pop("logits_to_keep", None)
        return self._loop.call(_check, tokens, tokens[:, -1 - len(guesses) :], **inputs)

    def go_on_from(self, tokens: Tensor) -> None:
        """The last of them is unread. Any guess that they do not have before it is taken back."""
        if self.guesses:
            caches.rewind(self.cache, tokens.shape[1] - 1)
            added = tokens.shape[1] - (self.tokens.shape[1] - self.guesses)
            self._loop.state = _extended(self._model, {}, self._loop.state, added)
        self.tokens, self.guesses = tokens, 0

    def keep(self, places: list[int]) -> None:
        caches.select(self.cache, places, len(self.rows))
        self._loop.state = _with_rows(self._loop.state, places)
        self.tokens, self.rows = self.tokens[places], [self.rows[place] for place in places]

    def branch(self, parents: list[int], last: list[int]) -> None:
        """Each sequence becomes its parent and one more token.

        If it can rearrange, each parent has to stay in its place, and is copied to the others.
        """
        model, order = self._model, self.tokens.new_tensor(parents)
        if self.can_rearrange:
            caches.follow_parents(self.cache, self.tokens, parents)
        elif self.cache is not None and hasattr(model, "_reorder_cache"):
            self._loop.state["cache"] = model._reorder_cache(self.cache, order)
        elif self.cache is not None:
            self.cache.reorder_cache(order)
        self.tokens = torch.cat([self.tokens[order], self.tokens.new_tensor(last)[:, None]], 1)
