"""Turns transformers' logits processors into the rules of csrc/drivers/token_rules.h."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.generation import logits_process as stock

_ENDLESS = 2**62
_ALL = (0, _ENDLESS)
# Sampling applies these last, and in this order.
_FILTERS = {
    "TemperatureLogitsWarper": ("temperature", 1.0),
    "TopKLogitsWarper": ("top_k", _ENDLESS),
    "TopPLogitsWarper": ("top_p", 1.0),
    "MinPLogitsWarper": ("min_p", 0.0),
}


def _listed(tokens: Any) -> list[int]:
    return torch.as_tensor(tokens, device="cpu").flatten().tolist()


def _at(length: int) -> tuple[int, int]:
    return length, length + 1


class _Rules:
    """Each method takes a processor. ``rows`` is the size of the batch, with its beams."""

    def __init__(self, rows: int) -> None:
        self.chooser, self._rows = torch.classes.fakelowp._TokenChooser(), rows

    def _with_rows(self, entries: list[Any]) -> Iterator[tuple[Any, tuple[int, int]]]:
        share = self._rows // len(entries)
        return ((x, (i * share, (i + 1) * share)) for i, x in enumerate(entries))

    def ban(self, tokens: Any, lengths: tuple[int, int] = _ALL) -> None:
        self.chooser.ban(_listed(tokens), [], lengths, _ALL)

    def ban_words(self, given: Any) -> None:
        for *ending, token in given.sequence_bias:
            self.chooser.ban([token], ending, _ALL, _ALL)

    def ban_source_ngrams(self, given: Any) -> None:
        for ngrams, rows in self._with_rows(given.generated_ngrams):
            for ending, tokens in ngrams.items():
                self.chooser.ban(tokens, ending, _ALL, rows)

    def force(self, tokens: Any, length: int) -> None:
        self.chooser.force(_listed(tokens), _at(length))

    def penalize_repeats(self, given: Any) -> None:
        starts = given.prompt_ignore_length
        for start, rows in self._with_rows(_listed(0 if starts is None else starts)):
            self.chooser.penalize_repeats(given.penalty, start, rows)

    def penalize_source(self, given: Any) -> None:
        for tokens, rows in self._with_rows(given.encoder_input_ids.tolist()):
            self.chooser.penalize_tokens(given.penalty, tokens, rows)

    def pair_timestamps(self, given: Any) -> None:
        latest = given.max_initial_timestamp_index
        self.chooser.pair_timestamps(
            given.eos_token_id,
            given.no_timestamps_token_id,
            given.begin_index,
            _ENDLESS if latest is None else latest,
            bool(given._detect_timestamp_from_logprob),
        )


_RULES: dict[str, Callable[[_Rules, Any], None]] = {
    "RepetitionPenaltyLogitsProcessor": _Rules.penalize_repeats,
    "EncoderRepetitionPenaltyLogitsProcessor": _Rules.penalize_source,
    "NoRepeatNGramLogitsProcessor": lambda r, x: r.chooser.ban_repeated_ngrams(x.ngram_size),
    "EncoderNoRepeatNGramLogitsProcessor": _Rules.ban_source_ngrams,
    "NoBadWordsLogitsProcessor": _Rules.ban_words,
    "MinLengthLogitsProcessor": lambda r, x: r.ban(x.eos_token_id, (0, x.min_length)),
    "MinNewTokensLengthLogitsProcessor": lambda r, x: r.ban(
        x.eos_token_id, (0, x.prompt_length_to_skip + x.min_new_tokens)
    ),
    "ForcedBOSTokenLogitsProcessor": lambda r, x: r.force(x.bos_token_id, 1),
    "ForcedEOSTokenLogitsProcessor": lambda r, x: r.force(x.eos_token_id, x.max_length - 1),
    "SuppressTokensLogitsProcessor": lambda r, x: r.ban(x.suppress_tokens),
    "SuppressTokensAtBeginLogitsProcessor": lambda r, x: r.ban(
        x.begin_suppress_tokens, _at(x.begin_index)
    ),
    "WhisperTimeStampLogitsProcessor": _Rules.pair_timestamps,
    "LogitNormalization": lambda r, _: r.chooser.normalize(),
}


def _name_of(processor: Any) -> str | None:
    """None for a class that is not transformers' own."""
    name = type(processor).__name__
    return name if type(processor) is getattr(stock, name, None) else None


def _is_usual_filter(given: Any) -> bool:
    keeps_one = getattr(given, "min_tokens_to_keep", 1) == 1
    return keeps_one and getattr(given, "filter_value", -torch.inf) == -torch.inf


def vocabulary_size(model: Any) -> int:
    """That of the decoder, or 0 if its config does not say."""
    return getattr(model.config.get_text_config(decoder=True), "vocab_size", 0)


def _has_unknown_words(model: Any, given: Any) -> bool:
    """transformers' loop has the message for those."""
    words = getattr(given, "sequence_bias", ())
    return bool(words) and max(map(max, words)) >= vocabulary_size(model)


def chooser_for(model: Any, processors: list[Any], config: Any, rows: int) -> Any:
    """None if a processor has no rule."""
    rest, rules = list(processors), _Rules(rows)
    filters = dict(_FILTERS.values())
    if config.do_sample:
        if rest and _name_of(rest[-1]) == "LogitNormalization":  # which changes no probability
            rest.pop()
        for name, (option, _) in reversed(_FILTERS.items()):
            if rest and _name_of(rest[-1]) == name and _is_usual_filter(rest[-1]):
                filters[option] = getattr(rest.pop(), option)
    for processor in rest:
        add_rule = _RULES.get(_name_of(processor) or "")
        if add_rule is None or _has_unknown_words(model, processor):
            return None
        add_rule(rules, processor)
    if config.do_sample:
        rules.chooser.sample(int(torch.randint(_ENDLESS, (), device="cpu")), *filters.values())
    return rules.chooser
