"""A matrix's gradient from a single sample, kept as the two vectors of which it is the product."""

from typing import NamedTuple

import numpy as np

from solvers.compiler import Array, Plan, Tensor


class OuterProduct(NamedTuple):
    """g[i, j] = left[i]·right[j]. An update that computes each element as it goes moves half as much memory."""

    left: Array
    right: Array

    def tensor(self, plan: Plan) -> Tensor:
        left, right = map(plan.array, self)
        return left[:, None] * right

    def squares(self, plan: Plan) -> Tensor:
        """Σg² = Σleft²·Σright², in float64 so that neither factor overflows where the product would not."""
        left, right = ((plan.array(x).astype(np.float64) ** 2).sum() for x in self)
        return left * right
