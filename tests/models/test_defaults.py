"""What `convert` and `optimize` choose when they are told nothing."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from families import inputs_for, output_of, tiny
from helpers import assert_same_bits, error_of, relative_error
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.conversion import swapping

both_verbs = pytest.mark.parametrize("verb", [flp.convert, flp.optimize])
OLD_DEFAULT = flp.Int8Config("group")


def configs_of(model):
    return {layer.name: layer.config for layer in flp.summary(model).layers}


def in_float(model):
    return {name for name, config in configs_of(model).items() if config == flp.FloatConfig()}


def mlp(*widths):
    layers = (nn.Linear(*pair) for pair in zip(widths, widths[1:], strict=False))  # noqa: RUF007
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))[:-1]


def test_int8_is_rotated_unless_another_option_is_named():
    assert flp.Int8Config() == flp.Int8Config(rotate=True) == flp.Int8Linear(8, 8).config
    options = {"activations": "row", "accumulate": "int16", "outlier_bits": 6, "spill": 4}
    assert not any(flp.Int8Config(**{name: value}).rotate for name, value in options.items())
    assert flp.Int8Config(rotate=False) == OLD_DEFAULT
    assert pickle.loads(pickle.dumps([flp.Int8Config(), OLD_DEFAULT])) == [
        flp.Int8Config(),
        OLD_DEFAULT,
    ]


def wine():
    data = pytest.importorskip("sklearn.datasets").load_wine()
    return torch.tensor(data.data).float(), torch.tensor(data.target), (13, 64, 3)


def uneven_features():
    x = torch.randn(600, 40)
    return x * 10 ** torch.linspace(-2, 3, 40), (x @ torch.randn(40, 3)).argmax(1), (40, 64, 64, 3)


@pytest.mark.parametrize("data", [wine, uneven_features])
def test_a_classifier_of_raw_features_keeps_its_accuracy(data):
    x, y, widths = data()
    model, sizes = mlp(*widths), x.std(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(x / sizes), y).backward()
        optimizer.step()
    model[0].weight.data /= sizes

    def accuracy(version):
        return (output_of(version, x).argmax(1) == y).float().mean()

    assert accuracy(model) > 0.97
    assert accuracy(flp.convert(model, OLD_DEFAULT)) < accuracy(model) - 0.02
    for verb in (flp.convert, flp.optimize):
        assert accuracy(verb(model)) >= accuracy(model) - 0.01


def linears(**sides):
    return nn.ModuleDict({name: nn.Linear(*pair) for name, pair in sides.items()})


@both_verbs
@pytest.mark.parametrize(
    ("build", "raw"),
    [
        (lambda: mlp(64, 64, 64), {"0"}),
        (lambda: linears(first=(40, 96), second=(96, 64)), {"first"}),
        (lambda: linears(user=(40, 64), item=(50, 64), top=(64, 32)), {"user", "item"}),
        (lambda: linears(actor=(64, 64), critic=(64, 32)), {"actor", "critic"}),
        (lambda: linears(first=(63, 128), skip=(191, 128), last=(128, 32)), {"first", "skip"}),
        (lambda: nn.ModuleList([nn.Embedding(9, 16), nn.Linear(16 + 32, 64)]), {"1"}),
        (lambda: nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 64)), {"1"}),
        (lambda: nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)), set()),
        (lambda: nn.Sequential(nn.BatchNorm1d(40), nn.Linear(40, 64)), set()),
        (
            lambda: nn.ModuleList([nn.Embedding(9, 48), nn.Embedding(9, 8), nn.Linear(56, 64)]),
            set(),
        ),
        (lambda: nn.ModuleList([nn.Conv2d(3, 8, 3), nn.Linear(48, 64)]), {"1"}),
        (lambda: nn.ModuleList([mlp(40, 64), mlp(32, 64), mlp(50, 100)]), {"0.0", "1.0", "2.0"}),
        (
            lambda: nn.ModuleList(mlp(128, 64).append(nn.BatchNorm1d(64)) for _ in "ab"),
            {"0.0", "1.0"},
        ),
        (lambda: nn.Linear(40, 64), set()),
    ],
)
def test_only_a_layer_that_may_read_raw_features_stays_float(verb, build, raw):
    model = build()
    assert {n for n in in_float(verb(model)) if type(model.get_submodule(n)) is nn.Linear} == raw


def test_a_series_of_raw_channels_meets_a_float_convolution():
    assert in_float(flp.optimize(nn.Sequential(nn.Conv1d(40, 64, 3), nn.Conv1d(64, 64, 3)))) == {
        "0"
    }


def test_only_the_first_product_of_a_recurrent_model_reads_raw_features():
    model = nn.ModuleDict(
        {"lstm": nn.LSTM(40, 64, 2, bidirectional=True), "top": nn.Linear(128, 32)}
    )
    assert in_float(flp.optimize(model)) == {"lstm.l0.ih", "lstm.l0_reverse.ih"}
    assert in_float(flp.optimize(model["lstm"])) == set()


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "vit"])
def test_convert_makes_the_choices_of_optimize(family):
    model = tiny(family)
    assert configs_of(flp.convert(model, kinds="all")) == configs_of(flp.optimize(model))
    x = inputs_for(family)
    errors = [
        relative_error(output_of(version, x), output_of(model, x))
        for version in (flp.convert(model), flp.convert(model, OLD_DEFAULT))
    ]
    assert errors[0] < 1.3 * errors[1]


@pytest.mark.parametrize("tied", [False, True])
def test_what_a_heads_rows_have_in_common_is_kept_apart(tied, tmp_path):
    model, x = tiny("llama", tie_word_embeddings=tied), inputs_for("llama")
    model.lm_head.weight.data += 2 * torch.randn(64)
    model.save_pretrained(tmp_path)
    fast, plain = flp.optimize(model), flp.convert(model, flp.Int8Config(), kinds="all")
    hidden = torch.randn(9, 64) + model.lm_head.weight.mean(0)

    def error(version):
        return relative_error(*(each.lm_head(hidden).log_softmax(-1) for each in (version, model)))

    assert error(fast) < 0.3 * error(plain)
    config = pytest.importorskip("torch_fakelowp.hf").QuantizationConfig()
    streamed = type(model).from_pretrained(tmp_path, quantization_config=config)
    fast.save_pretrained(tmp_path)
    for version in (streamed, type(model).from_pretrained(tmp_path)):
        assert_same_bits(output_of(version, x), output_of(fast, x))
    fast.resize_token_embeddings(96)
    assert flp.describe(fast.lm_head.packed).centered


def test_a_named_config_is_taken_as_it_is():
    model = mlp(13, 64, 3)
    assert set(configs_of(flp.convert(model, flp.Int8Config())).values()) == {flp.Int8Config()}
    overridden = flp.convert(model, overrides={"0": flp.Int4Config()})
    assert configs_of(overridden) == {"0": flp.Int4Config(), "2": flp.FloatConfig()}


def small_layers():
    parts = nn.Embedding(20, 8), nn.Conv1d(5, 4, 3), nn.Linear(6, 64), nn.Linear(64, 64)
    return nn.Sequential(*parts), torch.randint(20, (2, 5))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("example", "kinds"),
    [
        (lambda: (mlp(13, 64, 64, 3), torch.randn(2, 13)), ["linear"]),
        (lambda: (nn.Linear(13, 3), torch.randn(2, 13)), ["linear"]),
        (lambda: (tiny("llama"), inputs_for("llama")), "all"),
        (lambda: (tiny("torch"), inputs_for("torch")), ["linear"]),
        (small_layers, "all"),
    ],
)
def test_state_that_the_old_default_stored_loads_with_its_bits(example, kinds, assign):
    model, x = example()
    old, file = flp.convert(model, OLD_DEFAULT, kinds=kinds), io.BytesIO()
    torch.save(old.state_dict(), file)
    for config in (None, flp.Int8Config()):
        new = copy.deepcopy(flp.convert(model, config, kinds=kinds))
        new.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
        assert_same_bits(output_of(new, x), output_of(old, x))
        assert configs_of(new) == configs_of(old)
        assert assign or len(list(new.parameters())) == len(list(old.parameters()))


def test_a_named_scheme_refuses_the_state_of_another():
    model = mlp(32, 32, 32)
    state = flp.convert(model, flp.Fp16Config()).state_dict()
    assert "fp16" in error_of(flp.convert(model, flp.Int8Config()).load_state_dict, state)


def test_a_damaged_state_changes_no_scheme():
    model = mlp(13, 64, 3)
    new, state = flp.convert(model), flp.convert(model, OLD_DEFAULT).state_dict()
    state["0.packed"][3, 0] ^= 1
    error_of(new.load_state_dict, state)
    assert new[0].config == flp.FloatConfig()


@both_verbs
def test_float64_is_refused_until_it_is_cast(verb):
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).double()
    assert "float()" in error_of(verb, model, inplace=True)
    assert type(model[1]) is nn.Linear


def test_a_norm_without_an_epsilon_follows_its_input():
    model, x = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 32)), 1e-4 * torch.randn(4, 32).double()
    assert relative_error(flp.optimize(model).double()(x), model.double()(x)) < 0.02


@pytest.mark.parametrize("bits", [8, 4])
def test_an_interrupted_conversion_in_place_cannot_be_taken_for_a_whole_one(
    bits, monkeypatch, tmp_path
):
    model, replace, calls = tiny("bert"), swapping.replace_module, []
    options = {"bits": 4, "calibration": [inputs_for("bert")]} if bits == 4 else {}

    def interrupted(root, *args):
        calls.append(root is model)
        if sum(calls) == 4:
            raise KeyboardInterrupt
        return replace(root, *args)

    with monkeypatch.context() as patch:
        patch.setattr(swapping, "replace_module", interrupted)
        with pytest.raises(KeyboardInterrupt):
            flp.optimize(model, inplace=True, **options)
    assert "interrupted" in error_of(flp.optimize, model, inplace=True, **options)
    assert "interrupted" in error_of(flp.save, model, tmp_path / "file")
    assert "interrupted" in error_of(model.save_pretrained, tmp_path)
