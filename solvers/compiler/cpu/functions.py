"""exp, log, their variants near zero, tanh and erf in plain float32 arithmetic, so that they run on whole vectors.

The C library takes one number at a time. Each of these is within a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..kernel import FLOAT32, UINT32, Node
from ..reference import Reference
from ..tracer import Plan, Tensor

ARGUMENT = Node("argument", FLOAT32)
LN2_HIGH = 0.693359375  # so few bits that its whole multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
TAYLOR = [1 / math.factorial(k) for k in range(8)]  # of exp
# A minimax fit of −log(erfc(x))/x from 0 to 4, weighted so that erf's relative error is below 5e-9.
ERF = [1.1283792, 0.6366195, 0.1027768, -0.019149596, -1.6635814e-4]
ERF += [1.6726521e-3, -6.35768e-4, 1.1842892e-4, -9.341092e-6]


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _exp(x: Any) -> Any:
    """2ⁿ·exp(r), where x = n·ln 2 + r."""
    shifted = x * (1 / math.log(2)) + ROUNDER
    n = shifted - ROUNDER
    series = _polynomial(x - n * LN2_HIGH - n * LN2_LOW, TAYLOR)
    scaled = (series.view(UINT32) + (shifted.view(UINT32) << 23)).view(FLOAT32)
    return np.where(x < -87.33, 0, np.where(x < 88.72283, scaled, x * np.inf))


def _log(x: Any) -> Any:
    """n·ln 2 + 2·artanh((m − 1)/(m + 1)), where x = 2ⁿ·m and m is within a factor √2 of 1."""
    one, root_half = 0x3F800000, 0x3F3504F3
    bits = x.view(UINT32) + (one - root_half)
    n = ((bits >> 23) | 0x4B000000).view(FLOAT32) - (2**23 + 127)
    m = ((bits & 0x7FFFFF) + root_half).view(FLOAT32)
    s = (m - 1) / (m + 1)
    value = n * LN2_HIGH + (n * LN2_LOW + s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]))
    return np.where(x > 0, np.where(x < np.inf, value, x), np.where(x == 0, -np.inf, np.nan))


def _expm1(x: Any) -> Any:
    series = [1 / math.factorial(k) for k in range(1, 9)]
    return np.where(abs(x) < 0.5, x * _polynomial(x, series), np.exp(x) - 1)


def _log1p(x: Any) -> Any:
    """The logarithm of 1 + x as it is rounded, and a first-order term for what the rounding lost."""
    rounded = 1 + x
    return np.log(rounded) + np.where((rounded > 0) & (rounded < 2**24), (x - (rounded - 1)) / rounded, 0)


def _modest_expm1(x: Any) -> Any:
    """2ⁿ·expm1(r) + 2ⁿ − 1, where x = n·ln 2 + r. It needs no branch, but |x| must be at most about 20."""
    shifted = x * (1 / math.log(2)) + (ROUNDER + 127)
    r, power = x - (shifted - (ROUNDER + 127)) * math.log(2), (shifted.view(UINT32) << 23).view(FLOAT32)
    return (r + r * r * _polynomial(r, TAYLOR[2:])) * power + (power - 1)


def _signed(size: Any, like: Any) -> Any:
    return (abs(size).view(UINT32) | (like.view(UINT32) & 0x80000000)).view(FLOAT32)


def _tanh(x: Any) -> Any:
    e = _modest_expm1(2 * np.minimum(abs(x), 10))
    return _signed(e / (e + 2), x)


def _erf(x: Any) -> Any:
    size = np.minimum(abs(x), 4)
    return _signed(_modest_expm1(-size * _polynomial(size, ERF)), x)


FORMULAS: dict[str, Callable[[Any], Any]] = {
    "exp": _exp,
    "log": _log,
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
}


@cache
def formula(name: str) -> Node:
    """The function as an expression of ARGUMENT."""
    return FORMULAS[name](Tensor(Plan(Reference(), FLOAT32), ARGUMENT, ())).node
