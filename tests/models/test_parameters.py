"""Other code finds a packed weight, and its ties, as it finds a float one."""

import copy
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from families import inputs_for, output_of, tiny, with_exact_weights
from helpers import assert_same_bits, error_of, relative_error, tiny_llama
from torch import nn
from torch.nn.utils import parametrize, prune

import torch_fakelowp as flp

pytestmark = pytest.mark.filterwarnings("ignore:the weight of")
X = torch.linspace(-1, 1, 96).view(3, 32).sin()


def shapes_of(model):
    return [(name, parameter.shape) for name, parameter in model.named_parameters()]


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "vit"])
def test_the_parameters_are_those_of_the_float_model(family, tmp_path):
    model = tiny(family)
    fast = flp.optimize(model)
    flp.save(fast, tmp_path / "file")
    fast.save_pretrained(tmp_path)
    versions = [fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    versions += [flp.load(model, tmp_path / "file"), type(model).from_pretrained(tmp_path)]
    for version in (*versions, copy.deepcopy(fast).half().float()):
        assert shapes_of(version) == shapes_of(model)
        assert all(version.get_parameter(name) is p for name, p in version.named_parameters())
    assert fast.num_parameters() == model.num_parameters()
    for name, weight in fast.named_parameters():
        assert relative_error(weight, model.get_parameter(name)) < 0.02
        assert weight.requires_grad == (name in fast.state_dict())


def tied_pair():
    model = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 40))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"include": "1"},
        {"config": flp.Fp16Config()},
        {"kinds": "all", "overrides": {"1": flp.Int4Config()}},
        {"trainable": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_tied_pair_is_packed_together(options):
    model, tokens = tied_pair(), torch.arange(40)
    converted = flp.convert(model, **options)
    assert converted[0].weight is converted[1].weight
    new = torch.randn(40, 32)
    for version in (model, converted):
        version[0].weight.copy_(new)
    assert relative_error(converted(tokens), model(tokens)) < 0.2


@pytest.mark.parametrize(
    "options",
    [{"exclude": "0"}, {"overrides": {"0": None}}, {"config": flp.TensorCoreConfig(inputs="e4m3")}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:convert left")
def test_or_not_at_all(options):
    converted = flp.convert(tied_pair().append(nn.Linear(40, 32)), **options)
    assert converted[0].weight is converted[1].weight
    assert converted[1].weight.requires_grad


def test_a_weight_that_something_else_holds_stays_float_unless_that_is_an_optimizer():
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("kept", "listed", "plain")})
    model.decoder_weight, model.weights = model.kept.weight, [model.listed.weight]
    model.optimizer = torch.optim.SGD(model.plain.parameters())
    with pytest.warns(UserWarning, match="shares a weight"):
        converted = flp.convert(model, flp.Int8Config())
    assert [layer.converted for layer in flp.summary(converted).layers] == [False, False, True]
    assert converted.decoder_weight is converted.kept.weight


@pytest.mark.parametrize("part", [torch.t, lambda weight: weight[8:40]])
def test_layers_whose_weights_overlap_stay_float(part):
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(1, 1), nn.Linear(32, 32))
    model[1].weight = nn.Parameter(part(model[0].weight.detach()))
    with pytest.warns(UserWarning, match="shares a weight"):
        converted = flp.convert(model, inplace=True)
    assert [layer.converted for layer in flp.summary(converted).layers] == [False, False, True]


def test_code_that_takes_over_memory_gets_the_values_or_an_error(tmp_path):
    layer, plain = flp.Int8Linear(32, 8), nn.Linear(32, 8)
    safetensors.torch.save_file({"w": layer.weight.detach().contiguous()}, tmp_path / "file")
    for values in (
        torch.from_dlpack(layer.weight.data),
        safetensors.torch.load_file(tmp_path / "file")["w"],
    ):
        assert torch.equal(values, layer.to_float().weight)
    plain.weight.data = layer.weight.data
    assert "clone()" in error_of(plain, X)
    offload = pytest.importorskip("accelerate").cpu_offload
    assert "offloading" in error_of(offload, nn.Sequential(layer), "cpu")


def test_the_columns_of_a_split_weight_are_not_tied():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[0].weight, model[1].weight = map(nn.Parameter, torch.randn(32, 64).chunk(2, 1))
    packed = flp.convert(model, flp.FloatConfig())
    for ours, theirs in zip(packed, model, strict=True):
        assert torch.equal(ours.unpacked_weight(), theirs.weight)


def test_tying_a_float_layer_by_hand_packs_it(tmp_path):
    model = flp.convert(tied_pair(), flp.Int8Config())
    expected = model[1](X) - model[1].bias
    model[1] = nn.Linear(32, 40, bias=False)
    model[1].weight = model[0].weight
    assert model.float()[1].weight is model[0].weight
    torch.testing.assert_close(model[1](X), expected)
    safetensors.torch.save_model(model, tmp_path / "file")


def test_state_with_a_float_table_and_a_packed_head_loads_with_its_bits():
    apart, tokens = copy.deepcopy(tied_pair()), torch.arange(40)
    apart[1].weight = nn.Parameter(apart[1].weight.detach().clone())
    old, new = flp.convert(apart, flp.Fp16Config()), flp.convert(tied_pair(), flp.Fp16Config())
    new.load_state_dict(old.state_dict())
    assert_same_bits(new(tokens), old(tokens))


@torch.no_grad()
def test_a_square_conv1d_keeps_its_orientation():
    model = tiny("gpt2")
    fast, name = flp.optimize(model), "transformer.h.0.attn.c_proj"
    ours, theirs, x = fast.get_submodule(name), model.get_submodule(name), torch.randn(3, 64)
    assert isinstance(ours, type(theirs))
    assert relative_error(ours.weight, theirs.weight) < 0.02
    assert_same_bits(torch.addmm(ours.bias, x, ours.weight), ours(x))
    new = torch.randn(64, 64)
    for layer in (ours, theirs):
        layer.weight.copy_(new)
    for version in (
        ours,
        ours.to_float(),
        flp.Int8Linear.from_float(theirs),
        torch.jit.script(ours),
    ):
        assert relative_error(version(x), theirs(x)) < 0.02


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = flp.Int8Linear(32, 32)

    def forward(self, x, way: int):
        if way == 0:
            self.layer.weight.mul_(2)
        elif way == 1:
            self.layer.weight.data[3] = x[0]
        elif way == 2:
            self.layer.weight.t().zero_()
        return self.layer(x) + self.layer.weight[:3]


@pytest.mark.filterwarnings("ignore:a scripted model gets")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_scripted_model_reads_a_weight_and_refuses_to_write_it(mode, tmp_path):
    model = Writing()
    torch.jit.script(model).save(tmp_path / "file")
    scripted = torch.jit.load(tmp_path / "file")
    with mode():
        for way in [0, 1, 2] * 3:  # the later calls run an optimized graph
            error_of(scripted, X, way)
        assert_same_bits(scripted(X, 3), model(X, 3))


@torch.no_grad()
def test_a_compiled_model_writes_to_a_weight():
    model = Writing()
    plain, compiled = copy.deepcopy(model), torch.compile(model, backend="aot_eager")
    for way in (0, 1):
        assert_same_bits(compiled(X, way), plain(X, way))


def test_from_float_refuses_to_drop_a_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(32, 8)
    patched.forward = torch.neg
    for layer in (Doubled(32, 8), patched):
        assert "convert" in error_of(flp.Int8Linear.from_float, layer)


def test_every_way_to_ask_for_a_gradient_is_refused():
    model = flp.convert(nn.Sequential(nn.Linear(32, 8)))
    expected, parameters = model(X), dict(model.named_parameters())

    def loss(parameters):
        return torch.func.functional_call(model, parameters, X).sum()

    assert "trainable=True" in error_of(model.requires_grad_)
    assert "trainable=True" in error_of(torch.func.grad(loss), parameters)
    assert "trainable=True" in error_of(nn.utils.weight_norm, model[0])
    assert "parametrized" in error_of(
        parametrize.register_parametrization, model[0], "weight", nn.Tanh()
    )
    assert isinstance(model[0].weight, nn.Parameter)
    assert_same_bits(model(X), expected)


def test_a_functional_call_takes_another_models_weights():
    first, second = (flp.convert(nn.Sequential(nn.Linear(32, 8))) for _ in range(2))
    detached = {name: p.detach() for name, p in second.named_parameters()}
    call = partial(torch.func.functional_call, first, args=X)
    for tensors in (dict(second.named_parameters()), detached, second.state_dict()):
        assert_same_bits(call(tensors), second(X))
    assert_same_bits(
        torch.compile(call, backend="eager")(dict(second.named_parameters())), second(X)
    )
    assert_same_bits(call({name: p.clone() for name, p in first.named_parameters()}), first(X))
    assert relative_error(call(second[0].to_float().state_dict(prefix="0.")), second(X)) < 0.02
    ensemble = torch.vmap(call)(torch.func.stack_module_state([first, second]))
    assert_same_bits(ensemble, torch.stack([first(X), second(X)]))
    assert not torch.equal(first(X), second(X))


def test_torchs_pruning_works():
    layer = flp.convert(nn.Linear(32, 32), flp.FloatConfig())
    plain = layer.to_float()
    for each in (layer, plain):
        prune.l1_unstructured(each, "weight", 0.5)
    torch.testing.assert_close(layer(X), plain(X))


@pytest.mark.parametrize("config", [flp.Int8Config(), flp.Int4Config(), flp.Int8Config("row")])
@torch.no_grad()
def test_a_change_that_rounding_would_undo_is_refused(config):
    plain = nn.Linear(64, 64)
    layer, small = flp.convert(plain, config), 2e-5 * torch.randn(64, 64)
    before = layer.packed.clone()
    assert "float model" in error_of(layer.weight.add_, small)
    assert "float model" in error_of(layer.weight.copy_, layer.weight + small)
    layer.weight.data = 0.99 * layer.weight.data + 0.01 * layer.weight.data
    assert torch.equal(layer.packed, before)
    layer.weight.copy_(plain.weight + small)
    layer.weight.add_(plain.weight)
    assert relative_error(layer.weight, 2 * plain.weight) < 0.15


def test_all_the_parameters_can_be_stored_by_themselves(tmp_path):
    model = flp.convert(nn.Sequential(nn.Linear(32, 8)))
    parameters, expected = dict(model.named_parameters()), model[0].to_float().weight
    torch.save(parameters, tmp_path / "pickle")
    safetensors.torch.save_file(
        {k: p.contiguous() for k, p in parameters.items()}, tmp_path / "file"
    )
    for stored in (torch.load(tmp_path / "pickle"), safetensors.torch.load_file(tmp_path / "file")):
        assert torch.equal(stored["0.weight"], expected)
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters())[:256], expected.flatten())


class WithLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 32)

    def logits(self, x):
        return F.linear(x + self.table.weight[:3][None], self.table.weight)

    def forward(self, x):
        return self.logits(x)


def test_a_trainable_weight_is_the_same_wherever_it_is_read():
    model = WithLogits()
    chip = flp.convert(model, flp.Int4Config(), kinds="all", trainable=True)
    for y in (chip.logits(X), chip(X)):
        assert_same_bits(y, flp.convert(chip)(X))
    assert torch.equal(chip.table.weight, model.table.weight)
    assert type(chip.state_dict()["table.weight"]) is torch.Tensor


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, 1e-3, weight_decay=0.5),
        lambda p: torch.optim.AdamW(p, foreach=True),
        lambda p: torch.optim.Adam(p, fused=True),
        torch.optim.Adafactor,
    ],
)
def test_an_optimizer_gets_a_trainable_weights_float_values(optimizer):
    model = nn.Linear(32, 8)
    chip = flp.convert(model, flp.Int4Config(), trainable=True)
    for each in (model, chip):
        each.weight.grad = X[:1].repeat(8, 1)
        optimizer([each.weight]).step()
        each.weight.data = each.weight.data - 1e-4 * each.weight.grad
        with torch.no_grad():
            each.weight.copy_(each.weight / each.weight.norm(dim=1, keepdim=True))
    assert_same_bits(chip.state_dict()["weight"], model.weight)


def test_wav2vec2_loads_a_language_adapter(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 40}
    sizes |= {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10], "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(**sizes, do_stable_layer_norm=True, adapter_attn_dim=32)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path)
    model, sound = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path), torch.randn(1, 200)
    adapter = {name: torch.randn_like(p) / 4 for name, p in model._get_adapters().items()}
    safetensors.torch.save_file(adapter, tmp_path / "adapter.fra.safetensors")
    fast = flp.optimize(model)
    for each in (model, fast):
        each.load_adapter("fra")
    assert relative_error(output_of(fast, sound), output_of(model, sound)) < 0.05


def test_transformers_draws_no_converted_layer_anew():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, num_hidden_layers=1, image_size=16)
    tower = flp.optimize(with_exact_weights(transformers.SiglipVisionModel(config)))
    config = transformers.EncodecConfig(
        num_filters=16, upsampling_ratios=[2], hidden_size=32, codebook_size=2
    )
    codec, text = flp.optimize(transformers.EncodecModel(config)), tiny("bert").bert
    before = [copy.deepcopy(each.state_dict()) for each in (tower, codec)]
    transformers.VisionTextDualEncoderModel(vision_model=tower, text_model=text)
    codec.init_weights()
    torch.testing.assert_close([tower.state_dict(), codec.state_dict()], before, rtol=0, atol=0)


def test_trainer_evaluates_a_packed_model_but_trains_only_what_is_meant(tmp_path):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    data = [{"input_ids": row % 32, "labels": row % 32} for row in inputs_for("llama")]
    options = {"use_cpu": True, "max_steps": 1, "save_strategy": "no", "report_to": []}

    def trainer(model):
        return transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data
        )

    model = tiny_llama()
    for verb in (flp.optimize, flp.convert):
        assert "adapter" in error_of(trainer(verb(model)).train)
    assert trainer(flp.optimize(model)).evaluate(data)["eval_loss"] > 0
    probe = flp.optimize(model, exclude="lm_head")
    probe.model.requires_grad_(False)
    adapted = peft.get_peft_model(flp.optimize(model), peft.LoraConfig(task_type="CAUSAL_LM"))
    for each in (probe, adapted, flp.convert(model, trainable=True)):
        assert trainer(each).train().global_step == 1
