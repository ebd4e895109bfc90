"""Checks what is too big for the tests: over 2**31 elements, and memory over 100,000 calls.

Needs Linux and about 10 GB.
"""

import argparse
import warnings

import torch
from memory import resident
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.display.tables import format_bytes
from torch_fakelowp.schemes import Config

CONFIGS = [
    flp.Int8Config("group"),
    flp.SparseConfig(),
    flp.Fp16Config("fp32"),
    flp.FloatConfig(torch.float16),
]


def layer_for(weight: torch.Tensor, config: Config) -> nn.Module:
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight)
    return flp.convert(layer, config)


def report(what: str, passed: bool) -> bool:
    print(f"{'ok    ' if passed else 'FAILED'} {what}", flush=True)
    return passed


def large_weight(config: Config) -> bool:
    """Outputs at both ends must have the bits that they have in a small layer."""
    outputs, inputs = 65_600, 32_768
    weight = torch.randn(outputs + inputs).as_strided((outputs, inputs), (1, 1))
    x, ends = torch.randn(3, inputs), [*range(40), *range(-40, 0)]
    layer, small = layer_for(weight, config), layer_for(weight[ends], config)
    same = all(torch.equal(layer(rows)[:, ends], small(rows)) for rows in (x, x[:1]))
    return report(f"{config.label()}: a weight of {weight.numel():,} elements", same)


def large_output(config: Config) -> bool:
    layer, x = layer_for(torch.randn(32_768, 4), config), torch.randn(65_600, 4).bfloat16()
    y, ends = layer(x), [0, 1, -2, -1]
    return report(
        f"{config.label()}: an output of {y.numel():,} elements",
        torch.equal(y[ends], layer(x[ends])),
    )


def flat_memory() -> bool:
    layers, x = (
        [layer_for(torch.randn(192, 160), config) for config in CONFIGS],
        torch.randn(300, 160),
    )
    sizes = []
    for call, rows in enumerate(torch.randint(1, 301, (100_000,)).tolist(), 1):
        layers[call % len(layers)](x[:rows])
        if call in (10_000, 100_000):
            sizes.append(resident("VmRSS"))
    growth = sizes[1] - sizes[0]
    return report(
        f"resident memory grew {format_bytes(growth)} from call 10,000 to 100,000", growth < 2**20
    )


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", ".*mostly dense")
    results = [
        flat_memory(),
        *(check(config) for check in (large_weight, large_output) for config in CONFIGS),
    ]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
