"""Zeroes blocks of a float model's weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configs import SparseConfig, checked_block
from .selection import Patterns, Selection
from .sites import find_sites
from .sources import is_conv1d, read_source


def keep_best_blocks(scores: Tensor, sparsity: float, block: tuple[int, int]) -> Tensor:
    """A mask, shaped like ``scores``, without the blocks whose scores add up to the least."""
    rows, columns = scores.shape
    height, width = block
    padded = F.pad(scores, (0, -columns % width, 0, -rows % height))
    totals = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).sum((1, 3))
    kept = torch.ones(totals.numel(), dtype=torch.bool)
    kept[totals.flatten().argsort(stable=True)[: round(sparsity * len(kept))]] = False
    return (
        kept.view_as(totals)
        .repeat_interleave(height, 0)
        .repeat_interleave(width, 1)[:rows, :columns]
    )


def prune(
    model: nn.Module,
    sparsity: float,
    *,
    block: tuple[int, int] = (1, 4),
    include: Patterns = None,
    exclude: Patterns = None,
) -> dict[str, Tensor]:
    """Zeroes the given share of each linear layer's blocks, in place, smallest first.

    Returns the masks by layer name: bool, of the weight's shape, and True where kept.
    """
    if not 0 <= sparsity <= 1:
        raise ValueError(f"prune: sparsity is {sparsity!r}, expected a share from 0 to 1")
    block = checked_block("prune", block)
    selection = Selection(model, SparseConfig(block), include, exclude)
    masks = {}
    for site in find_sites(model):
        if not site.converted and selection.choose(site.names).config:
            weight = read_source(site.layer).weight
            mask = keep_best_blocks(weight.float().square(), sparsity, block)
            weight.masked_fill_(~mask, 0)
            masks[site.name] = mask.t() if is_conv1d(site.layer) else mask
    if not masks:
        raise ValueError("prune found no layer to prune")
    return masks
