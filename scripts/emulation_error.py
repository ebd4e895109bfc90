"""Measures what H100 arithmetic does to SmolLM2-135M: KL from float32, as in accuracy.py.

Every linear layer is converted, the head too.
"""

import argparse

import torch
from evaluation import kl_divergence, prose_tokens

import torch_fakelowp as flp
from torch_fakelowp.cli.pretrained import load_text_model
from torch_fakelowp.display.tables import format_table

CONFIGS = [
    flp.TensorCoreConfig(),
    flp.TensorCoreConfig(accumulate="fp16"),
    flp.TensorCoreConfig(inputs="e4m3"),
    flp.TensorCoreConfig(inputs="e4m3", promote=128),
]


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model, tokenizer = load_text_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    # A GPU does not round the table that it looks tokens up in, so the head gets its own weight.
    head = model.get_submodule("lm_head")
    head.weight = torch.nn.Parameter(head.get_parameter("weight").clone())
    tokens = prose_tokens(tokenizer, 256, count=768)
    expected, rows = model(tokens).logits, [["inputs", "sums", "promote", "KL"]]
    for config in CONFIGS:
        divergence = kl_divergence(expected, flp.convert(model, config)(tokens).logits)
        rows.append([config.inputs, config.accumulate, str(config.promote), f"{divergence:.2e}"])
    print(format_table(rows, "<<>>"))


if __name__ == "__main__":
    main()
