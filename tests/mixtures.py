"""A tiny mixture of experts for each way in which transformers stores them."""

import pytest
from families import VOCABULARY, with_exact_weights

_SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "pad_token_id": 0}
_SIZES |= {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
_HEADS = {"num_attention_heads": 2, "head_dim": 16}
MIXTURES = {
    "Mixtral": _SIZES | _HEADS,
    "GptOss": _SIZES | _HEADS,
    "Llama4": _SIZES | _HEADS | {"intermediate_size_mlp": 40},
    "JetMoe": _SIZES | {"kv_channels": 8},
    "Dbrx": {
        "d_model": 32,
        "n_heads": 2,
        "n_layers": 1,
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {
            "hidden_size": 32,
            "ffn_hidden_size": 40,
            "moe_num_experts": 4,
            "moe_top_k": 2,
        },
    },
}


def tiny_mixture(name="Mixtral"):
    model_type = getattr(pytest.importorskip("transformers"), f"{name}ForCausalLM")
    config = model_type.config_class(vocab_size=VOCABULARY, **MIXTURES[name])
    return with_exact_weights(model_type(config))
