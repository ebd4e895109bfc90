"""timm's models and a user's own are exact. test_architectures.py has those of transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")


def report(*arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("other_models.py"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.skipif(not Path(sys.prefix, "apart").exists(), reason="scripts/setup.sh installs timm")
def test_no_way_of_running_them_moves_a_bit():
    from architectures.bits import PLAINEST

    here, plainest = report("--ways"), report(**PLAINEST)
    assert "right padding" in here["own"]["moved"]
    for name, found in here.items():
        assert {"batch", "threads", "gradients", "bfloat16"} <= found["moved"].keys(), name
        assert not any(found["moved"].values()), (name, found["moved"])
        assert found["inexact"] == [], name
        assert found["rows"] == plainest[name]["rows"], name
