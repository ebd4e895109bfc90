"""Finds where a model's attention overflows fp16, and removes that without changing the model.

It downloads Pythia-70M (Biderman et al. 2023), whose scores pass a million.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fakelowp as flp

MODEL = "EleutherAI/pythia-70m"
TEXT = "The quick brown fox jumps over the lazy dog, and then runs far into the woods."
CHIP = flp.TensorCoreConfig("V100", accumulate="fp16")
MARGIN = 4  # for other texts


def overflows(model: Any, tokens: Tensor) -> dict[str, float]:
    """The headroom of each attention module whose scores overflow."""
    report = flp.compare(model, flp.convert(model, CHIP, kinds="all"), tokens)
    rows = [row for row in report.layers if row.infinities]
    print(f"{len(rows)} products overflow, and the output's error is {report.relative_error:.2%}")
    for row in rows:
        print(f"  {row.name}: {row.infinities} infinities, {row.headroom:.2f}x headroom")
    return {row.name.removesuffix(".products.qk"): row.headroom or 0 for row in rows}


@torch.no_grad()
def shrink_queries(attention: Any, factor: float) -> None:
    """The scale is applied in float32, after the product, so it can make up for smaller queries."""
    for tensor in attention.query_key_value.parameters():
        queries, _keys, _values = tensor.unflatten(0, (-1, 3, attention.head_size)).unbind(1)
        queries /= factor
    attention.scaling *= factor


def repair(model: Any, tokens: Tensor) -> None:
    before = model(tokens).logits
    for name, headroom in overflows(model, tokens).items():
        shrink_queries(model.get_submodule(name), 2 ** math.ceil(math.log2(MARGIN / headroom)))
    print(f"The float model's logits moved by {(model(tokens).logits - before).abs().max():g}")
    overflows(model, tokens)


if __name__ == "__main__":
    repair(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids,
    )
