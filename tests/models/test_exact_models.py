"""An optimized model gives the same bits however it is run."""

import copy
import os

import pytest
import torch
from families import (
    DECODERS,
    ENCODERS,
    FAMILIES,
    every_decoder,
    every_family,
    inputs_for,
    output_of,
    tiny,
    with_cache,
)
from helpers import assert_same_bits, ops, relative_error, run_python
from programs import warm

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@every_family
def test_it_is_fused_close_to_float_and_the_same_unfused(family):
    model, x = tiny(family), inputs_for(family)
    fast = flp.optimize(model)
    assert relative_error(output_of(fast, x), output_of(model, x)) < 0.04
    fused, unfused = warm(fast, x), fast(x)  # the biases want gradients
    assert_same_bits(*((fused, unfused) if family == "torch" else (fused[0], unfused[0])))


@every_family
def test_threads_and_kernel_sets(family):
    fast, x = flp.optimize(tiny(family)), inputs_for(family, batch=5, length=70)
    expected = output_of(fast, x)
    for isa in flp.available_isas():
        ops._use_isa(isa)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert_same_bits(output_of(flp.optimize(tiny(family)), x), expected)


def positions_for(family, mask):
    if family == "roberta":
        return {}  # it counts from the first real token by itself
    return {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


@every_dtype
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", [*ENCODERS, *DECODERS, "torch"])
def test_alone_and_in_a_padded_batch(family, side, dtype):
    fast, batch = flp.optimize(tiny(family).to(dtype)), inputs_for(family, batch=3, length=41)
    lengths = torch.tensor([41, 1, 22])
    mask = torch.arange(41) < lengths[:, None]
    mask = mask if side == "right" else mask.flip(1)
    if family == "torch":
        batch = batch.to(dtype)
        padded = output_of(fast, batch, src_key_padding_mask=~mask)
    else:
        batch = batch.where(mask, 1)
        padded = output_of(fast, batch, attention_mask=mask.long(), **positions_for(family, mask))
    for row, real, result in zip(batch, mask, padded, strict=True):
        assert_same_bits(result[real], output_of(fast, row[real][None])[0])


def test_an_image_alone_and_in_a_batch():
    fast, images = flp.optimize(tiny("vit")), inputs_for("vit", batch=5)
    assert_same_bits(output_of(fast, images)[3:4], output_of(fast, images[3:4]))


@every_dtype
@every_decoder
@pytest.mark.parametrize("steps", [[3, 1, 1, 1, 1, 1], [1, 6, 2, 90, 1], [1] * 80], ids=len)
def test_with_and_without_a_cache(family, dtype, steps):
    fast, tokens = flp.optimize(tiny(family).to(dtype)), inputs_for(family, length=sum(steps))
    cache = transformers.DynamicCache(config=fast.config)
    parts = [output_of(fast, part, **with_cache(cache)) for part in tokens.split(steps, 1)]
    assert_same_bits(torch.cat(parts, 1), output_of(fast, tokens, use_cache=False))


@every_decoder
def test_fused_and_unfused_steps_share_a_cache(family):
    fast, tokens = flp.optimize(tiny(family)), inputs_for(family, length=12)
    cache, parts = transformers.DynamicCache(config=fast.config), []
    for step, part in enumerate(tokens.split(2, 1)):
        with (torch.inference_mode, torch.no_grad, torch.no_grad, torch.enable_grad)[step % 4]():
            parts.append(fast(part, **with_cache(cache)).logits.detach())
    assert_same_bits(torch.cat(parts, 1), output_of(fast, tokens))


def test_a_caches_earlier_copies_keep_their_values():
    fast, tokens = flp.optimize(tiny("llama")), inputs_for("llama", length=12)
    expected, cache = output_of(fast, tokens), transformers.DynamicCache()
    output_of(fast, tokens[:, :6], **with_cache(cache))
    shallow, deep = copy.copy(cache), copy.deepcopy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    output_of(fast, tokens[:, :3], **with_cache(cache))
    held = cache.layers[0].keys
    values = held.clone()
    cache.crop(-3)
    for each in (shallow, deep, cache):
        assert_same_bits(output_of(fast, tokens[:, 6:], **with_cache(each)), expected[:, 6:])
    assert_same_bits(held, values)
    with pytest.raises(RuntimeError, match=r"holds 2 sequence.*the input has 1"):
        output_of(fast, tokens[:1, :1], **with_cache(cache))
    assert cache.get_seq_length() == 12


@every_decoder
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=["greedy", "beams", "sampling", "static"],
)
def test_generate(family, options):
    fast, tokens = flp.optimize(tiny(family)), inputs_for(family, length=4)
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])

    def generate(**more):
        torch.manual_seed(0)
        return fast.generate(tokens, attention_mask=mask, max_new_tokens=9, pad_token_id=0, **more)

    plain = {name: value for name, value in options.items() if name in ("num_beams", "do_sample")}
    assert torch.equal(generate(**options), generate(use_cache=False, **plain))


RUN_EVERY_FAMILY = """
import sys, torch
sys.path.insert(0, "tests")
import families, torch_fakelowp as flp
assert torch.backends.cpu.get_cpu_capability() == "DEFAULT"
models = {name: flp.optimize(families.tiny(name)) for name in families.FAMILIES}
inputs = {name: families.inputs_for(name, length=300) for name in models}
torch.save({name: families.output_of(models[name], inputs[name]) for name in models}, sys.argv[1])
"""


def test_without_atens_vector_kernels(tmp_path):
    plain = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
    result = run_python(RUN_EVERY_FAMILY, tmp_path / "outputs", env=os.environ | plain)
    assert result.returncode == 0, result.stderr
    theirs = torch.load(tmp_path / "outputs")
    for family in FAMILIES:
        ours = output_of(flp.optimize(tiny(family)), inputs_for(family, length=300))
        assert_same_bits(theirs[family], ours)
