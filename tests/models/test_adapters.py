"""peft's adapters on converted models."""

import pytest
import torch
from helpers import assert_same_bits, relative_error, tiny_llama

import torch_fakelowp as flp

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:the weight of", "ignore:fan_in_fan_out")
TOKENS = torch.tensor([[5, 7, 2, 8, 3, 9, 4, 6]])


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))


def train(model):
    """The losses."""
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(25):
        optimizer.zero_grad()
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("convert_first", [False, True])
def test_an_adapter_trains_saves_and_merges(build, use_dora, convert_first, tmp_path):
    base = build()
    converted = flp.convert(base)
    if convert_first:
        model = adapted(flp.convert(base), use_dora=use_dora)
    else:
        model = flp.convert(adapted(base, use_dora=use_dora))
    untrained, losses = converted(TOKENS).logits, train(model)
    assert losses[-1] < 0.85 * losses[0]
    expected = model(TOKENS).logits
    assert relative_error(untrained, expected) > 0.5

    model.save_pretrained(tmp_path)
    assert_same_bits(peft.PeftModel.from_pretrained(converted, tmp_path)(TOKENS).logits, expected)
    merged = model.merge_and_unload()
    assert relative_error(merged(TOKENS).logits, expected) < 0.03
    assert [layer.name for layer in flp.summary(merged).layers if not layer.converted] == [
        "lm_head"
    ]


def test_converting_keeps_adapters_float_and_trainable():
    model = adapted(tiny_llama(), init_lora_weights=False)
    converted = flp.convert(model)
    before, after = (
        {name: p for name, p in version.named_parameters() if p.requires_grad}
        for version in (model, converted)
    )
    assert len(after) == 28
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert relative_error(converted(TOKENS).logits, model(TOKENS).logits) < 0.05


def test_a_merge_that_rounding_undoes_warns():
    model = adapted(flp.convert(tiny_llama()), init_lora_weights=False, lora_alpha=1e-3)
    with pytest.warns(UserWarning, match="rounding undid most of a change"):
        model.merge_and_unload()


def test_a_classifier_trains_whole_on_a_converted_base(tmp_path):
    base = transformers.LlamaForSequenceClassification(tiny_llama().config)
    config = peft.LoraConfig(task_type="SEQ_CLS")
    models = [peft.get_peft_model(model, config) for model in (flp.convert(base), base)]
    ours, theirs = ({n for n, p in m.named_parameters() if p.requires_grad} for m in models)
    assert ours == theirs
    models[1].save_pretrained(tmp_path)
    models[0].load_adapter(tmp_path, "trained in float")


def test_to_float_leaves_the_base_frozen():
    model = adapted(flp.convert(tiny_llama()))
    assert (
        flp.to_float(model).get_nb_trainable_parameters()[0]
        == model.get_nb_trainable_parameters()[0]
    )


def test_torch_attention_with_an_adapter_stays_float():
    # An activation of its own keeps torch off its fused path, which would skip the adapter.
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, activation=torch.tanh, batch_first=True)
    config = peft.LoraConfig(target_modules=["self_attn"], init_lora_weights=False)
    model = peft.get_peft_model(layer, config).eval()
    x = torch.randn(3, 2, 32)
    assert 0 < relative_error(flp.convert(model)(x), model(x)) < 0.02
