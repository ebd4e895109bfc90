"""Beam search, with the scores and the stopping rule of transformers'."""

from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batch import Batch
from .stopping import Stopping

# The score of a beam that is there only to fill the batch.
_DEAD = -1e9


class _Candidate(NamedTuple):
    score: float
    parent: int  # its place in the batch
    token: int
    stops: bool


class _Search:
    """For one prompt. ``finished`` has the best sequences first, each after its score."""

    def __init__(self, config: Any, prompt_length: int) -> None:
        self.finished: list[tuple[float, list[int]]] = []
        self.is_done = False
        self._config, self._prompt_length = config, prompt_length

    def _penalized(self, score: float, length: int) -> float:
        return score / (length - self._prompt_length) ** self._config.length_penalty

    def advance(self, candidates: list[_Candidate], tokens: Tensor) -> list[_Candidate]:
        """Takes them best first, and returns those that go on."""
        config, beams, length = self._config, self._config.num_beams, tokens.shape[1] + 1
        for score, parent, token, stops in candidates[:beams]:
            if stops and not self.is_done and self._penalized(score, length) > _DEAD:
                sequence = [*tokens[parent].tolist(), token]
                self.finished.append((self._penalized(score, length), sequence))
        self.finished = sorted(self.finished, key=itemgetter(0), reverse=True)[:beams]
        lowered = (x._replace(score=x.score + _DEAD) if x.stops else x for x in candidates)
        running = sorted(lowered, key=attrgetter("score"), reverse=True)[:beams]
        is_full = len(self.finished) == beams
        if config.early_stopping == "never" and config.length_penalty > 0:
            length = config.max_length
        worst = self.finished[-1][0] if is_full else _DEAD
        can_improve = self._penalized(running[0].score, length) > worst
        has_enough = is_full and config.early_stopping is True
        self.is_done |= has_enough or not can_improve or all(x.stops for x in candidates)
        if self.is_done:  # If every token was banned, the beams end where they are.
            rest = candidates[: beams - len(self.finished)]
            self.finished += [(_DEAD, tokens[x.parent].tolist()) for x in rest]
        return running


def _in_parents_places(running: list[_Candidate], first: int) -> list[_Candidate]:
    """A beam's best child takes its place, and so has its cache without a copy."""
    heirs = {x.parent: x for x in reversed(running)}
    others = (x for x in running if heirs[x.parent] is not x)
    return [heirs.get(place) or next(others) for place in range(first, first + len(running))]


def _padded(sequences: list[list[int]], config: Any) -> Tensor:
    pad, ends = config._pad_token_tensor, config._eos_token_tensor
    fill = -1 if ends is None else int(pad or ends[0])
    length = max(map(len, sequences))
    return torch.tensor([each + [fill] * (length - len(each)) for each in sequences], device="cpu")


def search_beams(batch: Batch, chooser: Any, stopping: Stopping, config: Any) -> Tensor:
    beams, ends = config.num_beams, config._eos_token_tensor
    # Even if every beam ends in every way, enough candidates go on.
    count = beams * max(2, 1 + (0 if ends is None else len(ends)))
    searches = live = [_Search(config, batch.tokens.shape[1]) for _ in batch.rows[::beams]]
    scores = [0.0, *[_DEAD] * (beams - 1)] * len(searches)
    logits = batch.read_prompts()
    while True:
        tokens = batch.tokens
        best = chooser.continue_beams(logits, tokens, batch.rows, scores, beams, count)
        _, parents, last = best
        whole = None
        if stopping.others:
            whole = torch.cat([tokens[parents], tokens.new_tensor(last)[:, None]], 1)
        candidates = [*map(_Candidate, *best, stopping.stops(last, tokens.shape[1] + 1, whole))]
        running: list[_Candidate] = []
        for i, search in enumerate(live):
            own = search.advance(candidates[i * count : (i + 1) * count], tokens)
            running += _in_parents_places(own, i * beams) if batch.can_rearrange else own
        if all(search.is_done for search in live):
            break
        batch.branch([x.parent for x in running], [x.token for x in running])
        scores = [x.score for x in running]
        # The user's own criteria may count on the places in the batch.
        if batch.can_rearrange and not stopping.others and any(each.is_done for each in live):
            places = [i for i in range(len(running)) if not live[i // beams].is_done]
            batch.keep(places)
            scores, live = [scores[i] for i in places], [each for each in live if not each.is_done]
        logits = batch.step([])
    results = [
        each for search in searches for each in search.finished[: config.num_return_sequences]
    ]
    return _padded([sequence for _, sequence in results], config)
