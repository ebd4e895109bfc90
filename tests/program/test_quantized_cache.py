"""The cache holds what integer attention reads, and only where nothing else reads it."""

import copy
import pickle

import pytest
import torch
from families import inputs_for, output_of, tiny, with_cache, with_exact_weights
from helpers import assert_same_bits
from programs import WARM_CALL, is_program, plainly

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 90}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def decoder(name, **options):
    config = transformers.AutoConfig.for_model(name, **SIZES | HEADS | options)
    return with_exact_weights(transformers.AutoModelForCausalLM.from_config(config))


def stored(cache):
    return [vars(layer)[kind] for layer in cache.layers for kind in ("keys", "values")]


def is_quantized(cache):
    return [x.dtype == torch.uint8 for x in stored(cache)]


def step_by_step(model, length=24, between=lambda cache: cache):
    """Returns the cache, once each token has given the bits that it gives without one."""
    tokens, cache = inputs_for("llama", 2, length), transformers.DynamicCache(config=model.config)
    expected = plainly(model, tokens, use_cache=False)[0]
    for start, end in [(0, 7), *((i, i + 1) for i in range(7, length))]:
        cache = between(cache)
        y = output_of(model, tokens[:, start:end], **with_cache(cache))
        assert_same_bits(y, expected[:, start:end])
    return cache


def test_it_takes_40_percent_of_the_bytes_and_60_with_its_reserve():
    fast, cache = flp.optimize(tiny("llama", head_dim=64)), transformers.DynamicCache()
    for length in (100, *[1] * 60):
        output_of(fast, inputs_for("llama", 1, length), **with_cache(cache))
        in_float32 = 4 * sum(x.shape[:3].numel() * 64 for x in stored(cache))
        assert sum(x.nbytes for x in stored(cache)) <= 0.4 * in_float32
        assert sum(x.untyped_storage().nbytes() for x in stored(cache)) <= 0.6 * in_float32
    assert is_program(fast)


def test_a_sliding_window_lets_go_of_a_long_prompt():
    fast = flp.optimize(tiny("mistral", sliding_window=20))
    cache = transformers.DynamicCache(config=fast.config)
    for length in (300, 1, 1, 200, *[1] * 30):
        output_of(fast, inputs_for("mistral", 1, length), **with_cache(cache))
        assert all(x.untyped_storage().nbytes() <= 1.6 * x.nbytes for x in stored(cache))
    assert all(is_quantized(cache))
    assert cache.layers[0].keys.shape == (1, 2, 19, 16)


def cache_in(outputs):
    return next(x for x in outputs.values() if isinstance(x, transformers.Cache))


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
@torch.no_grad()
def test_a_cache_that_the_model_makes_is_quantized_at_once(family):
    fast, tokens = flp.optimize(tiny(family)), inputs_for(family, 2, 300)
    expected = plainly(fast, tokens, use_cache=False)[0][:, -1:]
    for _ in range(WARM_CALL):
        cache = cache_in(fast(tokens[:, :-1]))
        assert all(is_quantized(cache))
        assert all(x.untyped_storage().nbytes() <= 1.6 * x.nbytes for x in stored(cache))
        assert b"fakelowp" not in pickle.dumps(cache)
        assert_same_bits(output_of(fast, tokens[:, -1:], **with_cache(cache)), expected)
    fast(tokens[:, :-1])
    assert is_program(fast)


def rebuilt(cache):
    return transformers.DynamicCache([(x.keys, x.values) for x in cache.layers if x.is_initialized])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "between", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), rebuilt]
)
def test_a_copy_keeps_the_bits_even_by_way_of_floats(between, dtype):
    cache = step_by_step(flp.optimize(tiny("llama").to(dtype)), 12, between)
    assert all(is_quantized(cache))
    assert all(is_quantized(copy.deepcopy(cache)))
    assert pickle.loads(pickle.dumps(cache)).layers[0].keys.dtype == dtype
    assert all(is_quantized(cache))


def test_picking_sequences_and_positions_leaves_it_quantized():
    fast = flp.optimize(tiny("llama"))
    cache, tokens = step_by_step(fast), inputs_for("llama", 2, 24)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-4)
    assert all(is_quantized(cache))
    y = output_of(fast, tokens[:, 20:], **with_cache(cache))
    assert_same_bits(y, plainly(fast, tokens)[0][:, 20:])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("gemma2", {"head_dim": 32, "sliding_window": 9}, [True] * 4),  # which caps its scores
        ("doge", {}, [True, False] * 2),  # which makes a mask from its values
        ("llama", {"attn_implementation": "eager"}, [False] * 4),
        ("deepseek_v3", {"kv_lora_rank": 32, "q_lora_rank": 32}, [False] * 4),  # latents
    ],
)
def test_only_what_attention_alone_reads_is_quantized(name, options, expected):
    fast = flp.optimize(decoder(name, **options))
    assert is_quantized(step_by_step(fast)) == expected
    assert is_program(fast)


def test_a_model_with_soft_caps_still_gives_its_weights_and_goes_back_to_float():
    model, tokens = decoder("gemma2", head_dim=32, attn_logit_softcapping=0.5), inputs_for("llama")
    fused = flp.fuse(model, attention="int")
    y, expected = output_of(fused, tokens), output_of(model, tokens)
    assert 1e-4 < (y - expected).norm() / expected.norm() < 0.01
    assert flp.summary(fused).attention == "attention is in integers"
    weights = [plainly(each, tokens, output_attentions=True).attentions for each in (fused, model)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-4)
    assert_same_bits(output_of(flp.to_float(fused), tokens), expected)


def test_it_stays_float_under_float32_attention_and_where_it_needs_gradients():
    assert not any(is_quantized(step_by_step(flp.optimize(tiny("llama"), attention="float32"))))
    fused, cache = flp.fuse(tiny("llama"), attention="int"), transformers.DynamicCache()
    tokens = inputs_for("llama")
    fused(tokens[:, :5], **with_cache(cache))
    y = fused(tokens[:, 5:], **with_cache(cache))[0]
    assert not any(is_quantized(cache))
    assert_same_bits(y, output_of(fused, tokens)[:, 5:])
    y.sum().backward()
    assert fused.model.layers[0].self_attn.k_proj.weight.grad.any()


def test_a_float_model_can_go_on_from_it():
    model, tokens = tiny("llama"), inputs_for("llama", 2, 25)
    cache = transformers.DynamicCache()
    output_of(flp.fuse(model, attention="int"), tokens[:, :-1], **with_cache(cache))
    y, expected = output_of(model, tokens[:, -1:], **with_cache(cache)), output_of(model, tokens)
    assert (y - expected[:, -1:]).norm() < 0.02 * y.norm()


def test_cross_attention_is_quantized_once():
    config = transformers.T5Config(
        d_model=64,
        d_ff=64,
        d_kv=16,
        num_heads=4,
        num_layers=2,
        vocab_size=90,
        decoder_start_token_id=0,
    )
    fast = flp.optimize(with_exact_weights(transformers.T5ForConditionalGeneration(config)))
    options = {"min_new_tokens": 14, "max_new_tokens": 14, "num_beams": 2}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    result = fast.generate(inputs_for("llama"), **options)
    assert is_program(fast)
    own = plainly(fast, inputs_for("llama"), decoder_input_ids=inputs_for("llama"))
    for cache in map(cache_in, (result, own)):
        assert all(is_quantized(cache.self_attention_cache))
        assert all(is_quantized(cache.cross_attention_cache))
    expected = plainly(fast.generate, inputs_for("llama"), use_cache=False, **options)
    assert_same_bits(torch.stack(result.logits), torch.stack(expected.logits))


def test_a_hook_can_write_to_it_during_a_call():
    fast, cache = flp.optimize(tiny("llama")), transformers.DynamicCache()

    def center(*_):
        cache.layers[0].values.sub_(cache.layers[0].values.mean(2, keepdim=True))

    fast.model.layers[0].self_attn.register_forward_hook(center)
    output_of(fast, inputs_for("llama"), **with_cache(cache))
    assert cache.layers[0].values.mean(2).abs().max() < 1e-6


def test_left_padding_gives_a_model_with_soft_caps_its_float_gradients():
    model, tokens = decoder("gemma2", head_dim=32), inputs_for("llama")
    mask, norms = (torch.arange(9) >= torch.tensor([[4], [0]])).long(), []
    for each in (flp.fuse(model, attention="int"), model):
        each(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))[0].backward()
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in each.parameters()]))
    assert abs(norms[0] / norms[1] - 1) < 0.1


def test_a_model_with_soft_caps_can_opt_out_be_emulated_and_keep_float64(tmp_path):
    model, tokens = decoder("gemma2", head_dim=32), inputs_for("llama")
    fast, in_float32 = flp.optimize(model), flp.optimize(model, attention="float32")
    emulated = (flp.convert(x, flp.Fp16Config(), kinds=["attention"]) for x in (fast, in_float32))
    assert_same_bits(*(output_of(each, tokens) for each in emulated))
    fast.set_attn_implementation("eager")
    fast.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same_bits(output_of(loaded, tokens), output_of(in_float32, tokens))
    assert "stays in float in 2" in flp.summary(fast).attention
    wide = flp.fuse(model.double(), attention="int")
    torch.testing.assert_close(output_of(wide, tokens), output_of(model, tokens), atol=1e-5, rtol=0)
