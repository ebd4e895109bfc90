"""Bags from a table that no cache holds, against FBGEMM's operators."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import torch
from benchmark.timing import Call, time_on_each_count
from model_benchmark.common import OURS
from torch import Tensor, nn

import torch_fakelowp as flp

from .common import Rows, error, speed_over

TABLE_VALUES = 1 << 29
BAGS, ROWS_EACH = 512, 20
_PEERS = {8: "embedding_bag_byte", 4: "embedding_bag_4bit"}


def _in_turn(pool: Callable[[Tensor], Any], batches: Tensor) -> Call:
    """So many batches that no row is still in cache when it comes up again."""
    indices = cycle(batches.unbind())
    return lambda: pool(next(indices))


def bags(_folder: Path) -> Rows:
    yield ["Width", "Bits", "Over FBGEMM", "Our bytes a row", "Its bytes", "Our error", "Its error"]
    offsets = torch.arange(0, BAGS * ROWS_EACH, ROWS_EACH)
    for width, (bits, peer) in product((32, 64, 128), _PEERS.items()):
        weight = torch.randn(4096, width).repeat(TABLE_VALUES // width // 4096, 1)
        bag = nn.EmbeddingBag.from_pretrained(weight, mode="sum")
        ours: Any = flp.optimize(bag, bits=bits)
        table = getattr(torch.ops.quantized, f"{peer}_prepack")(weight)
        theirs = partial(getattr(torch.ops.quantized, f"{peer}_rowwise_offsets"), table)
        pools = {OURS: partial(ours, offsets=offsets), "theirs": partial(theirs, offsets=offsets)}
        batches = torch.randint(len(weight), (400, BAGS * ROWS_EACH))
        times = time_on_each_count({who: _in_turn(pool, batches) for who, pool in pools.items()}, 1)
        sizes = [str(each.shape[1]) for each in (ours.packed, table)]
        errors = [error(pool(batches[0]), bag(batches[0], offsets)) for pool in pools.values()]
        yield [str(width), str(bits), speed_over("theirs", times), *sizes, *errors]
