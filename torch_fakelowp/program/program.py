"""Runs the native program of one traced call."""

from typing import Any

import torch
from torch import Tensor

from .arguments import Arguments
from .dependencies.snapshot import Snapshot
from .results import Results


class Missed(Exception):
    """A guard or an operator has failed. The call has changed nothing, and has to run as Python."""


class Program:
    """``weights`` are by id, and ``traced`` are the arguments of the traced call."""

    def __init__(
        self,
        native: Any,
        snapshot: Snapshot,
        weights: dict[int, Tensor],
        results: Results,
        draws: bool,
        traced: Arguments,
    ) -> None:
        self.snapshot = snapshot
        self._native, self._weights, self.results, self._draws = native, weights, results, draws
        self._others = traced.others  # its signature has their ids
        self._given_weights = weights.keys() & map(id, traced.tensors)

    def bind(self) -> Any:
        """It checks the weights in its first run only."""
        return self._native.bind([*self._weights.values()])

    def run(self, arguments: Arguments, bound: Any = None) -> Any:
        self.check(arguments)
        bound = self.bind() if bound is None else bound
        return self.results.build(
            arguments, *self.compute(bound, arguments.tensors, arguments.numbers)
        )

    def check(self, arguments: Arguments) -> None:
        if self._weights.keys() & map(id, arguments.tensors) != self._given_weights:
            raise Missed("an argument is one of its weights")

    def compute(
        self, bound: Any, tensors: list[Tensor], numbers: list[int]
    ) -> tuple[list[Tensor], list[int]]:
        generator = torch.get_rng_state() if self._draws else None
        call = bound.start(tensors, numbers)
        has_ended = False
        while not has_ended:  # between two slices of time, Python handles Ctrl-C
            has_ended, failure, tensors, numbers = call.advance()
        if not failure:
            return tensors, numbers
        if generator is not None:
            torch.set_rng_state(generator)
        raise Missed(failure)
