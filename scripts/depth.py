"""Checks that a model with ten times the layers takes about ten times as long."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from benchmark.timing import Call, time_in_turns
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.display.tables import format_table

SHALLOW, DEEP = 24, 240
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


def main() -> int:
    torch.set_num_threads(1)
    rows, worst = [["", f"{SHALLOW} layers", f"{DEEP} layers", "growth"]], 0.0
    with tempfile.TemporaryDirectory() as folder:
        calls = {depth: tasks(depth, Path(folder)) for depth in (SHALLOW, DEEP)}
        for name in calls[SHALLOW]:
            seconds = time_in_turns({depth: calls[depth][name] for depth in calls}, 2)
            growth = seconds[DEEP] / seconds[SHALLOW]
            rows.append([name, *(f"{time:.3f} s" for time in seconds.values()), f"{growth:.1f}"])
            worst = max(worst, growth)
    print(format_table(rows, "<>>>"))
    return 1 if worst > MOST_GROWTH else 0


if __name__ == "__main__":
    sys.exit(main())
