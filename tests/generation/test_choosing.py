"""The native choice of a token, against the reference and against transformers' processors."""

import pytest
import torch
from generators import VOCABULARY, ours, prompts_for, shared, theirs
from helpers import error_of, float_dtypes, ops, seeds, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_fakelowp import reference

sizes = st.sampled_from([1, 2, 15, 129, 1000])


def chooser(seed=None, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    native = torch.classes.fakelowp._TokenChooser()
    if seed is not None:
        native.sample(seed, temperature, top_k or 2**62, top_p, min_p)
    return native


def choose(native, logits, position=3):
    """Row i of the logits stands in row 5 + i of the batch."""
    tokens = torch.zeros(len(logits), position, dtype=torch.int64)
    return native.choose(logits[:, None], tokens, [*range(5, 5 + len(logits))], 0)[1]


def random_logits(size, dtype, spread):
    """They are strided, and some tie or are banned."""
    logits = (torch.randn(size, 4) * spread).to(dtype).T
    logits[1] = logits[1].round()
    logits[2, 1::2] = -torch.inf
    return logits


@settings(max_examples=40)
@given(
    seed=seeds,
    size=sizes,
    dtype=float_dtypes,
    spread=st.sampled_from([0, 0.5, 4, 1000]),
    filters=st.tuples(
        st.sampled_from([1.0, 0.3, 5.0]),
        st.sampled_from([None, 1, 7, 50]),
        st.sampled_from([1.0, 0.0, 0.6, 0.99]),
        st.sampled_from([0.0, 0.05, 1.0]),
    ),
)
def test_draws_are_the_references(isa, seed, size, dtype, spread, filters):
    torch.manual_seed(seed)
    logits = random_logits(size, dtype, spread)
    expected = [
        reference.draw_token(row, seed, 5 + i, 3, *filters)
        for i, row in enumerate(to_numpy(logits))
    ]
    assert choose(chooser(seed, *filters), logits) == expected


@settings(max_examples=30)
@given(seed=seeds, size=sizes, dtype=float_dtypes, odd=st.sampled_from(["nan", "inf", "-inf"]))
def test_greedy_search_is_argmax(seed, size, dtype, odd):
    torch.manual_seed(seed)
    logits = random_logits(size, dtype, 3)
    logits[3, size // 2 :: 3] = logits[0] = float(odd)
    assert choose(chooser(), logits) == logits.argmax(1).tolist()


@settings(max_examples=20)
@given(seed=seeds, size=st.sampled_from([2, 15, 129, 1000]), dtype=float_dtypes)
def test_beams_get_their_best_continuations(isa, seed, size, dtype):
    torch.manual_seed(seed)
    logits, scores = random_logits(size, dtype, 3), torch.randn(4)
    totals = torch.from_numpy(reference.softmax(to_numpy(logits), log=True)) + scores[:, None]
    best, places = totals.reshape(2, -1).sort(descending=True, stable=True)
    tokens = torch.zeros(4, 1, dtype=torch.int64)
    found = chooser().continue_beams(logits[:, None], tokens, [0, 1, 2, 3], scores.tolist(), 2, 3)
    assert found[0] == best[:, :3].flatten().tolist()
    found_places = [beam % 2 * size + token for beam, token in zip(*found[1:], strict=True)]
    assert found_places == places[:, :3].flatten().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 8, "temperature": 2.0},
        {"top_k": 0, "top_p": 0.7, "temperature": 1.5},
        {"top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_sampling_has_the_distribution_of_transformers(options):
    model, draws = shared("LlamaForCausalLM"), 10_000
    call = prompts_for(model, [3]) | options | {"do_sample": True, "max_new_tokens": 1}
    scores = theirs(model, **call, return_dict_in_generate=True, output_scores=True).scores[0][0]
    expected = scores.softmax(0) * draws
    counts = ours(model, **call, num_return_sequences=draws)[:, -1].bincount(minlength=VOCABULARY)
    allowed = expected > 0
    assert allowed.sum() > 3 and not counts[~allowed].any()
    # Pearson's statistic, within four standard deviations of its mean.
    freedom = int(allowed.sum()) - 1
    assert ((counts - expected) ** 2 / expected)[allowed].sum() < freedom + 4 * (2 * freedom) ** 0.5


def test_draws_at_neighbouring_positions_are_independent():
    native, logits = chooser(0), torch.zeros(4000, 4)
    first, second = (torch.tensor(choose(native, logits, position)) for position in (3, 4))
    for a, b in ((first, second), (first[1:], second[:-1]), (first[1:], first[:-1])):
        assert ((4 * a + b).bincount() - 250).abs().max() < 60


def test_one_seed_gives_one_text_on_every_kernel_set(isa):
    model = shared("LlamaForCausalLM")
    call = {"do_sample": True, "temperature": 1.5, "top_p": 0.9, "max_new_tokens": 12}
    torch.manual_seed(7)
    tokens = ours(model, torch.tensor([[5, 6, 7]] * 2), **call)
    assert tokens[:, 3:].tolist() == [
        [8, 15, 25, 23, 2, 0, 0, 0, 0, 0, 0, 0],
        [37, 12, 31, 38, 14, 7, 5, 6, 22, 7, 5, 5],
    ]


def test_bad_input_names_its_cause():
    logits, tokens = torch.zeros(2, 1, 9), torch.zeros(2, 3, dtype=torch.int64)
    assert "do not have 2 positions" in error_of(chooser().choose, logits, tokens, [0, 1], 1)
    assert "each of 1 sequences" in error_of(chooser().choose, logits, tokens, [0], 0)
    assert "tokens" in error_of(chooser().choose, logits, tokens.float(), [0, 1], 0)
    assert "NaN or infinity" in error_of(choose, chooser(0), logits[:, 0] / 0)
    assert "NaN or infinity" in error_of(choose, chooser(0, top_k=2), 1 / logits[:, 0])
    assert "no groups of 3" in error_of(
        chooser().continue_beams, logits, tokens, [0, 1], [0.0, 0.0], 3, 6
    )
    assert "have to be positive" in error_of(chooser, 0, 0.0)
    cache = torch.zeros(2, 1, 3, 4)
    assert "its own parent" in error_of(ops._follow_parents, [cache], tokens, [1, 0])
    assert "cannot lose 2 and keep 2" in error_of(ops._rewound, cache, 2, 2)
