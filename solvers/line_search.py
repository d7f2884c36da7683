"""A step length that meets the strong Wolfe conditions. Nocedal and Wright, algorithms 3.5 and 3.6."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

DECREASE, CURVATURE = 1e-4, 0.9
RESOLUTION = 1e-9  # in the parameters; a narrower bracket ends the search


class Point(NamedTuple):
    """The loss at one step length along the search direction, with its derivative there."""

    length: float
    loss: float
    slope: float
    gradient: np.ndarray


def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """Where, within [low, high], the cubic with these two values and slopes is least."""
    if a.length > b.length:
        a, b = b, a
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.length - a.length)
    square = bend * bend - a.slope * b.slope
    if square >= 0 and (divisor := b.slope - a.slope + 2 * math.sqrt(square)):
        least = b.length - (b.length - a.length) * (b.slope + math.sqrt(square) - bend) / divisor
        return min(max(least, low), high)
    return (low + high) / 2


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, length: float, reach: float, trials: int
) -> Point:
    """Probe `length`, then at most `trials` more. `reach` is the largest entry of the direction."""

    def is_too_far(point: Point) -> bool:
        return point.loss > start.loss + DECREASE * point.length * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -CURVATURE * start.slope

    # Stride outwards until a minimum is bracketed.
    last, point, used = start, probe(length), 0
    while used < trials:
        if is_too_far(point) or (used > 1 and point.loss >= last.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.length + 0.01 * (point.length - last.length)
        last, point = point, probe(_cubic_minimum(last, point, nearest, 10 * point.length))
        used += 1
    else:
        last = start

    # Narrow the bracket, but never by a sliver twice running.
    best, other = (last, point) if last.loss <= point.loss else (point, last)
    was_sliver = False
    for _ in range(trials - used):
        low, high = sorted((best.length, other.length))
        if (high - low) * reach < RESOLUTION:
            break
        length, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_sliver = min(high - length, length - low) < margin
        if is_sliver and (was_sliver or not low < length < high):
            length, is_sliver = high - margin if high - length < length - low else low + margin, False
        point, was_sliver = probe(length), is_sliver
        if is_too_far(point) or point.loss >= best.loss:
            best, other = (best, point) if best.loss <= point.loss else (point, best)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.length - best.length) >= 0 else other
    return best
