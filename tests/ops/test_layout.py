"""FBGEMM's tiled layout, by worked example."""

import itertools

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import ops

import torch_fakelowp as flp


def stored(k, n):
    """The bytes of a K by N matrix B with B[k][n] = 10 (k + 1) + n, one tile a line."""
    b = 10 * torch.arange(1, k + 1)[:, None] + torch.arange(n)
    packed = ops.int8_pack(b.t().to(torch.int8), blocking=[4, 6, 4])
    tiles = packed.flatten()[flp.describe(packed).values_offset :].split(24)
    count = -(-k // 4) * -(-n // 6)
    return "\n".join(" ".join(f"{v:02}" for v in tile.tolist()) for tile in tiles[:count])


def test_8_by_4():
    assert_expected_inline(
        stored(8, 4),
        """\
10 20 30 40 11 21 31 41 12 22 32 42 13 23 33 43 00 00 00 00 00 00 00 00
50 60 70 80 51 61 71 81 52 62 72 82 53 63 73 83 00 00 00 00 00 00 00 00""",
    )


def test_3_by_4():
    assert_expected_inline(
        stored(3, 4), """10 20 30 00 11 21 31 00 12 22 32 00 13 23 33 00 00 00 00 00 00 00 00 00"""
    )


def test_5_by_4():
    assert_expected_inline(
        stored(5, 4),
        """\
10 20 30 40 11 21 31 41 12 22 32 42 13 23 33 43 00 00 00 00 00 00 00 00
50 00 00 00 51 00 00 00 52 00 00 00 53 00 00 00 00 00 00 00 00 00 00 00""",
    )


def test_4_by_7():
    assert_expected_inline(
        stored(4, 7),
        """\
10 20 30 40 11 21 31 41 12 22 32 42 13 23 33 43 14 24 34 44 15 25 35 45
16 26 36 46 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00""",
    )


def test_5_by_7():
    assert_expected_inline(
        stored(5, 7),
        """\
10 20 30 40 11 21 31 41 12 22 32 42 13 23 33 43 14 24 34 44 15 25 35 45
16 26 36 46 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00
50 00 00 00 51 00 00 00 52 00 00 00 53 00 00 00 54 00 00 00 55 00 00 00
56 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00""",
    )


def test_description_and_picture():
    description = flp.describe(ops.int8_pack(torch.ones(4, 5), blocking=[4, 3, 2]))
    assert_expected_inline(
        f"{description}\n\n{description.tiles()}",
        """\
kind           int8
version        1
out_features   4
in_features    5
nbytes         640
values_offset  448
groups         1
blocking       (4, 3, 2)
zero_points    False

0,0 1,0 | 0,1 1,1 | 0,2 1,2
2,0 3,0 | 2,1 3,1 | 2,2 3,2

0,3 1,3 |   .   . |   .   .
2,3 3,3 |   .   . |   .   .

4,0   . | 4,1   . | 4,2   .
  .   . |   .   . |   .   .

4,3   . |   .   . |   .   .
  .   . |   .   . |   .   .""",
    )


@pytest.mark.parametrize("blocking", [None, [4, 6, 4], [512, 8, 4], [256, 64, 2], [3, 5, 1]])
@pytest.mark.parametrize("groups", [1, 3])
def test_offsets_find_every_weight_and_the_rest_is_zero(blocking, groups):
    w = torch.randint(1, 128, (21, 37), dtype=torch.int8)
    packed = ops.int8_pack(w.t().contiguous().t(), groups=groups, blocking=blocking)
    description = flp.describe(packed)
    offsets = [description.offset(k, n) for n, k in itertools.product(range(21), range(37))]
    values = packed.flatten()[description.values_offset :][: max(offsets) + 1].view(torch.int8)
    assert torch.equal(values[offsets], w.flatten())
    assert values.count_nonzero() == w.numel()


def test_equal_descriptions_mean_the_same_layout():
    first, second = (ops.int8_pack(torch.randn(8, 8)) for _ in range(2))
    assert flp.describe(first) == flp.describe(second)
    assert not torch.equal(first, second)
    assert flp.describe(first) != flp.describe(ops.int8_pack(torch.ones(8, 8), blocking=[8, 8, 4]))
