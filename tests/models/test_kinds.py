"""`convert`'s ``kinds``: embeddings and attention."""

import pytest
import torch
from families import inputs_for, output_of, reasons_of, tiny
from helpers import assert_same_bits, count_our_calls, error_of, ops, relative_error
from torch import nn

import torch_fakelowp as flp

TABLE_CONFIGS = [flp.Int8Config(), flp.Int8Config(rotate=True), flp.FloatConfig(torch.bfloat16)]


@pytest.mark.parametrize("config", TABLE_CONFIGS, ids=lambda config: config.label())
def test_a_bare_table(config, tmp_path):
    table, indices = nn.Embedding(50, 40, padding_idx=3), torch.randint(50, (2, 30))
    packed = flp.convert(table, config, kinds=["embedding"])
    assert isinstance(packed, nn.Embedding)
    assert (packed.num_embeddings, packed.embedding_dim, packed.padding_idx) == (50, 40, 3)
    assert_same_bits(packed(indices), ops.unpack(packed.packed)[indices])
    assert relative_error(packed(indices), table(indices)) < 0.01
    assert not packed(torch.tensor(3)).any()
    assert_same_bits(torch.jit.script(packed)(indices), packed(indices))
    flp.save(packed, tmp_path / "file")
    assert_same_bits(flp.load(table, tmp_path / "file")(indices), packed(indices))
    restored = flp.to_float(packed)
    assert (type(restored), repr(restored)) == (nn.Embedding, repr(table))
    assert_same_bits(restored(indices), packed(indices))
    x = torch.randn(3, 40)
    assert relative_error(x @ packed.weight.T, x @ table.weight.T) < 0.02
    assert count_our_calls(lambda: x @ packed.weight.T) == 1
    assert packed.half()(indices).dtype == torch.float16
    with pytest.raises(IndexError, match="index 50 is out of range"):
        packed(torch.tensor([50]))


class Scaled(nn.Embedding):
    def __init__(self):
        super().__init__(20, 32)
        self.register_buffer("scale", torch.tensor(3.0), persistent=False)

    def forward(self, indices):
        return super().forward(indices) * self.scale


def test_a_subclass_keeps_its_forward_and_max_norm_is_left():
    model = nn.ModuleList([Scaled(), nn.Embedding(9, 4, max_norm=1)])
    with pytest.warns(UserWarning, match="1: it has a max_norm"):
        converted = flp.convert(model, flp.Int8Config(), kinds="all")
    for each in (converted, flp.to_float(converted)):
        assert relative_error(each[0](torch.arange(20)), model[0](torch.arange(20))) < 0.01


@pytest.mark.parametrize("config", TABLE_CONFIGS, ids=lambda config: config.label())
def test_a_tied_pair_keeps_one_table(config, tmp_path):
    converted, x = flp.convert(tiny("llama"), config, kinds=["embedding"]), inputs_for("llama")
    summary = flp.summary(converted)
    assert [layer.name for layer in summary.layers if layer.converted] == [
        "model.embed_tokens",
        "lm_head",
    ]
    assert summary.layers[1].reason == "not among the kinds that were asked for"
    converted.tie_weights()
    converted.save_pretrained(tmp_path)
    back = type(converted).from_pretrained(tmp_path)
    for each in (converted, back):
        assert each.lm_head.packed is each.model.embed_tokens.packed
    assert_same_bits(output_of(back, x), output_of(converted, x))


def test_kinds_that_a_config_cannot_serve():
    model = tiny("qwen2")
    message = error_of(flp.convert, model, flp.SparseConfig(), kinds=["linear", "embedding"])
    assert "SparseConfig cannot serve the kind 'embedding'" in message
    for kinds in (["linaer"], [], None):
        assert "expected 'all' or a collection of 'linear'" in error_of(
            flp.convert, model, kinds=kinds
        )
    summary = flp.summary(flp.convert(model, flp.Fp16Config(), kinds="all"))
    assert summary.layers[0].reason == "Fp16Config cannot serve the kind 'embedding'"
    assert (summary.modules[0].reason, summary.modules[0].config) == (None, flp.Fp16Config())


def test_attention_alone_changes_only_last_bits_and_no_other_model(tmp_path):
    model, x = tiny("mistral"), inputs_for("mistral")
    converted = flp.convert(model, kinds=["attention"], exclude="*.layers.1")
    converted.save_pretrained(tmp_path)
    for each in (converted, type(model).from_pretrained(tmp_path)):
        assert reasons_of(each, "attention") == [None, "excluded"]
        assert count_our_calls(lambda each=each: output_of(each, x)) == 1
        assert relative_error(output_of(each, x), output_of(model, x)) < 1e-5
    assert count_our_calls(lambda: output_of(model, x)) == 0


@pytest.mark.parametrize("need_weights", [False, True])
def test_torchs_attention(need_weights, tmp_path):
    attention = nn.MultiheadAttention(32, 4, add_bias_kv=True, kdim=8, vdim=8)
    flp.save(flp.convert(attention, kinds=["attention"]), tmp_path / "file")
    converted = flp.load(attention, tmp_path / "file")
    query, memory = torch.randn(5, 2, 32), torch.randn(7, 2, 8)
    args = (query, memory, memory, torch.rand(2, 7) < 0.3, need_weights)
    assert count_our_calls(lambda: converted(*args)) == 1
    for each in (converted, torch.jit.script(converted), flp.to_float(converted)):
        torch.testing.assert_close(each(*args), attention(*args))


@pytest.mark.parametrize(
    ("kinds", "advice"),
    [
        (["linear"], "which optimize would convert, but not Int4Config"),
        ("all", "since Int4Config cannot serve the kind 'conv'"),
    ],
)
def test_the_warning_names_a_config_that_cannot_serve_a_kind(kinds, advice):
    model = nn.Sequential(nn.Linear(32, 32), nn.Conv2d(64, 64, 3))
    with pytest.warns(UserWarning, match=advice):
        flp.convert(model, flp.Int4Config(), kinds=kinds)


def test_a_second_conversion_can_emulate_attention():
    model, x = tiny("bert"), inputs_for("bert")
    twice = flp.convert(flp.convert(model, kinds=["attention"]), flp.Fp16Config(), kinds="all")
    once = flp.convert(model, flp.Fp16Config(), kinds="all")
    assert_same_bits(twice(x)[0], once(x)[0])


def test_overrides_have_to_be_a_mapping():
    with pytest.raises(TypeError, match="expected a mapping from patterns to configs"):
        flp.convert(nn.Sequential(nn.Linear(4, 4)), overrides=["0"])
