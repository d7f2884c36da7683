"""The order of an epoch's samples, as a function of the seed and the epoch."""

import numpy as np

_GOLDEN = 0x9E3779B97F4A7C15
_PIECE = 2**14  # places that are mixed at one time, so that they stay in the cache


def _mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x


def permutation(count: int, *words: int) -> np.ndarray:
    """A shuffle of `count` places that depends on the words alone, whatever NumPy's generators come to do."""
    key = np.zeros(1, np.uint64)
    for word in words:
        key = _mixed((key ^ np.uint64(word)) + np.uint64(_GOLDEN))
    ranks, low = np.arange(count, dtype=np.uint64), np.uint64(2 ** count.bit_length() - 1)
    # Each place gets random high bits, as sorting is far quicker than argsort.
    for places in (ranks[start : start + _PIECE] for start in range(0, count, _PIECE)):
        places |= _mixed(places * np.uint64(_GOLDEN) + key) & ~low
    ranks.sort()
    ranks &= low
    return ranks.view(np.int64)
