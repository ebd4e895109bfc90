"""How much memory the cache of a fused model holds."""

import weakref

import pytest
import torch
from families import every_decoder, inputs_for, output_of, tiny, with_cache
from helpers import assert_same_bits

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")


def excess(cache):
    """The most that a tensor holds, as a multiple of its own size."""
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return max(tensor.untyped_storage().nbytes() / tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(("batch", "length"), [(2000, 8), (1, 1), (3, 2), (1, 41), (2, 300)])
def test_a_prompt_takes_at_most_half_as_much_again(batch, length):
    fast, cache = flp.optimize(tiny("llama")), transformers.DynamicCache()
    output_of(fast, inputs_for("llama", batch, length), **with_cache(cache))
    assert excess(cache) <= 1.5


@every_decoder
def test_it_stays_so_from_token_to_token_and_is_seldom_copied(family):
    fast, cache = flp.optimize(tiny(family)), transformers.DynamicCache()
    tokens, steps, memories = inputs_for(family, length=100), [], set()
    for token in tokens.split(1, dim=1):
        steps.append(output_of(fast, token, **with_cache(cache)))
        memories.add(cache.layers[0].keys.untyped_storage())
        assert excess(cache) <= 1.5
    assert len(memories) <= 10
    assert_same_bits(torch.cat(steps, 1), output_of(fast, tokens))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reordering_for_beam_search_leaves_no_second_copy(mode):
    fast, cache = flp.optimize(tiny("llama")), transformers.DynamicCache()
    tokens, order = inputs_for("llama"), torch.tensor([1, 0])
    with mode():
        fast(tokens[:, :8], **with_cache(cache))
        memory = weakref.ref(cache.layers[0].keys.untyped_storage())
        assert memory() is not None
        cache.reorder_cache(order)
        assert memory() is None
        last = fast(tokens[order, 8:], **with_cache(cache))[0]
    assert_same_bits(last, output_of(fast, tokens[order])[:, 8:])
