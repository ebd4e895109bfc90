"""The model behind tests/data/format_v1. Run it with a folder to write a new version's files.

Never rewrite a released version's files: they stand for what users have stored.
"""

import io
import sys
from pathlib import Path
from zipfile import ZipFile

import safetensors.torch
import torch
from helpers import FIRST_CONFIGS, keep_blocks, ops
from torch import nn

import torch_fakelowp as flp

STORED_CONFIGS = [
    *FIRST_CONFIGS,
    flp.SparseConfig((3, 2)),
    flp.FloatConfig(torch.bfloat16),
    *(flp.TensorCoreConfig(inputs=inputs) for inputs in ("bf16", "tf32", "e5m2")),
]


class SideBySide(nn.Module):
    """Holds nothing but linear layers, so that its bits are the same on every machine."""

    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(37, 19) for _ in range(count))

    def forward(self, x):
        return torch.stack([layer(x) for layer in self.layers])


def integer_cases(weight, scale, zero_point):
    """What modules cannot ask for, as (packed, operator)."""
    return {
        "groups": (
            ops.int8_pack(weight, scale, zero_point, groups=2, blocking=[6, 5, 3], outlier_bits=7),
            ops.int8_linear,
        ),
        "indices16": (ops.sparse_pack(weight, scale, zero_point, index_bits=16), ops.sparse_linear),
        "indices32": (
            ops.sparse_pack(weight, scale, zero_point, block=[8, 1], index_bits=32),
            ops.sparse_linear,
        ),
    }


def save_without_source_paths(scripted, path):
    with ZipFile(io.BytesIO(scripted.save_to_buffer())) as whole, ZipFile(path, "w") as stripped:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                stripped.writestr(name, whole.read(name))


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    model, x = SideBySide(len(STORED_CONFIGS)), torch.randn(3, 74)
    for layer in model.layers:
        layer.weight.copy_(keep_blocks(torch.randn(19, 37), (8, 4), 0.5))
    converted = flp.convert(
        model, overrides={f"layers.{i}": config for i, config in enumerate(STORED_CONFIGS)}
    )
    flp.save(converted, folder / "model.safetensors")
    save_without_source_paths(torch.jit.script(converted), folder / "model.pt")

    source = {
        "weight": torch.randint(256, (18, 37)).byte(),
        "scale": torch.rand(18),
        "zero_point": torch.arange(18),
    }
    tensors = {"x": x, "y": converted(x[:, :37]), **source}
    for name, (packed, op) in integer_cases(**source).items():
        tensors |= {
            f"{name}.packed": packed,
            f"{name}.y": op(x[:, : flp.describe(packed).in_features], packed),
        }
    safetensors.torch.save_file(tensors, folder / "tensors.safetensors")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write(Path(sys.argv[1]))
