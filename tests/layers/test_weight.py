"""A packed layer's ``.weight`` behaves like a weight."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, error_of, every_scheme, layer_with, make_layer, relative_error
from torch import nn

import torch_fakelowp as flp

never_unpacks = pytest.mark.filterwarnings("error:the weight of")
reads_the_weight = pytest.mark.filterwarnings("ignore:the weight of")
modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
X = torch.linspace(-1, 1, 96).view(3, 32).sin()


def scope(w, **more):
    return {"w": w, "x": X, "torch": torch, "F": F, "nn": nn, **more}


@every_scheme
@never_unpacks
def test_questions_about_its_form(config):
    layer = make_layer(config)
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((16, 32), torch.float32, "cpu")
    assert (weight.numel(), weight.data.dtype, weight.T.stride()) == (512, torch.float32, (1, 32))
    assert torch.ones(1).double().to(weight).dtype == torch.float32
    assert type(weight.new_zeros(2)) is type(torch.zeros_like(weight)) is torch.Tensor
    assert layer.weight is weight
    weight.requires_grad = False
    assert "cannot get a gradient" in error_of(weight.requires_grad_)


PRODUCTS = [
    "F.linear(x, w)",
    "F.linear(input=x, weight=w.data)",
    "x @ w.T",
    "torch.matmul(x, w.t())",
    "torch.mm(x, w.transpose(0, 1))",
    "(w @ x.T).T",
    "x @ w.to(x.dtype).mT",
    "F.linear(x, w.half().float())",
    "torch.addmm(torch.zeros(3, 16), x, w.T)",
]


@every_scheme
@modes
@pytest.mark.parametrize("product", PRODUCTS)
@never_unpacks
def test_a_product_runs_the_operator(config, mode, product):
    layer = make_layer(config, bias=False)
    with mode():
        assert_same_bits(eval(product, scope(layer.weight)), layer(X))


@never_unpacks
def test_a_product_takes_another_bias_and_has_gradients_but_no_relu():
    values, bias = torch.randn(16, 32), torch.randn(16, requires_grad=True)
    layer = layer_with(flp.Int8Config(), values, torch.ones(16))
    layer.relu, x = True, X.clone().requires_grad_()
    y = F.linear(x, layer.weight, bias)
    assert_same_bits(y, layer_with(flp.Int8Config(), values, bias)(X))
    y.sum().backward()
    assert bias.grad.tolist() == [3] * 16
    torch.testing.assert_close(x.grad[0], layer.to_float().weight.sum(0))


@modes
@pytest.mark.parametrize(
    "read",
    [
        "w * 2",
        "w[3] + 0",
        "F.linear(x[:, 8:16], w[:, 8:16])",
        "torch.cat([w, x])",
        "torch.linalg.norm(w, dim=1)",
        "w.double()",
        "w.view(4, 4, 32).sum(1)",
        "torch.tensor(w.tolist())",
        "torch.tensor(w.numpy())",
        "torch.empty(16, 32).copy_(w)",
        "torch.einsum('ik,nk->in', x, w[:8])",
    ],
)
def test_any_other_read_unpacks_with_one_warning(mode, read):
    model = flp.convert(nn.ModuleDict({"proj": nn.Linear(32, 16)}))
    expected = eval(read, scope(model.proj.to_float().weight.detach()))
    with warnings.catch_warnings(record=True) as caught, mode():
        warnings.simplefilter("always")
        results = [eval(read, scope(model.proj.weight)) for _ in range(2)]
    assert [str(warning.message)[:37] for warning in caught] == [
        "the weight of layer 'proj' is packed,"
    ]
    for result in results:
        torch.testing.assert_close(result, expected)


@every_scheme
@reads_the_weight
@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.div_(2)",
        "layer.weight.data += x[0]",
        "layer.weight -= x[0]",
        "layer.weight[2:5] = x",
        "layer.weight.T[4].zero_()",
        "layer.weight.data = x[:1].repeat(16, 1)",
        "layer.weight = nn.Parameter(x[:1].repeat(16, 1))",
        "layer.weight.data = layer.weight.data * 3",
        "nn.init.eye_(layer.weight)",
        "torch.add(x[:1].expand(16, 32), 1, out=layer.weight)",
    ],
)
@torch.no_grad()
def test_a_write_packs_again(config, write):
    layer = make_layer(config)
    plain = layer.to_float()
    for target in (layer, plain):
        exec(write, scope(None, layer=target))
    if config.rotates:  # it may keep its factors, and then rounds otherwise
        assert relative_error(layer.to_float().weight, plain.weight) < 0.02
    else:
        assert torch.equal(layer.packed, flp.convert(plain, config).packed)


def test_a_write_that_cannot_be_packed_changes_nothing():
    layer = flp.Int8Linear(32, 16)
    before = layer.packed.clone()
    assert "NaN or inf" in error_of(layer.weight.fill_, torch.nan)
    assert "keep its shape" in error_of(setattr, layer.weight, "data", X)
    assert "expected a float matrix" in error_of(setattr, layer, "weight", X[0])
    assert torch.equal(layer.packed, before)


@never_unpacks
def test_ties_hold_through_writes_and_copies():
    model = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16), nn.Linear(32, 16))
    model[2].weight = model[1].weight = model[0].weight
    converted, tokens = flp.convert(model, flp.FloatConfig()), torch.arange(16)
    for version in (converted, copy.deepcopy(converted)):
        expected = 2 * version[0](tokens)
        version[1].weight.mul_(2)
        assert torch.equal(version[0](tokens), expected)
        assert torch.equal(version[2].to_float().weight, expected)
    assert torch.equal(converted[0](tokens), 2 * model[0].weight)


@reads_the_weight
def test_whoever_holds_the_old_values_keeps_them():
    layer = flp.Int8Linear(32, 16)
    values, old, cast = layer.to_float().weight.detach(), layer.weight.data, layer.weight.half()
    layer.weight.data = torch.ones(16, 32)
    assert torch.equal(old, values)
    assert torch.equal(cast, values.half())


@reads_the_weight
@pytest.mark.parametrize("part", [lambda w: w, lambda w: w.data, lambda w: w[2:]])
def test_a_copy_or_pickle_of_it_keeps_its_values(part):
    layer, file = flp.Int8Linear(32, 16), io.BytesIO()
    expected = part(layer.to_float().weight)
    torch.save(part(layer.weight), file)
    copies = copy.deepcopy(part(layer.weight)), torch.load(io.BytesIO(file.getvalue()))
    layer.weight.zero_()
    assert all(torch.equal(each, expected) for each in copies)


class Bypass(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = flp.Int8Linear(32, 16, bias=False)

    def forward(self, x):
        return F.linear(x.to(self.layer.weight.dtype), self.layer.weight)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model: torch.jit.trace(model, X),
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model: torch.export.export(model, (X,), strict=False).module(),
        lambda model: torch.export.export(model, (X,), strict=True).module(),
    ],
    ids=["trace", "compile", "export", "strict export"],
)
@never_unpacks
def test_a_captured_product_runs_the_operator(capture):
    model = Bypass()
    assert_same_bits(capture(model)(X), model.layer(X))


@reads_the_weight
def test_a_captured_read_unpacks():
    class Sliced(Bypass):
        def forward(self, x):
            return x + self.layer.weight[:3]

    model = Sliced()
    expected = X + model.layer.to_float().weight[:3]
    assert_same_bits(torch.compile(model, backend="aot_eager")(X), expected)
    assert_same_bits(torch.jit.trace(model, X)(X), expected)
    assert_same_bits(torch.export.export(model, (X,)).module()(X), expected)


def test_torchscript_computes_on_the_unpacked_weight():
    model = Bypass()
    with pytest.warns(UserWarning, match="a scripted model gets an unpacked copy"):
        assert_same_bits(torch.jit.script(model)(X), model.layer.to_float()(X))
