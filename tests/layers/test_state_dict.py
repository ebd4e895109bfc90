import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from expecttest import assert_expected_inline
from helpers import (
    assert_same_bits,
    error_of,
    every_config,
    every_scheme,
    keep_blocks,
    layer_with,
    make_layer,
    ops,
)
from torch import nn

import torch_fakelowp as flp

X = torch.linspace(-1, 1, 96).view(3, 32)


@every_config
def test_loads_a_float_state_dict(config):
    plain, layer = nn.Linear(32, 16), make_layer(config)
    state = plain.state_dict()
    layer.load_state_dict(state)
    assert_same_bits(layer(X), flp.convert(plain, config)(X))
    assert set(state) == {"weight", "bias"}


@every_scheme
def test_round_trips_through_safetensors_and_a_plain_dict(config, tmp_path):
    saved, layer = make_layer(config), make_layer(config)
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "layer")
    state = dict(safetensors.torch.load_file(tmp_path / "layer"))
    layer.load_state_dict(state)
    state["packed"].zero_()
    assert_same_bits(layer(X), saved(X))


@every_scheme
def test_copies(config):
    layer, file = make_layer(config), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.load(file, weights_only=False),
    ):
        assert_same_bits(twin(X), layer(X))
        assert_same_bits(X @ twin.weight.T, X @ layer.weight.T)


@every_scheme
@pytest.mark.parametrize("from_float", [False, True])
def test_built_on_the_meta_device(config, from_float):
    plain = nn.Linear(32, 16)
    expected = flp.convert(plain, config)
    state = (plain if from_float else expected).state_dict()
    layer = make_layer(config, device="meta")
    assert "pass assign=True" in error_of(layer.load_state_dict, state)
    layer.load_state_dict(state, assign=True)
    assert_same_bits(layer(X), expected(X))
    assert layer.weight.device.type == "cpu"
    assert from_float or layer.packed.data_ptr() == expected.packed.data_ptr()

    layer = make_layer(config, device="meta").to_empty(device="cpu")
    layer.load_state_dict(state)
    assert_same_bits(layer(X), expected(X))
    assert torch.equal(layer.options, expected.options)


@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_a_sparse_checkpoint_loads_whatever_its_density(density):
    weight = keep_blocks(torch.randn(16, 32), (1, 4), density)
    saved, layer = layer_with(flp.SparseConfig(), weight, torch.randn(16)), flp.SparseLinear(32, 16)
    layer.load_state_dict(saved.state_dict())
    for factor in (1, 10, 1):
        assert_same_bits(layer(X * factor), saved(X * factor))


def test_a_bad_checkpoint_is_refused_and_changes_nothing():
    layer, good = flp.Int8Linear(32, 16), flp.Int8Linear(32, 16).state_dict()
    damaged = good["packed"].clone()
    damaged[10, 0] ^= 1
    before, messages = copy.deepcopy(layer.state_dict()), []
    for state in (
        flp.Int8Linear(32, 8).state_dict(),
        flp.Int8Linear(24, 16).state_dict(),
        flp.SparseLinear(32, 16).state_dict(),
        flp.Int8Linear(32, 16, relu=True).state_dict(),
        good | {"packed": damaged},
        good | {"packed": good["packed"][:-1]},
        good | {"packed": ops.fp16_pack(torch.ones(16, 32))},
        {"weight": torch.ones(16, 31), "bias": good["bias"]},
        {"weight": torch.full((16, 32), float("nan")), "bias": good["bias"]},
    ):
        messages.append(error_of(layer.load_state_dict, state).splitlines()[-1].strip())
        torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert_expected_inline(
        "\n".join(messages),
        """\
Int8Linear: size mismatch: the checkpoint's bias has shape (8,), but this layer's has (16,)
Int8Linear: size mismatch: the checkpoint's weight has shape (16, 24), but this layer's has (16, 32)
Int8Linear: the checkpoint has {"block":[1,4],"relu":false,"scheme":"sparse"}, but this layer has {"accumulate":"int32","activations":"row","outlier_bits":null,"relu":false,"rotate":true,"scheme":"int8","spill":256}
Int8Linear: the checkpoint has {"accumulate":"int32","activations":"row","outlier_bits":null,"relu":true,"rotate":true,"scheme":"int8","spill":256}, but this layer has {"accumulate":"int32","activations":"row","outlier_bits":null,"relu":false,"rotate":true,"scheme":"int8","spill":256}
Int8Linear: fakelowp::describe: packed is damaged: its checksum does not match its bytes
Int8Linear: fakelowp::describe: packed has 16 rows, but a weight with 16 outputs has 17; was it cut or reshaped?
Int8Linear: the checkpoint is packed as {'kind': 'fp16', 'storage': 'float16', 'clamp': True}, but this layer as {'kind': 'rotated_int8'}
Int8Linear: size mismatch: the checkpoint's weight has shape (16, 31), but this layer's has (16, 32)
Int8Linear: fakelowp::rotated_int8_pack: weight holds NaN or inf in column 0, which integers cannot represent""",
    )


def test_missing_and_unexpected_keys():
    layer = flp.Int8Linear(32, 16)
    result = layer.load_state_dict({"bias": torch.ones(16), "scale": torch.ones(1)}, strict=False)
    assert tuple(result) == (["packed", "options"], ["scale"])
    assert layer.bias.eq(1).all()
