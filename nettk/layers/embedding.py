from dataclasses import KW_ONLY

from solvers.kernels import Tensor
from solvers.options import Count

from .layer import Layer, Shape, Traced
from .passes import Pass


class Embedding(Layer):
    """y = W[x], with W of shape (count, size). The net's inputs are then whole numbers below `count`.

    With `lazy`, a trainer updates only the rows that a batch uses.
    """

    count: Count
    size: Count
    _: KW_ONLY
    lazy: bool = False

    _takes_indices = True
    _feature_axis = 0

    def build(self, shape: Shape) -> Shape:
        self.add_param("weight", (self.count, self.size), "normal")
        return (*shape, self.size)

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        def backward(dy: Tensor) -> Tensor:
            run.add_to_rows(self.params["weight"], x, dy.stored(), self._feature_axis)
            return run.plan.full(x.shape, 0)

        return run.read(self.params["weight"]).rows(x).stored(), backward
