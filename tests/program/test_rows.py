"""After the last attention, only the rows that a head reads are computed."""

import pytest
import torch
from families import every_decoder, inputs_for, tiny
from helpers import every_config
from programs import assert_as_plain, module_of, warm
from test_rewrites import Block
from torch import nn

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")


@torch.no_grad()
def rows_of_products(model, *args, **kwargs):
    """The sizes of each one's input in the program, without the last."""
    warm(model, *args, **kwargs)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(*args, **kwargs)
    products = (each for each in profile.events() if each.name == "fakelowp::fused_linear")
    return [each.input_shapes[0][:-1] for each in products]


def with_head(pick):
    def forward(self, x):
        y = self.body(x)
        y = y + self.second(self.norm(y))
        return self.head(pick(y))

    layers = {"second": nn.Linear(8, 8), "head": nn.Linear(8, 3), "norm": nn.LayerNorm(8)}
    return module_of(forward, body=nn.Linear(8, 8), **layers)


@every_decoder
def test_a_prompt(family):
    fast, options = flp.optimize(tiny(family)), {"logits_to_keep": 1}
    rows = rows_of_products(fast, inputs_for(family, 2, 9), **options)
    assert rows == [[2, 9]] * 4 + [[2, 1]] * 3
    for batch, length in ((1, 1), (3, 60)):
        warm(fast, inputs_for(family, batch, length), **options)


@pytest.mark.parametrize("kind", ["Bert", "Roberta", "DistilBert"])
def test_a_classifier_of_padded_texts(kind):
    model = getattr(transformers, f"{kind}ForSequenceClassification")(tiny(kind.lower()).config)
    fast, tokens = flp.optimize(model.eval()), inputs_for("bert", 3, 12)
    mask = (torch.arange(12) < torch.tensor([[12], [1], [7]])).long()
    assert rows_of_products(fast, tokens, attention_mask=mask)[:6] == [[3, 12]] * 4 + [[3]] * 2
    assert_as_plain(fast, tokens, attention_mask=mask.flip(1))
    rows = rows_of_products(fast, tokens, attention_mask=mask, output_hidden_states=True)
    assert rows[:6] == [[3, 12]] * 6


@pytest.mark.parametrize(
    ("pick", "rows"),
    [
        (lambda y: y[:, -1], [4]),
        (lambda y: y[2], [7]),
        (lambda y: y[:, y.shape[1] // 2], [4]),
        (lambda y: y[:, y.shape[1] // 2 :], [4, 4]),
        (lambda y: y[:, 1::2], [4, 3]),
        (lambda y: y[:, 9:], [4, 0]),
        (lambda y: y[1:, 0], [3]),
    ],
)
def test_any_pick_of_rows(pick, rows):
    model = with_head(pick)
    assert rows_of_products(model, torch.randn(4, 7, 8))[-1] == rows
    warm(model, torch.randn(5, 12, 8))


@pytest.mark.parametrize(
    "pick",
    [
        lambda y: y[..., 0],
        lambda y: y[:, 0] + y.mean(1),
        lambda y: y[:, 0].mul_(2),
        lambda y: y[:, 0] * y[:, 0].stride(0),
    ],
)
def test_rows_that_may_be_needed_are_computed(pick):
    assert rows_of_products(with_head(pick), torch.randn(4, 8, 8))[:2] == [[4, 8]] * 2


def test_a_write_between_a_layer_and_the_pick_comes_too_late():
    def forward(self, x):
        x = x.sin()
        y = self.layer(x)
        x[:, 0] = 0
        return self.layer(y[:, 0]), x

    warm(module_of(forward, layer=nn.Linear(8, 8)), torch.randn(2, 5, 8))


@every_config
def test_every_scheme_gives_the_same_rows(config):
    parts = flp.convert(nn.ModuleDict({"block": Block(), "head": nn.Linear(40, 5)}), config)
    model = module_of(lambda self, x: self.head(self.block(x)[0][:, -2:]), **parts)
    assert rows_of_products(model, torch.randn(3, 70, 40))[-1] == [3, 2]
