from solvers.checks import BelowOne
from solvers.compiler import Tensor

from .layer import Plain, Traced
from .passes import Pass


class Dropout(Plain):
    """In training, zeroes each number with probability `rate` and divides the rest by 1 − rate."""

    rate: BelowOne

    _adjustable = ("rate",)

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        if not (run.training and self.rate):
            return x, lambda dy: dy
        is_kept = run.random_bits(run.key(self._path), x.shape) >= int(self.rate * 2**32)
        mask = is_kept * (1 / (1 - self.rate))
        return x * mask, lambda dy: dy * mask
