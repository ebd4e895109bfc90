"""Runs a model for measurement, without touching the user's own."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..conversion.finding import find_layers
from ..conversion.swapping import copy_model, open_attention, turn_off_fused_paths
from ..layers.packed_linear import PackedLinear


def _copy_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    try:
        return copy.deepcopy(value)
    except RuntimeError as error:
        name = type(value).__name__
        raise ValueError(f"cannot copy the {name} argument; make it under no_grad()") from error


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def run(self, model: nn.Module) -> Any:
        """On copies, because a model may write to its input or grow a cache."""
        args, kwargs = tree_map(_copy_argument, (self.args, dict(self.kwargs)))
        return model(*args, **kwargs)


def read_batches(name: str, items: Iterable[Any]) -> list[Batch]:
    """Each item is a tensor, a tuple of arguments or a mapping of keyword arguments."""
    if isinstance(items, (Tensor, Mapping, str)):
        raise TypeError(f"{name} is one {type(items).__name__}, expected a list of batches")
    batches = []
    for item in items:
        if isinstance(item, Mapping):
            batches.append(Batch((), item))
        elif isinstance(item, (Tensor, tuple, list)):
            batches.append(Batch((item,) if isinstance(item, Tensor) else tuple(item), {}))
        else:
            raise TypeError(
                f"{name} holds a {type(item).__name__}, expected tensors, tuples or mappings"
            )
    if not batches:
        raise ValueError(f"{name} is empty")
    return batches


def observable_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the weights, and in which every linear layer is called."""
    packed = [module.packed for module in model.modules() if isinstance(module, PackedLinear)]
    probe = copy_model(model, {id(tensor): tensor for tensor in (*model.parameters(), *packed)})
    for site in find_layers(probe):
        if site.attention is not None and not site.obstacle():
            probe = open_attention(probe, site.names)
    for module in probe.modules():
        turn_off_fused_paths(module)
    return probe.eval()


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """What a hook's layer was called with."""
    return args[0] if args else next(iter(kwargs.values()))


def float_tensors(output: Any) -> Iterator[Tensor]:
    """Those in a model's output, through tuples, lists, mappings and dataclasses."""
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield output
    elif isinstance(output, (Mapping, tuple, list)):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from float_tensors(item)
    elif is_dataclass(output):
        yield from float_tensors([getattr(output, field.name) for field in fields(output)])


@dataclass
class Distance:
    """How far some tensors are from their references, all taken together."""

    difference: float = 0
    reference: float = 0
    actual: float = 0
    product: float = 0

    def add(self, actual: Tensor, reference: Tensor) -> None:
        for a, r in zip(
            actual.flatten().split(1 << 20), reference.flatten().split(1 << 20), strict=True
        ):
            # A masked logit is -inf in both, and is no error.
            masked = r.isinf() & (a == r)
            a, r = (torch.where(masked, 0, t).double() for t in (a, r))
            self.difference += (a - r).square().sum().item()
            self.reference += r.dot(r).item()
            self.actual += a.dot(a).item()
            self.product += a.dot(r).item()

    def add_outputs(self, actual: Any, reference: Any) -> None:
        found, expected = list(float_tensors(actual)), list(float_tensors(reference))
        if not expected:
            raise ValueError("the model's output holds no floating-point tensor to compare")
        shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in (found, expected)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"the outputs have different shapes: {shapes[0]} and {shapes[1]}")
        for pair in zip(found, expected, strict=True):
            self.add(*pair)

    @property
    def relative_error(self) -> float:
        """Infinite if either side has NaN, so that such a layer ranks worst."""
        if self.difference == 0:
            return 0.0
        is_defined = math.isfinite(self.difference) and self.reference > 0
        return math.sqrt(self.difference / self.reference) if is_defined else math.inf

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.actual * self.reference)
        return self.product / norms if norms > 0 else float(self.difference == 0)
