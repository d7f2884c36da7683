"""Layers for samples of shape (length, features), written as their equations.

In a batch of sequences of unequal lengths, `mask` is 1 at each real position and 0 at the padding after them.
"""

from functools import partial
from math import sqrt
from typing import Any, ClassVar

import numpy as np

from solvers.checks import Count
from solvers.compiler.autodiff import positions, scan, sigmoid, softmax

from .axes import Channels, SequenceShape
from .initializers import uniform
from .layer import Layer, Shape
from .parameters import Bias, Declaration

BY_INPUT = (1, 0)  # the order in memory in which a weight's products are quickest


def _features(shape: Shape) -> int:
    if len(shape) != 2 or isinstance(shape, Channels):
        advice = "; add Transpose() before it" if len(shape) == 2 else ""
        raise ValueError(f"it needs sequences of shape (length, features){advice}")
    return shape[1]


class Positions(Layer):
    """y[t] = x[t] + weight[t], with a learnt weight of shape (count, features), for up to `count` positions."""

    count: Count

    def build(self, shape: Shape) -> Shape:
        self.add_param(
            "weight", (self.count, _features(shape)), lambda shape, rng: rng.normal(0, 0.02, shape)
        )
        if shape[0] > self.count:
            raise ValueError(
                f"a sequence of length {shape[0]} is longer than Positions({self.count}) allows; "
                "cut it, or raise the count"
            )
        return SequenceShape(shape)

    def function(self, x: Any, weight: Any) -> Any:
        return x + weight[: x.shape[1]]


class Attention(Layer):
    """Self-attention, as PyTorch's MultiheadAttention: each head gives softmax(q·kᵀ/√width)·v.

    One affine map of x gives q, k and v, which the heads share out, and another mixes the heads' results.
    With `causal`, a position sees only itself and those before it.
    """

    heads: Count
    causal: bool = False

    def build(self, shape: Shape) -> Shape:
        if (features := _features(shape)) % self.heads:
            raise ValueError(f"its {self.heads} heads must divide the {features} features")
        for name, outputs, init in (("in_proj", 3 * features, "glorot"), ("out_proj", features, "pytorch")):
            self._declared[f"{name}_weight"] = Declaration((outputs, features), init, BY_INPUT)
            self.add_param(f"{name}_bias", (outputs,), 0.0)
        return SequenceShape(shape)

    def function(
        self,
        x: Any,
        in_proj_weight: Any,
        in_proj_bias: Any,
        out_proj_weight: Any,
        out_proj_bias: Any,
        mask: Any,
    ) -> Any:
        batch, length, features = x.shape
        projected = x @ in_proj_weight.T + in_proj_bias
        q, k, v = np.moveaxis(projected.reshape(batch, length, 3, self.heads, -1), 2, 0)
        scores = np.einsum("bqhw,bkhw->bhkq", q, k) * (1 / sqrt(features // self.heads))
        if self.causal:
            scores = np.where(positions(x, 1)[:, None] <= positions(x, 1), scores, -np.inf)
        if mask is not None:
            scores = np.where(mask[:, None, :, None] > 0, scores, -np.inf)
        mixed = np.einsum("bhkq,bkhw->bqhw", softmax(scores, 2), v)
        return mixed.reshape(x.shape) @ out_proj_weight.T + out_proj_bias


class _Recurrent(Layer):
    size: Count
    sequence: bool = True
    reverse: bool = False

    _gates: ClassVar[int]
    _states: ClassVar[int]

    def build(self, shape: Shape) -> Shape:
        rows, init = self._gates * self.size, partial(uniform, 1 / sqrt(self.size))
        self._declared["weight_ih"] = Declaration((rows, _features(shape)), init, BY_INPUT)
        self._declared["weight_hh"] = Declaration((rows, self.size), init, BY_INPUT)
        self._declared |= {Bias(name): Declaration((rows,), init) for name in ("bias_ih", "bias_hh")}
        return SequenceShape((shape[0], self.size)) if self.sequence else (self.size,)

    def _cell(self, from_x: Any, from_h: Any, *state: Any) -> tuple[Any, ...]:
        """The next state, which begins with h, from each gate's affine maps of x and of h."""
        raise NotImplementedError

    def function(self, x: Any, weight_ih: Any, weight_hh: Any, bias_ih: Any, bias_hh: Any, mask: Any) -> Any:
        def step(state: tuple[Any, ...], here: tuple[Any, ...]) -> tuple[Any, ...]:
            from_x, from_h = here[0], state[0] @ weight_hh.T + bias_hh
            new = self._cell(np.split(from_x, self._gates, 1), np.split(from_h, self._gates, 1), *state)
            if mask is None:
                return new
            return tuple(np.where(here[1][:, None] > 0, *pair) for pair in zip(new, state, strict=True))

        start, from_x = (np.zeros((len(x), self.size)),) * self._states, x @ weight_ih.T + bias_ih
        h = scan(step, start, (from_x,) if mask is None else (from_x, mask), self.reverse)[0]
        return h if self.sequence else h[:, 0 if self.reverse else -1]


class GRU(_Recurrent):
    """A gated recurrent unit, as PyTorch's. With a = W_ih·x + b_ih and b = W_hh·h + b_hh, each in three parts:

        r = σ(a₁ + b₁),  z = σ(a₂ + b₂),  n = tanh(a₃ + r·b₃),  h ← (1 − z)·n + z·h

    h starts at zero, at the last position if `reverse`. The output is each position's h, or without
    `sequence` the final one.
    """

    _gates, _states = 3, 1

    def _cell(self, from_x: Any, from_h: Any, *state: Any) -> tuple[Any, ...]:
        r, z = sigmoid(from_x[0] + from_h[0]), sigmoid(from_x[1] + from_h[1])
        n = np.tanh(from_x[2] + r * from_h[2])
        return (n + z * (state[0] - n),)


class LSTM(_Recurrent):
    """A long short-term memory, as PyTorch's. With i, f, g and o the four parts of W_ih·x + b_ih + W_hh·h + b_hh:

        c ← σ(f)·c + σ(i)·tanh(g),  h ← σ(o)·tanh(c)

    h and c start at zero, at the last position if `reverse`. The output is each position's h, or without
    `sequence` the final one.
    """

    _gates, _states = 4, 2

    def _cell(self, from_x: Any, from_h: Any, *state: Any) -> tuple[Any, ...]:
        i, f, g, o = map(np.add, from_x, from_h)
        c = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
