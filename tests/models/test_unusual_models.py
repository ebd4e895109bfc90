"""Models that reach their layers in ways other than calling a child."""

import copy
import pickle
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_bits, count_our_calls, error_of, every_scheme
from torch import nn

import torch_fakelowp as flp

both_ways = pytest.mark.parametrize("inplace", [False, True])
X = torch.linspace(-1, 1, 48).view(2, 3, 8).sin()


class Holder:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


HOLDS = {
    "lambda": lambda self: lambda x: self.fc(x),
    "captured layer": lambda self: (lambda fc: lambda x: fc(x))(self.fc),
    "default argument": lambda self: lambda x, fc=self.fc: fc(x),
    "partial": lambda self: partial(self.fc),
    "method": lambda self: self.fc.forward,
    "object": lambda self: Holder(self.fc),
    "wrapped method": lambda self: torch.no_grad()(self.fc.forward),
}


class Indirect(nn.Module):
    def __init__(self, hold):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.call = hold(self)

    def forward(self, x):
        return self.call(x)


@both_ways
@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
def test_a_layer_that_something_else_holds(hold, inplace, tmp_path):
    model = Indirect(hold)
    before, expected = model(X), flp.convert(model.fc)(X)
    converted = flp.convert(model, flp.Int8Config(), inplace=inplace)
    assert_same_bits(converted(X), expected)
    if not inplace:
        assert_same_bits(model(X), before)
    flp.save(converted, tmp_path / "model")
    assert_same_bits(flp.load(Indirect(hold), tmp_path / "model")(X), expected)
    assert_same_bits(flp.to_float(converted)(X), converted.fc.to_float()(X))


def test_a_layer_that_a_copy_cannot_reach_is_an_error_that_names_the_attribute():
    model = Indirect(lambda self: eval("lambda x: fc(x)", {"fc": self.fc}))
    assert "its attribute 'call'" in error_of(flp.convert, model)
    assert_same_bits(flp.convert(model, inplace=True)(X), model.fc(X))
    assert isinstance(model.fc, flp.FloatLinear)


def test_a_hook_goes_on_filling_the_users_list():
    model, seen = nn.Sequential(nn.Linear(8, 8)), []
    model[0].register_forward_hook(lambda *_: seen.append(model[0]))
    converted = flp.convert(model)
    converted(X)
    assert seen == [converted[0]]


class Falcon(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Casting(nn.Linear):
    def forward(self, x):
        return super().forward(x.float()).double()


@every_scheme
@pytest.mark.filterwarnings("error:the weight of")
@pytest.mark.parametrize("subclass", [Falcon, Casting])
def test_a_subclass_keeps_its_forward(config, subclass, tmp_path):
    model, plain = nn.Sequential(subclass(8, 4)), nn.Linear(8, 4, bias=subclass is Casting)
    plain.load_state_dict(model[0].state_dict(), strict=False)
    y = flp.convert(plain, config)(X)
    expected = y.double() if subclass is Casting else y + model[0].bias
    converted = flp.convert(model, config)
    flp.save(converted, tmp_path / "model")
    copies = [copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))]
    for version in (converted, *copies, flp.load(model, tmp_path / "model")):
        assert isinstance(version[0], subclass)
        assert_same_bits(version(X), expected)
    assert type(flp.to_float(converted)[0]) is subclass


def test_accelerates_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    model = nn.Sequential(nn.Linear(8, 8))
    expected = flp.convert(model)(X)
    hooks.attach_align_device_hook(model, execution_device="cpu")
    assert "accelerate.hooks.remove_hook_from_module" in error_of(flp.convert, model)
    hooks.remove_hook_from_module(model, recurse=True)
    assert_same_bits(flp.convert(model)(X), expected)
    assert_same_bits(flp.convert(model, inplace=True)(X), expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("by_hand", [False, True])
@torch.no_grad()
def test_one_converted_layer_of_an_encoder_with_a_padding_mask(by_hand):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3).eval()
    padding = torch.arange(3) > torch.tensor([[2], [1]])
    expected = model(X, src_key_padding_mask=padding)[~padding]
    if by_hand:
        model.layers[1] = flp.convert(model.layers[1], flp.FloatConfig())
    else:
        model = flp.convert(model, flp.FloatConfig(), include="layers.1")
    torch.testing.assert_close(model(X, src_key_padding_mask=padding)[~padding], expected)
    assert count_our_calls(lambda: model(X, src_key_padding_mask=padding)) == 6


@torch.no_grad()
def test_a_layer_placed_by_hand_in_a_scripted_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    layer.linear1 = flp.Int8Linear.from_float(layer.linear1)
    scripted = torch.jit.script(layer)
    assert count_our_calls(lambda: scripted(X)) == 1
    torch.testing.assert_close(scripted(X), layer(X))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_inputs(layout):
    layer, members = flp.Int8Linear(8, 4), [X[0], X[1, :2]]
    results = layer(torch.nested.nested_tensor(members, layout=layout)).unbind()
    for y, x in zip(results, members, strict=True):
        assert_same_bits(y, layer(x))


def test_a_model_without_biases_has_its_weight_as_a_parameter():
    model = flp.convert(nn.Sequential(nn.Linear(8, 8, bias=False)).bfloat16())
    assert next(model.parameters()) is model[0].weight
    assert (model[0].weight.dtype, model[0].weight.device.type) == (torch.bfloat16, "cpu")


@both_ways
def test_to_float_restores_classes_keys_and_ties(inplace):
    def build():
        model = nn.ModuleDict(
            {
                "encoder": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
                "cross": nn.MultiheadAttention(8, 2, kdim=4, vdim=6, add_bias_kv=True),
                "table": nn.Embedding(5, 8),
                "head": nn.Linear(8, 5),
            }
        )
        model.head.weight = model.table.weight
        return model.eval()

    model = build()
    converted = flp.convert(copy.deepcopy(model), flp.FloatConfig(), inplace=inplace)
    restored = flp.to_float(converted)
    assert list(map(type, restored.modules())) == list(map(type, model.modules()))
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert restored.head.weight is restored.table.weight is not converted.table.weight
    assert all(parameter.requires_grad for parameter in restored.parameters())
    assert_same_bits(restored.encoder(X), model.encoder(X))
    assert all(layer.converted for layer in flp.summary(converted).layers)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: nn.Conv2d(16, 16, 3), "97.3% in convolutions"),
        (lambda: nn.LSTM(16, 16), "97.0% in recurrent layers"),
        (lambda: nn.Embedding(100, 16), "96.2% in embedding tables"),
        (
            lambda: type("Experts", (nn.ParameterList,), {})([torch.ones(4, 8, 8)]),
            "80.0% in experts",
        ),
    ],
)
def test_a_model_that_stays_mostly_float_says_so(other, cause):
    model = nn.Sequential(nn.Linear(8, 8), other())
    with pytest.warns(UserWarning, match=cause):
        summary = flp.summary(flp.convert(model))
    left = {f"1.{name}": p.nbytes for name, p in model[1].named_parameters() if p.dim() > 1}
    assert {weight.name: weight.nbytes for weight in summary.other_weights} == left
    assert summary.converted_share == 256 / (256 + sum(left.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flp.convert(model, exclude="1")


def test_tensors_in_lists_and_plain_objects_are_saved(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(8, 8))
        model.tables = [torch.randn(3), {"inner": SimpleNamespace(value=torch.randn(2))}]
        return model

    saved = flp.convert(build())
    flp.save(saved, tmp_path / "model")
    with torch.device("meta"):
        on_meta = build()
    for architecture in (build(), on_meta):
        tables = flp.load(architecture, tmp_path / "model").tables
        assert torch.equal(tables[0], saved.tables[0])
        assert torch.equal(tables[1]["inner"].value, saved.tables[1]["inner"].value)


class Rescaling(nn.Module):
    """Changes its weights on its first call, as RWKV does."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.rescaled = nn.Linear(8, 8), nn.Linear(8, 8), False

    def forward(self, x):
        if not self.rescaled:
            self.first.weight.data.div_(2)
            self.second.weight.detach()[:4].mul_(3)
            self.rescaled = True
        return self.second(self.first(x))


def test_measuring_changes_no_model_that_writes_to_its_weights():
    model, x = Rescaling(), torch.randn(16, 8)
    converted = flp.convert(model)
    before = copy.deepcopy([model.state_dict(), converted.state_dict()])
    assert flp.compare(model, converted, x).relative_error < 0.03
    flp.choose_overrides(model, flp.Int8Config(), [x], max_error=0.001)
    flp.prune(model, 0.0, calibration=[x])
    torch.testing.assert_close([model.state_dict(), converted.state_dict()], before)


@both_ways
def test_a_layer_that_a_hook_or_a_key_holds_is_converted(inplace):
    model = nn.Sequential(nn.Identity(), hooked := nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].register_forward_hook(lambda _module, _args, y: hooked(y))
    model.factors = {model[2]: 0.5}
    converted = flp.convert(model, inplace=inplace)
    assert converted.factors == {converted[2]: 0.5}
    assert count_our_calls(lambda: converted(torch.ones(8))) == 3


def test_summary_counts_buffers_and_weights_that_torch_has_quantized():
    model = nn.ModuleDict({"lstm": nn.LSTM(32, 32), "linear": nn.Linear(32, 32)})
    model.register_buffer("codebook", torch.zeros(32, 32))
    summary = flp.summary(flp.convert(torch.ao.quantization.quantize_dynamic(model, {nn.LSTM})))
    assert [weight.name for weight in summary.other_weights] == [
        "codebook",
        "lstm.weight_ih_l0",
        "lstm.weight_hh_l0",
    ]
    assert summary.converted_share == 1 / 4
