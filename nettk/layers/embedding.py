from dataclasses import KW_ONLY

import numpy as np

from solvers.checks import Count
from solvers.compiler import Tensor

from .axes import features_last
from .layer import Layer, Shape, Traced
from .parameters import Declaration
from .passes import Pass


class Embedding(Layer):
    """y = W[x], with W of shape (count, size). x is an input of the net, or columns that `Take` picks
    from one, and holds whole numbers below `count`.

    With `lazy`, a trainer updates only the rows that a batch uses.
    """

    count: Count
    size: Count
    _: KW_ONLY
    lazy: bool = False

    _takes_indices = True

    def build(self, shape: Shape) -> Shape:
        lazy_axis = 0 if self.lazy else None
        self._declared["weight"] = Declaration((self.count, self.size), "normal", lazy_axis=lazy_axis)
        return features_last(shape, (*shape, self.size))

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        x = x.astype(np.int64, copy=False)

        def backward(dy: Tensor) -> Tensor:
            run.add_to_rows(self.params["weight"], x, dy.stored(), axis=0)
            return run.plan.full(x.shape, 0)

        return run.read(self.params["weight"]).rows(x).stored(), backward
