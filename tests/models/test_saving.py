from dataclasses import replace
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from expecttest import assert_expected_inline
from helpers import assert_same_bits, error_of, every_config
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.storage.file import ModelFile, write_file

X = torch.linspace(-1, 1, 48).view(2, 3, 8)


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, width, batch_first=True)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.again = self.first
        self.register_buffer("noise", torch.randn(8, 3).t(), persistent=False)
        self.gain = torch.randn(8)

    def forward(self, x):
        return self.again(self.second(self.first(self.encoder(x + self.noise)))) * self.gain


@pytest.fixture
def path(tmp_path):
    flp.save(flp.convert(Model()), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@every_config
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_round_trip(config, device, tmp_path):
    saved = flp.convert(
        Model().eval(),
        config,
        exclude=["*.k_proj"],
        overrides={"*.linear2": flp.Fp16Config(chunk=4)},
    )
    flp.save(saved, tmp_path / "model")
    with torch.device(device):
        architecture = Model()
    loaded = flp.load(architecture, str(tmp_path / "model"))
    assert_same_bits(loaded(X), saved(X))
    assert flp.summary(loaded) == flp.summary(saved)
    assert loaded.first is loaded.again
    assert loaded.first.packed is loaded.second.packed
    assert "noise" not in loaded.state_dict()
    assert not any(layer.converted for layer in flp.summary(architecture).layers)


def test_a_bare_half_layer_with_relu(tmp_path):
    saved = flp.Int8Linear(8, 4, bias=False, relu=True).half()
    flp.save(saved, tmp_path / "layer")
    loaded = flp.load(nn.Linear(8, 4, bias=False), tmp_path / "layer")
    assert loaded.weight.dtype == torch.float16
    assert_same_bits(loaded(X), saved(X))


def test_a_failed_save_leaves_the_file(path, monkeypatch):
    def fail_midway(tensors, target, metadata):
        target.write_bytes(b"half")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("torch_fakelowp.storage.file.save_file", fail_midway)
    with pytest.raises(OSError, match="No space"):
        flp.save(flp.convert(Model()), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_files_permissions(path):
    path.chmod(0o640)
    flp.save(flp.convert(Model()), path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_bad_file_gets_an_error_that_says_which(path):
    good = path.read_bytes()
    tensors = safetensors.torch.load(good)
    with ModelFile(path) as file:
        manifest = file.manifest

    def rewritten(tensors, **changes):
        write_file(path, tensors, replace(manifest, **changes))
        return path.read_bytes()

    def message(contents, model):
        path.write_bytes(contents)
        return error_of(flp.load, model, path).replace(str(path), "FILE").split(" (Error")[0]

    damaged = tensors["first.packed"].clone()
    damaged[4, 0] ^= 1
    messages = [
        message(good[:-10], Model()),
        message(good[:100], Model()),
        message(b"PK\3\4 not ours at all", Model()),
        message(safetensors.torch.save(tensors), Model()),
        message(rewritten(tensors, version=3), Model()),
        message(rewritten(tensors | {"first.packed": damaged}), Model()),
        message(rewritten({k: v for k, v in tensors.items() if k != "noise"}), Model()),
        message(good, Model(width=32)),
        message(good, nn.Linear(8, 8)),
        message(good, flp.convert(Model(), flp.Fp16Config())),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
FILE is truncated or damaged
FILE is truncated or damaged
FILE is not a safetensors file
FILE is a safetensors file, but torch_fakelowp.save did not write it
FILE has format version 3, newer than this build's version 2; upgrade torch_fakelowp
cannot load FILE: layer 'first': fakelowp::describe: packed is damaged: its checksum does not match its bytes
cannot load FILE: it lacks noise
cannot load FILE: its encoder.linear1.bias has shape (16,), but the model's has (32,)
cannot load FILE: the model has no layer 'encoder.self_attn.q_proj'
cannot load FILE: layer 'encoder.self_attn.q_proj': the checkpoint has {"relu":false,"scheme":"float","weight_dtype":"float32"}, but this layer has {"accumulate":"fp16","bias_first":false,"chunk":128,"clamp":true,"relu":false,"scheme":"fp16"}""",
    )


def test_mixed_modes_and_filled_caches_come_back(path):
    saved, architecture = flp.convert(Model()), Model()
    saved.encoder.eval()
    saved.cache, architecture.cache = torch.ones(2), None
    flp.save(saved, path)
    loaded = flp.load(architecture, path)
    assert [m.training for m in loaded.modules()] == [m.training for m in saved.modules()]
    assert loaded.cache.tolist() == [1, 1]


def test_a_meta_tensor_that_the_file_cannot_fill_is_an_error(path):
    with torch.device("meta"):
        architecture = Model()
        architecture.tables = {"mixing": torch.eye(8)}
    assert "it lacks tables['mixing']" in error_of(flp.load, architecture, path)


class Fitted(nn.Module):
    """Its lists, dicts and objects get their tensors only after it is built."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.shifts, self.gains, self.scaler = [], {}, SimpleNamespace(mean=None)

    def fit(self):
        self.shifts += torch.randn(11, 8).unbind()
        self.gains["a.b"], self.scaler.mean = torch.randn(8), torch.randn(8)
        return self

    def forward(self, x):
        return self.layer((x - self.scaler.mean) * self.gains["a.b"] + torch.stack(self.shifts))


def test_tensors_that_were_added_to_containers_come_back(tmp_path):
    fitted, x = flp.convert(Fitted().fit()), torch.randn(8)
    flp.save(fitted, tmp_path / "fitted")
    assert_same_bits(flp.load(Fitted(), tmp_path / "fitted")(x), fitted(x))
    flp.save(flp.convert(Fitted()), tmp_path / "fresh")
    assert "it lacks" in error_of(flp.load, Fitted().fit(), tmp_path / "fresh")
