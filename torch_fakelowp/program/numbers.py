"""Sizes that are known only when a program runs, and the guards that a trace puts on them.

A number is a polynomial in atoms, such as ``size(x, 1)`` or ``a // b``. That form is unique, so
``(past + new) - past`` is ``new``, and a view's ``-1`` can be divided out.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Union

Scalar = Union[int, float, "Number"]
Dim = Union[int, "Number"]


class Atom(NamedTuple):
    """``name`` is that of a builtin in csrc/ops/program/instructions.cpp, or ``"value"``."""

    name: str
    operands: tuple[Any, ...]
    example: Any


Terms = Mapping[tuple[Atom, ...], int]


class Number:
    """``example`` is its value in the traced call. A float is always a single atom."""

    __slots__ = ("_hash", "example", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))
        products = (n * math.prod(a.example for a in atoms) for atoms, n in terms.items())
        self.example = reduce(add, products)  # `sum` would turn -0.0 into 0.0

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Whether the two are the same in every call."""
        return isinstance(other, Number) and self.terms == other.terms

    def __add__(self, other: Scalar) -> Any:
        if _has_float(self, other):
            return atom("add", self, other, example=self.example + example_of(other))
        terms = Counter(self.terms)
        terms.update(_terms_of(other))
        return _polynomial(terms)

    def __mul__(self, other: Scalar) -> Any:
        if _has_float(self, other):
            return atom("mul", self, other, example=self.example * example_of(other))
        terms = Counter[tuple[Atom, ...]]()
        for left, m in self.terms.items():
            for right, n in _terms_of(other).items():
                terms[tuple(sorted(left + right, key=hash))] += m * n
        return _polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Scalar) -> Any:
        return self + -other

    def __rsub__(self, other: Scalar) -> Any:
        return -self + other

    def leaves(self) -> Iterator[Any]:
        """The graph's values from which it is computed."""
        for operand in (x for atoms in self.terms for each in atoms for x in each.operands):
            if isinstance(operand, Number):
                yield from operand.leaves()
            elif not isinstance(operand, (int, float)):
                yield operand


def atom(name: str, *operands: Any, example: Any) -> Number:
    return Number({(Atom(name, operands, example),): 1})


def example_of(x: Any) -> Any:
    return x.example if isinstance(x, Number) else x


def _has_float(*numbers: Scalar) -> bool:
    return any(isinstance(example_of(x), float) for x in numbers)


def _terms_of(x: Any) -> Terms:
    return x.terms if isinstance(x, Number) else {(): x}


def _polynomial(terms: Terms) -> Dim:
    terms = {atoms: n for atoms, n in terms.items() if n != 0}
    return Number(terms) if terms.keys() - {()} else terms.get((), 0)


def _exact_quotient(a: Scalar, b: Scalar) -> Dim | None:
    if len(_terms_of(b)) > 1:
        return 1 if a == b else None
    ((divisor, m),) = _terms_of(b).items()
    terms = {}
    for atoms, n in _terms_of(a).items():
        if n % m != 0 or Counter(divisor) - Counter(atoms):
            return None
        terms[tuple((Counter(atoms) - Counter(divisor)).elements())] = n // m
    return _polynomial(terms)


def floordiv(a: Any, b: Any) -> Any:
    """Of integers."""
    example = example_of(a) // example_of(b)
    if not isinstance(a, Number) and not isinstance(b, Number):
        return example
    exact = _exact_quotient(a, b)
    return atom("floordiv", a, b, example=example) if exact is None else exact


def truediv(a: Any, b: Any) -> Number:
    return atom("truediv", a, b, example=example_of(a) / example_of(b))


def floor(a: Any) -> Any:
    return atom("floor", a, example=math.floor(a.example)) if _has_float(a) else a


def maximum(a: Any, b: Any) -> Any:
    if isinstance(a - b, Number):
        return atom("max", a, b, example=max(example_of(a), example_of(b)))
    return a if a - b >= 0 else b


class Guards:
    """Answers a question as in the traced call, and notes that the answer must hold."""

    def __init__(self) -> None:
        self.expected: dict[Number, int | float] = {}

    def value_of(self, x: Any) -> Any:
        return self.expected.setdefault(x, x.example) if isinstance(x, Number) else x

    def _compare(self, name: str, a: Any, b: Any, answer: bool) -> bool:
        if isinstance(a, Number) or isinstance(b, Number):
            a, b = (a, b) if _has_float(a, b) else (a - b, 0)
        if isinstance(a, Number) or isinstance(b, Number):
            self.value_of(atom(name, a, b, example=int(answer)))
        return answer

    def is_equal(self, a: Any, b: Any) -> bool:
        return self._compare("eq", a, b, example_of(a) == example_of(b))

    def is_less(self, a: Any, b: Any) -> bool:
        return self._compare("lt", a, b, example_of(a) < example_of(b))

    def is_at_most(self, a: Any, b: Any) -> bool:
        if _has_float(a, b):  # of which one may be NaN
            return self.is_less(a, b) or self.is_equal(a, b)
        return not self.is_less(b, a)
