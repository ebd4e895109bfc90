"""Saved files as files: damage, awkward paths and interruptions."""

import json
import os
import signal

import pytest
import safetensors.torch
import torch
from helpers import error_of, run_python
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.cli.commands import main


def build():
    return nn.Sequential(nn.Embedding(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))


@pytest.fixture
def path(tmp_path):
    flp.save(flp.convert(build()), tmp_path / "model")
    return tmp_path / "model"


def flipped(contents, position, bit=1):
    return contents[:position] + bytes([contents[position] ^ bit]) + contents[position + 1 :]


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "2.bias", "2.packed", "2.options"])
def test_a_flipped_bit_is_refused_by_the_tensors_name(name, path, capsys):
    good = path.read_bytes()
    start = 8 + int.from_bytes(good[:8], "little")
    path.write_bytes(flipped(good, start + json.loads(good[8:start])[name]["data_offsets"][0]))
    assert f"its tensor {name} is damaged" in error_of(flp.load, build(), path)
    assert main(["info", str(path)]) == 1
    assert f"its tensor {name} is damaged" in capsys.readouterr().err


def test_every_damaged_byte_of_the_header_gets_one_line(path, capsys):
    good = path.read_bytes()
    for position in range(len(good[: 8 + int.from_bytes(good[:8], "little")].rstrip())):
        path.write_bytes(flipped(good, position, 1 << position % 8))
        assert main(["info", str(path)]) == 1, position
        (line,) = capsys.readouterr().err.splitlines()
        assert str(path) in line


@pytest.mark.parametrize("field", ["version", "layers", "reasons", "aliases", "training"])
def test_a_manifest_with_a_null_field(field, path):
    manifest = {"version": 1, "layers": {}, "reasons": {}, "aliases": {}, "training": []}
    safetensors.torch.save_file({}, path, {"torch_fakelowp": json.dumps(manifest | {field: None})})
    message = error_of(flp.load, build(), path)
    assert "has a manifest that cannot be read" in message
    assert field in message


def test_conjugated_and_channels_last_tensors_come_back_the_same(path):
    def build():
        model = nn.Sequential(nn.Linear(64, 64), nn.Conv2d(3, 4, 3))
        model.register_buffer("phase", torch.randn(3, dtype=torch.complex64).conj())
        return model

    saved = flp.convert(build())
    saved[1].to(memory_format=torch.channels_last)
    flp.save(saved, path)
    loaded = flp.load(build(), path)
    assert torch.equal(loaded.phase, saved.phase)
    torch.testing.assert_close(loaded[1].weight, saved[1].weight, rtol=0, atol=0, check_stride=True)


def test_one_model_gives_one_file_and_aligned_tensors(path):
    model, contents = flp.convert(nn.TransformerEncoderLayer(8, 2, 16)), set()
    for _ in range(6):
        flp.save(model, path)
        contents.add(path.read_bytes())
    assert len(contents) == 1
    loaded = flp.load(nn.TransformerEncoderLayer(8, 2, 16), path)
    packed = [tensor for name, tensor in loaded.named_buffers() if name.endswith("packed")]
    assert [tensor.data_ptr() % 64 for tensor in packed] == [0] * 6


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "it is a device, pipe or socket, not a regular file"),
        (os.mkdir, "it is a folder"),
        (lambda path: path.touch(0o444), "it is read-only"),
        (lambda path: path.symlink_to("nowhere/file"), "its folder does not exist"),
    ],
)
def test_a_path_that_cannot_be_replaced_is_refused(make, cause, tmp_path):
    make(path := tmp_path / "target")
    before = path.lstat()
    with pytest.raises(OSError) as caught:
        flp.save(flp.convert(build()), path)
    assert str(caught.value) == f"cannot save {path}: {cause}"
    assert path.lstat()[:2] == before[:2]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (torch.ones(2, dtype=torch.complex128), "safetensors cannot hold torch.complex128"),
        (torch.eye(2).to_sparse(), "it is sparse, nested or quantized, and not dense"),
    ],
)
def test_a_tensor_that_cannot_be_stored(tensor, cause, path):
    model = flp.convert(build())
    model.register_buffer("odd", tensor)
    assert error_of(flp.save, model, path) == f"cannot save odd: {cause}"


def test_the_next_save_removes_what_a_killed_one_left(path):
    code = """
import os, signal, sys, torch_fakelowp as flp
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
flp.save(flp.Int8Linear(8, 8), sys.argv[1])
"""
    before = path.read_bytes()
    assert run_python(code, path).returncode == -signal.SIGKILL
    assert path.read_bytes() == before
    assert len(list(path.parent.iterdir())) == 2
    flp.save(flp.convert(build()), path)
    assert list(path.parent.iterdir()) == [path]
