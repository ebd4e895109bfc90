"""Our loop gives the tokens of transformers' loop."""

import random

import pytest
import torch
from generators import (
    ARCHITECTURES,
    END,
    VOCABULARY,
    build,
    ours,
    prompts_for,
    shared,
    steps_of,
    theirs,
)
from programs import is_program

every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)
CHOICES = {
    "repetition_penalty": [0.6, 1.3],
    "no_repeat_ngram_size": [1, 2, 3],
    "bad_words_ids": [[[7], [9, 9], [11, 4, 30]]],
    "min_length": [14],
    "min_new_tokens": [6],
    "suppress_tokens": [[3, 17, 21, 500]],
    "begin_suppress_tokens": [list(range(20))],
    "forced_bos_token_id": [8],
    "forced_eos_token_id": [END],
    "eos_token_id": [[END, 12, 25], list(range(2, 12))],
    "renormalize_logits": [True],
}
FOR_SOURCES = {"encoder_repetition_penalty": [1.4], "encoder_no_repeat_ngram_size": [1, 2]}
FOR_BEAMS = {
    "length_penalty": [-1.0, 0.0, 2.0],
    "early_stopping": [True, "never"],
    "num_return_sequences": [2],
}


def random_call(model, seed):
    rng = random.Random(seed)
    beams = [1, 1, 2, 4][seed % 4]
    choices = CHOICES | (FOR_BEAMS if beams > 1 else {})
    if model.main_input_name == "input_ids":
        choices |= FOR_SOURCES
    options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}
    lengths = [rng.randint(1, 12) for _ in range(1 if seed % 8 in (0, 1, 2) else 3)]
    return prompts_for(model, lengths, seed) | options | {"num_beams": beams, "max_new_tokens": 16}


@every_architecture
def test_a_sweep_of_options(name):
    model = shared(name)
    for seed in range(16):
        call = random_call(model, seed)
        expected = theirs(model, **call).tolist()
        assert ours(model, **call).tolist() == expected, call
        if seed % 8 < 2:
            assert ours(model, **call, guess_ahead=False).tolist() == expected, call


@pytest.mark.parametrize("attention", ["int", "float32"])
@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "MistralForCausalLM", "BartForConditionalGeneration"]
)
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3}])
def test_right_and_wrong_guesses_change_no_token(name, attention, options, monkeypatch):
    model, rng = shared(name, attention), random.Random(0)
    options = options | {"min_new_tokens": 60, "max_new_tokens": 60, "no_repeat_ngram_size": 2}
    for seed, length in enumerate([4, 50]):
        call = prompts_for(model, [length], seed) | options
        torch.manual_seed(seed)
        expected = ours(model, **call, guess_ahead=False)

        def guess(_, most, answer=expected[0].tolist()):  # noqa: B008
            coming = answer[-1 - most : -1][: rng.randrange(16)]
            return [token if rng.random() < 0.8 else 3 for token in coming]

        monkeypatch.setattr("torch_fakelowp.hf.generation.Guesser.guess", guess)
        torch.manual_seed(seed)
        tokens, steps = steps_of(lambda call=call: model.generate(**call))
        assert torch.equal(tokens, expected)
        assert len(steps) < 40 and sum(guesses + 1 for _, guesses in steps) > 70
    assert is_program(model)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("attention", ["int", "float32"])
def test_finished_sequences_leave_the_batch(beams, attention):
    model = shared("T5ForConditionalGeneration", attention)
    call = prompts_for(model, [3, 9, 5, 7, 2, 8]) | {"num_beams": beams, "max_new_tokens": 30}
    call |= {"eos_token_id": list(range(2, VOCABULARY, 5)), "no_repeat_ngram_size": 1}
    tokens, steps = steps_of(lambda: model.generate(**call))
    assert torch.equal(tokens, theirs(model, **call))
    assert steps[0][0] == 6 * beams and steps[-1][0] < steps[0][0]


@pytest.mark.parametrize("beams", [1, 3])
def test_whispers_timestamps(beams):
    model = build("WhisperForConditionalGeneration")
    config = model.generation_config
    config.no_timestamps_token_id, config.max_initial_timestamp_index = 27, 3
    config.eos_token_id = config.pad_token_id = 24
    config._from_model_config = False
    for seed in range(6):
        config._detect_timestamp_from_logprob = seed % 2 == 0
        call = prompts_for(model, [0, 0], seed) | {"num_beams": beams, "max_new_tokens": 12}
        call |= {"return_timestamps": True, "force_unique_generate_call": True}
        tokens = ours(model, **call)
        assert torch.equal(tokens, theirs(model, **call))
        assert (tokens > 27).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = build("LlamaForCausalLM").to(dtype)
    call = prompts_for(model, [20]) | {"max_new_tokens": 30, "repetition_penalty": 0.8}
    assert torch.equal(ours(model, **call), theirs(model, **call))
