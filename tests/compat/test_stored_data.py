"""Files in format version 1 keep opening, and keep giving the same bits."""

import struct

import safetensors.torch
import torch
from format_fixtures import SideBySide, integer_cases
from helpers import DATA, assert_same_bits

import torch_fakelowp as flp

FOLDER = DATA / "format_v1"
TENSORS = safetensors.torch.load_file(FOLDER / "tensors.safetensors")
X, Y = TENSORS["x"][:, :37], TENSORS["y"]


def test_a_saved_model(isa):
    model = flp.load(SideBySide(len(Y)), FOLDER / "model.safetensors")
    assert_same_bits(model(X), Y)
    assert Y.isfinite().all()
    assert len({layer.config.scheme for layer in model.layers}) == 5


def test_a_torchscript_file(isa):
    assert_same_bits(torch.jit.load(FOLDER / "model.pt")(X), Y)


def test_a_state_dict():
    configs = {
        layer.name: layer.config
        for layer in flp.summary(flp.load(SideBySide(len(Y)), FOLDER / "model.safetensors")).layers
    }
    model = flp.convert(SideBySide(len(Y)), overrides=configs)
    model.load_state_dict(safetensors.torch.load_file(FOLDER / "model.safetensors"))
    assert_same_bits(model(X), Y)


def test_packed_tensors(isa):
    source = {name: TENSORS[name] for name in ("weight", "scale", "zero_point")}
    for name, (repacked, op) in integer_cases(**source).items():
        packed = TENSORS[f"{name}.packed"]
        x = TENSORS["x"][:, : flp.describe(packed, verify=True).in_features]
        assert_same_bits(op(x, packed), TENSORS[f"{name}.y"])
        assert torch.equal(repacked, packed)


def test_the_header_and_checksum_are_as_documented():
    data = TENSORS["groups.packed"].numpy().tobytes()
    magic, checksum, *fields = struct.unpack_from("<8sQ8I", data)
    assert (magic, fields) == (b"FAKELOWP", [1, 2, 18, 74, 2, 6, 5, 3])
    covered = data[:8] + data[16:]
    whole = len(covered) // 8
    state = len(data)
    for value in (*struct.unpack_from(f"<{whole}Q", covered), *covered[8 * whole :]):
        product = (state ^ value) * 0x9E3779B97F4A7C15 % 2**64
        state = (product << 29 | product >> 35) % 2**64
    assert state == checksum
