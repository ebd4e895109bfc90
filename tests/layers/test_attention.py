import itertools

import pytest
import torch
from helpers import assert_same_bits, count_our_calls, error_of, every_scheme, relative_error
from torch import nn

import torch_fakelowp as flp

OPTIONS = [
    {},
    {"batch_first": True},
    {"bias": False},
    {"kdim": 10, "vdim": 6},
    {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
]


def randomized(module):
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.3)
    return module.eval()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_matches_torch(options, batch):
    theirs = randomized(nn.MultiheadAttention(16, 4, **options))
    ours = flp.convert(theirs, flp.FloatConfig())
    scripted = torch.jit.script(ours)
    inputs = [
        torch.randn(length, *batch, size)
        for length, size in ((5, 16), (7, theirs.kdim), (7, theirs.vdim))
    ]
    if batch and theirs.batch_first:
        inputs = [x.transpose(0, 1) for x in inputs]
    masks = [None, torch.ones(5, 7).triu(1).bool(), torch.randn(4 * (batch or (1,))[0], 5, 7)]
    paddings = [None, torch.arange(7).expand(*batch, 7) > 4, torch.randn(*batch, 7)]
    for mask, padding, need, average in itertools.product(
        masks, paddings, (True, False), (True, False)
    ):
        arguments = (*inputs, padding, need, mask, average)
        torch.testing.assert_close(ours(*arguments), theirs(*arguments))
        torch.testing.assert_close(scripted(*arguments), theirs(*arguments))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_loads_torchs_keys(options):
    theirs = randomized(nn.MultiheadAttention(16, 4, **options))
    ours = flp.MultiheadAttention(16, 4, config=flp.Int8Config(), **options)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), flp.convert(theirs).state_dict(), rtol=0, atol=0)


def test_projections_are_ordinary_layers():
    model = nn.ModuleDict({"a": nn.MultiheadAttention(8, 2), "b": nn.MultiheadAttention(8, 2)})
    converted = flp.convert(model, exclude=["a.k_proj", "b"])
    layers = flp.summary(converted).layers
    assert [layer.name for layer in layers if layer.converted] == [
        "a.q_proj",
        "a.v_proj",
        "a.out_proj",
    ]
    assert [layer.reason for layer in layers if not layer.converted] == ["excluded"] * 5
    assert type(converted["b"]) is nn.MultiheadAttention


def test_bad_masks():
    attention, x = flp.MultiheadAttention(8, 2), torch.ones(5, 3, 8)
    assert "attn_mask has shape" in error_of(attention, x, x, x, attn_mask=torch.ones(1, 5))
    assert "key_padding_mask has shape" in error_of(attention, x, x, x, torch.ones(5, 3))
    assert "pass the causal attn_mask" in error_of(attention, x, x, x, is_causal=True)


@every_scheme
@torch.no_grad()
def test_a_transformer_runs_on_our_ops(config):
    model = nn.Transformer(16, 4, 2, 1, 32, batch_first=True).eval()
    inputs = (torch.randn(2, 7, 16), torch.randn(2, 5, 16))
    padding = torch.arange(7) > torch.tensor([[6], [3]])
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(5),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    converted = flp.convert(model, config)
    assert relative_error(converted(*inputs, **masks), model(*inputs, **masks)) < 0.03
    for version in (converted, torch.jit.script(converted)):
        assert count_our_calls(lambda: version(*inputs, **masks)) == 2 * 6 + 10  # noqa: B023


@pytest.mark.parametrize("include", [["linear1"], ["self_attn.out_proj"], ["*"]])
@torch.no_grad()
def test_the_fused_encoder_path_is_never_taken(include):
    layer = flp.convert(
        nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval(), include=include
    )
    x, converted = (
        torch.randn(2, 5, 16),
        sum(entry.converted for entry in flp.summary(layer).layers),
    )
    scripted = torch.jit.script(layer)
    assert count_our_calls(lambda: layer(x)) == count_our_calls(lambda: scripted(x)) == converted
    assert_same_bits(scripted(x), layer(x))


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_float32_mask_row_of_minus_a_billion_in_float16(need_weights):
    theirs = randomized(nn.MultiheadAttention(16, 4))
    x, mask = torch.randn(5, 16), torch.zeros(5, 5).index_fill(0, torch.tensor(2), -1e9)
    expected = theirs(x, x, x, attn_mask=mask, need_weights=False)[0]
    ours, x = flp.convert(theirs, flp.FloatConfig()).half(), x.half()
    y = ours(x, x, x, attn_mask=mask, need_weights=need_weights)[0]
    torch.testing.assert_close(y.float(), expected, rtol=0, atol=0.02)


def test_symbolic_trace():
    ours, x = flp.MultiheadAttention(16, 4, config=flp.Int8Config()), torch.randn(5, 16)
    assert_same_bits(torch.fx.symbolic_trace(ours)(x, x, x)[0], ours(x, x, x)[0])


@pytest.mark.filterwarnings("error:the weight of")
@torch.no_grad()
def test_torchs_fused_parameters_can_be_multiplied_and_written():
    ours, x = flp.MultiheadAttention(16, 4, config=flp.Int8Config()), torch.randn(5, 16)
    ours.in_proj_bias.fill_(2)
    assert ours.k_proj.bias.tolist() == [2] * 16
    y = nn.functional.linear(x, ours.in_proj_weight, ours.in_proj_bias.clone())
    assert_same_bits(y, torch.cat([ours.q_proj(x), ours.k_proj(x), ours.v_proj(x)], 1))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_resetting_draws_what_torch_draws(options):
    theirs = randomized(nn.MultiheadAttention(16, 4, **options))
    ours = flp.convert(theirs, flp.FloatConfig())
    for module in (theirs, ours):
        torch.manual_seed(1)
        module._reset_parameters()
    torch.testing.assert_close(flp.to_float(ours).state_dict(), theirs.state_dict(), rtol=0, atol=0)
