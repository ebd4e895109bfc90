"""The same numbers as the systems that users come from."""

import os

import numpy as np
import pytest
import torch
from helpers import DATA, assert_same_bits, ops, quantized_weight, relative_error, run_python
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp import reference

ACC16 = np.load(DATA / "int8_acc16_golden.npz")
FP16 = np.load(DATA / "fp16_fc_golden.npz")
needs_fbgemm = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="no FBGEMM"
)


@pytest.mark.parametrize("case", sorted({key.split("/")[0] for key in ACC16}))
def test_int16_sums_match_fbgemm(isa, case):
    a, b, c = (torch.from_numpy(ACC16[f"{case}/{name}"]) for name in "abc")
    options = {"accumulate": "int16", "spill": int(ACC16[f"{case}/spill"])}
    assert_same_bits(ops.int8_matmul(a, ops.int8_pack(b.t()), **options), c)
    assert_same_bits(reference.int8_matmul(a, quantized_weight(b.t()), **options), c.long())


def test_the_recipe_for_fbgemm_groups():
    groups, k, n = 3, 5, 4
    a = torch.randint(256, (2, groups * k), dtype=torch.uint8)
    b = torch.randint(-128, 128, (groups * k, n), dtype=torch.int8)
    packed = ops.int8_pack(b.view(groups, k, n).mT.reshape(groups * n, k), groups=groups)
    assert_same_bits(ops.int8_matmul(a, packed), a.int() @ torch.block_diag(*b.int().split(k)))


FBGEMM_ON_AVX2 = """
import torch, torch_fakelowp
torch.backends.quantized.engine = "fbgemm"
torch.manual_seed(0)
x = torch.randint(256, (9, 301), dtype=torch.uint8)
x[0, :2] = torch.tensor([0, 255])
w = torch.randint(-128, 128, (37, 301), dtype=torch.int8)
theirs = torch.ops.quantized.linear_prepack(torch._make_per_tensor_quantized_tensor(w, 1.0, 0))
expected = torch.ops.quantized.linear_dynamic(x.float(), theirs, False)
ops = torch.ops.fakelowp
ours = ops.int8_matmul(x, ops.int8_pack(w), accumulate="int16", spill=2)
exact = ops.int8_matmul(x, ops.int8_pack(w))
print(torch.equal(ours.float(), expected), torch.equal(exact.float(), expected))
"""


@needs_fbgemm
def test_a_spill_of_2_is_fbgemm_on_avx2():
    result = run_python(FBGEMM_ON_AVX2, env=os.environ | {"FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"})
    if result.stdout == "False True\n":
        pytest.skip("FBGEMM used VNNI, which does not saturate")
    assert result.stdout == "True False\n", result.stderr


@needs_fbgemm
@pytest.mark.parametrize("relu", [False, True])
def test_requantized_output_is_within_one_step_of_torch(isa, relu, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    x = torch.randint(128, (200, 300), dtype=torch.uint8)
    w = torch.randint(-128, 128, (500, 300), dtype=torch.int8)
    scale, zero_point, bias = (
        torch.rand(500) / 100 + 0.001,
        torch.randint(-9, 9, (500,)),
        torch.randn(500),
    )
    theirs = torch._make_per_channel_quantized_tensor(w, scale.double(), zero_point, 0)
    expected = (torch.ops.quantized.linear_relu if relu else torch.ops.quantized.linear)(
        torch._make_per_tensor_quantized_tensor(x, 0.02, 60),
        torch.ops.quantized.linear_prepack(theirs, bias),
        0.2,
        120,
    ).int_repr()
    y = ops.int8_linear_quantized(
        x,
        0.02,
        60,
        ops.int8_pack(w, scale, zero_point),
        bias,
        y_scale=0.2,
        y_zero_point=120,
        relu=relu,
    )
    difference = (y.int() - expected.int()).abs()
    assert len(y.unique()) > 100
    assert difference.max() <= 1
    assert difference.float().mean() < 0.001


@pytest.mark.parametrize("qconfig", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
@pytest.mark.parametrize("config", [None, flp.SparseConfig(), flp.FloatConfig()])
def test_takes_the_integers_of_a_dynamically_quantized_layer(qconfig, config):
    quantization = torch.ao.quantization
    model = nn.Sequential(nn.Linear(32, 16))
    theirs = quantization.quantize_dynamic(model, {nn.Linear: getattr(quantization, qconfig)})
    ours, x = flp.convert(theirs, config), torch.randn(5, 32)
    assert_same_bits(ops.unpack(ours[0].packed), theirs[0].weight().dequantize())
    assert relative_error(ours(x), model(x)) < 0.02


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("Fp16FCAcc16", "acc16_tmp1_first0"),
        ("Fp16FCAcc32", "acc32_tmp1_first0"),
        ("Fp16FCAcc16NNPI", "acc16_tmp0_first1"),
        ("Fp16FCAcc32NNPI", "acc32_tmp0_first1"),
    ],
)
def test_caffe2_operator_names(name, variant):
    case = "wide_cancellation_m4_k300_n11"
    x, w, bias = (torch.from_numpy(FP16[f"{case}/{part}"]) for part in "xwb")
    layer = flp.Fp16Linear(300, 11, config=flp.Fp16Config.caffe2(name))
    layer.load_state_dict({"weight": w, "bias": bias})
    assert_same_bits(layer(x), FP16[f"{case}/y/{variant}_clamp1"].astype(np.float32))


@pytest.mark.parametrize(("axis", "axis_w"), [(2, 2), (-2, -2), (1, 1), (-1, 3)])
def test_caffe2_axes(axis, axis_w):
    x, w = torch.randn(2, 3, 4, 5), torch.randn(6, 3, 4, 5)
    flat_x, flat_w = x.flatten(axis), w.flatten(axis_w).flatten(0, -2)
    assert_same_bits(
        ops.fp16_fc(x, w, axis=axis, axis_w=axis_w), ops.fp16_linear(flat_x, ops.fp16_pack(flat_w))
    )


def integers(*shape):
    """Small enough that any order of summing is exact."""
    return torch.randint(-8, 9, shape).float()


def test_paddle_fc_flattens_and_takes_a_row_of_bias():
    x, w, bias = integers(2, 3, 4, 5), integers(20, 7), integers(1, 7)
    assert torch.equal(ops.float_fc(x, w, bias, in_num_col_dims=2), x.flatten(2) @ w + bias)


def test_paddle_fault_relu_without_bias():
    x, w = integers(3, 9), integers(9, 7)
    assert torch.equal(ops.float_fc(x, w, relu=True), (x @ w).relu())
    assert torch.equal(ops.float_linear(x, ops.float_pack(w.t()), relu=True), (x @ w).relu())


@pytest.mark.parametrize(("k", "n"), [(128, 128), (5, 3), (128, 100)])
def test_paddle_fault_padded_weights_of_any_size(k, n):
    x, w = integers(3, k), integers(k, n)
    padded = nn.functional.pad(w, (0, 4, 0, 4), value=float("nan"))
    assert torch.equal(ops.float_fc(x, padded, padding_weights=True), x @ w)


def test_paddle_fault_k_is_checked():
    with pytest.raises(RuntimeError, match=r"flattens to K = 8, but weight .* has K = 9"):
        ops.float_fc(integers(3, 8), integers(9, 7))


def test_paddle_fault_row_strides_differ():
    a, b, c = integers(5, 30)[:, :9], integers(9, 11)[:, :7], integers(5, 19)[:, :7]
    assert torch.equal(ops.float_matmul(a, b, c), a @ b + c)


def test_paddle_fault_alpha_on_small_matrices():
    a, b = integers(2, 2), integers(2, 2)
    assert torch.equal(ops.float_matmul(a, b, alpha=0.5), a @ b / 2)
    assert torch.equal(ops.float_linear(a, ops.float_pack(b.t()), alpha=0.5), a @ b / 2)
