"""Checks that ten times the layers, or ten times the vocabulary, take about ten times as long."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from benchmark.timing import Call, time_in_turns
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.display.tables import format_table

DEPTHS = 24, 240
VOCABULARIES = 5_000, 50_000
# Leaves room for noise and for Python's garbage collector. Quadratic growth would give 100.
MOST_GROWTH = 15


def encoder(depth: int) -> nn.Module:
    layers = (nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(depth))
    return nn.Sequential(*layers).eval()


def tasks(depth: int, folder: Path) -> dict[str, Call]:
    model, x, path = encoder(depth), torch.randn(2, 64, 32), folder / str(depth)
    converted = flp.convert(model)
    flp.save(converted, path)
    overrides = {layer.name: flp.FloatConfig() for layer in flp.summary(model).layers}
    return {
        "convert": partial(flp.convert, model),
        "optimize": partial(flp.optimize, model),
        "an override for each layer": partial(flp.convert, model, overrides=overrides),
        "save": partial(flp.save, converted, path),
        "load": partial(flp.load, model, path),
        "to_float": partial(flp.to_float, converted),
        "compare": partial(flp.compare, model, converted, x),
        "calibrated int4": partial(flp.convert, model, flp.Int4Config(), calibration=[x]),
        "calibrated prune": partial(flp.prune, encoder(depth), 0.5, calibration=[x]),
    }


def four_bits(vocabulary: int) -> Call:
    """The model is narrow, so that the text that it samples for calibration sets the time."""
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes)
    return partial(flp.optimize, transformers.LlamaForCausalLM(config).eval(), bits=4)


def main() -> int:
    torch.set_num_threads(1)
    rows, worst = [["", "small", "ten times as large", "growth"]], 0.0
    with tempfile.TemporaryDirectory() as folder:
        shallow, deep = (tasks(depth, Path(folder)) for depth in DEPTHS)
        pairs = {f"{name}, by depth": [shallow[name], deep[name]] for name in shallow}
        pairs["optimize(bits=4), by vocabulary"] = list(map(four_bits, VOCABULARIES))
        for name, calls in pairs.items():
            small, large = time_in_turns(dict(enumerate(calls)), 2).values()
            rows.append([name, f"{small:.3f} s", f"{large:.3f} s", f"{large / small:.1f}"])
            worst = max(worst, large / small)
    print(format_table(rows, "<>>>"))
    return 1 if worst > MOST_GROWTH else 0


if __name__ == "__main__":
    sys.exit(main())
