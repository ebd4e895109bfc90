"""Zeroes blocks of a float model's weights."""

import re
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..analysis.batches import Batch, read_batches
from ..analysis.observing import first_input, observable_copy
from ..conversion.copying import memory_key
from ..conversion.finding import FoundLayer, Survey
from ..conversion.selection import Patterns, Selection
from ..display.progress import progress
from ..schemes.sparse import SparseConfig, checked_block
from .block_masks import keep_best_blocks, reconstruct


def _weight_of(found: FoundLayer) -> Tensor | None:
    """None for a weight that is computed on each call, since writing to that changes nothing."""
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
        warnings.warn(f"{message}: {', '.join(left)}", stacklevel=4)
    embeddings = {module.weight for module in survey.modules if isinstance(module, nn.Embedding)}
    if tied := [found.name for found in layers if _weight_of(found) in embeddings]:
        warnings.warn(f"pruning {tied[0]} also prunes the embedding tied to it", stacklevel=4)
    for found in layers:
        weight = found.read().weight.values
        if weight.device.type != "cpu" or not weight.isfinite().all():
            raise ValueError(f"cannot prune {found.name!r}: expected finite weights on the CPU")
    return layers


def _stage_of(found: FoundLayer) -> str:
    """The numbered module, such as "encoder.layer.3", that holds a layer; or its own name."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", found.name)
    return numbered[0] if numbered else found.name


def _input_statistics(
    observed: nn.Module, names: list[str], batches: list[Batch]
) -> dict[str, Tensor]:
    """x.T @ x for each of the named layers that runs."""
    grams: dict[str, Tensor] = {}

    def add(found: FoundLayer, _layer: nn.Module, args: Any, kwargs: Any) -> None:
        x, real = first_input(args, kwargs), batch.kwargs.get("attention_mask")
        if isinstance(real, Tensor) and real.shape == x.shape[:-1] and not real.is_floating_point():
            x = x[real.bool()]  # padding says nothing about the data
        x = found.kind.input_rows(found.layer, x).float()
        grams.setdefault(found.name, x.new_zeros(x.shape[1], x.shape[1])).addmm_(x.t(), x)

    layers = {found.name: found for found in Survey(observed).layers}
    hooks = [
        layers[name].layer.register_forward_pre_hook(partial(add, layers[name]), with_kwargs=True)
        for name in names
    ]
    for batch in batches:
        batch.run(observed)
    for hook in hooks:
        hook.remove()
    for name, gram in grams.items():
        if not gram.isfinite().all():
            raise ValueError(f"calibration gives layer {name!r} inputs that are not finite")
    return {name: gram for name, gram in grams.items() if gram.any()}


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
    survey = Survey(model)
    layers = _prunable_layers(survey, Selection(survey, SparseConfig(block), include, exclude))
    batches = [] if calibration is None else read_batches("calibration", calibration)
    observed = (
        observable_copy(model) if batches else None
    )  # it shares the weights, and so sees each change

    masks: dict[str, Tensor] = {}
    shared: dict[object, Tensor] = {}
    for stage in progress(
        [list(stage) for _, stage in groupby(layers, _stage_of)], "Pruning", "stage"
    ):
        grams = (
            {}
            if observed is None
            else _input_statistics(observed, [s.name for s in stage], batches)
        )
        for found in stage:
            weight = found.read().weight.values
            key = memory_key(weight)
            if key not in shared:
                shared[key] = _prune_weight(weight, grams.pop(found.name, None), sparsity, block)
            mask = shared[key].t() if found.read().transposed else shared[key]
            masks[found.name] = mask.contiguous().view_as(found.layer.get_parameter("weight"))
    return masks


@torch.no_grad()
def apply_masks(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Zeroes the pruned weights again. Call it after each optimizer step while fine-tuning."""
    weights = {found.name: found.layer._parameters.get("weight") for found in Survey(model).layers}
    pairs = []
    for name, mask in masks.items():
        weight = weights.get(name)
        if weight is None or weight.shape != mask.shape:
            raise ValueError(f"the model has no float layer {name!r} of shape {tuple(mask.shape)}")
        pairs.append((weight, mask))
    for weight, mask in pairs:
        weight.masked_fill_(~mask.to(weight.device), 0)
