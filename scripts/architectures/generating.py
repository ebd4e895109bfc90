"""Compares our loop with transformers' on an optimized model."""

import copy
from itertools import count
from typing import Any
from unittest.mock import patch

import torch

from torch_fakelowp.hf.generation.batch import Batch
from torch_fakelowp.hf.generation.guessing import Guesser
from torch_fakelowp.program.runner import runner_of

from .tiny_models import TinyModel

_LENGTH = 12
_OPTIONS = {"max_new_tokens": _LENGTH, "do_sample": False, "no_repeat_ngram_size": 2}


def _transformers(model: Any, inputs: dict[str, Any]) -> Any:
    """``None`` if it cannot take these."""
    torch.manual_seed(0)
    try:
        return type(model).generate(model, **copy.deepcopy(inputs))
    except Exception:
        return None


def _ours(model: Any, inputs: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    return model.generate(**copy.deepcopy(inputs))


def _has_guessed(model: Any, inputs: dict[str, Any], expected: Any) -> bool:
    """With a right guess and then a wrong one in turn. The cache would show any bit that moved."""
    answer, turns = expected.sequences[0].tolist(), count()

    def guess(_: Guesser, most: int) -> list[int]:
        return (answer[-1 - most : -1][:2] + [7] * (next(turns) % 2))[:most]

    with patch.object(Guesser, "guess", guess):
        actual = _ours(model, inputs)
    torch.testing.assert_close(actual.sequences, expected.sequences)
    has_guessed = next(turns) > 1  # after a step that fails, it asks for no more
    if has_guessed:
        caches = [getattr(x.cache, "self_attention_cache", x.cache) for x in (actual, expected)]
        states = [[(layer.keys, layer.values) for layer in cache.layers] for cache in caches]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    return has_guessed


def _two_texts(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The second is shorter."""
    batch = {name: torch.cat([x, x.flip(-1)]) for name, x in inputs.items()}
    if "attention_mask" in batch:
        batch["attention_mask"][1, -1 if model.config.is_encoder_decoder else 0] = 0
    return batch


def compare_generation(tiny: TinyModel, optimized: Any) -> str:
    """Raises if a token differs. Otherwise it says how the model generates, if it does."""
    model = copy.deepcopy(optimized)
    if "generate" not in vars(model):
        return "generates with its own code" if model.can_generate() else ""
    main = model.main_input_name
    inputs = {name: x for name, x in tiny.inputs.items() if name in (main, "attention_mask")}
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 0
    alone = inputs | _OPTIONS | {"min_new_tokens": _LENGTH, "num_beams": 1}
    expected = _transformers(model, alone | {"return_dict_in_generate": True})
    if expected is None:
        return "does not generate in transformers' loop"
    with patch.object(Batch, "read_prompts", autospec=True, side_effect=Batch.read_prompts) as read:
        has_guessed = _has_guessed(model, alone | {"return_dict_in_generate": True}, expected)
    if not read.called:
        return "generates in transformers' loop"
    # The first text ends early, and leaves the batch.
    ending = {"eos_token_id": int(expected.sequences[0, 3 - _LENGTH]), "pad_token_id": 1}
    for beams in (2, 1):
        both = _two_texts(model, inputs) | _OPTIONS | ending | {"num_beams": beams}
        if (tokens := _transformers(model, both)) is not None:
            torch.testing.assert_close(_ours(model, both), tokens)
    _ours(model, alone | {"guess_ahead": False})
    how = "as Python" if runner_of(model).calls.why_python else "as a program"  # type: ignore[union-attr]
    return f"generates {how}" + " with guesses" * has_guessed
