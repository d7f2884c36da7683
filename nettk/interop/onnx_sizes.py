"""How the numbers in a layer's `function` follow the sizes that an ONNX graph leaves free.

A trace has fixed sizes, so the function is traced at several. A number that differs between the traces must
fit a simple formula in all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import combinations, product
from math import prod
from typing import NamedTuple

import numpy as np

from ..model.model import Model
from ..model.sizes import FreeShape, filled
from ..model.wiring import Wiring

Sizes = tuple[int, ...]  # of one axis, in each trace

LONGEST, MOST_NUMBERS = 1000, 2**22  # along a free axis, and in a sample
WIRINGS = 100  # of which a layer behind several pools may find only a few large enough


class Formula(NamedTuple):
    """slope·(Π factors)^power + offset, rounded down if it is a whole number."""

    factors: tuple[Sizes, ...]
    power: float
    slope: float
    offset: float


def trial_wirings(model: Model) -> list[Wiring]:
    """The net wired for many sizes of input that it takes."""
    if not (twin := model.wiring.twin):
        return [model.wiring] * WIRINGS
    found = [model.wiring, twin]
    shapes = list(model.inputs.values())
    pairs = (zip(free, node.shape, strict=True) for free, node in zip(shapes, twin.nodes, strict=False))
    fitting = max(size for pair in pairs for free, size in pair if free is None)
    for sizes in _trial_sizes(shapes, fitting):
        with suppress(ValueError):
            found.append(model.sized(list(map(filled, model.inputs.values(), sizes))))
        if len(found) == WIRINGS:
            break
    return found


def _trial_sizes(shapes: Sequence[FreeShape], fitting: int) -> Iterator[list[list[int]]]:
    """A size for each axis of each input. A net may need them to be round, or the same in its inputs or axes.

    It is known to take the size `fitting`, and a net for sound may take none that is much smaller.
    """
    rng, axes = np.random.default_rng(0), max(map(len, shapes))
    roots = ((MOST_NUMBERS / prod(filter(None, x))) ** (1 / x.count(None)) for x in shapes if None in x)
    longest = 4 * fitting if fitting > LONGEST / 2 else np.clip(min(roots), 64, LONGEST)
    for trial, unit in enumerate([1, 1, 1, 12, 1, 16, 1, 10, 1, 64] * 100):
        distinct = [(len(shapes), axes), (1, axes), (len(shapes), axes), (1, 1)][rng.integers(4)]
        drawn = np.ceil(longest ** rng.uniform(0.01, 1, distinct) / unit) * unit
        drawn = np.broadcast_to((2, longest)[trial] if trial < 2 else drawn, (len(shapes), axes)).astype(int)
        yield [row[: len(shape)] for row, shape in zip(drawn.tolist(), shapes, strict=True)]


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
