"""Each rewrite finds its pattern, under every scheme, and changes no bit."""

import pytest
import torch
import torch.nn.functional as F
from families import DECODERS, every_family, inputs_for, tiny
from helpers import every_config
from programs import assert_as_plain, module_of, operators_of, warm
from torch import nn

import torch_fakelowp as flp

VIEWS = {f"aten::{name}" for name in "view reshape transpose unflatten flatten".split()}


@every_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_family_at_other_sizes(family, dtype):
    fast = flp.optimize(tiny(family).to(dtype))
    for batch, length in [(2, 9), (1, 1), (1, 4), (3, 60)]:
        x = inputs_for(family, batch, length)
        warm(fast, x.to(dtype) if x.is_floating_point() else x)


@every_family
def test_a_block_is_three_products_and_attention(family):
    one, two = (
        operators_of(
            flp.optimize(model),
            inputs_for(family),
            **{"use_cache": False} if family in DECODERS else {},
        )
        for model in (with_blocks(family, 1), with_blocks(family, 2))
    )
    block = {name: count for name, count in (two - one).items() if name not in VIEWS}
    extras = {"rope": 2} if family in ("llama", "mistral", "qwen2", "qwen3") else {}
    extras |= {"qwen3": {"norm": 2}, "gpt2": {"aten::split": 1}}.get(family, {})
    assert block == {"fused_linear": 3, "integer_attention": 1} | extras


def with_blocks(family, count):
    model = tiny(family)
    blocks = next(m for m in model.modules() if isinstance(m, nn.ModuleList))
    del blocks[count:]
    return model


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.last_norm = nn.RMSNorm(40), nn.LayerNorm(40)
        self.gate, self.up, self.down = (
            nn.Linear(40, 72),
            nn.Linear(40, 72, False),
            nn.Linear(72, 40),
        )
        self.left, self.right, self.out = nn.Linear(40, 40), nn.Linear(40, 24), nn.Linear(40, 40)

    def forward(self, x):
        y = self.norm(x)
        x = x + self.down(F.silu(self.gate(y)) * self.up(y))
        return self.last_norm(self.out(x.sin()).relu() + self.left(x).cos()), self.right(x)


@every_config
def test_every_scheme_is_fused(config):
    fused = flp.fuse(flp.convert(Block(), config))
    assert operators_of(fused, torch.randn(2, 7, 40)) == {
        "fused_linear": 3,
        "aten::sin": 1,
        "aten::cos": 1,
    }
    assert_as_plain(fused, torch.randn(3, 70, 40))


def test_float_layers_mixed_schemes_and_a_centered_weight():
    model = Block()
    model.up.weight.data += 3
    model.down.weight.data += 3
    assert operators_of(flp.fuse(model), torch.randn(2, 7, 40))["fused_linear"] == 3
    warm(flp.fuse(flp.convert(model, flp.Int8Config(center=True))), torch.randn(2, 7, 40))
    overrides = {"up": flp.Fp16Config(), "down": flp.Fp16Config(chunk=0), "left": flp.Int4Config()}
    warm(flp.fuse(flp.convert(model, flp.Int8Config(), overrides=overrides)), torch.randn(2, 7, 40))


def test_a_residual_that_broadcasts_only_later():
    model = module_of(lambda self, x, y: self.layer(x) + y, layer=nn.Linear(8, 8))
    warm(model, torch.randn(1, 8), torch.randn(1, 8))
    for rows in ((5, 1), (1, 5), (5, 5)):
        warm(model, *(torch.randn(n, 8) for n in rows))


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "vit"])
def test_attention_that_is_written_out(family):
    fast, x = flp.optimize(tiny(family, attn_implementation="eager")), inputs_for(family)
    assert operators_of(fast, x)["written_attention"] == 2
    assert "written_attention" not in operators_of(fast, x, output_attentions=True)
    warm(fast, inputs_for(family, 3, 40))


@pytest.mark.parametrize("activation", ["relu", "gelu", nn.SiLU(), torch.sin])
@pytest.mark.parametrize("is_first", [False, True])
def test_the_options_of_torchs_encoder(activation, is_first):
    options = {"batch_first": is_first, "norm_first": is_first, "bias": is_first}
    fast, x = flp.optimize(tiny("torch", activation=activation, **options)), inputs_for("torch", 9)
    causal = nn.Transformer.generate_square_subsequent_mask(9)
    padding = torch.zeros(9, 9).index_fill(1, torch.tensor([4]), -torch.inf)
    for args in ((x[0],), (x, causal.isinf()), (x, torch.randn(36, 9, 9), padding)):
        warm(fast, *args)


def test_queries_keys_and_values_share_their_factors_in_any_model():
    names = ("wq", "wk", "wv", "wo")
    layers = nn.ModuleDict({name: nn.Linear(64, 64) for name in names})
    for scale, layer in enumerate(layers.values(), 1):
        layer.weight.data[:, scale] *= 100
    fast = flp.optimize(nn.Sequential(nn.LayerNorm(64), layers))[1]
    together = torch.ops.fakelowp.rotated_int8_factors(
        torch.cat([layers[n].weight for n in names[:3]])
    )
    for name in names:
        shared = torch.ops.fakelowp.rotated_int8_pack(layers[name].weight, together)
        assert torch.equal(fast[name].packed, shared) == (name != "wo")
