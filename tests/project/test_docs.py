"""Runs the code in the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, tiny_bert, tiny_llama


def run_blocks(page, folder, languages):
    """Runs a page's code blocks in order, and returns what the last one printed."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    blocks = re.findall(rf"```({'|'.join(languages)})\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    for language, code in blocks:
        command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_trained_model_is_served_from_cpp_with_the_same_bits(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    served = torch.tensor(float(run_blocks("docs/deploying.md", tmp_path, ["python", "sh"])))
    expected = torch.jit.load(tmp_path / "model.pt")(torch.tensor([0.5, 1, -0.5, 0.25]))
    assert served.item() == expected.item() == pytest.approx(1.25, abs=0.15)


def test_the_readme_runs(tmp_path):
    assert "output: relative error" in run_blocks("README.md", tmp_path, ["python"])
    assert (tmp_path / "model.safetensors").exists()


def test_a_shared_model_generates_and_takes_an_adapter(tmp_path):
    pytest.importorskip("peft")
    _, tokenizer = tiny_bert("BertModel")
    for part in (tiny_llama(vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    losses = run_blocks("docs/hugging_face.md", tmp_path, ["python"]).split()
    assert float(losses[-1]) < float(losses[0])
    assert "torch_fakelowp" in (tmp_path / "smol-tuned" / "config.json").read_text()


def test_the_optimize_example_runs(tmp_path):
    _, tokenizer = tiny_bert("BertModel")
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids"]
    for part in (tiny_llama(vocab_size=len(tokenizer)), tokenizer):
        part.save_pretrained(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    assert "2 of 2 blocks fused" in run_blocks("docs/optimize.md", tmp_path, ["python"])
    assert '"int4"' in (tmp_path / "smol-int4" / "config.json").read_text()


def test_the_operator_example_runs(tmp_path):
    assert "torch.Size([8, 16])" in run_blocks("docs/api.md", tmp_path, ["python"])


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_training_and_emulation_examples_run(tmp_path):
    assert run_blocks("docs/training.md", tmp_path, ["python"]) == "True\n"
    assert "self_attn.products.qk" in run_blocks("docs/emulation.md", tmp_path, ["python"])
