"""How the numbers in a layer's `function` follow the sizes that an ONNX graph leaves free.

A trace has fixed sizes, so the function is traced at several. A number that differs between the traces must
fit a simple formula in all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import combinations, product
from math import prod
from typing import NamedTuple

import numpy as np

Sizes = tuple[int, ...]  # of one axis, in each trace

LONGEST, MOST_NUMBERS = 1000, 2**22  # along a free axis, and in a sample


class Formula(NamedTuple):
    """slope·(Π factors)^power + offset, rounded down if it is a whole number."""

    factors: tuple[Sizes, ...]
    power: float
    slope: float
    offset: float


def trial_shapes(shape: Sequence[int | None]) -> Iterator[tuple[int, ...]]:
    """Shapes of a batch of such samples. Some are round, as a function may need a size that it can divide."""
    rng, fixed = np.random.default_rng(0), prod(size for size in shape if size)
    longest = np.clip((MOST_NUMBERS / fixed) ** (1 / max(shape.count(None), 1)), 64, LONGEST)
    for trial, unit in enumerate([1, 1, 1, 12, 1, 16, 1, 10, 1, 64] * 50):
        drawn = np.ceil(longest ** rng.uniform(0.01, 1, len(shape)) / unit).astype(int) * unit
        drawn = np.full(len(shape), (2, int(longest))[trial]) if trial < 2 else drawn
        yield 2 + trial % 11, *(size or free for size, free in zip(shape, drawn.tolist(), strict=True))


def formula_for(values: Sequence[float], known: Sequence[Sizes]) -> Formula | None:
    """The simplest that gives these values, one for each trace, from the sizes that are known."""
    found, is_whole = np.array(values, float), not isinstance(values[0], float | np.floating)
    choices = [factors for count in (1, 2, 3, 4) for factors in combinations(known, count)]
    for power, factors in product((1, 2) if is_whole else (1, -1, 0.5, -0.5, 2), choices):
        term = np.prod(factors, 0, float) ** power
        low, high = term.argmin(), term.argmax()
        slope = (found[high] - found[low]) / (term[high] - term[low] or np.nan)
        offset = found[low] - slope * term[low]
        if np.allclose(slope * term + offset, found, rtol=1e-9, atol=0):
            return Formula(factors, power, slope, offset + is_whole / 2)
    for sizes in known if is_whole else ():  # a division that rounds
        slope = float(Fraction(np.polyfit(sizes, found, 1)[0]).limit_denominator(16))
        offset = (found - slope * np.array(sizes)).max() + 1e-6
        if (np.floor(slope * np.array(sizes) + offset) == found).all():
            return Formula((sizes,), 1, slope, offset)
    return None
