"""Each family of transformer blocks, as the places where it keeps the same few parts.

A block is two halves, attention and feed-forward. Each half adds its result to its input, and has
a norm before it or after it.
"""

from dataclasses import dataclass, replace

from torch import nn

from ..layers.stand_ins import qualified_name


@dataclass(frozen=True)
class Family:
    """Names are relative to the block."""

    attention: str
    attention_layers: tuple[str, ...]  # query, key, value and output; or the first three as one
    feed_forward_layers: tuple[str, ...]  # up and down; or gate, up and down
    function: str
    norms: tuple[str, str]  # of the two halves
    norm_first: bool | None  # None if each block says so itself
    head_size: str = "head_dim"  # the attention module's attribute
    is_rotary: bool = False
    head_norms: tuple[str, ...] = ()  # of queries and of keys

    def layers(self) -> tuple[str, ...]:
        return (*self.attention_layers, *self.feed_forward_layers)

    def parts(self) -> tuple[str, ...]:
        return (*self.layers(), self.function, *self.norms, *self.head_norms)

    def groups(self) -> list[tuple[str, ...]]:
        """Each half's layers that read its input."""
        return [self.attention_layers[:-1], self.feed_forward_layers[:-1]]


def _within(parent: str, *children: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{child}" for child in children)


_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")

BERT = Family(
    attention="attention.self",
    attention_layers=_within("attention", "self.query", "self.key", "self.value", "output.dense"),
    feed_forward_layers=("intermediate.dense", "output.dense"),
    function="intermediate.intermediate_act_fn",
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    norm_first=False,
    head_size="attention_head_size",
)
DISTILBERT = Family(
    attention="attention",
    attention_layers=_within("attention", "q_lin", "k_lin", "v_lin", "out_lin"),
    feed_forward_layers=("ffn.lin1", "ffn.lin2"),
    function="ffn.activation",
    norms=("sa_layer_norm", "output_layer_norm"),
    norm_first=False,
    head_size="attention_head_size",
)
VIT = Family(
    attention="attention",
    attention_layers=_within("attention", *_PROJECTIONS),
    feed_forward_layers=("mlp.fc1", "mlp.fc2"),
    function="mlp.activation_fn",
    norms=("layernorm_before", "layernorm_after"),
    norm_first=True,
)
GPT2 = Family(
    attention="attn",
    attention_layers=("attn.c_attn", "attn.c_proj"),
    feed_forward_layers=("mlp.c_fc", "mlp.c_proj"),
    function="mlp.act",
    norms=("ln_1", "ln_2"),
    norm_first=True,
)
LLAMA = Family(
    attention="self_attn",
    attention_layers=_within("self_attn", *_PROJECTIONS),
    feed_forward_layers=_within("mlp", "gate_proj", "up_proj", "down_proj"),
    function="mlp.act_fn",
    norms=("input_layernorm", "post_attention_layernorm"),
    norm_first=True,
    is_rotary=True,
)
QWEN3 = replace(LLAMA, head_norms=_within("self_attn", "q_norm", "k_norm"))
TORCH_ENCODER = Family(
    attention="self_attn",
    attention_layers=_within("self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    feed_forward_layers=("linear1", "linear2"),
    function="activation",
    norms=("norm1", "norm2"),
    norm_first=None,
)

LLAMAS = {"Llama": LLAMA, "Mistral": LLAMA, "Qwen2": LLAMA, "Qwen3": QWEN3}


def in_transformers(model: str, part: str, prefixed: bool = True) -> str:
    """The qualified name of a class such as ``BertLayer``."""
    folder = model.lower()
    return f"transformers.models.{folder}.modeling_{folder}.{model * prefixed}{part}"


_FAMILIES = {
    in_transformers("Bert", "Layer"): BERT,
    in_transformers("Roberta", "Layer"): BERT,
    in_transformers("DistilBert", "TransformerBlock", prefixed=False): DISTILBERT,
    in_transformers("ViT", "Layer"): VIT,
    in_transformers("GPT2", "Block"): GPT2,
    **{in_transformers(model, "DecoderLayer"): family for model, family in LLAMAS.items()},
    qualified_name(nn.TransformerEncoderLayer): TORCH_ENCODER,
}


def family_of(cls: type) -> Family | None:
    return _FAMILIES.get(qualified_name(cls))


def inherited_family(module: nn.Module) -> Family | None:
    return next(filter(None, map(family_of, type(module).__mro__)), None)
