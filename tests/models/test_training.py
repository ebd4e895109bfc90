"""Trainable models under the tools that people train with."""

import copy

import pytest
import torch
from families import inputs_for, output_of, tiny
from helpers import assert_same_bits, keep_blocks, relative_error, run_python
from torch import nn

import torch_fakelowp as flp


def gradients_of(model, x, **options):
    model.zero_grad()
    model(x, labels=x, **options).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_accumulation_and_autocast(reentrant):
    chip = flp.convert(tiny("llama"), flp.TensorCoreConfig(), kinds="all", trainable=True).train()
    x = inputs_for("llama")
    expected = gradients_of(chip, x)
    chip.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_bits(gradients_of(chip, x), expected)
    with torch.autocast("cpu"):
        assert_same_bits(output_of(chip, x), output_of(flp.convert(chip), x))
        assert relative_error(gradients_of(chip, x), expected) < 0.05
    chip.zero_grad()
    for half in x.split(1):
        (chip(half, labels=half).loss / 2).backward()
    assert relative_error(torch.cat([p.grad.flatten() for p in chip.parameters()]), expected) < 1e-4


@pytest.mark.parametrize("block", [(1, 4), (8, 1)])
@pytest.mark.parametrize(
    "optimizer_of",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9),
        lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
        lambda weights: torch.optim.Muon(weights, 0.01),
        lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=3),
    ],
)
def test_any_optimizer_learns_and_keeps_the_zeros(optimizer_of, block):
    model, x = nn.Linear(30, 20, bias=False), torch.randn(64, 30)
    optimizer = optimizer_of([model.weight])

    def loss():
        optimizer.zero_grad()
        value = (model(x) - x[:, :20]).square().mean()
        value.backward()
        return value

    if not isinstance(optimizer, torch.optim.LBFGS):
        optimizer.step(loss)  # it now has momentum everywhere
    model.weight.data = keep_blocks(model.weight.data, block, 0.4)
    zeros = model.weight == 0
    flp.convert(model, flp.SparseConfig(block), inplace=True, trainable=True)
    losses = [optimizer.step(loss).item() for _ in range(10)]
    assert losses[-1] < losses[0]
    assert torch.equal(model.weight == 0, zeros)
    assert not model.weight.grad[zeros].any()


def test_transformers_trainer_trains_saves_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    start = flp.convert(tiny("llama"), flp.Int4Config(), kinds="all", trainable=True)
    x = inputs_for("llama", batch=8)
    options = {
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-2,
        "use_cpu": True,
        "report_to": [],
    }
    arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=4, **options)
    data, models = [{"input_ids": row, "labels": row} for row in x], []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        models.append(copy.deepcopy(start))
        transformers.Trainer(models[-1], arguments, train_dataset=data).train(checkpoint)
    assert models[0](x, labels=x).loss < start(x, labels=x).loss - 0.5
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    for each in (models[1], loaded):
        assert_same_bits(output_of(each, x), output_of(models[0], x))


DISTRIBUTED = """
import copy, os, sys, torch, torch_fakelowp as flp
from torch import distributed, nn

torch.set_num_threads(1)
rank = int(os.fork() == 0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
torch.manual_seed(rank)  # so that one rank's weights are overwritten after they were packed
model = flp.convert(nn.TransformerEncoderLayer(8, 2, 8, 0.0), kinds="all", trainable=True)
parallel = nn.parallel.DistributedDataParallel(model)
alone, x = copy.deepcopy(model), torch.linspace(0, 99, 96).sin().view(3, 4, 8)
for each, rows in ((parallel, x.chunk(2, 1)[rank]), (alone, x)):
    each(rows)[..., 0].mean().backward()
for ours, theirs in zip(model.parameters(), alone.parameters()):
    torch.testing.assert_close(ours.grad, theirs.grad)
distributed.destroy_process_group()
sys.exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_distributed_data_parallel(tmp_path):
    result = run_python(DISTRIBUTED, tmp_path / "meeting")
    assert result.returncode == 0, result.stderr
