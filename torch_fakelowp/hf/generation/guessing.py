"""Guesses that a text will go on as it did when it last ended in the same way."""

from itertools import count, cycle, islice

_NGRAM_SIZES = (3, 2)
_MOST_GUESSES = 17  # with the last token, whole tiles of rows in most kernel sets
# What checking costs with AVX2, as shares of a step without. It is cheaper with VNNI.
_COST_OF_GUESSING, _COST_OF_A_GUESS = 0.3, 0.2
# How often the next token is right, by how many before it have matched. Each counts as a few tries.
_USUAL_RATES = (0, 0, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85, 0.85, 0.85, 0.95)
_USUAL_TRIES = 4
# An edit adds, drops or replaces up to so many tokens, and then a long match goes on.
_LONGEST_EDIT, _LONG_MATCH = 2, 9


class Guesser:
    """It predicts every token, which is free, and so learns how well this text can be guessed."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens[:-1]
        self._places: dict[tuple[int, ...], int] = {}  # what last followed each n-gram
        for size in _NGRAM_SIZES:
            ngrams = zip(*(self._tokens[i:] for i in range(size)), strict=False)
            self._places.update(zip(ngrams, count(size)))
        self._source = self._matched = 0
        self._edit = 0, 0  # where a long match last ended, in its source and in the text
        self._hits = [rate * _USUAL_TRIES for rate in _USUAL_RATES]
        self._tries = [_USUAL_TRIES] * len(_USUAL_RATES)
        for token in tokens[-1:]:
            self.add(token)

    def add(self, token: int) -> None:
        tokens = self._tokens
        is_hit = self._matched > 0 and tokens[self._source] == token
        if self._matched > 0:
            self._tries[self._matched] += 1
            self._hits[self._matched] += is_hit
        if not is_hit and self._matched > _LONG_MATCH:
            self._edit = self._source, len(tokens)
        self._source += 1
        self._matched = min(self._matched + 1, len(_USUAL_RATES) - 1) if is_hit else 0
        source, start = self._edit
        if not is_hit and start > 0 and len(tokens) <= start + _LONGEST_EDIT:
            skipped = tokens[source : source + _LONGEST_EDIT + 1]
            if token in skipped:
                self._source, self._matched = source + skipped.index(token) + 1, _LONG_MATCH
        tokens.append(token)
        for size in _NGRAM_SIZES:
            ending = tuple(tokens[-size:])
            if len(ending) < size:
                continue
            if self._matched == 0 and ending in self._places:
                self._source, self._matched = self._places[ending], size
            self._places[ending] = len(tokens)

    def guess(self, most: int) -> list[int]:
        """As many tokens as are expected to save more time than they take."""
        chance, gain, size = 1.0, 0.0, 0
        while self._matched > 0 and size < min(most, _MOST_GUESSES):
            matched = min(self._matched + size, len(_USUAL_RATES) - 1)
            chance *= self._hits[matched] / self._tries[matched]
            if chance <= _COST_OF_A_GUESS:
                break
            gain, size = gain + chance - _COST_OF_A_GUESS, size + 1
        if gain <= _COST_OF_GUESSING:
            return []
        return list(islice(cycle(self._tokens[self._source : self._source + size]), size))
