"""A row's bits depend on that row and the weight alone."""

import os

import pytest
import torch
from helpers import assert_same_bits, every_config, keep_blocks, ops, run_python
from torch import nn

import torch_fakelowp as flp


def half_empty_layer(config, inputs=333, outputs=530):
    layer = nn.Linear(inputs, outputs)
    layer.weight.data = keep_blocks(torch.randn(outputs, inputs), (8, 4), 0.5)
    return flp.convert(layer, config).requires_grad_(False)


@every_config
def test_batch_threads_and_kernel_set_change_no_bit(config):
    layer, x = half_empty_layer(config), torch.randn(150, 333)
    x[1] *= 1000
    expected = layer(x)
    for isa in flp.available_isas():
        ops._use_isa(isa)
        for threads in (1, 2, 3, 16):
            torch.set_num_threads(threads)
            for rows in (1, 2, 3, 5, 13, 150):
                assert_same_bits(layer(x[:rows]), expected[:rows])
            assert_same_bits(layer(x[77]), expected[77])


@every_config
def test_flush_to_zero_changes_no_bit_and_stays_set(isa, config):
    weight = torch.randn(40, 64, dtype=torch.float64)
    weight[0] *= 1e-40
    layer = nn.Linear(64, 40, bias=False, dtype=torch.float64).requires_grad_(False)
    layer.weight.data = weight
    x = torch.randn(3, 64, dtype=torch.float64) * torch.tensor([[1e-40], [1e-6], [1]])
    plain = flp.convert(layer, config)
    expected = plain(x)
    subnormal = torch.tensor(1e-40)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        flushed = flp.convert(layer, config)
        y = flushed(x)
        still_flushing = (subnormal * 2).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert torch.equal(flushed.packed, plain.packed)
    assert_same_bits(y, expected)


@every_config
def test_a_packed_weight_works_at_any_address(isa, config):
    layer, x = half_empty_layer(config, 70, 37), torch.randn(9, 70)
    expected = layer(x)
    shifted = torch.empty(layer.packed.numel() + 3, dtype=torch.uint8)[3:].view_as(layer.packed)
    layer.packed = shifted.copy_(layer.packed)
    assert_same_bits(layer(x), expected)
    assert_same_bits(layer(x[:1]), expected[:1])


def test_the_environment_selects_a_kernel_set():
    code = (
        "import torch_fakelowp as flp; print(flp.isa()); assert 'amx' not in flp.available_isas()"
    )
    chosen = run_python(code, env=os.environ | {"FAKELOWP_ISA": "portable"})
    assert (chosen.stdout, chosen.returncode) == ("portable\n", 0)
    refused = run_python(code, env=os.environ | {"FAKELOWP_ISA": "mmx"})
    assert "FAKELOWP_ISA is 'mmx', expected one that this CPU can run: portable" in refused.stderr
