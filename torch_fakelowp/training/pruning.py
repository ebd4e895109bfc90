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
from ..conversion.convert import checked_kinds
from ..conversion.copying import memory_key
from ..conversion.finding import FoundLayer, Survey
from ..conversion.kinds.experts import EXPERTS
from ..conversion.selection import Patterns, Selection
from ..display.progress import progress
from ..display.tables import printable
from ..layers.float_layers import is_transposed_linear
from ..schemes.sparse import ANY_WEIGHTS_BLOCK_SIDE, SparseConfig, checked_block
from .block_masks import keep_best_blocks, reconstruct


def _weight_of(found: FoundLayer) -> Tensor | None:
    """None for a weight that is computed on each call, since writing to that changes nothing."""
    if found.trainable:  # whose weight may be part of its host's
        return found.layer._parameters["weight"]
    weight = dict(found.layer.named_parameters(recurse=False)).get("weight")
    if weight is None or found.hidden_in is None:
        return weight
    host = found.hidden_in.module
    is_view = any(weight.untyped_storage() is own.untyped_storage() for own in host.parameters())
    return weight if is_view and not parametrize.is_parametrized(host) else None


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
        weight = found.stored_weight()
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


def _prune_layer(
    found: FoundLayer, statistics: Statistics, sparsity: float, block: tuple[int, int]
) -> Tensor:
    """Each expert is a layer to itself. It may have been given only a few rows."""
    if found.kind.name != EXPERTS:
        inputs = statistics.get(found.name)
        gram = inputs.moments if inputs else None
        return _prune_weight(found.stored_weight(), gram, sparsity, block)
    masks = []
    for expert, weight in enumerate(found.stored_weight()):
        inputs = statistics.get(f"{found.name}.{expert}")
        gram = inputs.trusted_moments() if inputs else None
        masks.append(_prune_weight(weight, gram, sparsity, block))
    return torch.stack(masks)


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


def _stages(
    model: nn.Module, layers: list[FoundLayer], batches: list[Batch]
) -> Iterable[tuple[list[FoundLayer], Statistics]]:
    if not batches:
        return (([found], {}) for found in progress(layers, "Pruning"))
    for found in layers:
        if found.hidden_in and (obstacle := found.hidden_in.obstacle()):
            raise ValueError(f"cannot calibrate {found.name!r}, so exclude it: {obstacle}")
    # The copy shares the weights, and so sees each change.
    observed = observable_copy(model, {found.kind_name for found in layers})
    return statistics_by_stage(observed, layers, batches, "Pruning", by_expert=True)


def _prune_layers(
    stages: Iterable[tuple[list[FoundLayer], Statistics]], sparsity: float, block: tuple[int, int]
) -> dict[str, Tensor]:
    masks: dict[str, Tensor] = {}
    shared: dict[object, Tensor] = {}
    for together, statistics in stages:
        for found in together:
            key = memory_key(found.stored_weight())
            if key not in shared:
                shared[key] = _prune_layer(found, statistics, sparsity, block)
            mask = shared[key].t() if is_transposed_linear(found.layer) else shared[key]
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
    kinds: Iterable[str] = ("linear", EXPERTS),
) -> dict[str, Tensor]:
    """Zeroes the share ``sparsity`` of the blocks of each linear layer and expert, in place.

    Without ``calibration`` the smallest blocks go. With it, blocks are chosen by their effect on
    the layer's output and the remaining weights are corrected, which costs far less accuracy.
    ``include``, ``exclude`` and ``kinds`` are as for `convert` with `SparseConfig`.

    Returns the masks by layer name: bool, of the weight's shape, and True where kept. That of
    a layer of experts is (experts, outputs, inputs).
    """
    if not 0 <= sparsity <= 1:
        raise ValueError(f"prune: sparsity is {sparsity!r}, expected a share from 0 to 1")
    block = checked_block("prune", block)
    config = SparseConfig(block)
    wanted = checked_kinds(kinds, config)
    survey = Survey(model, {"linear", *wanted}.intersection(config.kinds))
    layers = _prunable_layers(survey, Selection(survey, config, include, exclude, kinds=wanted))
    for found in layers:
        if not config.fits(weight := found.read().weight):
            raise ValueError(
                f"prune: block is {block}, but {found.name!r} is {tuple(weight.values.shape)}; a "
                f"side longer than the weight's may be at most {ANY_WEIGHTS_BLOCK_SIDE}"
            )
    batches = [] if calibration is None else read_batches("calibration", calibration)
    with _restored_on_failure([found.stored_weight() for found in layers] if batches else []):
        return _prune_layers(_stages(model, layers, batches), sparsity, block)


@torch.no_grad()
def apply_masks(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Zeroes the pruned weights again. Call it after each optimizer step while fine-tuning."""
    weights = {found.name: _weight_of(found) for found in Survey(model, SparseConfig.kinds).layers}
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
