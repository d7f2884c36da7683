from solvers.kernels import Tensor
from solvers.options import BelowOne

from .layer import Plain, Traced
from .passes import Pass


class Dropout(Plain):
    """In training, zeroes each number with probability `rate` and divides the rest by 1 − rate."""

    rate: BelowOne

    _adjustable = ("rate",)

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        if not (run.training and self.rate):
            return x, lambda dy: dy
        mask = (run.random_bits(self, x.shape) >= int(self.rate * 2**32)) * (1 / (1 - self.rate))
        return x * mask, lambda dy: dy * mask
