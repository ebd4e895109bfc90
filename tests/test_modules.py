import io

import torch
from helpers import assert_same_bits, every_config, relative_error
from torch import nn

import torch_fakelowp as flp


@every_config
def test_is_close_to_the_float_layer_and_keeps_no_float_weight(config):
    layer, x = nn.Linear(96, 40), torch.randn(2, 5, 96)
    ours = flp.convert(layer, config)
    assert relative_error(ours(x), layer(x)) < 0.05
    assert relative_error(ours.to_float()(x), layer(x)) < 0.05
    assert set(ours.state_dict()) == {"packed", "bias", "options"}
    assert [name for name, _ in ours.named_parameters()] == ["bias"]


@every_config
def test_loads_a_float_state_dict(config):
    layer = nn.Linear(32, 16)
    expected = flp.convert(layer, config)
    fresh = type(expected)(32, 16, config=config)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh.packed, expected.packed)
    assert torch.equal(fresh.bias, layer.bias)


@every_config
def test_survives_script_save_and_load(config):
    layer = type(flp.convert(nn.Linear(1, 1), config))(32, 16, config=config, relu=True)
    x, file = torch.randn(3, 32), io.BytesIO()
    torch.jit.save(torch.jit.script(layer), file)
    file.seek(0)
    y = torch.jit.load(file)(x)
    assert_same_bits(y, layer(x))
    assert y.min() == 0
