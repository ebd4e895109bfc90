"""Zeroes blocks of a float model's weights."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..conversion.calibration.batches import Batch, read_batches
from ..conversion.calibration.observing import observable_copy
from ..conversion.calibration.statistics import Statistics, statistics_by_stage
from ..conversion.copying import memory_key
from ..conversion.finding import FoundLayer, Survey
from ..conversion.selection import Patterns, Selection
from ..display.progress import progress
from ..display.tables import printable
from ..schemes.sparse import ANY_WEIGHTS_BLOCK_SIDE, SparseConfig, checked_block
from .block_masks import keep_best_blocks, reconstruct


def _weight_of(found: FoundLayer) -> Tensor | None:
    """None for a weight that is computed on each call, since writing to that changes nothing."""
    if found.trainable:  # whose weight may be part of its host's
        return found.layer._parameters["weight"]
    if found.hidden_in and parametrize.is_parametrized(found.hidden_in.module):
        return None
    return dict(found.layer.named_parameters(recurse=False)).get("weight")


def _prunable_layers(survey: Survey, selection: Selection) -> list[FoundLayer]:
    candidates = [found for found in survey.layers if not found.packed]
    chosen = [found for found in candidates if selection.choose(found).config]
    names = {found.name for found in chosen}
    spared = {_weight_of(found) for found in candidates if found.name not in names} | {None}
    layers = [found for found in chosen if _weight_of(found) not in spared]
    if not layers:
        raise ValueError("prune found no float layer to prune")
    if left := [found.name for found in chosen if _weight_of(found) in spared]:
        message = "prune left layers whose weight is computed, or shared with one that is left"
        warnings.warn(f"{message}: {printable(', '.join(left))}", stacklevel=4)
    embeddings = {module.weight for module in survey.modules if isinstance(module, nn.Embedding)}
    if tied := [found.name for found in layers if _weight_of(found) in embeddings]:
        warnings.warn(
            f"pruning {printable(tied[0])} also prunes the embedding tied to it", stacklevel=4
        )
    for found in layers:
        weight = found.read().weight.values
        if weight.device.type != "cpu" or not weight.isfinite().all():
            raise ValueError(f"cannot prune {found.name!r}: expected finite weights on the CPU")
    return layers


def _prune_weight(
    weight: Tensor, gram: Tensor | None, sparsity: float, block: tuple[int, int]
) -> Tensor:
    if gram is None:
        mask = keep_best_blocks(weight.float().square(), sparsity, block)
        weight.masked_fill_(~mask, 0)
    else:
        corrected, mask = reconstruct(weight, gram, sparsity, block)
        weight.copy_(corrected)
    return mask


@contextmanager
def _restored_on_failure(weights: list[Tensor]) -> Iterator[None]:
    """Calibration runs the user's model between changes, and that can fail at any point."""
    originals = [weight.clone() for weight in weights]
    try:
        yield
    except BaseException:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
        raise


def _prune_layers(
    model: nn.Module,
    layers: list[FoundLayer],
    batches: list[Batch],
    sparsity: float,
    block: tuple[int, int],
) -> dict[str, Tensor]:
    stages: Iterable[tuple[list[FoundLayer], Statistics]]
    if batches:  # the copy shares the weights, and so sees each change
        stages = statistics_by_stage(observable_copy(model), layers, batches, "Pruning")
    else:
        stages = (([found], {}) for found in progress(layers, "Pruning"))
    masks: dict[str, Tensor] = {}
    shared: dict[object, Tensor] = {}
    for together, statistics in stages:
        for found in together:
            weight = found.read().weight.values
            key = memory_key(weight)
            if key not in shared:
                inputs = statistics.get(found.name)
                shared[key] = _prune_weight(
                    weight, inputs.moments if inputs else None, sparsity, block
                )
            mask = shared[key].t() if found.read().transposed else shared[key]
            masks[found.name] = mask.contiguous()
    return masks


@torch.no_grad()
def prune(
    model: nn.Module,
    sparsity: float,
    *,
    block: tuple[int, int] = (1, 4),
    calibration: Iterable[Any] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> dict[str, Tensor]:
    """Zeroes the share ``sparsity`` of each linear layer's blocks, in place.

    Without ``calibration`` the smallest blocks go. With it, blocks are chosen by their effect on
    the layer's output and the remaining weights are corrected, which costs far less accuracy.
    ``include`` and ``exclude`` are as for `convert`.

    Returns the masks by layer name: bool, of the weight's shape, and True where kept.
    """
    if not 0 <= sparsity <= 1:
        raise ValueError(f"prune: sparsity is {sparsity!r}, expected a share from 0 to 1")
    block = checked_block("prune", block)
    survey, config = Survey(model), SparseConfig(block)
    layers = _prunable_layers(survey, Selection(survey, config, include, exclude))
    for found in layers:
        if not config.fits(weight := found.read().weight):
            raise ValueError(
                f"prune: block is {block}, but {found.name!r} is {tuple(weight.values.shape)}; a "
                f"side longer than the weight's may be at most {ANY_WEIGHTS_BLOCK_SIDE}"
            )
    batches = [] if calibration is None else read_batches("calibration", calibration)
    with _restored_on_failure([found.read().weight.values for found in layers] if batches else []):
        return _prune_layers(model, layers, batches, sparsity, block)


@torch.no_grad()
def apply_masks(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Zeroes the pruned weights again. Call it after each optimizer step while fine-tuning."""
    weights = {found.name: _weight_of(found) for found in Survey(model).layers}
    pairs = []
    for name, mask in masks.items():
        weight = weights.get(name)
        if weight is None or weight.shape != mask.shape:
            raise ValueError(f"the model has no float layer {name!r} of shape {tuple(mask.shape)}")
        if mask.dtype != torch.bool:
            raise TypeError(f"the mask of {name!r} is {mask.dtype}, expected torch.bool")
        pairs.append((weight, mask))
    for weight, mask in pairs:
        weight.masked_fill_(~mask.to(weight.device), 0)
