"""Whole models in format version 2 keep opening, in every form, with their recorded outputs."""

import pytest
import safetensors.torch
import torch
from families import output_of
from helpers import DATA, assert_same_bits, relative_error
from model_fixtures import EXACT, MODELS

import torch_fakelowp as flp

pytest.importorskip("transformers")
pytest.importorskip("torch_fakelowp.hf")
FOLDER = DATA / "format_v2" / "models"
OUTPUTS = safetensors.torch.load_file(FOLDER / "outputs.safetensors")


def with_state(model, path):
    model.load_state_dict(torch.load(path))
    return model


READERS = {
    "pickled.pt": lambda path, build, verb: torch.load(path, weights_only=False),
    "state.pt": lambda path, build, verb: with_state(verb(build()), path),
    "saved.safetensors": lambda path, build, verb: flp.load(build(), path),
    "folder": lambda path, build, verb: type(build()).from_pretrained(path),
    "scripted.pt": lambda path, build, verb: torch.jit.load(path),
    "traced.pt": lambda path, build, verb: torch.jit.load(path),
    "exported.pt2": lambda path, build, verb: torch.export.load(path).module(),
}


def assert_recorded_output(name, model):
    y = output_of(model, MODELS[name][2])
    if name in EXACT:
        assert_same_bits(y, OUTPUTS[name])
    else:  # A last bit of torch's can move an input by one step of int8.
        assert relative_error(y, OUTPUTS[name]) < 0.003


@pytest.mark.parametrize(
    ("name", "file"), sorted((path.parent.name, path.name) for path in FOLDER.glob("*/*"))
)
def test_a_stored_model(name, file):
    build, verb, _ = MODELS[name]
    assert_recorded_output(name, READERS[file](FOLDER / name / file, build, verb))


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_can_be_stored_again(name, tmp_path):
    model = torch.load(FOLDER / name / "pickled.pt", weights_only=False)
    flp.save(model, tmp_path / "file")
    assert_recorded_output(name, flp.load(MODELS[name][0](), tmp_path / "file"))
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(tmp_path)
        assert_recorded_output(name, type(model).from_pretrained(tmp_path))
