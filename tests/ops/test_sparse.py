import pytest
import torch
from helpers import (
    assert_same_bits,
    float_dtypes,
    input_counts,
    keep_blocks,
    laid_out,
    layouts,
    ops,
    output_counts,
    quantized_weight,
    random_values,
    row_counts,
    seeds,
    to_numpy,
    value_kinds,
)
from hypothesis import given
from hypothesis import strategies as st

import torch_fakelowp as flp
from torch_fakelowp import reference

BLOCKS = [(1, 4), (8, 1)]
shapes = st.tuples(row_counts, input_counts, output_counts)
other_blocks = st.tuples(st.integers(1, 17) | st.just(150), st.integers(1, 9) | st.just(100))
densities = st.sampled_from([0, 0.05, 0.3, 1])


def sparse_weight(n, k, block, density, asymmetric):
    zero_point = torch.randint(-128, 128, (n,), dtype=torch.int8) * asymmetric
    values = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    return (
        keep_blocks(values, block, density, zero_point[:, None]),
        torch.rand(n) + 0.01,
        zero_point,
    )


@pytest.mark.parametrize("blocks", [*map(st.just, BLOCKS), other_blocks], ids=["1x4", "8x1", "any"])
@given(
    data=st.data(),
    seed=seeds,
    shape=shapes,
    density=densities,
    asymmetric=st.booleans(),
    index_bits=st.sampled_from([None, 16, 32]),
    layout=layouts,
    zero_point=st.integers(0, 255),
)
def test_quantized_input_matches_reference(
    isa, blocks, data, seed, shape, density, asymmetric, index_bits, layout, zero_point
):
    torch.manual_seed(seed)
    (m, k, n), block = shape, data.draw(blocks)
    weight = sparse_weight(n, k, block, density, asymmetric)
    packed = ops.sparse_pack(*weight, block=block, index_bits=index_bits)
    assert torch.equal(ops.unpack_quantized(packed)[0], weight[0])
    x, bias = laid_out(torch.randint(256, (m, k), dtype=torch.uint8), layout), torch.randn(n)
    expected = reference.int8_linear_quantized(x, 0.1, zero_point, quantized_weight(*weight), bias)
    assert_same_bits(ops.sparse_linear_quantized(x, 0.1, zero_point, packed, bias), expected)
    assert_same_bits(
        ops.sparse_linear_quantized(x[:1], 0.1, zero_point, packed, bias), expected[:1]
    )


@given(seeds, shapes, st.sampled_from(BLOCKS), densities, value_kinds, float_dtypes, st.booleans())
def test_float_input_matches_reference(isa, seed, shape, block, density, kind, dtype, relu):
    torch.manual_seed(seed)
    m, k, n = shape
    x, bias = random_values(kind, m, k).to(dtype), torch.randn(n)
    w = keep_blocks(torch.randn(n, k), block, density)
    expected = reference.int8_linear(
        to_numpy(x), quantized_weight(w), bias, activations="row", relu=relu
    )
    y = ops.sparse_linear(x, ops.sparse_pack(w, block=block), bias, relu=relu)
    assert_same_bits(y, torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("block", [*BLOCKS, (3, 5)])
@pytest.mark.parametrize("rows", [1, 5])
def test_long_rows_never_wrap(isa, block, rows):
    weight = sparse_weight(9, 300_000, block, 0.9, True)
    weight[0][0], weight[2][0] = -128, 127
    x = torch.full((rows, 300_000), 255, dtype=torch.uint8)
    y = ops.sparse_linear_quantized(x, 1.0, 0, ops.sparse_pack(*weight, block=block))
    assert_same_bits(y, reference.int8_linear_quantized(x, 1.0, 0, quantized_weight(*weight)))


@pytest.mark.parametrize(("inputs", "bits"), [(1024, 8), (1025, 16), (2**18, 16), (2**18 + 1, 32)])
def test_indices_are_the_narrowest_that_fit(inputs, bits):
    w = torch.zeros(2, inputs)
    w[1, -1] = 127
    packed = ops.sparse_pack(w)
    assert (flp.describe(packed).index_bits, flp.describe(packed).kept_blocks) == (bits, 1)
    assert torch.equal(ops.unpack(packed), w)


@pytest.mark.skipif(
    "qnnpack" not in torch.backends.quantized.supported_engines, reason="no QNNPACK"
)
@pytest.mark.parametrize("shape", [(1, 32, 16), (9, 100, 37), (40, 768, 130)])
def test_equals_qnnpack(isa, shape, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    m, k, n = shape
    values, scale, _ = sparse_weight(n, k, (1, 4), 0.3, False)
    zero_point = torch.zeros(n, dtype=torch.long)
    x, bias = torch.randint(256, (m, k), dtype=torch.uint8), torch.randn(n)
    x[0, :2] = torch.tensor([0, 255])  # so that QNNPACK picks scale 1 and zero point 0
    theirs = torch._make_per_channel_quantized_tensor(values, scale.double(), zero_point, 0)
    expected = torch.ops.sparse.qlinear_dynamic(
        x.float(), torch.ops.sparse.qlinear_prepack(theirs, bias, 1, 4)
    )
    packed = ops.sparse_pack(values, scale, zero_point)
    assert_same_bits(ops.sparse_linear_quantized(x, 1.0, 0, packed, bias), expected)
