"""`convert(trainable=True)`: its bits, its gradients, and the way back."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from families import inputs_for, output_of, tiny
from helpers import assert_same_bits, error_of, every_config
from journeys import assert_same_results
from test_experts import MODELS, X, mixture
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_fakelowp as flp


class Reading(nn.Module):
    """It uses its layers' weights itself, in the ways that real models do."""

    def __init__(self):
        super().__init__()
        self.table, self.first = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 8)

    def forward(self, tokens):
        x = F.linear(self.table(tokens), self.first.weight.to(torch.float32), self.first.bias)
        return (x @ self.first.weight.T * self.first.weight[0]) @ self.table.weight.t()


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(*[x] * (3 if isinstance(self.inner, nn.MultiheadAttention) else 1))[0]


def example(name):
    tokens = torch.randint(9, (3, 4))
    if name in MODELS:
        return mixture(name), X
    if name in ("gpt2", "llama", "torch"):
        return tiny(name), inputs_for(name)
    return {
        "linear": (
            nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)),
            torch.randn(2, 5, 8),
        ),
        "conv": (
            nn.Conv2d(64, 4, 3, 2, 1, groups=2, padding_mode="reflect"),
            torch.randn(2, 64, 5, 5),
        ),
        "one sound": (nn.Conv1d(3, 4, 2, padding="same"), torch.randn(3, 7)),
        "bag": (nn.EmbeddingBag(9, 8, padding_idx=1), tokens),
        "lstm": (Wrapped(nn.LSTM(8, 8, 2, bidirectional=True, proj_size=4)), torch.randn(3, 2, 8)),
        "attention": (Wrapped(nn.MultiheadAttention(8, 2, add_bias_kv=True)), torch.randn(3, 2, 8)),
        "reading": (Reading(), tokens),
    }[name]


SMALL = ["linear", "conv", "one sound", "bag", "lstm", "attention", "reading"]
EXAMPLES = [*SMALL, "gpt2", "llama", "torch", *MODELS]
every_example = pytest.mark.parametrize("name", EXAMPLES)
pytestmark = pytest.mark.filterwarnings("ignore:.*is packed, and is unpacked")


def loss_of(model, x):
    y = model(x)
    y = y if isinstance(y, torch.Tensor) else y[0]
    return (y * torch.arange(y.numel()).sin().view(y.shape)).sum()


def step(model, x):
    loss_of(model, x).backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= 1e-2 * parameter.grad.sign()
    model.zero_grad()


@every_config
@pytest.mark.parametrize("name", [*SMALL, "Mixtral"])
def test_the_deployed_bits_before_and_after_a_step(config, name):
    model, x = example(name)
    kind = {"conv": "conv", "one sound": "conv", "bag": "embedding"}.get(name, "linear")
    if kind not in config.kinds:
        assert "cannot serve" in error_of(flp.convert, model, config, kinds="all", trainable=True)
        return
    chip = flp.convert(model, config, kinds="all", trainable=True)
    before = output_of(chip, x)
    assert_same_bits(before, output_of(flp.convert(model, config, kinds="all"), x))
    step(chip, x)
    after = output_of(chip, x)
    assert not torch.equal(before, after)
    assert_same_bits(after, chip(x)[0] if name == "Mixtral" else chip(x))
    for frozen in (flp.convert(flp.to_float(chip), config, kinds="all"), flp.convert(chip)):
        assert_same_bits(output_of(frozen, x), after)
    assert not any(layer.trainable for layer in flp.summary(frozen).layers)


@every_example
def test_parameters_keep_their_names_and_get_the_float_gradients(name):
    model, x = example(name)
    chip = flp.convert(model, flp.FloatConfig(), kinds="all", trainable=True)
    assert list(chip.state_dict()) == list(model.state_dict())
    assert all(chip.get_parameter(key) is value for key, value in chip.named_parameters())
    assert flp.summary(chip).layers[0].trainable
    for each in (chip, model):
        loss_of(each, x).backward()
    ours, theirs = ({k: p.grad for k, p in each.named_parameters()} for each in (chip, model))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)

    def loss(parameters):
        return loss_of(lambda x: torch.func.functional_call(chip, parameters, (x,)), x)

    if name != "JetMoe":  # its router calls tolist()
        gradients = torch.func.grad(loss)(dict(chip.named_parameters()))
        torch.testing.assert_close(gradients, ours, atol=1e-4, rtol=1e-4)


@every_example
def test_copies_files_and_freezing_in_place(name, tmp_path):
    model, x = example(name)
    config = flp.Int8Config() if name in ("bag", "reading") else flp.TensorCoreConfig()
    chip, fresh = (flp.convert(model, config, kinds="all", trainable=True) for _ in range(2))
    step(chip, x)
    expected = output_of(chip, x)
    flp.save(chip, tmp_path / "file")
    fresh.load_state_dict(chip.state_dict())
    copies = [
        fresh,
        flp.load(model, tmp_path / "file"),
        copy.deepcopy(chip),
        pickle.loads(pickle.dumps(chip)),
    ]
    if hasattr(model, "save_pretrained") and name != "Llama4":
        chip.save_pretrained(tmp_path)
        copies.append(type(model).from_pretrained(tmp_path))
    for each in copies:
        assert_same_bits(output_of(each, x), expected)
        step(each, x)
        assert not torch.equal(output_of(each, x), expected)
    assert_same_results(
        dict(sorted(flp.to_float(chip).state_dict().items())),
        dict(sorted(chip.state_dict().items())),
    )
    assert flp.compare(model, chip, x).layers[0].calls
    frozen = flp.convert(chip, config, kinds="all", inplace=True)
    flp.save(frozen, tmp_path / "file")
    for each in (frozen, flp.load(model, tmp_path / "file")):
        assert_same_bits(output_of(each, x), expected)


@pytest.mark.parametrize("name", ["linear", "conv", "attention", "reading"])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_tracing_compiling_and_exporting(name, fullgraph):
    model, x = example(name)
    chip = flp.convert(model, kinds="all", trainable=True)
    torch.compiler.reset()
    compiled = torch.compile(chip, backend="aot_eager", fullgraph=fullgraph)
    with torch.no_grad():
        for each in (torch.jit.trace(chip, x), torch.export.export(chip, (x,)).module()):
            assert_same_bits(each(x), chip(x))
    for _ in range(2):
        assert_same_bits(compiled(x), chip(x))
        parameters = list(chip.parameters())
        torch.testing.assert_close(
            *(torch.autograd.grad(loss_of(each, x), parameters) for each in (compiled, chip))
        )
        step(chip, x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(32, 8), (3, 32)),
        (lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Linear(30, 8)), (2, 4, 32)),
        (lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (2, 5, 32)),
    ],
)
def test_scripting_gives_the_frozen_model_and_leaves_this_one_training(make, shape):
    chip, x = flp.convert(make().eval(), kinds="all", trainable=True), torch.randn(shape)
    for each in (chip, copy.deepcopy(chip), pickle.loads(pickle.dumps(chip))):
        step(each, x)
        modules = list(each.modules())
        with torch.no_grad():
            assert_same_bits(torch.jit.script(each)(x), each(x))
        assert "freeze" in error_of(torch.jit.script, nn.Sequential(each))
        assert list(each.modules()) == modules
    assert b"fakelowp" not in pickle.dumps(flp.to_float(chip))
    assert b"freezing" not in pickle.dumps(flp.convert(chip))


def test_a_weight_is_packed_again_only_when_it_has_changed():
    layer, x = flp.convert(nn.Linear(300, 300), trainable=True), torch.randn(2, 300)

    def packs():
        with torch.profiler.profile() as profile:
            layer(x).sum().backward()
        return any(event.name == "fakelowp::rotated_int8_pack" for event in profile.events())

    assert not packs()
    for place in ((0, 0), (150, 7), (299, 299)):
        layer.weight.data[place] += 1
        assert (packs(), packs()) == (True, False)
    layer.weight.data.mul_(1)
    assert not packs()


def test_in_place_the_parameters_stay_the_same_objects():
    model = tiny("torch")
    before = list(map(id, model.parameters()))
    assert flp.convert(model, inplace=True, exclude="*.k_proj", trainable=True) is model
    assert list(map(id, model.parameters())) == before
    x, partly = inputs_for("torch"), flp.convert(model, include="*.q_proj")
    assert {
        layer.name[-6:]
        for layer in flp.summary(partly).layers
        if layer.converted and not layer.trainable
    } == {"q_proj"}
    assert_same_bits(output_of(partly, x), output_of(model, x))


def test_what_is_refused_leaves_the_model_as_it_was():
    model, x = example("linear")
    chip = flp.convert(model, flp.Int4Config(), trainable=True)
    assert "trainable under" in error_of(flp.convert, chip, flp.Int8Config())
    assert "calibration" in error_of(flp.convert, chip, calibration=[x])
    assert "calibration" in error_of(
        flp.convert, model, flp.Int4Config(), calibration=[x], trainable=True
    )
    assert "no float weight" in error_of(
        flp.convert, torch.ao.quantization.quantize_dynamic(model), trainable=True
    )
    for each in (chip, model):
        each[2].weight.data[0, 0] = torch.nan
    assert "layer '2'" in error_of(chip, x)
    assert "layer '2'" in error_of(flp.convert, chip, inplace=True)
    assert "layer '2'" in error_of(
        flp.convert, model, flp.Int8Config(), inplace=True, trainable=True
    )
    assert [layer.trainable for each in (chip, model) for layer in flp.summary(each).layers] == [
        True,
        True,
        False,
        False,
    ]


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(32, 32), use

    def forward(self, x):
        return self.use(self.layer, x)


class OwnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        return F.linear(x, weight)

    @staticmethod
    def backward(context, grad):
        return None, grad.T @ context.saved_tensors[0]


def helper(layer, x):
    return F.linear(x, layer.weight)


def across_a_graph_break(layer, x):
    weight = layer.weight
    torch._dynamo.graph_break()
    return F.linear(x, weight)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer, x: x @ layer.weight.transpose(0, 1),
        lambda layer, x: F.linear(x, layer.weight[None].view(32, 32)),
        lambda layer, x: F.linear(x.bfloat16(), layer.weight.bfloat16()).float(),
        lambda layer, x: layer(x) + F.linear(x, layer.weight.data) + x @ layer.weight.detach().T,
        lambda layer, x: x[:, :16] @ layer.weight.chunk(2)[1],
        lambda layer, x: OwnLinear.apply(x, layer.weight),
        lambda layer, x: checkpoint(F.linear, x, layer.weight, use_reentrant=True),
        lambda layer, x: checkpoint(helper, layer, x, use_reentrant=True),
        lambda layer, x: checkpoint(helper, layer, x, use_reentrant=False),
    ],
)
def test_ways_to_use_the_weight(use):
    model, x = Using(use), torch.randn(3, 32, requires_grad=True)
    chip = flp.convert(model, flp.Int4Config(), trainable=True)
    assert_same_bits(chip(x), flp.convert(chip)(x))
    for each in (model, chip):
        loss_of(each, x).backward()
    torch.testing.assert_close(
        chip.layer.weight.grad, model.layer.weight.grad, atol=0.03, rtol=0.01
    )


def test_compiling_with_graph_breaks():
    x = torch.randn(3, 32)
    attention = nn.MultiheadAttention(32, 4)
    for model in (Using(across_a_graph_break), Wrapped(attention), Wrapped(nn.GRU(32, 8))):
        chip = flp.convert(model, kinds="all", trainable=True)
        for layer in (m for m in chip.modules() if isinstance(m, nn.Linear)):
            layer.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
        torch.compiler.reset()
        compiled, parameters = torch.compile(chip, backend="eager"), list(chip.parameters())
        assert_same_bits(output_of(compiled, x), output_of(chip, x))
        gradients = (
            torch.autograd.grad(loss_of(each, x), parameters, allow_unused=True)
            for each in (compiled, chip)
        )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.copy_(weight.clamp(-5, 5)),
        lambda weight: setattr(weight, "data", torch.renorm(weight.data, 2, 0, 5)),
        lambda weight: setattr(weight, "data", weight.data.clamp_(-5, 5)),
    ],
)
def test_a_forward_that_limits_its_weight_keeps_the_fine_values(write):
    model = Using(torch.no_grad()(lambda layer, x: write(layer.weight)))
    model.layer.weight.data[0, 0] = 9
    chip = flp.convert(model, trainable=True)
    chip(None)
    assert chip.layer.weight[0, 0] <= 5
    assert torch.equal(chip.layer.weight[1:], model.layer.weight[1:])


def test_mamba_and_narrow_experts_freeze_with_the_same_bits():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=50, hidden_size=32, num_hidden_layers=1)
    for model in (transformers.MambaForCausalLM(config).eval(), mixture("GptOss").bfloat16()):
        chip = flp.convert(model, kinds="all", trainable=True)
        assert_same_bits(chip(X).logits, flp.convert(chip)(X).logits)


def test_resizing_pruning_and_optimizing():
    chip = flp.convert(tiny("qwen2"), kinds="all", trainable=True)
    chip.resize_token_embeddings(100)
    assert all(layer.trainable for layer in flp.summary(chip).layers)
    assert "trainable layers" in error_of(flp.optimize, chip)

    chip = flp.convert(tiny("torch"), trainable=True)
    masks, weight = flp.prune(chip, 0.5), chip.layers[0].self_attn.in_proj_weight
    weight.data += 1
    flp.apply_masks(chip, masks)
    assert (weight == 0).float().mean() == 0.5
