"""peft's adapters on converted models."""

import copy

import pytest
import torch
from helpers import assert_same_bits, error_of, relative_error, tiny_llama
from test_experts import mixture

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


def train(model, steps=25, rate=0.01):
    """The losses."""
    optimizer, losses = torch.optim.Adam(model.parameters(), rate), []
    for _ in range(steps):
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


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_that_rounding_would_undo_leaves_the_whole_adapter(merge, safe_merge):
    model = adapted(flp.convert(tiny_llama()), init_lora_weights=False)
    model.base_model.model.model.layers[-1].mlp.down_proj.lora_B.default.weight.data *= 1e-3
    before, expected = copy.deepcopy(model.state_dict()), model(TOKENS).logits
    assert "float model" in error_of(getattr(model, merge), safe_merge=safe_merge)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same_bits(model(TOKENS).logits, expected)


def test_ten_small_steps_are_merged_only_where_they_are_kept():
    coarse, fine = (adapted(flp.convert(tiny_llama(), c)) for c in (flp.Int4Config(), None))
    train(coarse, steps=10, rate=2e-4)
    assert "float model" in error_of(coarse.merge_and_unload)
    start = train(fine, steps=10, rate=1e-3)[0]
    gain = start - fine(TOKENS, labels=TOKENS).loss
    assert start - fine.merge_and_unload()(TOKENS, labels=TOKENS).loss > 0.9 * gain > 0


TIED_ADAPTERS = [
    {"trainable_token_indices": [14, 15]},
    {"trainable_token_indices": [14, 15], "ensure_weight_tying": True},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"target_modules": ["embed_tokens"], "use_dora": True},
]


def randomized(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def reloaded(way, base, folder):
    if way == "peft":
        return peft.PeftModel.from_pretrained(base, folder)
    base.load_adapter(str(folder))
    return base


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", TIED_ADAPTERS, ids=str)
@pytest.mark.parametrize("verbs", [(flp.optimize, copy.deepcopy), (copy.deepcopy, flp.optimize)])
def test_an_adapter_of_a_tied_model_moves_between_float_and_packed(options, verbs, tmp_path):
    base, tokens = tiny_llama(tie_word_embeddings=True), TOKENS + 7
    first, second = (verb(base) for verb in verbs)
    model = randomized(peft.get_peft_model(first, peft.LoraConfig(**options)))
    model.save_pretrained(tmp_path)
    expected = model(tokens).logits
    assert relative_error(base(tokens).logits, expected) > 0.2
    assert relative_error(reloaded("peft", second, tmp_path)(tokens).logits, expected) < 0.04


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("way", ["peft", "transformers"])
@pytest.mark.parametrize(
    "verbs", [(flp.optimize, copy.deepcopy), (copy.deepcopy, flp.optimize), (flp.optimize,) * 2]
)
def test_an_adapter_carries_the_rows_of_a_resized_vocabulary(tied, way, verbs, tmp_path):
    base, tokens = tiny_llama(tie_word_embeddings=tied), TOKENS + 30
    first, second = (verb(base) for verb in verbs)
    for each in (first, second):
        each.resize_token_embeddings(40, mean_resizing=False)
    first.get_input_embeddings().weight.data[32:] = 0.03 * torch.randn(8, 32)
    model = peft.get_peft_model(first, peft.LoraConfig()).eval()
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert (
        relative_error(reloaded(way, second, tmp_path)(tokens).logits, model(tokens).logits) < 0.04
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", ["peft", "transformers"])
def test_an_adapter_with_parts_for_packed_experts_is_refused_whole(way, tmp_path):
    base = mixture("Mixtral")
    fast = flp.optimize(base)
    adapted(base).save_pretrained(tmp_path)
    before = list(fast.state_dict())
    assert "Merge it into the float model" in error_of(reloaded, way, fast, tmp_path)
    assert list(fast.state_dict()) == before


def test_a_packed_weight_cannot_be_a_target_parameter():
    config = peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"])
    assert "target_modules" in error_of(peft.get_peft_model, flp.optimize(tiny_llama()), config)
    config = peft.LNTuningConfig(target_modules=["q_proj"], inference_mode=True)
    assert "exclude" in error_of(peft.get_peft_model, flp.optimize(tiny_llama()), config)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config",
    [
        peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LoHaConfig(target_modules=["q_proj", "down_proj"]),
        peft.OFTConfig(target_modules=["v_proj"], oft_block_size=8),
        peft.VeraConfig(r=8, target_modules=["v_proj"]),
        peft.LNTuningConfig(),
    ],
    ids=lambda config: type(config).__name__,
)
def test_other_kinds_of_adapter_give_what_they_give_in_float(config, tmp_path):
    base = tiny_llama()
    fast = flp.optimize(base)
    model = randomized(peft.get_peft_model(base, config))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(fast, tmp_path)
    assert relative_error(loaded(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits) < 0.04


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
