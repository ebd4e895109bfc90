"""The elementary functions. All but the roots and exp are short series in float64, rounded once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .common import Floats, as_float32, fused_multiply_add, polynomial, quiet

Doubles = NDArray[np.float64]

_LN2, _LOG2_OF_E, _LOG10_OF_E = 0.6931471805599453, 1.4426950408889634, 0.4342944819032518
# Coefficients start at the constant term.
_EXPM1 = [1 / math.factorial(n + 1) for n in range(10)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(7)]
_ATANH = [1 / (2 * n + 1) for n in range(8)]
_ATAN = [(-1) ** n / (2 * n + 1) for n in range(13)]
_ERF = [
    float(coefficient)
    for coefficient in """
    0.3535309956434 -0.1765762332142 0.1316751168664 -0.1077104489092 0.09020899618649
    -0.07472772838179 0.05988686028234 -0.04576646341077 0.03306107327041 -0.02246626395781
    0.01434721843834 -0.008629832321732 0.004861253792185 -0.002530673159529 0.001277078154857
    -0.000672796587465 0.0002951337336687 -7.246203148892e-05 3.298166514361e-05
    -3.668349630368e-05 1.287358582613e-05
    """.split()
]
_TWO_OVER_PI = [
    float.fromhex(part)
    for part in """
    1.45f306p-1 1.b93910p-26 1.529fc0p-52 1.3abe88p-75 1.ea69bap-97 1.81b6c4p-121 1.2b3278p-145
    1.0e4104p-170 1.fca2c6p-193
    """.split()
]


def _series(coefficients: Sequence[float], x: Doubles) -> Doubles:
    total = np.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _exponent(whole: Any) -> Any:
    return np.nan_to_num(whole).astype(np.int32)


def _exp(x: Floats) -> Floats:
    bounded, ln2 = x.clip(-104, 89), np.float32(_LN2)
    whole = np.rint(bounded * np.float32(_LOG2_OF_E))
    rest = fused_multiply_add(whole, -ln2, bounded)
    rest = fused_multiply_add(whole, np.float32(float(ln2) - _LN2), rest)
    series = polynomial([1 / math.factorial(n) for n in range(8)], rest)
    return as_float32(np.where(x < -104, 0, np.ldexp(series.astype(np.float64), _exponent(whole))))


def _exp2(t: Doubles, less: float = 0) -> Doubles:
    t = t.clip(-200, 200)
    power, rest = np.ldexp(1.0, _exponent(np.rint(t))), (t - np.rint(t)) * _LN2
    return power * (rest * _series(_EXPM1, rest)) + (power - less)


def _log2(x: Doubles) -> Doubles:
    exponent = np.frexp(x * math.sqrt(2))[1] - 1
    m = np.ldexp(x, -exponent)
    s = (m - 1) / (m + 1)
    y = exponent + s * _series(_ATANH, s * s) * (2 * _LOG2_OF_E)
    return np.select([x == np.inf, x > 0, x == 0], [x, y, -np.inf], np.nan)


@quiet
def log_of_doubles(x: Doubles) -> Doubles:
    return _log2(x) * _LN2


def _pow(x: Doubles, y: Doubles) -> Doubles:
    magnitude = np.where((y == 0) | (abs(x) == 1), 1, _exp2(y * _log2(abs(x))))
    signed = np.where(np.signbit(x) & (y % 2 == 1), -magnitude, magnitude)
    return np.where((np.rint(y) != y) & (x < 0) & (x > -np.inf), np.nan, signed)


def _sin(x: Doubles, more_quarters: int = 0) -> Doubles:
    quarters, fraction = np.zeros_like(x), x - x
    for index, factor in enumerate(_TWO_OVER_PI):
        part = np.where((index < 4) | (abs(x) >= 2**20), x * factor, 0)
        fraction = fraction + np.where(abs(part) < 2**50, part - 4 * np.rint(part / 4), 0)
        quarters, fraction = quarters + np.rint(fraction), fraction - np.rint(fraction)
    rest = np.where(x == 0, x, fraction * (math.pi / 2))
    sine, cosine = rest * _series(_SIN, rest * rest), _series(_COS, rest * rest)
    return np.choose((_exponent(quarters) + more_quarters) % 4, [sine, cosine, -sine, -cosine])


def _atan(x: Doubles) -> Doubles:
    slope = abs(x)
    cases = [slope < math.sqrt(2) - 1, slope > math.sqrt(2) + 1]
    t = np.select(cases, [slope, -1 / slope], (slope - 1) / (slope + 1))
    origin = np.select(cases, [0, math.pi / 2], math.pi / 4)
    return np.copysign(origin + t * _series(_ATAN, t * t), x)


def _atan2(y: Doubles, x: Doubles) -> Doubles:
    angle = _atan(np.where(abs(y) == abs(x), y != 0, abs(y / x)))
    return np.copysign(np.where(np.signbit(x), math.pi - angle, angle), y)


def _erf(x: Doubles) -> Doubles:
    x = x.clip(-4, 4)
    return x * _series(_ERF, x * x / 8 - 1)


_IN_FLOAT32: dict[str, Callable[[Floats], Any]] = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": _exp,
}
_IN_FLOAT64: dict[str, Callable[..., Doubles]] = {
    "exp2": _exp2,
    "expm1": lambda x: np.copysign(_exp2(x * _LOG2_OF_E, less=1), x),
    "log": log_of_doubles,
    "log2": _log2,
    "log10": lambda x: log_of_doubles(x) * _LOG10_OF_E,
    "log1p": lambda x: np.where(abs(x) < 2**-20, x * (1 - x / 2), log_of_doubles(1 + x)),
    "sin": _sin,
    "cos": lambda x: _sin(x, 1),
    "tan": lambda x: _sin(x) / _sin(x, 1),
    "atan": _atan,
    "erf": _erf,
    "pow": _pow,
    "atan2": _atan2,
}


@quiet
def elementary(x: Any, function: str, other: Any = None) -> Floats:
    """``other`` is the second operand of ``"pow"`` and ``"atan2"``."""
    if function in _IN_FLOAT32:
        return _IN_FLOAT32[function](as_float32(x))
    operands = (as_float32(each).astype(np.float64) for each in (x, other) if each is not None)
    return as_float32(_IN_FLOAT64[function](*operands))


@quiet
def wide_sine(x: Any, cos: bool = False) -> Doubles:
    """``sin`` or ``cos`` of float64 values. From 2^50 on, they are the library's."""
    x, quarter = np.asarray(x, np.float64), math.pi / 2
    turn = np.fmod(x, 4 * quarter)
    whole = np.rint(turn / quarter)
    near = turn - whole * quarter
    rest = near - np.rint((x - near) / quarter) * float.fromhex("1.1a62633145c07p-54")
    even, odd = ([(-1) ** n / math.factorial(2 * n + k) for n in range(10)] for k in (0, 1))
    sine = np.where(x == 0, x, rest * _series(odd, rest * rest))
    cosine = _series(even, rest * rest)
    y = np.choose((_exponent(whole) + cos) % 4, [sine, cosine, -sine, -cosine])
    return np.where(abs(x) < 2**50, y, np.cos(x) if cos else np.sin(x))
