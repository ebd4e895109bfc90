"""A scheme can gain an option without changing or losing what is stored."""

import json
import pickle
from dataclasses import dataclass

import pytest
import torch
from helpers import CONFIGS, assert_same_bits, error_of

import torch_fakelowp as flp
from torch_fakelowp.schemes import config_from_dict


@dataclass(frozen=True, eq=False)
class LaterInt8Config(flp.Int8Config):
    later: int = 0


def as_options(stored, **layout):
    return torch.tensor(list(json.dumps(stored, **layout).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.label())
def test_a_config_comes_back_from_json(config):
    assert config_from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_a_later_option_is_stored_only_when_it_is_used():
    assert LaterInt8Config().to_dict() == flp.Int8Config().to_dict()
    assert LaterInt8Config(later=1).to_dict() == flp.Int8Config().to_dict() | {"later": 1}
    assert LaterInt8Config(later=1).label() == "int8 rotate=True later=1"


def test_an_older_pickle_gets_a_later_options_default():
    config = LaterInt8Config("row")
    del vars(config)["later"]
    assert vars(pickle.loads(pickle.dumps(config)))["later"] == 0


def test_options_are_compared_by_meaning():
    saved, layer, x = flp.Int8Linear(8, 4), flp.Int8Linear(8, 4), torch.randn(8)
    options = as_options({"spill": 256, "scheme": "int8", "rotate": True}, indent=1)
    layer.load_state_dict(saved.state_dict() | {"options": options})
    assert_same_bits(layer(x), saved(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int8", "later": 1}, "option 'later' is unknown; it may be from a newer"),
        ({"scheme": "int2"}, "scheme 'int2' is unknown; it may be from a newer"),
        (7, "options are damaged"),
    ],
)
def test_options_that_this_release_does_not_know_are_refused(options, message):
    layer = flp.Int8Linear(8, 4)
    state = layer.state_dict() | {"options": as_options(options)}
    assert message in error_of(layer.load_state_dict, state)


def test_a_subclass_cannot_take_over_a_scheme():
    class Mine(flp.Int8Config):
        scheme = "int8"

    assert type(config_from_dict(Mine().to_dict())) is flp.Int8Config


def test_changing_an_option_changes_what_runs_and_what_is_stored(tmp_path):
    layer, x = flp.Int8Linear(8, 8, config=flp.Int8Config("group")), torch.randn(4, 8)
    expected = torch.ops.fakelowp.int8_linear(x, layer.packed, layer.bias, activations="row").relu()
    layer.relu, layer.activations = True, "row"
    assert layer.config == flp.Int8Config("row")
    flp.save(layer, tmp_path / "layer")
    for version in (layer, flp.load(torch.nn.Linear(8, 8), tmp_path / "layer")):
        assert torch.equal(version(x), expected)
    with pytest.raises(ValueError, match="the weight is packed for"):
        layer.config = flp.Int8Config(outlier_bits=4)
    assert "rotate" in error_of(setattr, flp.Int8Linear(8, 8), "activations", "int16")


def test_fp8_with_fp16_sums_is_warned_of():
    with pytest.warns(UserWarning, match="will give inf and NaN: rows are scaled"):
        flp.convert(torch.nn.Linear(8, 8), flp.TensorCoreConfig("Ada", "e4m3", "fp16"))


def test_a_dtype_in_place_of_a_formats_name():
    with pytest.raises(
        ValueError, match=r"inputs is torch\.float16, expected a name such as 'fp16'"
    ):
        flp.TensorCoreConfig(inputs=torch.float16)
