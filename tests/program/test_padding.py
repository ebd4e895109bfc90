"""Rows of padding are skipped where nothing reads them, and only there."""

import pytest
import torch
from families import inputs_for, tiny
from helpers import assert_same_bits, tiny_bert
from programs import WARM_CALL, assert_as_plain, is_program, module_of, warm

import torch_fakelowp as flp
from torch_fakelowp.program import tracing

transformers = pytest.importorskip("transformers")
TOKENS = inputs_for("bert", 4, 12)
MASK = (torch.arange(12) < torch.tensor([[12], [1], [7], [3]])).long()


@pytest.fixture
def skipping(monkeypatch):
    """For each program that is made, how many of its operators take lengths."""
    counts, lower = [], tracing.lower

    def counted(graph):
        counts.append(sum(bool(node.args.get("lengths")) for node in graph.nodes))
        return lower(graph)

    monkeypatch.setattr(tracing, "lower", counted)
    return counts


def encoder(name):
    if name in ("bert", "eager"):
        return tiny("bert", attn_implementation="eager" if name == "eager" else "sdpa").bert
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(name, vocab_size=90, pad_token_id=1, **sizes)
    return transformers.AutoModel.from_config(config).eval()


def pooled(name, pool):
    def forward(self, tokens, mask):
        return pool(self.encoder(tokens, attention_mask=mask)[0], mask)

    return module_of(forward, encoder=flp.optimize(encoder(name)))


POOLINGS = {
    "mean": lambda y, mask: (y * mask[..., None].float()).sum(1) / mask.sum(1, keepdim=True),
    "expanded": lambda y, mask: torch.sum(y * mask[..., None].expand(y.size()).float(), 1),
    "first": lambda y, _: y[:, 0],
    "fifth": lambda y, _: y[:, 4].tanh(),
    "gathered": lambda y, mask: y.gather(
        1, (11 - mask.sum(1) % 12)[:, None, None].expand(-1, 1, 64)
    ),
    "other weights": lambda y, mask: (y * mask.flip(0)[..., None].float()).sum(1),
}


@pytest.mark.parametrize("name", ["bert", "eager", "mpnet", "modernbert"])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_padding_is_skipped_under_a_pooling(name, pooling, skipping):
    model = pooled(name, POOLINGS[pooling])
    warm(model, TOKENS, MASK)
    assert skipping[-1] >= 8
    for mask in (MASK.flip(1), MASK * (TOKENS % 3 > 0), MASK * torch.tensor([[1], [0], [1], [1]])):
        assert_as_plain(model, TOKENS, mask)
        assert is_program(model)


@pytest.mark.parametrize(
    "read",
    [
        lambda y, _: y,
        lambda y, _: y.mean(1),
        lambda y, mask: (y.reciprocal() * mask[..., None].float()).sum(1),
        lambda y, _: y[:, -1],
        lambda y, _: y.flip(1)[:, 0],
        lambda y, _: y.cumsum(1)[:, 0] + y.flatten(1).amax(1, keepdim=True),
        lambda y, mask: y * mask[..., None].float(),
        lambda y, mask: (y.roll(-1, 1) * mask[..., None].float()).sum(1),
    ],
)
def test_padding_that_is_read_is_computed(read, skipping):
    warm(pooled("bert", read), TOKENS, MASK)
    assert skipping == [0]


def test_a_classifier(skipping):
    model = transformers.BertForSequenceClassification(tiny("bert").config).eval()
    fast = flp.optimize(model)
    warm(fast, TOKENS, attention_mask=MASK)
    warm(fast, TOKENS, attention_mask=MASK, output_hidden_states=True)
    assert skipping[0] > skipping[-1] == 0


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_sentence_transformers(pooling, tmp_path, skipping):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    for part in tiny_bert("BertModel"):
        part.save_pretrained(tmp_path)
    parts = [modules.Transformer(str(tmp_path)), modules.Pooling(32, pooling), modules.Normalize()]
    model = flp.optimize(library.SentenceTransformer(modules=parts, device="cpu"))
    texts = ["good", "the film is bad the film is good", "the film"]
    expected, tokens = model.encode(texts), model.encode(texts, output_value=None)
    for _ in range(WARM_CALL):
        assert_same_bits(model.encode(texts), expected)
    assert is_program(model)
    for _ in range(WARM_CALL):
        assert_same_bits(
            model.encode(texts, output_value=None)[0]["token_embeddings"],
            tokens[0]["token_embeddings"],
        )
    assert [count > 0 for count in skipping] == [True, False]

    class Reader(library.SentenceTransformer):
        def __call__(self, *args, **kwargs):
            tokens = super().__call__(*args, **kwargs)["token_embeddings"]
            return {"sentence_embedding": tokens[:, -1]}

    model = flp.optimize(Reader(modules=parts, device="cpu"))
    expected = model.encode(texts)
    for _ in range(WARM_CALL):
        assert_same_bits(model.encode(texts), expected)
