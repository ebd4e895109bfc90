"""Copies a model so that nothing in the copy goes on using the original."""

import copy
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .finding import Survey
from .references import cell_contents, hooks_of, reachable


def memory_key(tensor: Tensor) -> object:
    """Equal for tensors that are the same values in the same memory."""
    if tensor.is_meta or tensor.layout != torch.strided or tensor.numel() == 0:
        return id(tensor)
    return (
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )


class _Closures:
    """``deepcopy`` shares functions, so ``lambda x: self.fc(x)`` would call the original's layer.

    This makes new functions for those that capture part of the model.
    """

    def __init__(self, survey: Survey, memo: dict[int, Any]) -> None:
        self._modules, self._memo = survey.modules, memo
        self._parameters = {
            id(p) for module in survey.modules for p in module._parameters.values()
        } - {id(None)}
        self._cells: dict[int, tuple[CellType, Any]] = {}
        self._made: list[FunctionType] = []

    def _is_part(self, value: Any) -> bool:
        return id(value) in self._parameters or (
            isinstance(value, nn.Module) and value in self._modules
        )

    def _leads_to_model(self, value: Any) -> bool:
        return any(map(self._is_part, reachable(value, self._modules, set())))

    def _is_part_or_method(self, value: Any) -> bool:
        return self._is_part(value.__self__ if isinstance(value, MethodType) else value)

    def prepare(self, function: FunctionType, is_hook: bool) -> None:
        """A hook often collects results in a list of the user's, which has to stay shared."""
        if id(function) in self._memo or not self._leads_to_model(function):
            return
        must_copy = self._is_part_or_method if is_hook else self._leads_to_model
        cells = [
            self._cells.setdefault(id(cell), (CellType(), cell_contents(cell)))[0]
            if must_copy(cell_contents(cell))
            else cell
            for cell in function.__closure__ or ()
        ]
        made = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        made.__kwdefaults__ = function.__kwdefaults__
        self._memo[id(function)] = update_wrapper(made, function)
        self._made.append(made)

    def fill(self) -> None:
        """Once the model has been copied, so that the memo has its parts."""

        def copied(value: Any) -> Any:
            return copy.deepcopy(value, self._memo) if self._is_part_or_method(value) else value

        for cell, contents in self._cells.values():
            cell.cell_contents = copy.deepcopy(contents, self._memo)
        for made in self._made:
            made.__defaults__ = tuple(map(copied, made.__defaults__ or ())) or None
            made.__kwdefaults__ = {
                k: copied(v) for k, v in (made.__kwdefaults__ or {}).items()
            } or None
            del made.__wrapped__  # type: ignore[attr-defined]


def _check_nothing_leads_back(original: Survey, copied: nn.Module) -> None:
    for name, held in Survey(copied).held:
        if isinstance(held, nn.Module) and held in original.modules:
            raise ValueError(
                f"cannot copy the model: its attribute {name!r} would go on calling the original's "
                "layers, through a global variable, a cache or a weak reference. Make it a method, "
                "or convert in place"
            )


def copy_model(survey: Survey, stand_ins: dict[int, Any]) -> nn.Module:
    """A deep copy, in which the tensor with each given ``id`` is replaced instead of copied."""
    memo = dict(stand_ins)
    closures = _Closures(survey, memo)
    for _, held in survey.held:
        if isinstance(held, FunctionType):
            closures.prepare(held, is_hook=False)
        # weight_norm and pruning leave such a tensor behind, and deepcopy refuses it.
        elif isinstance(held, Tensor) and not held.is_leaf:
            memo.setdefault(id(held), held.detach().clone())
    for hook in hooks_of(survey.modules):
        if isinstance(hook, FunctionType):
            closures.prepare(hook, is_hook=True)
    copied = copy.deepcopy(survey.model, memo)
    closures.fill()
    if any(isinstance(held, nn.Module) for _, held in survey.held):
        _check_nothing_leads_back(survey, copied)
    return copied
