import torch
from expecttest import assert_expected_inline
from helpers import error_of, ops

import torch_fakelowp as flp

W = torch.ones(16, 32)
X = torch.ones(2, 32)
BYTES = torch.ones(2, 32, dtype=torch.uint8)
INT8, FP16, SPARSE = ops.int8_pack(W), ops.fp16_pack(W), ops.sparse_pack(W)


def messages(*calls):
    return "\n".join(map(error_of, calls))


def with_byte(packed, offset, value):
    changed = packed.clone()
    changed.view(-1)[offset] = value
    return changed


def test_bad_inputs():
    text = messages(
        lambda: ops.int8_linear(X[:, :31], INT8),
        lambda: ops.int8_linear(X[0, 0], INT8),
        lambda: ops.int8_linear(X.long(), INT8),
        lambda: ops.int8_linear(X.to_sparse(), INT8),
        lambda: ops.int8_linear(X, INT8, torch.ones(15)),
        lambda: ops.int8_linear(X, INT8, torch.ones(16).int()),
        lambda: ops.int8_linear(X, INT8, activations="tensor"),
        lambda: ops.int8_matmul(X, INT8),
        lambda: ops.int8_matmul(BYTES, INT8, x_zero_point=256),
        lambda: ops.sparse_linear_quantized(BYTES, 0.0, 0, SPARSE),
        lambda: ops.fp16_linear(X, FP16, accumulate="bf16"),
        lambda: ops.fp16_linear(X, FP16, chunk=-1),
    )
    assert_expected_inline(
        text,
        """\
fakelowp::int8_linear: x has shape [2, 31], expected a last dimension of 32, the weight's in_features
fakelowp::int8_linear: x has shape [], expected a last dimension of 32, the weight's in_features
fakelowp::int8_linear: x is int64, expected float32, float16, bfloat16 or float64
fakelowp::int8_linear: x is sparse, quantized or opaque, expected a plain dense tensor
fakelowp::int8_linear: bias has shape [15], expected [16]
fakelowp::int8_linear: bias is int32, expected float32, float16, bfloat16 or float64
fakelowp::int8_linear: activations is 'tensor', expected one of 'group', 'row', 'int16'
fakelowp::int8_matmul: x is float32, expected uint8
fakelowp::int8_matmul: x_zero_point is 256, expected 0 to 255
fakelowp::sparse_linear_quantized: x_scale is 0, expected a positive finite float32
fakelowp::fp16_linear: accumulate is 'bf16', expected one of 'fp16', 'fp32'
fakelowp::fp16_linear: chunk is -1, expected a run length, or 0 for a single run""",
    )


def test_bad_weights():
    integers = W.to(torch.int8)
    text = messages(
        lambda: ops.int8_pack(W[0]),
        lambda: ops.int8_pack(W.int()),
        lambda: ops.fp16_pack(integers),
        lambda: ops.int8_pack(W.index_fill(0, torch.tensor(3), float("nan"))),
        lambda: ops.sparse_pack(W * float("inf")),
        lambda: ops.int8_pack(W, torch.ones(1)),
        lambda: ops.int8_pack(integers, torch.ones(3)),
        lambda: ops.int8_pack(integers, torch.zeros(1)),
        lambda: ops.int8_pack(integers, None, torch.tensor(128)),
        lambda: ops.int8_pack(integers, None, torch.tensor(0.0)),
        lambda: ops.int8_pack(torch.ones(1, 1).expand(2**20, 2**24 + 1)),
        lambda: ops.sparse_pack(W, block=[0, 4]),
        lambda: ops.sparse_pack(W, index_bits=12),
        lambda: ops.sparse_pack(torch.ones(1, 2000), index_bits=8),
    )
    assert_expected_inline(
        text,
        """\
fakelowp::int8_pack: weight has shape [32], expected (out_features, in_features)
fakelowp::int8_pack: weight is int32, expected a floating-point type, int8 or uint8
fakelowp::fp16_pack: weight is int8, expected float32, float16, bfloat16 or float64
fakelowp::int8_pack: weight holds NaN or inf in row 3, which int8 cannot represent
fakelowp::sparse_pack: weight holds NaN or inf in row 0, which int8 cannot represent
fakelowp::int8_pack: scale and zero_point describe an int8 or uint8 weight, but weight is float32
fakelowp::int8_pack: scale has 3 values, expected 1 or one per output (16)
fakelowp::int8_pack: scale is 0 for output 0, expected a positive finite number
fakelowp::int8_pack: zero_point is 128 for output 0, expected -128 to 127 for int8 weights
fakelowp::int8_pack: zero_point is float32, expected an integer type
fakelowp::int8_pack: weight has 1048576 outputs and 16777217 inputs; the limit for inputs is 16777216
fakelowp::sparse_pack: block is [0, 4], expected two sizes from 1 to 16777216
fakelowp::sparse_pack: index_bits is 12, expected 8, 16 or 32
fakelowp::sparse_pack: index_bits is 8, but 500 columns of blocks need 16""",
    )


def test_bad_int8_options():
    text = messages(
        lambda: ops.int8_pack(W, groups=3),
        lambda: ops.int8_pack(W, blocking=[6, 4, 4]),
        lambda: ops.int8_pack(W, blocking=[4, 4]),
        lambda: ops.int8_pack(W, outlier_bits=0),
        lambda: ops.int8_linear(X, INT8, accumulate="int16"),
        lambda: ops.int8_matmul(BYTES, INT8, accumulate="int16", spill=5),
        lambda: ops.int8_linear_quantized(BYTES, 1.0, 0, INT8, y_zero_point=3),
        lambda: ops.int8_linear_quantized(BYTES, 1.0, 0, INT8, y_scale=-1.0),
    )
    assert_expected_inline(
        text,
        """\
fakelowp::int8_pack: groups is 3, expected a positive divisor of the weight's 16 rows
fakelowp::int8_pack: blocking is [6, 4, 4], expected positive [KCB, NCB, interleave] with KCB a multiple of interleave
fakelowp::int8_pack: blocking is [4, 4], expected [KCB, NCB, interleave]
fakelowp::int8_pack: outlier_bits is 0, expected 1 to 8
fakelowp::int8_linear: activations is 'group', but accumulate='int16' takes only activations='row'
fakelowp::int8_matmul: spill is 5, expected a positive even number
fakelowp::int8_linear_quantized: y_zero_point is 3, but without y_scale the output is float
fakelowp::int8_linear_quantized: y_scale is -1, expected a positive finite float32""",
    )


def test_bad_float_arguments():
    text = messages(
        lambda: ops.float_pack(W, dtype=torch.float64),
        lambda: ops.float_pack(W * 7e4, dtype=torch.float16),
        lambda: ops.float_linear(X, ops.float_pack(W), torch.ones(3, 16)),
        lambda: ops.float_fc(X, W),
        lambda: ops.float_fc(X, W.t(), in_num_col_dims=2),
        lambda: ops.float_fc(X, W[:3], padding_weights=True),
        lambda: ops.fp16_fc(X, W, axis=2),
        lambda: ops.fp16_fc(X, W, axis=0),
        lambda: ops.fp16_matmul(X, W),
        lambda: ops.fp16_matmul(X[0, 0], W),
        lambda: ops.float_matmul(torch.ones(2, 1, 1), torch.ones(3, 1, 1)),
        lambda: ops.float_matmul(X, W.t(), torch.ones(5)),
        lambda: ops.float_matmul(X, W.t().long()),
    )
    assert_expected_inline(
        text,
        """\
fakelowp::float_pack: dtype is float64, expected float32, float16 or bfloat16
fakelowp::float_pack: weight holds 70000, which overflows float16
fakelowp::float_linear: bias has shape [3, 16], expected [16] or the output's [2, 16]
fakelowp::float_fc: x of shape [2, 32] flattens to K = 32, but weight of shape [16, 32] has K = 16
fakelowp::float_fc: in_num_col_dims is 2, expected at least 1 and less than x's 2 dimensions
fakelowp::float_fc: weight has shape [3, 32], expected (K + 4, N + 4)
fakelowp::fp16_fc: axis is 2, which is no axis of shape [2, 32]
fakelowp::fp16_fc: x of shape [2, 32] flattens to K = 64, but weight of shape [16, 32] to K = 32
fakelowp::fp16_matmul: a has shape [2, 32] and b has shape [16, 32], whose inner dimensions differ
fakelowp::fp16_matmul: a has shape [] and b has shape [16, 32], expected at least one dimension each
fakelowp::float_matmul: a has shape [2, 1, 1] and b has shape [3, 1, 1], whose batch dimensions do not broadcast
fakelowp::float_matmul: c has shape [5], which does not broadcast to the result's [2, 16]
fakelowp::float_matmul: b is int64, expected float32, float16, bfloat16 or float64""",
    )


def test_bad_packed_tensors():
    text = messages(
        lambda: ops.int8_linear(X, W),
        lambda: ops.int8_linear(X, INT8.flatten()),
        lambda: ops.int8_linear(X, BYTES[:1]),
        lambda: ops.int8_linear(X, torch.zeros_like(INT8)),
        lambda: ops.int8_linear(X, FP16),
        lambda: ops.int8_linear(X, INT8[:-1]),
        lambda: ops.int8_linear(X, INT8[:, :-1]),
        lambda: ops.unpack(torch.cat([INT8.flatten(), INT8[:, 0]]).view(17, -1)),
        lambda: ops.unpack(with_byte(INT8, 16, 2)),
        lambda: ops.unpack(with_byte(INT8, 20, 99)),
        lambda: ops.unpack_quantized(FP16),
        lambda: flp.describe(with_byte(INT8, 700, 99), verify=True),
    )
    assert_expected_inline(
        text,
        """\
fakelowp::int8_linear: packed is a float32 tensor of shape [16, 32], expected the two-dimensional uint8 result of a *_pack operator
fakelowp::int8_linear: packed is a uint8 tensor of shape [1088], expected the two-dimensional uint8 result of a *_pack operator
fakelowp::int8_linear: packed has 32 bytes, too few for a packed weight
fakelowp::int8_linear: packed is not a packed weight; make one with a *_pack operator
fakelowp::int8_linear: packed comes from fp16_pack, expected one from int8_pack
fakelowp::int8_linear: packed has 16 rows, but a weight with 16 outputs has 17; was it cut or reshaped?
fakelowp::int8_linear: packed has strides [64, 1], expected a contiguous tensor
fakelowp::unpack: packed has 1105 bytes, but its header describes 1088; was it cut or damaged?
fakelowp::unpack: packed has format version 2, newer than this build's version 1; upgrade torch_fakelowp
fakelowp::unpack: packed holds an unknown kind of weight (99): it is damaged, or from a newer torch_fakelowp
fakelowp::unpack_quantized: packed comes from fp16_pack, expected one from int8_pack or sparse_pack
fakelowp::describe: packed is damaged: its checksum does not match its bytes""",
    )


def test_bad_configs():
    text = messages(
        lambda: flp.Fp16Config(accumulate="fp8"),
        lambda: flp.Fp16Config(chunk=-1),
        lambda: flp.Fp16Config(clamp=1),
        lambda: flp.Int8Config(activations="tensor"),
        lambda: flp.Int8Config(activations="group", accumulate="int16"),
        lambda: flp.Int8Config(spill=3),
        lambda: flp.Int8Config(outlier_bits=9),
        lambda: flp.FloatConfig(torch.float64),
        lambda: flp.Fp16Config.caffe2("FC"),
        lambda: flp.SparseConfig(block=4),
        lambda: flp.Int8Linear(2, 2, config=flp.Fp16Config()),
    )
    assert_expected_inline(
        text,
        """\
Fp16Config: accumulate is 'fp8', expected one of 'fp16', 'fp32'
Fp16Config: chunk is -1, expected an integer of at least 0
Fp16Config: clamp is 1, expected one of False, True
Int8Config: activations is 'tensor', expected one of None, 'group', 'row', 'int16'
Int8Config: activations is 'group', but int16 sums take only 'row'
Int8Config: spill is 3, expected an even number
Int8Config: outlier_bits is 9, expected an integer from 1 to 8
FloatConfig: weight_dtype is torch.float64, expected one of torch.float32, torch.float16, torch.bfloat16
op_name is 'FC', expected one of Fp16FCAcc16, Fp16FCAcc32, Fp16FCAcc16NNPI, Fp16FCAcc32NNPI
SparseConfig: block is 4, expected positive (outputs, inputs)
Int8Linear: config is Fp16Config(accumulate='fp16', chunk=128, bias_first=False, clamp=True), expected Int8Config""",
    )


def test_a_failed_allocation_raises():
    one = torch.ones(1, 1)
    for pack in (ops.int8_pack, ops.sparse_pack, ops.fp16_pack):
        assert "memory" in error_of(pack, one.expand(2**24, 2**24))
    assert "memory" in error_of(ops.int8_linear, one.expand(2**44, 32), INT8)


def test_sizes_past_the_limit_are_refused_before_allocating():
    long = torch.ones(1, 1).expand(2**24 + 1, 2**24 + 1)
    for op in (ops.fp16_pack, ops.float_pack, ops.sparse_pack):
        assert "the limit for inputs is 16777216" in error_of(op, long)
        assert "the limit for outputs is 16777216" in error_of(op, long[:, :1])
    for op in (ops.fp16_fc, ops.float_fc, ops.fp16_matmul, ops.float_matmul):
        assert "the limit for each is 16777216" in error_of(op, long, long)
