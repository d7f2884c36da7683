from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import partial
from math import sqrt
from typing import Any

import numpy as np

from solvers.checks import Count
from solvers.compiler import Tensor, matmul
from solvers.compiler.view import fills_vectors_better

from ..data.sparse import SparseTensor
from .axes import features_last, has_channels
from .initializers import fan_in, uniform
from .layer import Backward, Layer, Shape, Traced
from .parameters import Declaration
from .passes import Pass

NARROW = 512  # inputs up to which a weight with few outputs is cheap to transpose at each step


class Affine(Layer):
    """What Dense and the convolutions share: a weight, and perhaps a bias for each output."""

    def _declare_weight(self, shape: Shape, order: Sequence[int], biases: int, **axes: Any) -> None:
        self._declared["weight"] = Declaration(shape, "pytorch", tuple(order), **axes)
        if biases:
            is_pytorch = not isinstance(self.init, str) or self.init in ("pytorch", "given")
            init = partial(uniform, 1 / sqrt(fan_in(shape))) if is_pytorch else 0.0
            self._declared["bias"] = Declaration((biases,), init)

    def _biased(self, y: Tensor, run: Pass) -> tuple[Tensor, Backward]:
        """y plus the bias along axis 1."""
        if "bias" not in self.params:
            return y, lambda dy: dy

        def backward(dy: Tensor) -> Tensor:
            run.add_gradient(self.params["bias"], dy.sum((0, *range(2, dy.ndim))))
            return dy

        return y + run.read(self.params["bias"]).reshape(-1, *[1] * (y.ndim - 2)), backward


class Dense(Affine):
    """y = x·Wᵀ + b on the last axis, with W of shape (outputs, inputs).

    As a net's first layer it also takes a sparse x. With `lazy`, a trainer then updates only the weights of
    the features that are not zero somewhere in the batch.
    """

    outputs: Count
    bias: bool = True
    _: KW_ONLY
    lazy: bool = False

    def build(self, shape: Shape) -> Shape:
        if has_channels(shape) or not shape:
            raise ValueError(
                "Dense acts on the last axis alone, which holds no features here; add Flatten() before it, "
                "or to mix the channels at each position use a Conv of size 1"
            )
        inputs, outputs = shape[-1], self.outputs
        # The backward products run along the weight's last axis in memory, which a few classes would not fill.
        is_narrow = outputs < inputs <= NARROW and fills_vectors_better(inputs, outputs) and not self.lazy
        # A lazy weight never has its whole gradient, and so no count of dead units.
        axes = {"lazy_axis": 1} if self.lazy else {"unit_axis": 0}
        self._declare_weight((outputs, inputs), (0, 1) if is_narrow else (1, 0), outputs * self.bias, **axes)
        return features_last(shape, (*shape[:-1], self.outputs))

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        if isinstance(x, SparseTensor):
            return self._trace_sparse(x, run)
        weight, rows = run.read(self.params["weight"]), x.stored().reshape(-1, x.shape[-1])
        y, bias_backward = self._biased(matmul(rows, weight.T), run)

        def backward(dy: Tensor) -> Tensor:
            dy = bias_backward(dy.reshape(y.shape).stored())
            gradient = matmul(dy.T, rows, like=weight)
            if run.is_lazy(self.params["weight"]):
                used: Any = np.where(abs(rows).max(0) > 0, run.plan.positions(rows.shape[1:]), -1)
                run.add_to_rows(self.params["weight"], used, gradient.T, axis=1)
            elif len(rows) == 1:
                run.add_outer_product(self.params["weight"], dy[0], rows[0])
            else:
                run.add_gradient(self.params["weight"], gradient)
            return matmul(dy, weight, like=rows).reshape(x.shape)

        # The bias joins the product's kernel, and leaves the next one a single long row.
        return y.stored().reshape(*x.shape[:-1], -1), backward

    def _trace_sparse(self, x: SparseTensor, run: Pass) -> Traced:
        y, bias_backward = self._biased(x.times(run.read(self.params["weight"]).T), run)

        def backward(dy: Tensor) -> Tensor:
            terms = x.outer(bias_backward(dy.stored()))
            run.add_to_rows(self.params["weight"], x.columns, terms, axis=1)
            return run.plan.full(x.shape, 0)

        return y, backward
