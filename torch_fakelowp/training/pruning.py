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

from ..analysis.observing import Batch, first_input, observable_copy, read_batches
from ..conversion.finding import FoundLayer, find_layers
from ..conversion.selection import Patterns, Selection
from ..conversion.swapping import memory_key, progress
from ..layers.float_layers import is_transposed_linear, read_weight
from ..schemes.configs import SparseConfig, checked_block
from .block_masks import keep_best_blocks, reconstruct


def _weight_of(site: FoundLayer) -> Tensor | None:
    """None for a weight that is computed on each call, since writing to that changes nothing."""
    if site.attention is not None and parametrize.is_parametrized(site.attention):
        return None
    return dict(site.layer.named_parameters(recurse=False)).get("weight")


def _prunable_sites(model: nn.Module, selection: Selection) -> list[FoundLayer]:
    candidates = [site for site in find_layers(model) if not site.converted]
    chosen = [site for site in candidates if selection.choose(site.names).config]
    names = {site.name for site in chosen}
    spared = {_weight_of(site) for site in candidates if site.name not in names} | {None}
    sites = [site for site in chosen if _weight_of(site) not in spared]
    if not sites:
        raise ValueError("prune found no float layer to prune")
    if left := [site.name for site in chosen if _weight_of(site) in spared]:
        message = "prune left layers whose weight is computed, or shared with one that is left"
        warnings.warn(f"{message}: {', '.join(left)}", stacklevel=4)
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    if tied := [site.name for site in sites if _weight_of(site) in embeddings]:
        warnings.warn(f"pruning {tied[0]} also prunes the embedding tied to it", stacklevel=4)
    for site in sites:
        weight = read_weight(site.layer).weight
        if weight.device.type != "cpu" or not weight.isfinite().all():
            raise ValueError(f"cannot prune {site.name!r}: expected finite weights on the CPU")
    return sites


def _stage_of(site: FoundLayer) -> str:
    """The numbered module, such as "encoder.layer.3", that holds a layer; or its own name."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", site.name)
    return numbered[0] if numbered else site.name


def _input_statistics(
    probe: nn.Module, names: list[str], batches: list[Batch]
) -> dict[str, Tensor]:
    """x.T @ x for each of the named layers that runs."""
    grams: dict[str, Tensor] = {}

    def add(name: str, _layer: nn.Module, args: Any, kwargs: Any) -> None:
        x, real = first_input(args, kwargs), batch.kwargs.get("attention_mask")
        if isinstance(real, Tensor) and real.shape == x.shape[:-1] and not real.is_floating_point():
            x = x[real.bool()]  # padding says nothing about the data
        x = x.flatten(0, -2).float() if x.dim() > 1 else x[None].float()
        grams.setdefault(name, x.new_zeros(x.shape[1], x.shape[1])).addmm_(x.t(), x)

    layers = {site.name: site.layer for site in find_layers(probe)}
    hooks = [layers[n].register_forward_pre_hook(partial(add, n), with_kwargs=True) for n in names]
    for batch in batches:
        batch.run(probe)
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
    sites = _prunable_sites(model, Selection(model, SparseConfig(block), include, exclude))
    batches = [] if calibration is None else read_batches("calibration", calibration)
    probe = (
        observable_copy(model) if batches else None
    )  # it shares the weights, and so sees each change

    masks: dict[str, Tensor] = {}
    shared: dict[object, Tensor] = {}
    for stage in progress(
        [list(stage) for _, stage in groupby(sites, _stage_of)], "Pruning", "stage"
    ):
        grams = {} if probe is None else _input_statistics(probe, [s.name for s in stage], batches)
        for site in stage:
            weight = read_weight(site.layer).weight
            key = memory_key(weight)
            if key not in shared:
                shared[key] = _prune_weight(weight, grams.pop(site.name, None), sparsity, block)
            masks[site.name] = (
                shared[key].t() if is_transposed_linear(site.layer) else shared[key]
            ).contiguous()
    return masks


@torch.no_grad()
def apply_masks(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Zeroes the pruned weights again. Call it after each optimizer step while fine-tuning."""
    weights = {site.name: site.layer._parameters.get("weight") for site in find_layers(model)}
    pairs = []
    for name, mask in masks.items():
        weight = weights.get(name)
        if weight is None or weight.shape != mask.shape:
            raise ValueError(f"the model has no float layer {name!r} of shape {tuple(mask.shape)}")
        pairs.append((weight, mask))
    for weight, mask in pairs:
        weight.masked_fill_(~mask.to(weight.device), 0)
