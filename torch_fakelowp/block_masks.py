"""Chooses which blocks of one weight to zero."""

import torch
import torch.nn.functional as F
from torch import Tensor

# As a share of the mean input energy. It keeps the correction sane on little calibration data.
DAMPING = 0.01
# Blocks are chosen for this many columns at a time, from weights corrected up to there.
STRIDE = 128


def keep_best_blocks(scores: Tensor, sparsity: float, block: tuple[int, int]) -> Tensor:
    """A mask, shaped like ``scores``, without the blocks whose scores add up to the least."""
    rows, columns = scores.shape
    height, width = block
    padded = F.pad(scores, (0, -columns % width, 0, -rows % height))
    totals = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).sum((1, 3))
    kept = torch.ones(totals.numel(), dtype=torch.bool)
    kept[totals.flatten().argsort(stable=True)[: round(sparsity * len(kept))]] = False
    mask = kept.view_as(totals).repeat_interleave(height, 0).repeat_interleave(width, 1)
    return mask[:rows, :columns]


def _inverse_factor(gram: Tensor) -> Tensor:
    """The upper triangular U for which U.T @ U inverts the damped Gram matrix."""
    damped = (gram / gram.diagonal().mean()).double()
    damped.diagonal().add_(DAMPING)
    # Factoring in reverse order gives the inverse of U, and saves a second factorization.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1).float()
    return torch.linalg.solve_triangular(upper, torch.eye(len(gram)), upper=True)


def reconstruct(
    weight: Tensor, gram: Tensor, sparsity: float, block: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The pruned weight and its mask, by the method of SparseGPT (Frantar and Alistarh, 2023).

    ``gram`` is x.T @ x over the layer's inputs. Columns are settled from left to right, and what
    each loses is made up, by least squares, in those to its right.
    """
    factor = _inverse_factor(gram)
    columns = weight.t().float().clone(memory_format=torch.contiguous_format)
    kept = torch.empty_like(columns, dtype=torch.bool)
    stride = max(STRIDE // block[1], 1) * block[1]
    for start in range(0, len(columns), stride):
        here = slice(start, start + stride)
        part, local = columns[here], factor[here, here]
        costs = (part / local.diagonal()[:, None]).square()
        kept[here] = keep_best_blocks(costs.t(), sparsity, block).t()
        losses = torch.empty_like(part)
        for k in range(len(part)):
            losses[k] = part[k] * ~kept[start + k] / local[k, k]
            part[k:].addr_(local[k, k:], losses[k], alpha=-1)
        columns[here.stop :].addmm_(factor[here, here.stop :].t(), losses, alpha=-1)
    return columns.masked_fill_(~kept, 0).t(), kept.t()
