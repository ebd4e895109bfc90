"""The models behind tests/data/format_v2. Run it with a folder to write a new version's files.

Never rewrite a released version's files: they stand for what users have stored.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
from families import exact_noise, inputs_for, output_of, tiny
from format_fixtures import save_without_source_paths
from helpers import ops
from torch import nn

import torch_fakelowp as flp

ROTATED, INT4 = flp.Int8Config(rotate=True), flp.Int4Config()
OVERRIDES = {
    "rotated": ROTATED,
    "int4": INT4,
    "taps": ROTATED,
    "plain_conv": flp.Fp16Config(),
    "lstm": ROTATED,
    "embedding": INT4,
    "bags.0": flp.Int8Config(),
    "bags.1": INT4,
    "bags.2": flp.FloatConfig(torch.bfloat16),
}
X, INDICES, TOKENS = (
    exact_noise((3, 37), 0),
    torch.tensor([[0, 4], [2, 2], [3, 1]]),
    inputs_for("llama"),
)
LLAMA = {"num_hidden_layers": 1, "intermediate_size": 40}


class EveryKind(nn.Module):
    """Only our operators compute in it, so its bits are the same on every machine."""

    def __init__(self):
        super().__init__()
        self.rotated, self.int4 = nn.Linear(37, 19), nn.Linear(37, 19)
        self.taps, self.plain_conv = nn.Conv1d(3, 5, 3), nn.Conv1d(3, 5, 3)
        self.lstm, self.embedding = nn.LSTM(37, 6), nn.Embedding(5, 37)
        self.bags = nn.ModuleList(nn.EmbeddingBag(5, 37) for _ in range(3))

    def forward(self, x, indices):
        results = [self.rotated(x), self.int4(x), self.taps(x), self.plain_conv(x)]
        results += [self.lstm(x)[0], self.embedding(indices)]
        results += [bag(indices) for bag in self.bags]
        return torch.cat([result.flatten() for result in results])


def encoder_layer():
    return nn.TransformerEncoderLayer(37, 1, 8, batch_first=True).eval()


def run_trainable(model):
    return output_of(model.self_attn, X, X, X, need_weights=False)


def mixture():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)
    config.num_local_experts = 3
    return transformers.MixtralModel(config).eval()


def run_experts(model):
    return output_of(model.layers[0].mlp.experts, X[:, :32], INDICES % 3, X[:, 32:34])


def source_weights():
    rows = (4 * exact_noise((50, 36), 2)).round()  # whole numbers, so that their sums are exact
    return {"weight": exact_noise((19, 36), 1), "moments": rows.T @ rows}


def packings(weight, moments):
    return {
        "rotated": ops.rotated_int8_pack(weight),
        "taps": ops.rotated_int8_pack(weight, taps=3),
        "int4": ops.int4_pack(weight, moments=moments),
        **{f"table.{each}": ops.table_pack(weight, each) for each in ("int8", "int4", "float16")},
    }


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    kinds = flp.convert(EveryKind().eval(), overrides=OVERRIDES, kinds="all")
    flp.save(kinds, folder / "kinds.safetensors")
    torch.save(kinds, folder / "kinds_pickled.pt")
    save_without_source_paths(torch.jit.script(kinds), folder / "kinds_scripted.pt")
    trainable = flp.convert(encoder_layer(), flp.TensorCoreConfig(), kinds="all", trainable=True)
    flp.save(trainable, folder / "trainable.safetensors")
    torch.save(trainable, folder / "trainable_pickled.pt")
    llama, experts = flp.optimize(tiny("llama", **LLAMA), bits=4), flp.optimize(mixture())
    flp.save(llama, folder / "llama.safetensors")
    llama.save_pretrained(folder / "llama")
    experts.save_pretrained(folder / "experts")
    tensors = {
        "kinds.y": kinds(X, INDICES),
        "trainable.y": run_trainable(trainable),
        "llama.y": output_of(llama, TOKENS),
        "experts.y": run_experts(experts),
        **source_weights(),
    }
    for name, packed in packings(**source_weights()).items():
        tensors |= {f"{name}.packed": packed, f"{name}.unpacked": ops.unpack(packed)}
    safetensors.torch.save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "tensors.safetensors",
    )


if __name__ == "__main__":
    import kind_fixtures  # so that the pickles name this module, and not __main__

    Path(sys.argv[1]).mkdir()
    kind_fixtures.write(Path(sys.argv[1]))
