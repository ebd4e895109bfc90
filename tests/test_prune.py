import pytest
import torch
from helpers import error_of
from torch import nn

import torch_fakelowp as flp


def test_zeroes_the_smallest_blocks():
    layer = nn.Linear(6, 2)
    layer.weight.data = torch.tensor([[1.0, 1, 1, 1, 9, 0], [0, 0, 0, -5, 1, 1]])
    masks = flp.prune(layer, 0.5)
    assert layer.weight.tolist() == [[0, 0, 0, 0, 9, 0], [0, 0, 0, -5, 0, 0]]
    assert masks[""].int().tolist() == [[0, 0, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0]]


@pytest.mark.parametrize("block", [(1, 4), (8, 1), (3, 5)])
def test_the_sparse_layer_stores_what_is_left(block):
    model = nn.Sequential(nn.Linear(120, 120), nn.Linear(120, 8))
    assert list(flp.prune(model, 0.8, block=block, exclude=["1"])) == ["0"]
    header = flp.describe(flp.convert(model[0], flp.SparseConfig(block)).packed)
    assert header.kept_blocks == round(0.2 * header.blocks)
    assert model[1].weight.all()


def test_refuses_a_percentage():
    assert "sparsity is 80, expected a share" in error_of(flp.prune, nn.Linear(4, 4), 80)
