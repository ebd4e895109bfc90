"""A matrix as the blocks that a sparse weight keeps or drops whole."""

import torch.nn.functional as F
from torch import Tensor


def as_blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """(rows of blocks, height, columns of blocks, width), with zeros past the matrix's edges."""
    rows, columns = matrix.shape
    height, width = min(block[0], max(rows, 1)), min(block[1], max(columns, 1))
    padded = F.pad(matrix, (0, -columns % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def spread(by_block: Tensor, blocks: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Gives each entry of a matrix of ``shape`` the value of its block."""
    entries = by_block[:, None, :, None].expand_as(blocks)
    return entries.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]
