"""Tiny models that generate, and the two loops."""

from functools import cache
from unittest import mock

import pytest
import torch
from families import exact_noise, with_exact_weights

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers", minversion="5.27")

# It is small, so that texts repeat themselves and come to an end.
VOCABULARY = 40
PAD, START, END = 0, 1, 2
_TOKENS = {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": START,
    "eos_token_id": END,
}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_GROUPED = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 1}
_BOTH_HALVES = {"d_model": 32, "decoder_start_token_id": START} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
ARCHITECTURES = {
    "LlamaForCausalLM": _GROUPED,
    "MistralForCausalLM": _GROUPED | {"sliding_window": 5},
    "Gemma2ForCausalLM": _GROUPED | {"head_dim": 16, "sliding_window": 7},
    "Qwen3MoeForCausalLM": _GROUPED
    | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    "GPT2LMHeadModel": _SIZES,
    "GPTNeoXForCausalLM": _SIZES | {"intermediate_size": 48},
    "BloomForCausalLM": _SIZES,
    "MambaForCausalLM": {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4},
    "T5ForConditionalGeneration": {"d_model": 32, "num_layers": 2, "num_heads": 2}
    | {"d_kv": 16, "d_ff": 48, "decoder_start_token_id": PAD},
    "BartForConditionalGeneration": _BOTH_HALVES,
    "WhisperForConditionalGeneration": _BOTH_HALVES
    | {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": [END, 5]},
}


def build(name, attention="int", **options):
    cls = getattr(transformers, name)
    model = with_exact_weights(cls(cls.config_class(**_TOKENS | ARCHITECTURES[name] | options)))
    return flp.fuse(flp.convert(model), attention=attention)


shared = cache(build)


def prompts_for(model, lengths, seed=0):
    """Each repeats a few tokens, which invites guesses."""
    if model.main_input_name == "input_features":
        return {"input_features": exact_noise((len(lengths), 8, 40), seed)}
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, VOCABULARY, (len(lengths), 5), generator=generator)
    tokens = tokens.repeat(1, max(lengths))[:, : max(lengths)]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def theirs(model, *args, **options):
    return type(model).generate(model, *args, **options)


def steps_of(call):
    """Its result, and the sequences and guesses of each step. transformers' loop has none."""
    from torch_fakelowp.hf.generation.batch import Batch

    steps, step, read = [], Batch.step, Batch.read_prompts

    def watched(batch, guesses=()):
        steps.append((len(batch.rows), len(guesses)))
        return read(batch) if guesses == () else step(batch, guesses)

    with mock.patch.multiple(Batch, step=watched, read_prompts=watched):
        return call(), steps


def ours(model, *args, **options):
    result, steps = steps_of(lambda: model.generate(*args, **options))
    assert steps, "transformers' loop ran"
    return result
