import pytest
import torch
import torch.nn.functional as F
from helpers import CONFIGS, assert_same_bits, count_our_calls, error_of, relative_error, seeds
from hypothesis import given
from hypothesis import strategies as st
from journeys import check_graphs, check_storage
from torch import nn

import torch_fakelowp as flp

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
CONV_CONFIGS = [config for config in CONFIGS if "conv" in config.kinds]
ROTATED = flp.Int8Config(rotate=True)


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def for_each_axis(least, most):
        return st.tuples(*[st.integers(least, most)] * rank)

    padding = draw(for_each_axis(0, 2) | st.sampled_from(["same", "valid"]))
    return lambda: getattr(nn, f"Conv{rank}d")(
        groups * draw(st.sampled_from([1, 3, 33])),
        groups * draw(st.sampled_from([2, 17])),
        draw(for_each_axis(1, 3)),
        1 if padding == "same" else draw(for_each_axis(1, 3)),
        padding,
        draw(for_each_axis(1, 2)),
        groups,
        draw(st.booleans()),
        draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"])),
    )


@given(
    seed=seeds,
    config=st.sampled_from(CONV_CONFIGS),
    build=convolutions(),
    channels_last=st.booleans(),
)
@torch.no_grad()
def test_every_option_against_the_float_module(seed, config, build, channels_last):
    torch.manual_seed(seed)
    layer = build()
    converted = flp.convert(layer, config, kinds=["conv"])
    x = torch.randn(3, layer.in_channels, *[7, 6, 5][: len(layer.kernel_size)])
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    y, expected = converted(x), layer(x)
    assert y.shape == expected.shape
    assert y.is_contiguous() or channels_last
    assert relative_error(y, expected) < (1e-5 if config == flp.FloatConfig() else 0.1)
    assert_same_bits(converted(x[1]), y[1])
    assert_same_bits(converted(x[2:].contiguous()), y[2:])


@pytest.mark.parametrize(
    ("config", "build", "shape"),
    [
        (ROTATED, lambda: nn.Conv2d(32, 8, 3, 2, 1), (2, 32, 7, 6)),
        (flp.Int8Config(), lambda: nn.Conv1d(4, 6, 4, padding="same", groups=2), (2, 4, 9)),
        (
            flp.Fp16Config(chunk=4),
            lambda: nn.Conv3d(2, 3, 2, 1, 1, bias=False, padding_mode="reflect"),
            (2, 4, 4, 4),
        ),
    ],
)
def test_storage_and_graphs(config, build, shape, tmp_path):
    layer, x = build(), torch.randn(shape)
    converted = flp.convert(layer, config, kinds=["conv"])
    assert isinstance(converted, type(layer))
    check_storage(layer, converted, (x,), tmp_path)
    check_graphs(converted, (x,), tmp_path)


def test_the_weight_reads_and_writes_as_a_kernel():
    layer, other, x = nn.Conv2d(32, 8, (3, 2)), nn.Conv2d(32, 8, (3, 2)), torch.randn(1, 32, 5, 5)
    converted = flp.convert(layer, ROTATED, kinds=["conv"])
    assert relative_error(converted.weight, layer.weight) < 0.02
    assert_same_bits(F.conv2d(x, converted.weight, converted.bias), converted(x))
    converted.load_state_dict(other.state_dict())
    assert_same_bits(converted(x), flp.convert(other, ROTATED, kinds=["conv"])(x))
    converted.weight = layer.weight
    assert relative_error(converted.weight, layer.weight) < 0.02
    assert "kernel_size is (3, 2)" in error_of(
        setattr, converted, "weight", torch.ones(8, 32, 2, 3)
    )


class Causal(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(F.pad(x, (2, 0)), self.weight, self.bias)


def test_a_subclass_keeps_its_forward():
    layer, x = Causal(4, 4, 3), torch.randn(2, 4, 9)
    converted = flp.convert(layer, kinds="all")
    assert count_our_calls(lambda: converted(x)) == 1
    for each in (converted, flp.to_float(converted)):
        assert isinstance(each, Causal)
        assert relative_error(each(x), layer(x)) < 0.02


def test_autocast_and_compare():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)),
        torch.randn(2, 3, 6, 6),
    )
    converted = flp.convert(model, flp.Fp16Config(), kinds=["conv"])
    with torch.autocast("cpu"):
        assert converted(x).dtype == model(x).dtype
    assert [layer.name for layer in flp.compare(model, converted, x).layers] == ["0", "2"]


def test_a_quiet_part_of_a_sound_keeps_its_accuracy():
    layer, sound = nn.Conv1d(64, 64, 3, bias=False), torch.randn(1, 64, 40)
    sound[..., 20:] *= 1e-3
    with torch.no_grad():
        quiet = [each(sound)[..., 20:] for each in (flp.optimize(layer), layer)]
    assert relative_error(*quiet) < 0.02


def test_one_number_stands_for_every_axis():
    conv, x = nn.Conv2d(4, 4, 3), torch.randn(1, 4, 9, 9)
    conv.stride = 2
    packed = flp.convert(conv, flp.FloatConfig(), kinds=["conv"])
    conv.padding = packed.padding = 1
    torch.testing.assert_close(packed(x), conv(x))


def test_a_subclass_with_its_own_product_is_left():
    class Padded(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(torch.nn.functional.pad(x, [1] * 4), weight, bias)

    converted = flp.convert(nn.Sequential(Padded(2, 2, 3), nn.Conv2d(2, 64, 3)), kinds=["conv"])
    assert "its own _conv_forward" in flp.summary(converted).layers[0].reason
    assert converted(torch.ones(1, 2, 8, 8)).shape == (1, 64, 6, 6)


def test_only_a_linear_layer_takes_relu():
    converted = flp.convert(nn.Conv2d(2, 2, 3), kinds=["conv"])
    with pytest.raises(TypeError, match="cannot apply relu"):
        converted.relu = True
