import copy
import re
import runpy
import warnings

import pytest
import torch
from families import inputs_for, output_of, tiny
from helpers import ROOT, error_of, relative_error
from mixtures import MIXTURES, tiny_mixture
from torch import nn

import torch_fakelowp as flp


def test_zeroes_the_smallest_blocks():
    layer = nn.Linear(6, 2)
    layer.weight.data = torch.tensor([[1.0, 1, 1, 1, 9, 0], [0, 0, 0, -5, 1, 1]])
    masks = flp.prune(layer, 0.5)
    assert layer.weight.tolist() == [[0, 0, 0, 0, 9, 0], [0, 0, 0, -5, 0, 0]]
    assert masks[""].int().tolist() == [[0, 0, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0]]


@pytest.mark.parametrize("block", [(1, 4), (8, 1), (3, 5)])
def test_the_sparse_layer_stores_what_is_left(block):
    model = nn.Sequential(nn.Linear(120, 120), nn.Linear(120, 8))
    assert list(flp.prune(model, 0.8, block=block, exclude=["1"])) == ["0"]
    header = flp.describe(flp.convert(model[0], flp.SparseConfig(block)).packed)
    assert header.kept_blocks == round(0.2 * header.blocks)
    assert model[1].weight.all()


def test_refuses_a_percentage():
    assert "sparsity is 80, expected a share" in error_of(flp.prune, nn.Linear(4, 4), 80)


@pytest.mark.parametrize("block", [(1, 4), (8, 1), (3, 5)])
def test_calibration_beats_magnitude(block):
    mixing = torch.randn(24, 300)  # correlated inputs leave room for correction
    model = nn.Sequential(nn.Linear(300, 48), nn.Tanh(), nn.Linear(48, 24))
    by_magnitude, calibrated, x = (
        copy.deepcopy(model),
        copy.deepcopy(model),
        torch.randn(64, 24) @ mixing,
    )
    flp.prune(by_magnitude, 0.5, block=block, include=["0"])
    masks = flp.prune(
        calibrated,
        0.5,
        block=block,
        include=["0"],
        calibration=iter([torch.randn(500, 24) @ mixing]),
    )
    assert relative_error(calibrated(x), model(x)) < 0.5 * relative_error(by_magnitude(x), model(x))
    assert torch.equal(calibrated[0].weight != 0, masks["0"])
    header = flp.describe(flp.convert(calibrated[0], flp.SparseConfig(block)).packed)
    assert header.kept_blocks == pytest.approx(header.blocks / 2, rel=0.01)


def test_attention_is_pruned_and_its_masks_hold_through_training():
    model, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(8, 6, 16)
    masks = flp.prune(model, 0.75, calibration=[x])
    optimizer = torch.optim.Adam(model.parameters())
    model(x).square().sum().backward()
    optimizer.step()
    flp.apply_masks(model, masks)
    fused = torch.cat([masks[f"self_attn.{name}_proj"] for name in "qkv"])
    assert torch.equal(model.self_attn.in_proj_weight != 0, fused)
    assert fused.float().mean() == 0.25
    assert model.training


@pytest.mark.parametrize("batch", [torch.ones(2, 7), torch.full((2, 8), torch.nan)])
def test_bad_calibration_changes_nothing(batch):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    error_of(flp.prune, model, 0.5, calibration=[torch.randn(2, 8), batch])
    assert model[0].weight.all()


def test_a_mostly_dense_layer_warns_once():
    model = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 16))
    with pytest.warns(UserWarning, match="'0', like 1 more, is mostly dense.*Int8Config") as caught:
        flp.convert(model, flp.SparseConfig())
    assert len(caught) == 1
    flp.prune(model, 0.7)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flp.convert(model, flp.SparseConfig())


def test_the_digits_example_stays_close_to_dense(capsys):
    runpy.run_path(str(ROOT / "examples" / "prune_digits.py"), run_name="__main__")
    dense, _, sparse = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert dense > 95
    assert sparse >= dense - 1.5


def test_shared_and_computed_weights_are_left_with_a_warning():
    attention = nn.utils.parametrizations.weight_norm(nn.MultiheadAttention(8, 2), "in_proj_weight")
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), attention])
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="prune left .*: 0, 3.q_proj"):
        assert list(flp.prune(model, 0.5, exclude=["1"])) == ["2"]
    assert model[1].weight.all()


def test_a_lazy_layer_is_refused():
    model = nn.Sequential(nn.LazyLinear(16), nn.Linear(16, 16))
    assert "uninitialized" in error_of(flp.prune, model, 0.5)


def test_a_calibration_that_fails_at_the_second_layer_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Threshold(9, torch.inf), nn.Linear(8, 8))
    before = model[0].weight.clone()
    assert "not finite" in error_of(flp.prune, model, 0.5, calibration=[torch.randn(32, 8)])
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(("between", "expected"), [(nn.Identity, 2), (nn.Tanh, 17)])
def test_a_deep_model_runs_a_bounded_number_of_times(between, expected):
    model, runs = nn.Sequential(*(m for _ in range(64) for m in (nn.Linear(4, 4), between()))), []
    model.register_forward_hook(lambda *_: runs.append(None))
    assert len(flp.prune(model, 0.5, calibration=[torch.randn(8, 4)])) == 64
    assert len(runs) == expected


def test_a_block_far_larger_than_the_weight_is_refused():
    layer = nn.Linear(64, 64)
    assert "at most 1024" in error_of(flp.prune, layer, 0.5, block=(32768, 32768))
    assert "1024" in error_of(flp.convert, layer, flp.SparseConfig((32768, 1)))
    assert "1024" in error_of(torch.ops.fakelowp.sparse_pack, layer.weight, block=[2**24, 1])
    assert "the limit for each side is 65536" in error_of(flp.SparseConfig, (2**24, 1))


def test_masks_have_to_be_boolean():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(TypeError, match=r"the mask of '0' is torch\.int32"):
        flp.apply_masks(model, {"0": torch.ones(8, 8).int()})


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("calibrated", [False, True])
def test_each_expert_is_pruned_and_stored_sparse(name, calibrated):
    model, x = tiny_mixture(name), inputs_for("llama", 4, 30)
    batch = {"input_ids": x, "attention_mask": (torch.arange(30) < 25).expand(4, -1).long()}
    masks = flp.prune(model, 0.7, calibration=[batch] if calibrated else None)
    stacked = {name: mask for name, mask in masks.items() if mask.dim() == 3}
    assert len(stacked) >= 2
    sparse = flp.convert(model, flp.SparseConfig(), kinds="all")
    for layer, mask in stacked.items():
        assert mask.float().mean((1, 2)).tolist() == pytest.approx([0.3] * 4, abs=0.01)
        header = flp.describe(sparse.get_submodule(layer).packed)
        assert header.kept_blocks == mask.sum() / 4
    assert relative_error(output_of(sparse, x), output_of(model, x)) < 0.1


@pytest.mark.parametrize("name", ["Mixtral", "GptOss", "Dbrx"])
@pytest.mark.parametrize("trainable", [False, True])
def test_the_masks_of_experts_hold_through_training(name, trainable):
    model = tiny_mixture(name)
    if trainable:
        model = flp.convert(model, flp.Int8Config(), kinds=["linear", "experts"], trainable=True)
    masks = flp.prune(model, 0.5)
    zeros = [parameter == 0 for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data += 7
    flp.apply_masks(model, masks)
    for (key, parameter), before in zip(model.named_parameters(), zeros, strict=True):
        assert not (parameter == 0)[~before].any()
        if "experts" in key and "bias" not in key:
            assert (parameter == 0).float().mean() == 0.5


def test_an_expert_is_calibrated_on_its_own_tokens():
    model, x = tiny_mixture(), inputs_for("llama", 16, 60)
    table = model.model.embed_tokens.weight.data  # correlated inputs leave room for correction
    table.copy_(table[:, :4] @ torch.randn(4, 32))
    by_magnitude, calibrated = copy.deepcopy(model), copy.deepcopy(model)
    flp.prune(by_magnitude, 0.5, kinds=["experts"])
    flp.prune(calibrated, 0.5, kinds=["experts"], calibration=[x[:8]])
    errors = [
        relative_error(output_of(pruned, x[8:]), output_of(model, x[8:]))
        for pruned in (by_magnitude, calibrated)
    ]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("calibrated", [False, True])
def test_recurrent_layers_are_pruned_when_asked_for(calibrated):
    model, batches = nn.LSTM(16, 16, bidirectional=True), [torch.randn(20, 3, 16)]
    masks = flp.prune(model, 0.75, kinds="all", calibration=batches if calibrated else None)
    assert len(masks) == 4
    assert (model.weight_hh_l0_reverse == 0).float().mean() == 0.75
    assert "conv" in error_of(flp.prune, model, 0.5, kinds=["conv"])


def test_calibration_leaves_out_the_head_unless_that_is_pruned_too():
    model, runs, batches = tiny("qwen2"), [], [inputs_for("qwen2")]
    model.lm_head.register_forward_hook(lambda *_: runs.append(None))
    assert len(flp.prune(model, 0.5, calibration=batches)) == 14
    assert not runs
    assert len(flp.prune(model, 0.5, calibration=batches, include=["model", "lm_head"])) == 15
    assert runs
