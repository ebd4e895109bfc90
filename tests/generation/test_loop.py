"""What goes on around the tokens: streamers, stopping, caches, copies, and leaving the loop."""

import copy
import gc
import inspect
import pickle
import signal
import weakref

import pytest
import torch
from generators import END, build, ours, prompts_for, shared, steps_of, theirs, transformers
from helpers import assert_same_bits
from programs import is_program

import torch_fakelowp as flp
from torch_fakelowp.hf.generation.batch import Batch
from torch_fakelowp.hf.generation.guessing import Guesser

LLAMA = "LlamaForCausalLM"
LONG = {"min_new_tokens": 40, "max_new_tokens": 40}


class Streamer:
    def __init__(self, on_put=lambda _: None):
        self.received, self._on_put = [], on_put

    def put(self, tokens):
        self.received.append(tokens.tolist())
        self._on_put(len(self.received) - 1)

    def end(self):
        self.received.append("end")


def assert_same_caches(a, b):
    for x, y in zip(a.layers, b.layers, strict=True):
        assert x.get_seq_length() == y.get_seq_length()
        assert_same_bits(x.keys, y.keys)
        assert_same_bits(x.values, y.values)


@pytest.mark.parametrize("lengths", [[20], [4, 9, 6]])
def test_streamers_and_criteria_see_what_they_would_in_transformers(lengths):
    model, seen = shared(LLAMA), []
    for generate in (ours, theirs):
        streamer, calls = Streamer(), []

        def criterion(tokens, scores, calls=calls):
            calls.append(tokens.tolist())
            return torch.arange(len(tokens)) * 7 + 45 < tokens.shape[1]

        call = {"streamer": streamer, "stopping_criteria": [criterion], "max_new_tokens": 60}
        tokens = generate(model, **prompts_for(model, lengths), **call)
        seen.append((tokens.tolist(), streamer.received, calls))
    assert seen[0] == seen[1]


def test_beams_with_a_criterion_of_the_users():
    model = shared(LLAMA)
    call = prompts_for(model, [4, 9]) | {"num_beams": 3, "max_new_tokens": 20}
    call["stopping_criteria"] = [lambda tokens, _: tokens[:, -2:].sum(1) % 5 == 0]
    assert torch.equal(ours(model, **call), theirs(model, **call))


@pytest.mark.parametrize("name", [LLAMA, "MistralForCausalLM"])
@pytest.mark.parametrize("lengths", [[20], [4, 9, 6]])
def test_the_cache_is_that_of_transformers_and_a_chat_goes_on_from_it(name, lengths):
    model, results = shared(name), []
    for generate in (ours, theirs):
        call = prompts_for(model, lengths)
        stops = {"stopping_criteria": [lambda x, _: torch.arange(len(x)) + 35 < x.shape[1]]}
        first = generate(model, **call, **stops, **LONG, return_dict_in_generate=True)
        tokens = torch.cat([first.sequences, call["input_ids"][:, -3:]], 1)
        mask = torch.nn.functional.pad(call["attention_mask"], (0, 99), value=1)
        again = {"attention_mask": mask[:, : tokens.shape[1]], "cache": first.cache}
        results.append((generate(model, tokens, **again, **LONG), first))
    (a, first_a), (b, first_b) = results
    assert torch.equal(a, b) and type(first_a) is type(first_b)
    assert_same_caches(first_a.cache, first_b.cache)


@pytest.mark.parametrize("place", ["put", "choose"])
def test_an_interrupt_leaves_no_guess_in_the_cache(place, monkeypatch):
    model, cache = shared("MistralForCausalLM"), transformers.DynamicCache()
    streamer, step = Streamer(), Batch.step

    def put(tokens):
        streamer.received.append(tokens)
        if place == "put" and len(streamer.received) > 30:
            raise KeyboardInterrupt

    def interrupted(batch, guesses):
        logits = step(batch, guesses)
        if place == "choose" and len(guesses) > 5:
            raise KeyboardInterrupt
        return logits

    monkeypatch.setattr(Batch, "step", interrupted)
    given = transformers.TextStreamer(None)
    given.put = put
    with pytest.raises(KeyboardInterrupt):
        model.generate(**prompts_for(model, [20]), **LONG, cache=cache, streamer=given)
    assert {layer.get_seq_length() for layer in cache.layers} == {20 + len(streamer.received) - 2}


def test_a_criterion_that_reads_the_cache_sees_no_guess():
    model, results = shared("MistralForCausalLM"), []
    for generate in (ours, theirs):
        cache = transformers.DynamicCache(config=model.config)

        def is_full(tokens, scores, cache=cache):
            return torch.tensor([cache.get_seq_length() + cache.layers[0].keys.dim() >= 49])

        call = {"cache": cache, "stopping_criteria": [is_full]}
        results.append(generate(model, **prompts_for(model, [20]), **LONG, **call))
    assert torch.equal(*results)


def test_a_guess_past_the_last_position_is_no_error(monkeypatch):
    model = build("GPT2LMHeadModel", n_positions=40)
    monkeypatch.setattr(Guesser, "guess", lambda _, most: [3] * min(most, 17))
    call = prompts_for(model, [20]) | {"position_ids": torch.arange(8, 28)[None]}
    call |= {
        "max_new_tokens": 20,
        "stopping_criteria": [lambda x, _: x[:, 0] * 0 + x.shape[1] > 25],
    }
    assert torch.equal(ours(model, **call), theirs(model, **call))


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu"), lambda: torch.device("cpu")])
def test_under_a_mode_of_torch(context, beams):
    model = shared(LLAMA)
    call = prompts_for(model, [20]) | {"max_new_tokens": 12, "num_beams": beams}
    with context():
        assert torch.equal(ours(model, **call), theirs(model, **call))


def test_beams_with_no_token_left_end_where_they_are():
    model = shared(LLAMA)
    call = {"num_beams": 2, "no_repeat_ngram_size": 1, "min_new_tokens": 50, "max_new_tokens": 50}
    tokens = ours(model, torch.tensor([[5]]), **call)
    assert sorted(tokens[0].tolist()) == [token for token in range(40) if token != END]


def test_ctrl_c_stops_it_and_the_model_works_afterwards():
    model = shared(LLAMA)
    call = prompts_for(model, [6]) | LONG
    expected = model.generate(**call)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in (0.003, 0.011, 0.05):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, 0.1)
                model.generate(**call | {"min_new_tokens": 10**5, "max_new_tokens": 10**5})
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert torch.equal(ours(model, **call), expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_streamer_can_change_the_model():
    model, results = build(LLAMA), []
    layers = model.model.layers

    def change(count):
        for layer in layers:
            layer.self_attn.scaling = 0.25 if count < 30 else -3.0

    call = prompts_for(model, [6]) | LONG | {"no_repeat_ngram_size": 2}
    for generate in (ours, theirs):
        results.append(generate(model, **call, streamer=Streamer(change)))
    change(0)
    assert torch.equal(*results) and not torch.equal(results[0], ours(model, **call))


def steer(module, args, output):
    return torch.cat([output[:, :-1], output[:, -1:].roll(1, -1)], 1)


@pytest.mark.parametrize("cause", ["hook", "method", "option", "dynamic", "state", "old attention"])
def test_it_does_not_guess_where_that_could_change_a_token(cause):
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = {
        "hook": lambda: build(LLAMA),
        "method": lambda: build(LLAMA),
        "option": lambda: build(LLAMA),
        "dynamic": lambda: build(LLAMA, rope_parameters=scaling, max_position_embeddings=64),
        "state": lambda: shared("MambaForCausalLM"),
        "old attention": lambda: shared("BloomForCausalLM"),
    }[cause]()
    if cause == "hook":
        model.model.layers[0].mlp.register_forward_hook(steer)
    elif cause == "method":
        prepare = model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = lambda *args, **kwargs: prepare(*args, **kwargs)
    elif cause == "option":
        model.generation_config.guess_ahead = False
    call = prompts_for(model, [20]) | LONG
    tokens, steps = steps_of(lambda: model.generate(**call))
    assert steps == [(1, 0)] * 40
    assert torch.equal(tokens, theirs(model, **call))


def test_guesses_grow_where_a_text_repeats_and_stop_where_they_fail():
    text = list(range(100))
    guesser = Guesser(text + text[:2])
    assert guesser.guess(100) == []
    for token in text[2:20]:
        guesser.add(token)
    assert guesser.guess(100) == text[20:37] and guesser.guess(9) == text[20:29]
    # Each phrase comes again and again, and never goes on in the same way.
    wasted = []
    for ending in range(1000, 1040):
        for token in [ending, *range(200, 208)]:
            guesser.add(token)
        wasted.append(len(guesser.guess(100)))
    assert any(wasted[:5]) and not any(wasted[20:])


@pytest.mark.parametrize("edit", [[500, 30], [31], [500, 31], [500, 501, 30]], ids=str)
def test_guesses_go_on_right_after_a_small_edit(edit):
    guesser = Guesser(list(range(100)))
    for token in [*range(30), *edit]:
        guesser.add(token)
    assert guesser.guess(3) == [edit[-1] + i for i in (1, 2, 3)]


class Processor(transformers.RepetitionPenaltyLogitsProcessor):
    def __call__(self, tokens, scores):
        return -scores


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [Processor(1.5)]},
        {"logits_processor": [Processor(1.5)], "num_beams": 2},
        {"prefix_allowed_tokens_fn": lambda *_: [5, 6]},
        {"sequence_bias": [[[7], 100.0]]},
        {"do_sample": True, "typical_p": 0.5},
        {"do_sample": True, "num_beams": 2},
        {"guidance_scale": 3.0},
        {"prompt_lookup_num_tokens": 3},
        {"return_dict_in_generate": True, "output_scores": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_any_other_option_runs_transformers_loop(options):
    model = shared(LLAMA)
    call = prompts_for(model, [7]) | options | {"max_new_tokens": 6}
    torch.manual_seed(0)
    result, steps = steps_of(lambda: model.generate(**call))
    torch.manual_seed(0)
    assert not steps and torch.equal(result[0], theirs(model, **call)[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2, "streamer": Streamer()}, "cannot be used with beam search"),
        ({"bad_words_ids": [[400]]}, "vocabulary size is 40"),
        ({"stop_strings": ["a"]}, "tokenizer"),
        ({"temperatur": 1}, "temperatur"),
        ({"do_sample": True, "suppress_tokens": list(range(40))}, "all are banned"),
        ({"forced_eos_token_id": 400}, "forced token 400 is outside the vocabulary"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    model = shared(LLAMA)
    with pytest.raises((ValueError, RuntimeError), match=cause):
        model.generate(**prompts_for(model, [7]), **options, max_new_tokens=3)


def test_other_ways_to_call_it():
    model = shared(LLAMA)
    tokens = prompts_for(model, [7])["input_ids"]
    config = transformers.GenerationConfig(max_new_tokens=9, num_beams=2, eos_token_id=END)
    embedded = model.get_input_embeddings()(tokens)
    calls = [
        ((tokens, config), {}),
        ((tokens,), {"max_new_tokens": 9, "use_cache": False, "num_beams": 2}),
        ((), {"inputs_embeds": embedded, "max_new_tokens": 9}),
        ((), {"max_new_tokens": 9, "custom_generate": None}),
        (
            (torch.cat([tokens, tokens.flip(1) - 1]),),
            {
                "position_ids": torch.arange(7)[None],
                "max_new_tokens": 9,
                "num_beams": 1,
                "eos_token_id": list(range(2, 40, 2)),
            },
        ),
        ((tokens.int(),), {"max_new_tokens": 9, "prefill_chunk_size": 3}),
        ((tokens,), {"max_new_tokens": 9, "cache_implementation": "static"}),
    ]
    for args, options in calls:
        with torch.inference_mode():
            assert torch.equal(ours(model, *args, **options), theirs(model, *args, **options))
    assert inspect.signature(model.generate) == inspect.signature(
        type(model).generate.__get__(model)
    )


def test_copies_have_the_loop_and_a_float_model_has_not():
    # From now on torch lists every new module, and no program may reach other models through that.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    model = build(LLAMA)
    call = prompts_for(model, [7]) | {"max_new_tokens": 12, "no_repeat_ngram_size": 1}
    expected = ours(model, **call)
    assert is_program(model)
    for other in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(ours(other, **call), expected)
    assert "generate" not in vars(flp.to_float(model))
    gc.collect()
    gc.disable()
    try:
        alive, generate = weakref.ref(model), model.generate
        del model
        assert alive() is None
        tokens, steps = steps_of(lambda: generate(**call))
        assert steps and torch.equal(tokens, expected)
    finally:
        gc.enable()
