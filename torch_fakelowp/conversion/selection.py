"""Decides, from the user's patterns, which layers to touch."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from ..schemes.configs import Config
from .finding import module_names

Patterns = Iterable[str] | None

EXCLUDED = "excluded"
NOT_INCLUDED = "not included"
OVERRIDDEN = "overridden with None"
HEAD = "the output head; name it in include or overrides to convert it"


@dataclass(frozen=True)
class Choice:
    """The config for a layer, or the reason to leave it."""

    config: Config | None
    reason: str | None = None


def _selects(pattern: str, names: Sequence[str]) -> bool:
    """Whether the pattern matches one of the names, or a parent of one."""
    for name in names:
        parts = name.split(".")
        if any(fnmatchcase(".".join(parts[:end]), pattern) for end in range(1, len(parts) + 1)):
            return True
    return False


def _checked_patterns(argument: str, patterns: Patterns, names: Sequence[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} holds {pattern!r}, expected name patterns")
        if not _selects(pattern, names):
            close = difflib.get_close_matches(pattern, names, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{argument} pattern {pattern!r} matches no module{hint}")
    return listed


def _head_names(model: nn.Module) -> set[str]:
    owners = (module for module in model.modules() if hasattr(module, "get_output_embeddings"))
    heads = [owner.get_output_embeddings() for owner in owners]  # type: ignore[operator]
    return {name for name, module in model.named_modules() if any(module is head for head in heads)}


class Selection:
    """``exclude`` beats the others, and the last matching override beats ``include``."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        include: Patterns = None,
        exclude: Patterns = None,
        overrides: Mapping[str, Config | None] | None = None,
    ) -> None:
        every_name = module_names(model)
        self._config = config
        self._include = (
            None if include is None else _checked_patterns("include", include, every_name)
        )
        self._exclude = _checked_patterns("exclude", exclude, every_name)
        self._overrides = dict(overrides or {})
        _checked_patterns("overrides", self._overrides, every_name)
        self._heads = _head_names(model)

    def choose(self, names: Sequence[str]) -> Choice:
        """For the layer that has these names."""
        if any(_selects(pattern, names) for pattern in self._exclude):
            return Choice(None, EXCLUDED)
        overriding = [pattern for pattern in self._overrides if _selects(pattern, names)]
        config = self._overrides[overriding[-1]] if overriding else self._config
        if config is None:
            return Choice(None, OVERRIDDEN)
        included = self._include is None or any(_selects(p, names) for p in self._include)
        if not included and not overriding:
            return Choice(None, NOT_INCLUDED)
        spelled_out = any(name in (self._include or ()) or name in overriding for name in names)
        if self._heads.intersection(names) and not config.converts_heads and not spelled_out:
            return Choice(None, HEAD)
        return Choice(config)
