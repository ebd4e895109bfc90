import sys

from torch_fakelowp.cli import main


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
