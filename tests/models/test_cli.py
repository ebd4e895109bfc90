import json
import sys

import pytest
from expecttest import assert_expected_inline
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.cli.commands import main, read_samples


def test_demo_without_transformers_says_so_and_runs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "transformers is not installed" in output
    assert "Model: a built-in MLP" in output
    int8_row = next(line for line in output.splitlines() if line.startswith("int8"))
    assert float(int8_row.split()[-1]) > 0.999


def test_demo_does_not_replace_a_named_model(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 1
    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err.startswith("fakelowp demo: ")


TEXT = "the café is good\n\n  \nthe film is bad\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_as_people_save_them(encoding, newline, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_samples(tmp_path / "text") == ["the café is good", "the film is bad"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode("latin-1"), "cannot decode"),
        (b"some\0binary", "cannot decode"),
        (b"\n \n", "no text"),
    ],
)
def test_bad_text_files(contents, message, tmp_path, capsys):
    (tmp_path / "text").write_bytes(contents)
    assert main(["compare", "model", "--text", str(tmp_path / "text")]) == 1
    assert message in capsys.readouterr().err


def test_compare_a_model_in_a_folder(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the is good bad film".split()
    transformers.BertTokenizer(
        vocab={word: index for index, word in enumerate(words)}
    ).save_pretrained("m")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        "m"
    )
    (tmp_path / "text").write_text(TEXT)
    assert main("compare m --scheme fp16 --text text --json out.json --plot out.png".split()) == 0
    assert "m as fp16, on 2 sample(s)" in capsys.readouterr().out
    report = json.loads((tmp_path / "out.json").read_text())
    assert [layer["calls"] for layer in report["layers"]] == [2] * 7
    assert 0 < report["relative_error"] < 0.01
    assert (tmp_path / "out.png").stat().st_size > 1000


def test_info(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["info"]) == 0
    assert f"kernel set      {flp.isa()}" in capsys.readouterr().out
    flp.save(flp.convert(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)), exclude=["1"]), "model")
    assert main(["info", "model"]) == 0
    assert_expected_inline(
        capsys.readouterr().out,
        """\
model: format version 1, 2.0 kB

layer  in  out  runs as
0       8    4  int8
1               unchanged: excluded
""",
    )
    assert main(["info", "missing"]) == 1
