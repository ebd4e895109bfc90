"""A few of the architectures that scripts/check_architectures.py covers."""

import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("transformers")
# Each uses its weights in some unusual way, or stands for a family.
QUICK = """
    bloom falcon mamba rwkv wavlm swinv2 mixtral gpt2 t5 whisper vit resnet siglip deberta-v2
    jamba gemma2 mpnet xlm-roberta modernbert
""".split()


@pytest.mark.parametrize("verb", ["convert", "optimize"])
def test_tiny_models_convert_reload_and_are_exact(verb):
    command = [sys.executable, ROOT / "scripts" / "check_architectures.py", "--verb", verb, *QUICK]
    result = subprocess.run(command, capture_output=True, text=True)
    totals = f"\n{len(QUICK)} passed\n" + f"{len(QUICK)} exact\n" * (verb == "optimize")
    assert totals in result.stdout, result.stdout + result.stderr
    # Jamba's cache takes too many Python calls to read and to build again.
    assert verb == "convert" or f"\n{len(QUICK) - 1} as one program" in result.stdout
