"""Every way that PyTorch has to run a model."""

import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    SCHEMES,
    assert_same_bits,
    every_scheme,
    make_layer,
    needs_torchscript,
    ops,
    run_python,
)
from torch import nn

import torch_fakelowp as flp

X = torch.linspace(-1, 1, 160).view(5, 32)


def one_of_each():
    layers = [make_layer(config, 32, 32, relu=index == 1) for index, config in enumerate(SCHEMES)]
    return nn.Sequential(*layers).eval()


@needs_torchscript
def test_script_trace_and_freeze_in_a_fresh_process(tmp_path):
    model = one_of_each()
    scripted, traced = torch.jit.script(model), torch.jit.trace(model, X[:2])
    for index, version in enumerate(
        (scripted, traced, torch.jit.freeze(scripted), torch.jit.freeze(traced))
    ):
        assert_same_bits(version(X), model(X))
        version.save(tmp_path / f"{index}.pt")
    torch.save((X, model(X)), tmp_path / "data")
    code = """
import sys, torch, torch_fakelowp
x, y = torch.load(f"{sys.argv[1]}/data")
print([torch.equal(torch.jit.load(f"{sys.argv[1]}/{index}.pt")(x), y) for index in range(4)])
"""
    result = run_python(code, tmp_path)
    assert result.stdout == "[True, True, True, True]\n", result.stderr


def test_compile_with_inductor():
    model = one_of_each()
    compiled = torch.compile(model, fullgraph=True)
    for rows in (5, 3, 2):
        x = X[:rows].clone().requires_grad_()
        assert_same_bits(compiled(x), model(x))
        torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (compiled, model)))
    with torch.autocast("cpu"), torch.no_grad():
        assert_same_bits(compiled(X), model(X))


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 2, 16, batch_first=True), 1
        )

    def forward(self, x):
        weight = self.layer.weight
        x = x.to(weight.device, weight.dtype).view(-1, 1, weight.shape[1])
        return self.encoder(self.layer(x))


@torch.no_grad()
def test_compile_a_model_that_reads_weight_metadata():
    model = flp.convert(ReadsWeight().eval())
    assert_same_bits(torch.compile(model, fullgraph=True, backend="aot_eager")(X), model(X))


@pytest.mark.parametrize("build", [one_of_each, lambda: flp.convert(ReadsWeight().eval())])
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(build, strict, tmp_path):
    model = build()
    torch.compiler.reset()  # in torch 2.9, an earlier compilation of this code upsets the export
    program = torch.export.export(
        model, (X,), dynamic_shapes=[{0: torch.export.Dim("batch")}], strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    loaded, x = torch.export.load(tmp_path / "model.pt2").module(), torch.randn(11, 32)
    assert_same_bits(loaded(x), model(x))


def opcheck_cases():
    w, bytes_ = torch.randn(16, 32), torch.randint(256, (5, 32), dtype=torch.uint8)
    x, bias = X.clone().requires_grad_(), torch.randn(16, requires_grad=True)
    int8, sparse = ops.int8_pack(w), ops.sparse_pack(w)
    square, heads = ops.rotated_int8_pack(torch.randn(32, 32)), torch.randn(1, 2, 5, 16)
    block = (X[None], [square] * 4, [], None, None, 1e-5, True, True)
    images, window = torch.randn(2, 8, 5, 4, requires_grad=True), ([2, 2], [2, 1], [1, 0], [1, 1])
    return {
        "rotated_int8_factors": ((w,), {}),
        "embedding": ((torch.tensor([[3, 0]]), int8, 32), {}),
        "norm": ((x, X[0], X[1]), {}),
        "apply_function": ((X.t().requires_grad_(), "gelu"), {}),
        "elementary": ((X.t().abs(), "pow", X[:, 0]), {}),
        "softmax": ((X.t(),), {}),
        "sum": ((heads, 2), {}),
        "mean": ((heads, -1), {}),
        "interpolate": ((heads, 2, 7), {}),
        "average_pool": ((heads, -1, 3), {}),
        "grouped_matmul": ((X, w.view(2, 32, 8), torch.tensor([1, 3])), {}),
        "float_conv": ((images.detach(), w.view(16, 8, 2, 2), None, *window[1:]), {}),
        "rotary_tables": ((torch.arange(3), X[0]), {}),
        "attention_weights": ((heads.clone().requires_grad_(),), {"causal": True}),
        "attention": (
            (heads.clone().requires_grad_(), heads[:, :1], heads[:, 1:]),
            {"causal": True},
        ),
        "integer_attention": (
            (heads.clone().requires_grad_(), heads[:, :1], heads[:, 1:]),
            {"causal": True, "softcap": 2.0},
        ),
        "quantize_heads": ((heads[..., :7], "keys"), {}),
        "dequantize_heads": ((ops.quantize_heads(heads, "values"), "values", 16), {}),
        "written_attention": ((heads, heads[:, :1], heads[:, 1:], [X[0, :1]]), {"scale": 0.5}),
        "rope": ((heads, heads[0, 0], heads[0, 1]), {}),
        "fused_linear": ((X, [square] * 3, [], "silu", True, True, X[None]), {"norm": "rms"}),
        "feed_forward_block": ((X, [square] * 3, *block[2:], "silu"), {}),
        "attention_block": ((*block, 16, 0.25), {}),
        "cached_attention_block": (
            (X[None], heads.clone(), heads.clone(), *block[1:], 16, 0.25),
            {},
        ),
        "fp16_linear": ((x, ops.fp16_pack(w), bias), {"relu": True}),
        "int8_linear": ((x, int8, bias), {}),
        "sparse_linear": ((x, sparse), {}),
        "float_linear": ((x, ops.float_pack(w), bias), {"alpha": 2.0}),
        "int8_linear_quantized": ((bytes_, 0.1, 3, int8), {"y_scale": 0.5}),
        "sparse_linear_quantized": ((bytes_, 0.1, 3, sparse), {}),
        "int8_matmul": ((bytes_, int8), {}),
        "fp16_fc": ((X.view(5, 4, 8), w.view(2, 8, 32)), {"axis_w": -1}),
        "float_fc": ((X[:, :28], w.t()), {"padding_weights": True}),
        "fp16_matmul": ((X.view(5, 1, 32), w.t()), {}),
        "float_matmul": ((X[0], w.t(), bias.detach()), {}),
        "tensor_core_linear": ((x, ops.tensor_core_pack(w, inputs="e4m3"), bias), {}),
        "tensor_core_matmul": ((X, w.t()), {"gpu": "A100"}),
        "int8_pack": ((w,), {}),
        "rotated_int8_pack": ((w,), {}),
        "rotated_int8_linear": ((x, ops.rotated_int8_pack(w), bias), {"relu": True}),
        "int4_pack": ((w, None, X.t() @ X), {}),
        "int4_linear": ((x, ops.int4_pack(w), bias), {"relu": True}),
        "experts_linear": ((x, int8, bias, torch.randint(5, (5, 2)), 4), {}),
        "conv": ((images, int8, bias, *window), {}),
        "conv_block": ((images.detach(), ops.float_pack(w), None, *window), {"function": "relu"}),
        "batch_norm": ((images, X[0, :8], X[4, :8]), {}),
        "average_pixels": ((images,), {}),
        "max_pool": ((images.detach(), *window), {}),
        "table_pack": ((w, "int4"), {}),
        "embedding_bag": (
            (torch.randint(16, (5, 32)), ops.table_pack(w), 32),
            {"per_sample_weights": x},
        ),
        "recurrence": ((X[None], square, None, "rnn_tanh", X), {}),
        "sparse_pack": ((w,), {"block": [8, 1]}),
        "fp16_pack": ((w,), {"clamp": False}),
        "float_pack": ((w,), {"dtype": torch.bfloat16}),
        "tensor_core_pack": ((w,), {"inputs": "e4m3"}),
        "unpack": ((int8,), {}),
        "unpack_quantized": ((sparse,), {}),
    }


def test_every_public_operator_has_an_opcheck_case():
    names = {schema.name for schema in torch._C._jit_get_all_schemas()}
    public = {name for name in names if re.match("fakelowp::[^_]", name)}
    assert public == {f"fakelowp::{name}" for name in opcheck_cases()}


@pytest.mark.parametrize("name", opcheck_cases())
def test_opcheck(name):
    results = torch.library.opcheck(getattr(ops, name).default, *opcheck_cases()[name])
    assert set(results.values()) == {"SUCCESS"}


@every_scheme
def test_concurrent_calls(config):
    layer = make_layer(config, 256, 512).requires_grad_(False)
    inputs = [torch.randn(1 + 7 * index % 50, 256) for index in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, list(pool.map(layer, inputs)), strict=True):
            assert_same_bits(y, layer(x))


def reply(model, x, connection):
    connection.send(model(x).tolist())


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers(method):
    torch.set_num_threads(2)
    model = nn.Sequential(*(make_layer(config, 512, 512) for config in SCHEMES))
    x = torch.randn(48, 512)
    expected = model.requires_grad_(False).share_memory()(x)  # this starts OpenMP's threads
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=reply, args=(model, x, theirs), daemon=True)
    worker.start()
    assert ours.poll(120), "the worker hangs"
    assert ours.recv() == expected.tolist()
    worker.join()


@pytest.mark.parametrize("work", ["strided", "autocast", "backward"])
def test_what_uses_aten_inside_an_operator_works_after_fork(work):
    code = """
import os, signal, sys, torch, torch_fakelowp as flp
torch.set_num_threads(2)
layer, x = flp.Int8Linear(512, 512), torch.randn(16, 32, 512, requires_grad=True)
grad = torch.ones_like(x)
def strided(): return layer(x.transpose(0, 1))
def autocast():
    with torch.autocast("cpu"): return layer(x)
def backward(): return torch.autograd.grad(layer(x), [x, layer.bias], grad)[0]
work = globals()[sys.argv[1]]
expected = work()[3, 5].tolist()  # this starts OpenMP's threads
if os.fork() == 0:
    signal.alarm(60)
    print(max(abs(a - b) for a, b in zip(work()[3, 5].tolist(), expected)) < 1e-4, flush=True)
    os._exit(0)
os.wait()
"""
    result = run_python(code, work)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("scheme", ["fp16", "int8", "sparse", "float", "tensor_core"])
def test_packing_on_the_meta_device(scheme):
    packed = getattr(ops, f"{scheme}_pack")(torch.empty(16, 32, device="meta"))
    assert getattr(ops, f"{scheme}_linear")(X.to("meta"), packed).shape == (5, 16)
