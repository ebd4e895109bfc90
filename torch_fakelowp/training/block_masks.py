"""Chooses which blocks of one weight to zero."""

import torch
from torch import Tensor

from ..schemes.sparse_blocks import as_blocks, spread

# Shares of an input's energy. They keep the correction sane on little calibration data.
DAMPING = 0.05
QUIET_INPUT = 0.01
STEPS = 20
RAMP_STEPS = 14


def keep_best_blocks(scores: Tensor, sparsity: float, block: tuple[int, int]) -> Tensor:
    """A mask, shaped like ``scores``, without the blocks whose scores add up to the least."""
    blocks = as_blocks(scores, block)
    totals = blocks.sum((1, 3))
    kept = torch.ones(totals.numel(), dtype=torch.bool)
    kept[totals.flatten().argsort(stable=True)[: round(sparsity * len(kept))]] = False
    return spread(kept.view_as(totals), blocks, scores.shape).contiguous()


def reconstruct(
    weight: Tensor, gram: Tensor, sparsity: float, block: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The pruned weight whose outputs stay closest to the dense one's, and its mask.

    ``gram`` is x.T @ x over the layer's inputs. This is SparseGPT's problem (Frantar and Alistarh,
    2023), solved by ADMM: a least-squares fit and its pruned copy are pulled together
    while the sparsity rises.
    """
    # In units of each input's size, a weight's magnitude is its effect on the output.
    energies = gram.diagonal()
    sizes = (energies + QUIET_INPUT * energies[energies > 0].median()).sqrt()
    identity = torch.eye(len(gram))
    gram = gram / sizes / sizes[:, None] + DAMPING * identity
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram + identity))

    fit = weight.float() * sizes
    target, gap = fit @ gram, torch.zeros_like(fit)
    for step in range(1, STEPS + 1):
        if step <= RAMP_STEPS:
            share = sparsity * (1 - (1 - step / RAMP_STEPS) ** 2)
            mask = keep_best_blocks((fit + gap).square(), share, block)
        pruned = (fit + gap) * mask
        gap += fit - pruned
        fit = (target + pruned - gap) @ inverse
    return ((fit + gap) / sizes).masked_fill(~mask, 0), mask
