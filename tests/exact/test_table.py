"""Each of torch's operators in the mode."""

import functools
import os

import calls
import pytest
import torch
import torch.nn.functional as F
from calls import CALLS, example
from helpers import assert_same_bits, ops, relative_error, run_python
from torch import nn

import torch_fakelowp as flp

every_call = pytest.mark.parametrize("name", CALLS)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@torch.no_grad()
def exactly(call, x):
    with flp.exact() as mode:
        y = call(x)
    assert mode.inexact == []
    return y


@every_call
def test_it_is_torchs_result_in_torchs_layout(name):
    call = CALLS[name]
    for x in (example(), example().contiguous(memory_format=torch.channels_last)):
        with torch.no_grad():
            y, expected = exactly(call, x), call(x)
        torch.testing.assert_close(y, expected, rtol=2e-5, atol=3e-5)
        assert y.is_contiguous() or not expected.is_contiguous()
    y = exactly(call, example(torch.bfloat16))
    assert y.dtype == call(example(torch.bfloat16)).dtype
    assert relative_error(y, call(example(torch.bfloat16).float())) < 0.04


@every_call
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_one_answer(name, dtype):
    call, x = CALLS[name], example(dtype)
    expected = exactly(call, x)
    assert_same_bits(exactly(call, x[1:2]), expected[1:2])
    assert_same_bits(exactly(call, x.contiguous(memory_format=torch.channels_last)), expected)
    with torch.inference_mode():
        assert_same_bits(exactly(call, x), expected)
    with flp.exact():
        assert_same_bits(call(x.clone().requires_grad_()), expected)
    torch.set_num_threads(3)
    for isa in flp.available_isas():
        ops._use_isa(isa)
        assert_same_bits(exactly(call, x), expected)


@every_call
def test_its_gradient_is_torchs(name):
    def gradient():
        y = CALLS[name](x := example().requires_grad_())
        return torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape) % 11 - 3.0)[0]

    if name == "remainder":
        pytest.skip("torch has no gradient for floor_divide")
    with flp.exact():
        ours = gradient()
    assert relative_error(ours, gradient()) < 1e-4


RUN_EVERY_CALL = """
import sys, torch, torch_fakelowp as flp
sys.path.insert(0, "tests/exact")
from calls import CALLS, example
assert torch.backends.cpu.get_cpu_capability() == "DEFAULT"
dtypes = torch.float32, torch.bfloat16, torch.float16
with flp.exact(), torch.no_grad():
    torch.save({(n, d): call(example(d)) for n, call in CALLS.items() for d in dtypes}, sys.argv[1])
"""


def test_without_the_vector_kernels_of_aten_mkl_and_onednn(tmp_path):
    plain = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
    }
    result = run_python(RUN_EVERY_CALL, tmp_path / "results", env=os.environ | plain)
    assert result.returncode == 0, result.stderr
    theirs = torch.load(tmp_path / "results")
    assert [
        key for key, y in theirs.items() if not y.equal(exactly(CALLS[key[0]], example(key[1])))
    ] == []


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


BUILD_MODULES = {
    "MultiheadAttention",
    "its weights",
    "TransformerEncoder",
    "with its norms first",
    "LSTM",
    "GRU",
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", [name for name in CALLS if name not in BUILD_MODULES])
def test_a_trace_and_fake_tensors(name, monkeypatch):
    """Constants are made ahead, since neither tracer can record a seeded generator."""
    monkeypatch.setattr(calls, "values", functools.cache(calls.values))
    model, x = flp.fuse(Calling(CALLS[name])), example()
    expected = model(x)
    assert_same_bits(torch.jit.trace(model, x, check_trace=False)(x[1:]), expected[1:])
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as fake:
        y = model(fake.from_tensor(x))
    assert (y.shape, y.dtype, y.stride()) == (expected.shape, expected.dtype, expected.stride())


def test_the_usual_handwritten_norms_are_ours():
    x, weight = torch.randn(5, 777), torch.randn(777)
    with flp.exact():
        rms = weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        centered = x - x.mean(-1, keepdim=True)
        layer = centered * (x.var(-1, unbiased=False, keepdim=True) + 1e-5) ** -0.5 * weight
    assert_same_bits(rms, ops.norm(x, weight, None, 1e-6, False))
    assert_same_bits(layer, ops.norm(x, weight))


def test_gpt2s_gelu_is_a_function_of_the_epilogue(isa):
    activations = pytest.importorskip("transformers.activations")
    x = 4 * torch.randn(5000)
    assert_same_bits(exactly(activations.NewGELUActivation(), x), ops.apply_function(x, "gelu_new"))


@pytest.mark.parametrize("side", [(0, 13), (13, 0)], ids=["right", "left"])
def test_padding_moves_neither_written_out_attention_nor_pooling(side):
    def pooled(x, is_real):
        scores = (x @ x.mT / 3).masked_fill(~is_real, torch.finfo(x.dtype).min)
        return (scores.softmax(-1) @ x * is_real[:, None]).sum(0) / is_real.sum()

    x, is_real = torch.randn(37, 24), torch.ones(37, dtype=torch.bool)
    with flp.exact():
        assert_same_bits(
            pooled(F.pad(x, (0, 0, *side), value=3), F.pad(is_real, side)), pooled(x, is_real)
        )


@pytest.mark.parametrize("count", [9, 3000])
@pytest.mark.parametrize("largest", [True, False])
def test_the_first_of_equal_values_wins(count, largest):
    choices = torch.tensor([0.0, -0.0, 1, -1, torch.nan, -torch.nan, torch.inf, -torch.inf])
    x = choices[torch.randint(8, (4, count))]
    ranks = x.nan_to_num(3, 2, -2) * (-1 if largest else 1)
    expected = torch.from_numpy(flp.reference.sort_order(x, descending=largest))
    with flp.exact():
        assert torch.equal(x.topk(count - 1, largest=largest).indices, expected[:, :-1])
        assert torch.equal(x.T.argsort(0, descending=largest).T, expected)
        assert torch.equal(ranks.long().topk(5, largest=False).indices, expected[:, :5])


def test_a_mask_keeps_its_sizes_symbolic():
    class Masked(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, x @ x.mT > 0)

    fused, sizes = flp.fuse(Masked()), {0: torch.export.Dim("batch"), 2: torch.export.Dim("length")}
    graph = torch.export.export(fused, (torch.randn(2, 3, 5, 8),), dynamic_shapes=[sizes]).module()
    assert_same_bits(graph(x := torch.randn(4, 3, 9, 8)), fused(x))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_in_float64(name):
    sizes = 2.0 ** torch.linspace(-60, 60, 9999, dtype=torch.float64)
    quarters = torch.arange(-99, 99, dtype=torch.float64) * (torch.pi / 2)
    x = torch.cat([sizes, -sizes, quarters, torch.tensor([-0.0, torch.inf, torch.nan])])
    y, expected = exactly(getattr(torch, name), x), getattr(x, name)()
    is_ours = x.abs() < 2**50
    assert_same_bits(
        y[is_ours], torch.from_numpy(flp.reference.wide_sine(x[is_ours], name == "cos"))
    )
    torch.testing.assert_close(y, expected, rtol=2**-51, atol=2**-56, equal_nan=True)


@pytest.mark.parametrize("rounding_mode", ["trunc", "floor"])
def test_rounded_division_in_half_precision_ignores_the_batch(rounding_mode):
    x, divisors = (50 * torch.randn(2, 64)).bfloat16(), torch.full((2, 1), 0.3).bfloat16()
    with flp.exact():
        for divide in (
            functools.partial(torch.div, rounding_mode=rounding_mode),
            torch.floor_divide,
        ):
            assert_same_bits(divide(x, divisors)[:1], divide(x[:1], divisors[:1]))


def test_batch_norm_moves_its_statistics_once():
    x, ours, theirs = example().requires_grad_(), nn.BatchNorm2d(6), nn.BatchNorm2d(6)
    torch.testing.assert_close(exactly(torch.enable_grad()(ours), x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_out_variants():
    x, out, indices = example(), torch.empty(0), torch.empty(0, dtype=torch.int64)
    with flp.exact() as mode:
        assert torch.exp(x, out=out) is out
        assert_same_bits(out, x.exp())
        torch.topk(x, 2, out=(out.resize_(0), indices))
        assert_same_bits(x.gather(-1, indices), out)
        assert_same_bits(torch.matmul(x, x.mT, out=out.resize_(0)), x @ x.mT)
    assert mode.inexact == []
    traced = torch.jit.trace(flp.fuse(Calling(lambda x: torch.exp(x, out=torch.empty_like(x)))), x)
    assert_same_bits(traced(x / 2), exactly(torch.exp, x / 2))


def test_a_mistake_is_an_error_as_it_is_outside():
    x = example()
    for mistake in [
        lambda: torch.mm(x, x),
        lambda: x @ x,
        lambda: x @ x.mT.bfloat16(),
        lambda: x.softmax(4),
        lambda: x.long().softmax(0),
        lambda: x.long().exp_(),
        lambda: x.sum((1, 1)),
        lambda: x.topk(99),
        lambda: F.layer_norm(x, (34,)),
        lambda: F.conv2d(x, torch.ones(2, 5, 1, 1)),
        lambda: x.clone().requires_grad_().exp_(),
    ]:
        with pytest.raises((RuntimeError, IndexError)) as outside:
            mistake()
        with flp.exact(), pytest.raises(outside.type):
            mistake()
