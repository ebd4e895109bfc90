"""Runs a second model a few layers ahead of the first, so that neither's activations pile up."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

# Lets the two runs meet again after one has called a layer that the other skips.
LOOKAHEAD = 3


class Lockstep:
    """``run`` goes on in a thread, used as a coroutine: it moves only while the caller waits.

    Its layers hand over their outputs through `offer`, and the caller asks for them with `take`.
    """

    def __init__(self, run: Callable[[], Any]) -> None:
        self._resume, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._offered: deque[tuple[tuple[str, int], Tensor]] = deque()
        self._offers: Counter[str] = Counter()
        self._takes: Counter[str] = Counter()
        self._ended = self._released = False
        self._random_state = torch.get_rng_state()
        autocast = torch.autocast(
            "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        )

        def run_when_asked() -> Any:
            self._resume.acquire()
            try:
                with torch.no_grad(), autocast:  # both are set for each thread
                    return run()
            finally:
                self._ended = True
                self._paused.release()

        self._executor = ThreadPoolExecutor(1)
        self.result = self._executor.submit(run_when_asked)

    def offer(self, name: str, output: Tensor) -> None:
        if not self._released:
            self._offers[name] += 1
            self._offered.append(((name, self._offers[name]), output.clone()))
            self._paused.release()
            self._resume.acquire()

    def _advance(self) -> None:
        """Each run has its own copy of the random stream, so that both draw the same numbers."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_state)
            self._resume.release()
            self._paused.acquire()
            self._random_state = torch.get_rng_state()

    def take(self, name: str) -> Tensor | None:
        """The other run's output for the same call of this layer, if it makes that call."""
        self._takes[name] += 1
        wanted = (name, self._takes[name])
        while all(call != wanted for call, _ in self._offered):
            if self._ended or len(self._offered) == LOOKAHEAD:
                return None
            self._advance()
        while (entry := self._offered.popleft())[0] != wanted:
            pass
        return entry[1]

    def finish(self) -> None:
        """Lets the other run end, and waits for it."""
        self._released = True
        if not self._ended:
            self._advance()
        self._executor.shutdown()
