"""Other libraries' ways of generating reach our loop. FAKELOWP_PRETRAINED=1 adds real models."""

import os
from functools import partial

import pytest
import torch
from families import exact_noise
from generators import build, ours, prompts_for, steps_of, theirs, transformers
from helpers import tiny_language_model

import torch_fakelowp as flp

pretrained = pytest.mark.skipif(
    not os.environ.get("FAKELOWP_PRETRAINED"), reason="set FAKELOWP_PRETRAINED=1 to download models"
)


def assert_same_with_either_loop(model, call):
    result, steps = steps_of(call)
    del model.generate  # which leaves its class's
    expected, no_steps = steps_of(call)
    assert steps and not no_steps and result == expected
    return result


def test_a_pipeline_for_text():
    model, tokenizer = tiny_language_model()
    pipeline = transformers.pipeline("text-generation", flp.optimize(model), tokenizer=tokenizer)
    call = partial(pipeline, "the film", do_sample=False, max_new_tokens=12)
    assert_same_with_either_loop(pipeline.model, call)


def test_an_adapter():
    peft = pytest.importorskip("peft")
    base = build("LlamaForCausalLM")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    call = prompts_for(base, [12]) | {"max_new_tokens": 20, "min_new_tokens": 20}
    before, model = ours(base, **call), peft.get_peft_model(base, config).eval()
    tokens = ours(model, **call)
    with model.disable_adapter():
        assert torch.equal(ours(model, **call), before) and not torch.equal(tokens, before)
    assert torch.equal(tokens, theirs(base, **call))


@pretrained
def test_a_chat_with_stop_strings():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name := "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    pipeline = transformers.pipeline("text-generation", flp.optimize(model), tokenizer=name)
    chat = [{"role": "user", "content": "Count from 1 to 20, with commas."}]
    options = {"do_sample": False, "stop_strings": [" 12"], "tokenizer": pipeline.tokenizer}
    call = partial(pipeline, chat, max_new_tokens=120, **options)
    answer = assert_same_with_either_loop(pipeline.model, call)[0]["generated_text"][-1]["content"]
    assert answer.endswith(" 12")


@pretrained
@pytest.mark.parametrize("beams", [1, 4])
def test_translating(beams):
    """transformers 5 has no pipeline for it."""
    model = flp.optimize(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name := "google/flan-t5-small")
    )
    texts = [
        f"translate English to German: {text}" for text in ("Good night.", "The house is old.")
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    assert_same_with_either_loop(
        model, lambda: model.generate(**inputs, num_beams=beams, max_length=20).tolist()
    )


@pretrained
@pytest.mark.parametrize(
    "options", [{"return_timestamps": True}, {"chunk_length_s": 20, "batch_size": 2}], ids=str
)
def test_a_pipeline_for_long_audio(options):
    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    flp.optimize(pipeline.model, inplace=True)
    sound = exact_noise((40 * 16_000,), 0).numpy() / 10
    call = partial(pipeline, sound, generate_kwargs={"max_new_tokens": 24}, **options)
    assert_same_with_either_loop(pipeline.model, call)
