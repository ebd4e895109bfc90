"""The whole models behind tests/data/format_v2/models, each stored in every form that it takes.

Run it with a folder to write a new version's files. Never rewrite a released version's files: they
stand for what users have stored.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import torch
from families import exact_noise, inputs_for, output_of, tiny, with_exact_weights
from format_fixtures import save_without_source_paths
from helpers import tiny_bert
from object_fixtures import export_without_source_paths
from torch import nn

import torch_fakelowp as flp

ONE_BLOCK = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOKENS, IMAGES = inputs_for("llama"), exact_noise((2, 3, 16, 16), 0)


class FirstOutput(nn.Module):
    """A trace or an export of it names no class of transformers."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        options = {"use_cache": False} if self.model.can_generate() else {}
        return self.model(x, **options)[0]


def built(class_name, **options):
    import transformers

    model_type = getattr(transformers, class_name)
    return with_exact_weights(model_type(model_type.config_class(**options)))


def convolutions():
    return with_exact_weights(
        nn.Sequential(
            *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 32, 2), nn.BatchNorm2d(32), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
            *(nn.Flatten(), nn.Linear(32, 5)),
        )
    )


def encoder_layer():
    layer = nn.TransformerEncoderLayer(32, 2, 32, activation="gelu", batch_first=True)
    return with_exact_weights(layer)


def llama():
    return tiny("llama", **ONE_BLOCK)


def gpt2():
    return tiny("gpt2", n_embd=32, n_layer=1, n_inner=32, n_positions=16)


def bert():
    return tiny("bert", **ONE_BLOCK, max_position_embeddings=16)


def resnet():
    sizes = {"embedding_size": 32, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"}
    return built("ResNetForImageClassification", **sizes)


def mpnet():
    sizes = {"vocab_size": 90, "num_attention_heads": 2, "max_position_embeddings": 16}
    return built("MPNetModel", **ONE_BLOCK, **sizes)


def head_alone(model):
    """It was possible to pack a head, and leave the embedding that is tied to it."""
    return flp.convert(model, include=["*", "lm_head"])


# For each: the float model, what was done to it, and its input.
MODELS = {
    "llama": (llama, flp.optimize, TOKENS),
    "gpt2": (gpt2, flp.optimize, TOKENS),
    "bert": (bert, flp.optimize, TOKENS),
    "resnet": (resnet, flp.optimize, IMAGES),
    "mpnet": (mpnet, flp.optimize, TOKENS),
    "convolutions": (convolutions, flp.optimize, IMAGES),
    "encoder_layer": (encoder_layer, flp.optimize, exact_noise((2, 9, 32), 0)),
    "converted_gpt2": (gpt2, flp.convert, TOKENS),
    "head_alone": (llama, head_alone, TOKENS),
}
# torch's own operators run between the layers of the others, so their last bits vary by CPU.
EXACT = ("llama", "gpt2", "bert", "resnet", "convolutions", "encoder_layer")


@torch.no_grad()
def write(folder):
    outputs = {}
    for name, (build, verb, x) in MODELS.items():
        model, own = verb(build()), folder / name
        own.mkdir()
        outputs[name] = output_of(model, x).contiguous()
        torch.save(model, own / "pickled.pt")
        torch.save(model.state_dict(), own / "state.pt")
        flp.save(model, own / "saved.safetensors")
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(own / "folder")
            model = FirstOutput(model)
        else:
            save_without_source_paths(torch.jit.script(model), own / "scripted.pt")
        if verb is flp.optimize:
            save_without_source_paths(torch.jit.trace(model, x), own / "traced.pt")
            export_without_source_paths(model, x, own / "exported.pt2", any_batch=False)
    safetensors.torch.save_file(outputs, folder / "outputs.safetensors")


def write_sentence_model(folder):
    """Its ``Dense`` has an activation of ours."""
    import sentence_transformers as library

    with TemporaryDirectory() as source:
        model, tokenizer = tiny_bert("BertModel")
        for part in (with_exact_weights(model), tokenizer):
            part.save_pretrained(source)
        dense = library.sentence_transformer.modules.Dense(32, 32, activation_function=nn.GELU())
        fast = flp.optimize(library.SentenceTransformer(source).append(with_exact_weights(dense)))
    fast.save(str(folder / "folder"), create_model_card=False)
    vector = fast.encode("the film is good", convert_to_tensor=True)
    safetensors.torch.save_file({"vector": vector}, folder / "outputs.safetensors")


if __name__ == "__main__":
    (Path(sys.argv[1]) / "models").mkdir(parents=True)
    write(Path(sys.argv[1]) / "models")
    write_sentence_model(Path(sys.argv[1]) / "sentence_model")
