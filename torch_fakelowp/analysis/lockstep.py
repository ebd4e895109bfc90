"""Runs a second model in step with the first, so that neither's activations pile up."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

# What identifies one call of a layer. Equal calls in the two runs are about the same tokens.
Call = Hashable


class _Stopped(BaseException):
    """Unwinds a run. A model's own ``except Exception`` must not catch it."""


class _Run(threading.Thread):
    """A call in another thread, under this thread's autocast setting."""

    def __init__(self, work: Callable[[], Any], at_end: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._work, self._at_end = work, at_end
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        self.result: Any = None
        self.error: BaseException | None = None
        self.has_ended = False

    def run(self) -> None:
        try:
            with torch.no_grad(), torch.autocast("cpu", *self._autocast):
                self.result = self._work()
        except BaseException as error:
            self.error = error
        finally:
            self.has_ended = True
            self._at_end()

    def outcome(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class Lockstep:
    """Two runs in two threads. The follower is a coroutine: it moves only while the leader waits.

    The follower's layers hand over their outputs through `offer`, and the leader's ask for them
    with `take`. As long as both make the same calls, the nth is matched with the nth. At the first
    that differs, ``list_calls`` is asked for all the calls of both, and those are aligned.

    The caller's thread only waits, so Ctrl-C never lands in the middle of either run's bookkeeping.
    """

    def __init__(
        self,
        lead: Callable[[], Any],
        follow: Callable[[], Any],
        list_calls: Callable[[], tuple[Sequence[Call], Sequence[Call]]],
    ) -> None:
        # Queues, because Ctrl-C cannot leave one half changed, as it can a semaphore.
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._paused: SimpleQueue[None] = SimpleQueue()
        self._finished: SimpleQueue[None] = SimpleQueue()
        self._list_calls = list_calls
        self._partners: dict[int, int] | None = None
        self._offered: tuple[Call, Tensor] | None = None
        self._offers = self._takes = 0
        self._interrupted = False
        self._leader = _Run(partial(self._lead, lead), partial(self._finished.put, None))
        self._follower = _Run(partial(self._follow, follow), partial(self._paused.put, None))

    def run(self) -> tuple[Any, Any]:
        """The leader's result and the follower's."""
        try:
            self._leader.start()
            self._finished.get()
        finally:
            self._interrupted = True
            if self._leader.is_alive():
                self._leader.join()
        return self._leader.outcome(), self._follower.outcome()

    def _lead(self, lead: Callable[[], Any]) -> Any:
        self._follower.start()
        try:
            result = lead()
            self._advance_to(math.inf)
            return result
        finally:
            self._go_on.put(False)
            self._follower.join()

    def _follow(self, follow: Callable[[], Any]) -> Any:
        try:
            self._wait()
            return follow()
        finally:
            self._offered = None

    def _wait(self) -> None:
        if not self._go_on.get():
            self._go_on.put(False)  # for a model that goes on regardless
            raise _Stopped

    def offer(self, call: Call, output: Tensor) -> None:
        """The output is valid until this returns, so it needs no copy."""
        self._offered = call, output
        self._offers += 1
        self._paused.put(None)
        self._wait()

    def _stop_if_interrupted(self) -> None:
        if self._interrupted:
            raise _Stopped

    def _advance_to(self, position: float) -> None:
        while not self._follower.has_ended and self._offers <= position:
            self._stop_if_interrupted()
            self._go_on.put(True)
            self._paused.get()

    def _align(self) -> dict[int, int]:
        ours, theirs = self._list_calls()
        matches = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        return {match.a + i: match.b + i for match in matches for i in range(match.size)}

    def _output_at(self, position: int | None, call: Call) -> Tensor | None:
        if position is None:
            return None
        self._advance_to(position)
        if self._offered is None or (self._offers - 1, self._offered[0]) != (position, call):
            return None
        return self._offered[1]

    def take(self, call: Call) -> Tensor | None:
        """The other run's output for the same call, if it makes that call."""
        self._stop_if_interrupted()
        position = self._takes
        self._takes += 1
        if self._partners is None:
            if (output := self._output_at(position, call)) is not None or self._follower.error:
                return output
            self._partners = self._align()
        return self._output_at(self._partners.get(position), call)
