import pytest
import torch
from helpers import CONFIGS, assert_same_bits, count_our_calls, error_of, relative_error, seeds
from hypothesis import given
from hypothesis import strategies as st
from journeys import assert_same_results, check_graphs, check_storage
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import torch_fakelowp as flp

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
KINDS = {"LSTM": [{}, {"proj_size": 5}], "GRU": [{}], "RNN": [{}, {"nonlinearity": "relu"}]}
variants = st.sampled_from([(name, options) for name in KINDS for options in KINDS[name]])


def assert_near(actual, expected, config):
    tolerance = 1e-5 if config == flp.FloatConfig() else 0.3
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@given(
    seed=seeds,
    config=st.sampled_from([flp.FloatConfig()] * 10 + CONFIGS),
    variant=variants,
    layers=st.integers(1, 3),
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    ),
    form=st.sampled_from(["batch", "one sequence", "packed"]),
    has_state=st.booleans(),
)
def test_every_option_against_the_float_module(
    seed, config, variant, layers, options, form, has_state
):
    torch.manual_seed(seed)
    module = getattr(nn, variant[0])(6, 9, layers, **variant[1], **options)
    converted, x = flp.convert(module, config, kinds=["recurrent"]), torch.randn(4, 4, 6)
    lengths = [2, 4, 1, 3] if form == "packed" else [4] * 4
    second = (x[1] if module.batch_first else x[:, 1])[: lengths[1]]
    inputs = {
        "batch": x,
        "one sequence": second,
        "packed": pack_padded_sequence(x, lengths, module.batch_first, False),
    }[form]
    state = tree_map(torch.randn_like, module(inputs)[1]) if has_state else None
    with torch.no_grad():
        y, last = results = converted(inputs, state)
        assert_near(results, module(inputs, state), config)
    assert_same_results(converted(inputs, state), results)  # step by step, for the gradient
    if form != "one sequence":
        y = pad_packed_sequence(y, module.batch_first)[0] if form == "packed" else y
        own_state = tree_map(lambda each: each[:, 1], state) if has_state else None
        expected = y[1] if module.batch_first else y[:, 1], tree_map(lambda each: each[:, 1], last)
        assert_same_results(converted(second, own_state), expected)


@given(
    seed=seeds,
    config=st.sampled_from([flp.FloatConfig()] * 10 + CONFIGS),
    variant=variants,
    options=st.tuples(*[st.booleans()] * 3),
)
@torch.no_grad()
def test_cells_against_the_float_ones(seed, config, variant, options):
    torch.manual_seed(seed)
    (name, extra), (bias, is_batch, has_state) = variant, options
    cell = getattr(nn, f"{name}Cell")(6, 9, bias, **(extra if name == "RNN" else {}))
    x = torch.randn(3, 6) if is_batch else torch.randn(6)
    state = cell(x) if has_state else None
    assert_near(flp.convert(cell, config, kinds=["recurrent"])(x, state), cell(x, state), config)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.LSTM(6, 9, 2, bidirectional=True, proj_size=4), (5, 2, 6)),
        (lambda: nn.GRU(6, 9, bias=False, batch_first=True), (2, 5, 6)),
        (lambda: nn.RNN(6, 9), (5, 6)),
        (lambda: nn.LSTMCell(6, 9), (2, 6)),
        (lambda: nn.GRUCell(6, 9, bias=False), (6,)),
    ],
)
def test_storage_and_graphs(build, shape, tmp_path):
    class Holder(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)

    module, x = build().eval(), torch.randn(shape)
    converted = flp.convert(module, kinds=["recurrent"])
    assert isinstance(converted, type(module))
    check_storage(module, converted, (x,), tmp_path)
    assert_same_results(torch.compile(Holder(converted), backend="eager")(x), converted(x))
    with torch._dynamo.config.patch(allow_rnn=True):  # as one graph, which torch's own need too
        check_graphs(Holder(converted), (x,), tmp_path)


class OnPacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6)

    def forward(self, x, lengths):
        self.lstm.flatten_parameters()
        return self.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]


def test_a_packed_sequence_in_torchscript():
    converted, args = (
        flp.convert(OnPacked(), kinds="all"),
        (torch.randn(5, 2, 4), torch.tensor([3, 5])),
    )
    assert_same_bits(torch.jit.script(converted)(*args), converted(*args))


@torch.no_grad()
def test_two_calls_for_any_length_and_a_trace_takes_any_length():
    converted, x = flp.optimize(nn.GRU(32, 32).eval()), torch.randn(50, 2, 32)
    assert count_our_calls(lambda: converted(x)) == 2
    assert_same_results(torch.jit.trace(converted, x[:3])(x), converted(x))


def test_gradients_are_those_of_the_float_module():
    module, x = nn.LSTM(5, 7, 2, bidirectional=True), torch.randn(4, 3, 5, requires_grad=True)
    converted = flp.convert(module, flp.FloatConfig(), kinds="all")
    gradients = (
        torch.autograd.grad(each(x)[0].square().sum(), (x, each.bias_hh_l1))
        for each in (converted, module)
    )
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_torchs_names_read_write_and_load():
    module, other, x = nn.GRU(8, 8), nn.GRU(8, 8), torch.randn(3, 8)
    converted = flp.convert(module, kinds="all")
    assert relative_error(converted.weight_hh_l0, module.weight_hh_l0) < 0.01
    converted.load_state_dict(other.state_dict())
    assert_same_results(converted(x), flp.convert(other, kinds="all")(x))
    converted.weight_ih_l0 = module.weight_ih_l0
    assert relative_error(converted.weight_ih_l0, module.weight_ih_l0) < 0.01


@torch.no_grad()
def test_one_layer_inside_can_be_left_or_compared():
    module, x = nn.LSTM(8, 8, 2), torch.randn(5, 2, 8)
    converted = flp.convert(module, kinds="all", exclude="l1.hh")
    assert [layer.converted for layer in flp.summary(converted).layers] == [True] * 3 + [False]
    assert relative_error(converted(x)[0], module(x)[0]) < 0.02
    assert {layer.name for layer in flp.compare(module, converted, x).layers} == {
        "l0.ih",
        "l0.hh",
        "l1.ih",
    }


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.lstm = (
            nn.EmbeddingBag(50, 16, mode="sum"),
            nn.LSTM(16, 12, bidirectional=True),
        )
        self.cell, self.out = nn.GRUCell(24, 8), nn.Linear(8, 3)

    def forward(self, words):
        x = self.bag(words, torch.arange(0, len(words), 2))
        return self.out(self.cell(self.lstm(x[:, None])[0][:, 0]))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("verb", [flp.optimize, lambda model: flp.convert(model, kinds="all")])
@torch.no_grad()
def test_a_model_from_quantize_dynamic_converts_whole(verb, tmp_path):
    quantization = torch.ao.quantization
    settings = dict.fromkeys([nn.Linear, nn.LSTM, nn.GRUCell], quantization.default_dynamic_qconfig)
    settings[nn.EmbeddingBag] = quantization.float_qparams_weight_only_qconfig
    model, words = Tagger().eval(), torch.randint(50, (10,))
    converted = verb(quantization.quantize_dynamic(model, settings))
    assert all(layer.converted for layer in flp.summary(converted).layers)
    assert relative_error(converted(words), model(words)) < 0.03
    flp.save(converted, tmp_path / "file")
    assert_same_bits(flp.load(model, tmp_path / "file")(words), converted(words))


def test_bad_input_names_its_cause():
    converted, x = flp.convert(nn.LSTM(4, 6), kinds="all"), torch.randn(3, 2, 4)
    states = torch.zeros(1, 2, 6), torch.zeros(1, 3, 6)
    assert "the cell state has shape [1, 3, 6], expected [1, 2, 6]" in error_of(
        converted, x, states
    )
    assert "at least one step" in error_of(converted, x[:0])
    cell, wide = flp.convert(nn.LSTMCell(4, 6), kinds="all"), torch.ones(2, 5)
    for layer, inputs in (converted, wide), (converted, pack_sequence([wide])), (cell, wide):
        assert "5 features, but input_size is 4" in error_of(layer, inputs)
    for layer, inputs in (converted, x), (cell, x[0]):
        assert "as a pair" in error_of(layer, inputs, states[0])
    assert tree_leaves(converted(x[:, :0]))[0].shape == (3, 0, 6)


def test_a_child_that_a_user_adds_is_no_direction():
    lstm, x = flp.optimize(nn.LSTM(32, 32)), torch.randn(3, 2, 32)
    expected = lstm(x)[0]
    lstm.add_module("drop", nn.Dropout())
    assert_same_bits(lstm(x)[0], expected)
    assert_same_bits(torch.jit.script(lstm).forward__0(x)[0], expected)
    assert list(dict(flp.to_float(lstm).named_children())) == ["drop"]


def test_saving_says_how_to_convert_a_quantized_cell(tmp_path):
    model = nn.ModuleList([nn.Linear(8, 8), nn.GRUCell(8, 8)])
    converted = flp.convert(torch.ao.quantization.quantize_dynamic(model))
    with pytest.raises(ValueError, match=r'cannot save 1: .*kinds="all"'):
        flp.save(converted, tmp_path / "file")
