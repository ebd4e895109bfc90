"""Decides, from the user's patterns, which layers to touch."""

import difflib
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from ..schemes import Config
from .finding import FoundLayer, Survey
from .kinds.adapters import adapters_in
from .kinds.experts import EXPERTS, routers_in

Patterns = Iterable[str] | None

EXCLUDED = "excluded"
NOT_INCLUDED = "not included"
OVERRIDDEN = "overridden with None"
HEAD = "the output head; name it in include or overrides to convert it"
SMALL_TABLE = "a small table, so int8 would save little"
OTHER_KIND = "not among the kinds that were asked for"
ROUTER = "a router of experts; name it in include or overrides to convert it"
ADAPTER = "part of an adapter, which stays trainable; name it in include or overrides to convert it"


@dataclass(frozen=True)
class Choice:
    """The config for a layer, or the reason to leave it."""

    config: Config | None
    reason: str | None = None


class _NameIndex:
    """Finds the names that a pattern selects without trying them all.

    One pattern for each layer would otherwise take time in the square of the depth.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._by_part: dict[str, list[str]] = {}
        for name in names:
            for part in set(name.split(".")):
                self._by_part.setdefault(part, []).append(name)

    def _candidates(self, pattern: str) -> list[str]:
        """A name can match only if it has each of the pattern's parts that is free of wildcards."""
        head, bracket, _ = pattern.partition("[")  # a dot after it may be one of a set
        parts = (head + bracket).split(".")
        literal = [part for part in parts if not set(part) & set("*?[")]
        return min((self._by_part.get(part, []) for part in literal), key=len, default=self._names)

    def selected_by(self, argument: str, pattern: str) -> list[str]:
        """The names that match, or whose parent does."""
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} holds {pattern!r}, expected name patterns")
        selected = [name for name in self._candidates(pattern) if _selects(pattern, name)]
        if not selected:
            close = difflib.get_close_matches(pattern, self._names, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{argument} pattern {pattern!r} matches no module{hint}")
        return selected

    def last_matches(self, argument: str, patterns: list[str]) -> dict[str, int]:
        """For each selected name, the position of the last pattern that selects it."""
        return {
            name: position
            for position, pattern in enumerate(patterns)
            for name in self.selected_by(argument, pattern)
        }


def _selects(pattern: str, name: str) -> bool:
    parts = name.split(".")
    return any(fnmatchcase(".".join(parts[:end]), pattern) for end in range(1, len(parts) + 1))


def _listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def vocabulary_ends(survey: Survey, getter: str) -> list[nn.Module]:
    """What each module's ``get_input_embeddings`` or ``get_output_embeddings`` gives."""
    ends = []
    for module in survey.modules:
        with suppress(AttributeError, NotImplementedError):  # most have none, and some say so
            ends.append(getattr(module, getter)())
    return [end for end in ends if isinstance(end, nn.Module)]


class Selection:
    """``exclude`` beats the others, and the last matching override beats ``include``."""

    def __init__(
        self,
        survey: Survey,
        config: Config,
        include: Patterns = None,
        exclude: Patterns = None,
        overrides: Mapping[str, Config | None] | None = None,
        kinds: Container[str] = ("linear",),
    ) -> None:
        survey.check_is_whole()
        index = _NameIndex([name for names in survey.modules.values() for name in names])
        includes, overrides = _listed(include), overrides or {}
        self.config, self._kinds = config, kinds
        self._included = None if include is None else index.last_matches("include", includes)
        self._excluded = index.last_matches("exclude", _listed(exclude))
        self._overridden = index.last_matches("overrides", list(overrides))
        self._overrides = list(overrides.values())
        self._spelled_out = {*includes, *overrides}
        heads = vocabulary_ends(survey, "get_output_embeddings")
        # With all inside them, since an adapter wraps the head that it adapts.
        self._heads = {inner for head in heads for inner in head.modules()}
        adapters = (adapter for module in survey.modules for adapter in adapters_in(module))
        self._adapters = {inner for adapter in adapters for inner in adapter.modules()}
        routers = (r for module in survey.modules for r in routers_in(module) if EXPERTS in kinds)
        self._routers = {inner for router in routers for inner in router.modules()}

    def is_left_out(self, name: str) -> bool:
        """Whether the user's own patterns leave the module of this name as it is."""
        if name in self._overridden and name not in self._excluded:
            return self._overrides[self._overridden[name]] is None
        return name in self._excluded or (self._included is not None and name not in self._included)

    def choose_for(self, module: nn.Module, names: list[str]) -> Choice:
        """What the patterns say about any module."""
        if any(name in self._excluded for name in names):
            return Choice(None, EXCLUDED)
        overriding = [self._overridden[name] for name in names if name in self._overridden]
        config = self._overrides[max(overriding)] if overriding else self.config
        if config is None:
            return Choice(None, OVERRIDDEN)
        included = self._included is None or any(name in self._included for name in names)
        if not included and not overriding:
            return Choice(None, NOT_INCLUDED)
        if module in self._adapters and self._spelled_out.isdisjoint(names):
            return Choice(None, ADAPTER)
        return Choice(config)

    def override_rank(self, found: FoundLayer) -> int:
        """The position of the last override that matches the layer, or else -1."""
        return max(self._overridden.get(name, -1) for name in found.names)

    def asks_for(self, found: FoundLayer) -> bool:
        """Whether the user has named the layer, or its kind beyond the usual one."""
        is_named = not self._spelled_out.isdisjoint(found.names)
        return is_named or (found.kind_name != "linear" and found.kind_name in self._kinds)

    def is_head(self, found: FoundLayer) -> bool:
        return found.layer in self._heads

    def choose(self, found: FoundLayer) -> Choice:
        choice = self.choose_for(
            found.hidden_in.module if found.hidden_in else found.layer, found.names
        )
        config, kind = choice.config, found.kind_name
        if config is None:
            return choice
        if self.is_head(found) and "embedding" in self._kinds and "embedding" in config.kinds:
            return choice
        if kind not in self._kinds:
            return Choice(None, OTHER_KIND)
        if kind not in config.kinds:
            return Choice(None, unserved(config, kind))
        is_named = not self._spelled_out.isdisjoint(found.names)
        if self.is_head(found) and not config.converts_heads and not is_named:
            return Choice(None, HEAD)
        if found.layer in self._routers and not is_named:
            return Choice(None, ROUTER)
        return choice


def unserved(config: Config, kind: str) -> str:
    return f"{type(config).__name__} cannot serve the kind {kind!r}"
