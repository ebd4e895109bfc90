"""The cache of a fused model grows in place, and still behaves as transformers' own."""

import copy
import pickle
import weakref

import pytest
import torch
from families import every_decoder, inputs_for, output_of, tiny, with_cache
from helpers import assert_same_bits
from programs import is_program, plainly
from safetensors.torch import load_file, save_file

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")


def excess(cache):
    """The most that a tensor holds, as a multiple of its own size."""
    tensors = [
        tensor for layer in cache.layers for tensor in map(vars(layer).get, ("keys", "values"))
    ]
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
        memories.add(vars(cache.layers[0])["keys"].untyped_storage())
        assert excess(cache) <= 1.5
    assert len(memories) <= 11
    assert is_program(fast)
    assert_same_bits(torch.cat(steps, 1), output_of(fast, tokens))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reordering_for_beam_search_leaves_no_second_copy(mode):
    fast, cache = flp.optimize(tiny("llama")), transformers.DynamicCache()
    tokens, order = inputs_for("llama"), torch.tensor([1, 0])
    with mode():
        for part in (tokens[:, :7], tokens[:, 7:8]):
            fast(part, **with_cache(cache))
        memory = weakref.ref(vars(cache.layers[0])["keys"].untyped_storage())
        assert memory() is not None
        cache.reorder_cache(order)
        assert memory() is None
        last = fast(tokens[order, 8:], **with_cache(cache))[0]
    assert_same_bits(last, output_of(fast, tokens[order])[:, 8:])


def grown(family="llama", batch=2):
    """A model, a cache that its program has filled, and one more token than that holds."""
    fast, tokens = flp.optimize(tiny(family)), inputs_for(family, batch, 21)
    cache = transformers.DynamicCache(config=fast.config)
    for token in tokens[:, :-1].split(1, dim=1):
        output_of(fast, token, **with_cache(cache))
    assert is_program(fast)
    return fast, cache, tokens


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_copies_are_plain_and_go_their_own_ways(family):
    fast, cache, tokens = grown(family)
    assert b"fakelowp" not in pickle.dumps(cache)
    shallow = copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), shallow, cache):
        tokens[:, -1] -= 1
        last = output_of(fast, tokens[:, -1:], **with_cache(each))
        assert_same_bits(last, plainly(fast, tokens)[0][:, -1:])


@pytest.mark.parametrize("batch", [1, 2])
def test_it_can_be_saved_cropped_and_written_to(batch, tmp_path):
    fast, cache, tokens = grown(batch=batch)
    save_file({"k": cache.layers[0].keys}, tmp_path / "file")
    assert_same_bits(load_file(tmp_path / "file")["k"], cache.layers[0].keys)
    cache.crop(-3)
    expected = plainly(fast, tokens)[0]
    assert_same_bits(output_of(fast, tokens[:, -4:-1], **with_cache(cache)), expected[:, -4:-1])
    cache.layers[0].values.zero_()
    assert not torch.equal(output_of(fast, tokens[:, -1:], **with_cache(cache)), expected[:, -1:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("attention", ["float32", "int"])
def test_reading_or_copying_it_in_another_mode_loses_no_gradient(attention, mode):
    fused = flp.fuse(tiny("mistral", sliding_window=6), attention=attention)
    tokens = inputs_for("mistral", 2, 12)

    def gradient(between):
        cache = transformers.DynamicCache(config=fused.config)
        fused(tokens[:, :9], **with_cache(cache))
        with mode():
            cache.layers[0] = between(cache.layers[0])
        loss = fused(tokens[:, 9:], **with_cache(cache))[0].square().sum()
        return torch.autograd.grad(loss, fused.get_input_embeddings().weight)[0]

    def read(layer):
        assert (layer.keys * layer.values).any()
        return layer

    for between in (read, copy.copy):
        assert_same_bits(gradient(between), gradient(lambda layer: layer))


@pytest.mark.parametrize("by_a_hook", [False, True])
def test_it_can_be_written_to_after_a_read_in_inference_mode(by_a_hook):
    fast, cache, tokens = grown()

    @torch.inference_mode()
    def read(*_):
        assert cache.layers[0].values.any()

    if by_a_hook:
        fast.model.norm.register_forward_hook(read)
        output_of(fast, tokens[:, -1:], **with_cache(cache))
    read()
    cache.layers[0].values.zero_()
    assert not cache.layers[0].values.any()


def test_a_layer_that_was_taken_out_and_an_empty_update():
    fast = flp.optimize(tiny("llama"))
    cache = transformers.DynamicCache(config=fast.config)
    layer = cache.layers[0]
    output_of(fast, inputs_for("llama", 1, 4), past_key_values=cache)
    assert layer.get_seq_length() == 4
    nothing = layer.keys[:, :, :0]
    assert_same_bits(cache.update(nothing, nothing, 0)[0], layer.keys)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_generating_from_a_padded_batch(family, options):
    fast, tokens = flp.optimize(tiny(family)), inputs_for(family, 3, 6)
    mask = (torch.arange(6) >= torch.tensor([[0], [4], [2]])).long()
    options = options | {"attention_mask": mask, "max_new_tokens": 20, "min_new_tokens": 20}
    expected = plainly(fast.generate, tokens, **options)
    assert torch.equal(fast.generate(tokens, **options), expected)
    assert is_program(fast)
