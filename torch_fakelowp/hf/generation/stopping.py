"""transformers' stopping criteria, of which the usual two need no tensors."""

import sys
from typing import Any

from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList


class Stopping:
    def __init__(self, criteria: list[Any]) -> None:
        self.ends: set[int] = set()
        self.max_length = self.max_positions = sys.maxsize
        self.others = StoppingCriteriaList()
        # Without such a criterion, a finished sequence goes on as long as any other does.
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)
        for each in criteria:
            if type(each) is EosTokenCriteria:
                self.ends.update(each.eos_token_id.flatten().tolist())
                continue
            if type(each) is MaxLengthCriteria:
                self.max_length = min(self.max_length, each.max_length)
                self.max_positions = each.max_position_embeddings or self.max_positions
                if each.max_length <= self.max_positions:  # or else it has a warning to give
                    continue
            self.others.append(each)

    def stops(self, last: list[int], length: int, sequences: Tensor | None) -> list[bool]:
        """``sequences`` end with the tokens in ``last``. Only ``others`` need them."""
        stops = [length >= self.max_length or token in self.ends for token in last]
        if sequences is None:
            return stops
        return [a or b for a, b in zip(stops, self.others(sequences, None).tolist(), strict=True)]
