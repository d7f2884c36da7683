"""The search behind `tune_multipliers`, over changes to the logarithms of the multipliers.

A change has an entry for each layer's `lr_mult`, and a last one for every `bias_lr_mult`. Trying the layers
one by one mostly finds noise, so they move together along a few directions. The best trial tends to lie at
the edge of divergence, so the search follows the mean of several good ones instead.
"""

from collections.abc import Callable
from math import inf, log

import numpy as np

Loss = Callable[[np.ndarray], float]  # of a trial with this change

TIE = 0.02  # losses closer than this share are taken as equal
GAIN = 0.05  # the share of the loss that a proposal must save in the longer trial
SPREADS = (1.2, 1.0, 0.87, 0.74)  # of each generation's changes along each direction
PAIRS, PARENTS = 5, 3  # in a generation


def best_change(evening: np.ndarray, short: Loss, long: Loss) -> np.ndarray:
    """`evening` would give all layers the same speed. Zeros mean that nothing clearly helped."""
    count, evening = len(evening), np.append(evening, 0)
    first, head, biases = (1.0 * (np.arange(count + 1) == k) for k in (0, count - 1, count))
    same, overall, early = 0 * biases, 1 - biases, np.append(np.linspace(1, -1, count), 0)
    middle = np.maximum(overall - first - head, 0)

    # A deep net without normalisation starts soonest with fast ends, and lasts with a slow middle and biases.
    fast_ends = log(10) * (overall - middle - biases) - log(3) * middle
    starts = [_descend(short, start, log(3) * overall, ties=2) for start in (same, evening, fast_ends)]
    directions = np.array([evening / 4, first, head, 0.7 * middle, biases, 0.4 * early])
    best = _evolve(short, min(starts, key=short), directions)
    best = _descend(long, best, -log(2) * overall, ties=1)  # short trials favour rates that a run cannot bear
    return best if _is_below(long(best), long(same), GAIN) else same


def _evolve(loss: Loss, centre: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """An evolution strategy with mirrored samples."""
    rng = np.random.default_rng(0)
    for spread in SPREADS:
        moves = spread * rng.normal(size=(PAIRS, len(directions))) @ directions
        centre = np.mean(sorted([centre, *(centre + moves), *(centre - moves)], key=loss)[:PARENTS], 0)
    return centre


def _is_below(loss: float, other: float, share: float = TIE) -> bool:
    return loss + share * abs(loss) < other


def _descend(loss: Loss, start: np.ndarray, stride: np.ndarray, ties: int) -> np.ndarray:
    """Stride on while the loss falls, and across so many ties: a stalled or wrecked net shows no slope."""
    for sign in (1, -1):
        best = start
        for count in range(1, 9):
            point = start + sign * count * stride
            if _is_below(loss(point), loss(best)):
                best = point
                continue
            is_flat = best is start and not _is_below(loss(best), loss(point))
            is_backing_off = loss(best) == inf and point.sum() < start.sum()
            if not (is_flat and count <= ties or is_backing_off):
                break
        if best is not start:
            break
    return best
