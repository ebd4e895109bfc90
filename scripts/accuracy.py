"""Measures how far conversion moves three pretrained models from float32.

MiniLM: cosine between mean-pooled embeddings of the first 100 SST-2 dev sentences. Language models:
mean KL(float32 || converted) of the next-token distribution over 768 tokens of prose, read in
windows of --context tokens, with the head in float.
"""

import argparse

import torch
import torch.nn.functional as F
from evaluation import kl_divergence, prose_tokens, read_sst2

import torch_fakelowp as flp
from torch_fakelowp.cli.pretrained import embed, load_text_model, tokenize
from torch_fakelowp.display.tables import format_table

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CONFIGS = {
    "group (default)": flp.Int8Config(),
    "row": flp.Int8Config(activations="row"),
    "int16": flp.Int8Config(activations="int16"),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=256, choices=[128, 256, 384, 768])
    context = parser.parse_args().context
    sentences = read_sst2()[0][:100]
    rows = {name: [name] for name in CONFIGS}

    model, tokenizer = load_text_model(ENCODER)
    inputs = tokenize(model, tokenizer, sentences)
    expected = embed(model, inputs)
    for name, config in CONFIGS.items():
        cosines = F.cosine_similarity(embed(flp.convert(model, config), inputs), expected)
        rows[name].append(f"{cosines.mean():.5f} / {cosines.min():.5f}")

    for model_name in LANGUAGE_MODELS:
        model, tokenizer = load_text_model(model_name)
        tokens = prose_tokens(tokenizer, context)
        expected = model(tokens).logits
        for name, config in CONFIGS.items():
            logits = flp.convert(model, config)(tokens).logits
            rows[name].append(f"{kl_divergence(expected, logits):.4f}")

    header = ["activations", "MiniLM cosine, mean / min", "distilgpt2 KL", "SmolLM2-135M KL"]
    print(format_table([header, *rows.values()], "<>>>"))


if __name__ == "__main__":
    main()
