"""Greedy search and sampling."""

from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .guessing import Guesser
from .stopping import Stopping


class _Output:
    """It has every sequence of the first batch, and pads those that have finished."""

    def __init__(self, prompts: Tensor, stopping: Stopping, pad: Any, streamer: Any) -> None:
        self.length = prompts.shape[1]
        self.unfinished = set(range(len(prompts)))
        self._pad = int(pad) if stopping.pads else 0
        self._joined, self._stopping, self._streamer = prompts, stopping, streamer
        self._columns: list[list[int]] = []  # which are not in `_joined` yet

    def sequences(self) -> Tensor:
        if self._columns:
            self._joined = torch.cat([self._joined, torch.tensor(self._columns, device="cpu").T], 1)
            self._columns = []
        return self._joined

    def add(self, rows: list[int], tokens: list[int]) -> None:
        stopping, column = self._stopping, [self._pad] * len(self._joined)
        for row, token in zip(rows, tokens, strict=True):
            if row in self.unfinished or not stopping.pads:
                column[row] = token
        self._columns.append(column)
        self.length += 1
        stops = stopping.stops(column, self.length, self.sequences() if stopping.others else None)
        self.unfinished -= {row for row, stop in enumerate(stops) if stop}
        if self._streamer is not None:
            self._streamer.put(torch.tensor(column, device="cpu"))


def extend_sequences(
    batch: Batch,
    chooser: Any,
    stopping: Stopping,
    config: Any,
    streamer: Any,
    guesser: Guesser | None,
) -> Tensor:
    output = _Output(batch.tokens, stopping, config._pad_token_tensor, streamer)
    logits = batch.read_prompts()
    last_guess = min(stopping.max_length - 1, stopping.max_positions)
    while True:
        rows, before = batch.rows, output.length
        tokens, chosen = chooser.choose(logits, batch.tokens, rows, batch.guesses)
        try:
            for start in range(0, len(chosen), len(rows)):
                if output.unfinished:
                    output.add(rows, chosen[start : start + len(rows)])
        finally:  # A streamer may raise to stop, and the cache then has what it was given.
            if output.length > before:
                is_cut = output.length < tokens.shape[1]
                batch.go_on_from(tokens[:, : output.length] if is_cut else tokens)
        if not output.unfinished:
            break
        if len(output.unfinished) < len(rows):
            if batch.can_rearrange and stopping.pads:
                batch.keep([place for place, row in enumerate(rows) if row in output.unfinished])
            else:
                batch.tokens = output.sequences()
        if guesser is not None and batch.can_guess:
            for token in chosen:
                guesser.add(token)
            logits = batch.step(guesser.guess(last_guess - output.length))
        else:
            logits = batch.step([])
    if streamer is not None:
        streamer.end()
    return output.sequences()
