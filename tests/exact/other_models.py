"""Prints where a bit moves in models that are not transformers'. It runs in a process of its own,
because timm lies apart from the other packages."""

import json
import sys
from pathlib import Path
from types import ModuleType

import torch

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "scripts")]
from architectures.bits import compare_bits, once, rows_of
from architectures.tiny_models import TinyModel
from families import exact_noise, with_exact_weights
from own_model import INPUTS, own_model

import torch_fakelowp as flp

# timm needs none of torchvision's compiled operators, which may be for another build of torch.
sys.path.append(str(Path(sys.prefix, "apart")))
sys.modules["torchvision._meta_registrations"] = ModuleType("skipped")
import timm  # noqa: E402

TIMM = [
    "test_resnet",
    "test_efficientnet_gn",
    "test_convnext",
    "test_vit",
    "test_nfnet",
    "eva02_tiny_patch14_224",
]


def models():
    yield (
        "own",
        own_model(),
        {"input_ids": INPUTS[0][1:], "attention_mask": torch.ones(1, 11).long()},
    )
    for name in TIMM:
        options = {"img_size": 56, "depth": 2} if name.startswith("eva") else {}
        model = timm.create_model(name, num_classes=40, **options)
        side = options.get("img_size", 160 if "vit" in name else 64)
        yield name, with_exact_weights(model), {"x": exact_noise((1, 3, side, side), 0)}


if __name__ == "__main__":
    report = {}
    for name, model, inputs in models():
        optimized = flp.optimize(model)
        with torch.no_grad():
            rows = rows_of(optimized, once(inputs))
            assert optimized(**inputs).isfinite().all()
        moved = compare_bits(TinyModel(model, inputs), optimized) if "--ways" in sys.argv else {}
        digests = {layer: sum(hashes) for layer, hashes in rows.items()}
        report[name] = {"rows": digests, "moved": moved, "inexact": flp.summary(optimized).inexact}
    print(json.dumps(report))
