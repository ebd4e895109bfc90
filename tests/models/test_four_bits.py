import copy
import warnings
import weakref

import pytest
import torch
from families import inputs_for, output_of, tiny
from helpers import assert_same_bits, error_of, ops, relative_error, run_python
from programs import operators_of, warm
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.conversion.calibration import stages, statistics
from torch_fakelowp.conversion.calibration.batches import Batch
from torch_fakelowp.conversion.calibration.padding import without_padding
from torch_fakelowp.fusion.sampling import sample_text

INT4 = flp.Int4Config()
MIXING = torch.randn(12, 96, generator=torch.Generator().manual_seed(0))


def rows(count):
    return torch.randn(count, 12) @ MIXING + 0.2 * torch.randn(count, 96)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(96, 64), nn.Linear(64, 96)

    def forward(self, x, gain=1.0):
        x += gain * self.down(self.up(x).tanh())  # in place, which a replay has to survive
        return x, None


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.blocks, self.unused = nn.ModuleList(Block() for _ in range(depth)), nn.Linear(96, 96)

    def forward(self, x):
        x = x.clone()
        for index, block in enumerate(self.blocks):
            x = block(x=x, gain=index + 1)[0]
        return x


def calibrated(model, batches, **options):
    return flp.convert(model, INT4, calibration=batches, exclude="unused", **options)


def packed_weights(model):
    return [tensor for name, tensor in model.state_dict().items() if name.endswith("packed")]


def test_calibration_lowers_the_error_on_other_data():
    model, x = Stack(), rows(200)
    errors = [
        relative_error(output_of(converted, x), output_of(model, x))
        for converted in (calibrated(model, iter([rows(500), rows(500)])), flp.convert(model, INT4))
    ]
    assert errors[0] < 0.7 * errors[1]


def test_running_blocks_by_themselves_gives_what_whole_runs_would(monkeypatch):
    model, batches = Stack(), [rows(100), rows(50)]
    chained = calibrated(model, batches)
    monkeypatch.setattr(statistics, "chains_of", lambda _, stages, __: [[s] for s in stages])
    torch.testing.assert_close(packed_weights(calibrated(model, batches)), packed_weights(chained))


def test_each_block_runs_a_few_times_and_only_its_statistics_are_held(monkeypatch):
    model, calls, live, most = Stack(24), [], weakref.WeakSet(), []
    model.blocks[0].register_forward_hook(lambda *_: calls.append(None))

    class Counted(statistics.Inputs):
        def __init__(self, *args):
            super().__init__(*args)
            live.add(self)
            most.append(len(live))

    monkeypatch.setattr(statistics, "Inputs", Counted)
    calibrated(model, [rows(20)])
    assert (len(calls), max(most)) == (4, 2)


@pytest.mark.parametrize("count", [1, 8, 60])
def test_too_little_data_does_no_harm(count):
    layer, x = nn.Linear(96, 200, bias=False), torch.randn(300, 96)
    converted = flp.convert(layer, INT4, calibration=[torch.randn(count, 96)])
    assert relative_error(converted(x), layer(x)) < 0.105


def test_a_layer_without_input_is_rounded_plainly_and_named():
    model = Stack()
    with pytest.warns(UserWarning, match="1 layer.* no input.* the first is unused") as caught:
        converted = flp.convert(model, INT4, calibration=[rows(50)])
    assert caught[0].filename == __file__
    assert torch.equal(converted.unused.packed, flp.convert(model.unused, INT4).packed)


def test_padding_is_ignored():
    model, x = tiny("bert"), inputs_for("bert", 4, 12)
    mask = (torch.arange(12) < 8).expand(4, -1).long()
    results = [
        flp.optimize(model, bits=4, calibration=[{"input_ids": ids, "attention_mask": mask}])
        for ids in (x, x.where(mask > 0, 7))
    ]
    torch.testing.assert_close(*map(packed_weights, results))


def test_bad_calibration_changes_nothing():
    model = Stack()
    before = copy.deepcopy(model.state_dict())
    assert "only int4 layers" in error_of(flp.convert, model, calibration=[rows(4)])
    for batches, cause in [
        ([], "is empty"),
        (rows(4), "one Tensor"),
        ([rows(4), rows(4)[:, 1:]], "shapes"),
        ([rows(4) * torch.nan], "not finite"),
    ]:
        assert cause in error_of(calibrated, model, batches, inplace=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_table_and_its_tied_head_are_not_compensated():
    model = tiny("llama")
    converted = flp.convert(model, INT4, kinds="all", calibration=[inputs_for("llama")])
    assert torch.equal(converted.lm_head.packed, ops.int4_pack(model.lm_head.weight.detach()))
    assert converted.lm_head.packed is converted.model.embed_tokens.packed


def test_the_ladder_from_int4_starts_with_rotated_int8():
    model, x = nn.Sequential(*(nn.Linear(96, 96, bias=False) for _ in range(4))), rows(30)
    overrides = flp.choose_overrides(model, INT4, [x], max_error=0.15)
    assert set(overrides.values()) == {flp.Int8Config(rotate=True)}
    assert 0 < len(overrides) < 4
    assert relative_error(flp.convert(model, INT4, overrides=overrides)(x), model(x)) <= 0.15


@pytest.fixture(scope="module")
def llama():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny("llama", num_hidden_layers=6, intermediate_size=192, **heads)
    return model, flp.optimize(model, bits=4)


def test_a_language_model_samples_its_own_text_and_disturbs_nothing(llama):
    model, expected = copy.deepcopy(llama[0]), llama[1]
    model.generation_config.repetition_penalty = 2.0
    torch.manual_seed(5)
    torch.set_num_threads(3)
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        small = flp.optimize(model, bits=4, inplace=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert small.config.use_cache
    assert small.generation_config.repetition_penalty == 2.0
    torch.testing.assert_close(packed_weights(small), packed_weights(expected))
    plain = ops.int4_pack(llama[0].model.layers[0].mlp.down_proj.weight.detach())
    assert not torch.equal(small.model.layers[0].mlp.down_proj.packed, plain)


def test_another_cpu_gives_the_same_weights(llama, tmp_path, monkeypatch):
    torch.save((llama[0], llama[1].state_dict()), tmp_path / "both")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    monkeypatch.setenv("FAKELOWP_ISA", flp.available_isas()[-2:][0])
    code = (
        "import sys, torch, torch_fakelowp as flp; m, state = torch.load(sys.argv[1], weights_only=False);"
        "print(all(map(torch.equal, flp.optimize(m, bits=4).state_dict().values(), state.values())))"
    )
    assert run_python(code, tmp_path / "both").stdout == "True\n"


def test_sensitive_layers_keep_eight_bits_and_say_why(llama):
    wide = {
        layer.name: layer.reason for layer in flp.summary(llama[1]).layers if layer.config != INT4
    }
    assert {name.rpartition(".")[2] for name in wide} == {
        "embed_tokens",
        "lm_head",
        "k_proj",
        "v_proj",
    }
    assert all("4 bits" in reason for reason in wide.values())


def test_mixed_blocks_fuse_with_the_same_bits_in_any_batch(llama, isa):
    small, x = llama[1], inputs_for("llama")
    assert operators_of(small, x)["fused_linear"] == 3 * 6 + 1
    together = output_of(small, x)
    assert_same_bits(output_of(small, x[1:, :1]), together[1:, :1])
    assert_same_bits(small(x).logits, together)  # unfused, since it wants a gradient


def test_folders_and_loading_give_the_same_bits(llama, tmp_path):
    hf = pytest.importorskip("torch_fakelowp.hf")
    (model, small), x = llama, inputs_for("llama")
    model.save_pretrained(tmp_path / "float")
    small.save_pretrained(tmp_path / "small")
    flp.save(small, tmp_path / "file")
    for back in (
        model.from_pretrained(tmp_path / "small"),
        model.from_pretrained(
            tmp_path / "float", quantization_config=hf.QuantizationConfig(bits=4)
        ),
        flp.load(model, tmp_path / "file"),
    ):
        assert_same_bits(output_of(back, x), output_of(small, x))
        assert flp.summary(back).layers == flp.summary(small).layers


@pytest.mark.parametrize("family", ["vit", "torch"])
def test_a_model_that_cannot_generate_asks_for_calibration(family):
    model, x = tiny(family), inputs_for(family)
    with pytest.warns(UserWarning, match="without calibration") as caught:
        flp.optimize(model, bits=4)
    assert caught[0].filename == __file__
    small = flp.optimize(model, bits=4, calibration=[inputs_for(family, 32)])
    warm(small, x)
    assert relative_error(output_of(small, x), output_of(model, x)) < 0.25


class TwoStreams(nn.Linear):
    def forward(self, x, residual):
        return super().forward(x), x + residual


class SideBySide(nn.ModuleList):
    def forward(self, x):
        residual = x.flip(0)
        for block in self:
            x, residual = block(x, residual)
        return x + residual


def test_blocks_that_pass_on_a_second_stream_are_no_chain():
    model = SideBySide(TwoStreams(96, 96) for _ in range(3))
    chains = stages.chains_of(model, stages.stages_of(["0", "1", "2"]), [Batch((rows(4),), {})])
    assert len(chains) == 3


def test_the_encoders_mask_hides_none_of_the_decoders_tokens():
    x, arguments = torch.randn(2, 5, 8), {"attention_mask": torch.eye(2, 5).long()}
    assert len(without_padding("encoder.block.0.q", x, arguments, True)) == 2
    assert without_padding("decoder.block.0.q", x, arguments, True) is x
    assert len(without_padding("decoder.layers.0.fc1", x.flatten(0, 1), arguments, False)) == 2


def test_autocast_nested_tensors_and_unused_calibration():
    layer, x = nn.Linear(96, 64), rows(50)
    expected = flp.convert(layer, INT4, calibration=[x]).packed
    nested = torch.nested.nested_tensor([x[:20], x[20:]], layout=torch.jagged)
    assert torch.equal(flp.convert(layer, INT4, calibration=[nested]).packed, expected)
    model = Stack()
    with torch.autocast("cpu"):
        converted = calibrated(model, [x])
    torch.testing.assert_close(packed_weights(converted), packed_weights(calibrated(model, [x])))
    assert "only int4 layers" in error_of(flp.optimize, nn.Linear(96, 4), bits=4, calibration=[x])


def test_a_wrapped_model_samples_whole_texts():
    peft, model = pytest.importorskip("peft"), tiny("llama")
    model.generation_config.max_new_tokens = 3
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert sample_text(wrapped)[0].kwargs["input_ids"].shape == (16, 64)
