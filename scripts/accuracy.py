"""Measures how far conversion moves five pretrained models from float32.

MiniLM: cosine between mean-pooled embeddings of the first 100 SST-2 dev sentences. The others read
1,024 tokens of prose in windows of --context tokens. BERT: the relative error of the last hidden
state. Language models: mean KL(float32 || converted) of the next-token distribution. Only optimize
converts the head.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from evaluation import kl_divergence, prose_tokens, read_sst2
from torch import nn
from transformers import AutoModel, AutoTokenizer

import torch_fakelowp as flp
from torch_fakelowp.cli.pretrained import embed, load_text_model, tokenize
from torch_fakelowp.display.tables import format_table

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
LANGUAGE_MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Pythia-70M": "EleutherAI/pythia-70m",
}
VERSIONS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "optimize": flp.optimize,
    "convert": flp.convert,
    "group": partial(flp.convert, config=flp.Int8Config(activations="group")),
    "row": partial(flp.convert, config=flp.Int8Config(activations="row")),
    "int16": partial(flp.convert, config=flp.Int8Config(activations="int16")),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=512, choices=[128, 256, 512])
    context = parser.parse_args().context
    sentences = read_sst2()[0][:100]
    rows = {name: [name] for name in VERSIONS}

    model, tokenizer = load_text_model(ENCODER)
    inputs = tokenize(model, tokenizer, sentences)
    expected = embed(model, inputs)
    for name, make in VERSIONS.items():
        cosines = F.cosine_similarity(embed(make(model), inputs), expected)
        rows[name].append(f"{cosines.mean():.5f} / {cosines.min():.5f}")

    model, tokenizer = AutoModel.from_pretrained(BERT), AutoTokenizer.from_pretrained(BERT)
    tokens = prose_tokens(tokenizer, context)
    expected = model(tokens).last_hidden_state
    for name, make in VERSIONS.items():
        error = make(model)(tokens).last_hidden_state - expected
        rows[name].append(f"{error.norm() / expected.norm():.1%}")

    for model_name in LANGUAGE_MODELS.values():
        model, tokenizer = load_text_model(model_name)
        tokens = prose_tokens(tokenizer, context)
        expected = model(tokens).logits
        for name, make in VERSIONS.items():
            logits = make(model)(tokens).logits
            rows[name].append(f"{kl_divergence(expected, logits):.4f}")

    header = ["int8", "MiniLM cosine, mean / min", "BERT error"]
    header += [f"{name} KL" for name in LANGUAGE_MODELS]
    print(format_table([header, *rows.values()], "<>>>>>"))


if __name__ == "__main__":
    main()
