from dataclasses import KW_ONLY
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from .checks import BelowOne, Count, NonNegative, Whole
from .compiler import matmul
from .parts import average, denominator, follow_moments
from .periodic import only_with, periodic
from .rule import Divided, State
from .solver import Solver

MEMORY = 0.8  # the share of the old statistics that a refresh keeps, if they come from its gradient alone
STEP_MEMORY = 0.95  # the share that a step keeps, if they take in every gradient
DAMPING = 0.1  # of the mean eigenvalue, added to each
POWER = 1 / 3  # of the moments' inverse; 1/2 would whiten them outright, and trust their noise too much
TRACKED_DAMPING, TRACKED_POWER = 0.01, 0.4  # a few directions, averaged over many steps, can be trusted more
USUAL_GAINS = 1 / 3, 3  # of starting weights, over PyTorch's default


class WhitenedAdam(Solver):
    """Adam with Nesterov's momentum, between two whitenings: d = scale·P(adam(P(G))).

    G is a weight's gradient as a matrix (outputs, n). P(A) = A + (AU)·diag(c)·Uᵀ shrinks the `rank`
    strongest directions U of GᵀG toward the level of the rest. They are refreshed `every` so many steps,
    from that step's G or, if they are `tracked`, from a running average over all steps.
    A side of G that is no longer than `full_size` is whitened in full instead, as in Shampoo: P(A) = LAR,
    where L and R are powers of running averages of GGᵀ and GᵀG. L's exponent is −`left_power`.

    The scale is 1/√n, times the gain of the starting weights if that is unusual. A vector is not
    whitened, and has `vector_scale`. docs/solvers.md has all the equations.
    """

    lr: NonNegative = 0.08
    _: KW_ONLY
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.99)
    eps: NonNegative = 1e-12
    rank: Whole = 16
    tracked: bool = False
    full_size: Whole = 0
    left_power: BelowOne = POWER
    every: Count = 20
    vector_scale: NonNegative = 0.1
    weight_decay: NonNegative = 0.01
    decoupled: bool = True

    def buffers(self, w: np.ndarray) -> dict[str, Any]:
        n = prod(w.shape[1:])
        buffers = {"m": w.shape, "v": w.shape} | ({"scale": gain(w) / n**0.5} if w.ndim > 1 else {})
        if (rank := self._rank(w)) and self.tracked:
            buffers |= {
                "basis": _first_basis(n, rank),
                "shrinkage": (rank,),
                "sketch": (n, rank),
                "energy": (),
            }
        elif rank:
            buffers |= {"basis": (n, rank), "shrinkage": (rank,), "eigenvalues": (rank,), "trace": ()}
        if self._is_full(n):
            buffers |= {"right_moments": (n, n), "right": np.eye(n)}
        if outputs := self._full_outputs(w):
            buffers |= {"left_moments": (outputs, outputs), "left": np.eye(outputs)}
        return buffers

    def direction(self, w: Any, g: Any, state: State) -> Any:
        h = self._whitened(g, state, tracks=self.tracked)
        c1, c2 = follow_moments(state, h, self.betas)
        ahead, spread = average(state.m, h, self.betas[0]) / c1, denominator(state.v, self.eps, "outside", c2)
        scale = state.scale if w.ndim > 1 else self.vector_scale
        whitened = self._whitened(ahead / spread, state)
        if self._is_full(prod(w.shape[1:])):
            state.right_moments = average(state.right_moments, _gram(_matrix(g)), STEP_MEMORY)
        if self._full_outputs(w):
            state.left_moments = average(state.left_moments, _gram(_matrix(g).T), STEP_MEMORY)
        return Divided(whitened * scale, spread / scale)

    def _is_full(self, side: int) -> bool:
        return 1 < side <= self.full_size

    def _full_outputs(self, w: Any) -> int:
        return len(w) if w.ndim > 1 and self._is_full(len(w)) else 0

    def _rank(self, w: Any) -> int:
        return min(self.rank, n) if (n := prod(w.shape[1:])) > max(self.full_size, 1) else 0

    def _whitened(self, a: Any, state: State, tracks: bool = False) -> Any:
        """P(A). If it `tracks`, AᵀAU joins the running average in `sketch`, and ‖A‖² that in `energy`."""
        shape, rank = a.shape, self._rank(a)
        if self._full_outputs(a):
            rows = _matrix(a)
            a = matmul(state.left.T, rows, like=rows)  # symmetric, and so laid out like a weight
        if self._is_full(prod(shape[1:])):
            a = matmul(rows := _matrix(a), state.right, like=rows)
        elif rank:
            along = matmul(rows := _matrix(a), state.basis, like=rows[:, :rank])
            a = (rows + matmul(along * state.shrinkage, state.basis.T, like=rows)).stored()
            if tracks:
                state.sketch = average(state.sketch, matmul(rows.T, along), STEP_MEMORY)
                state.energy = average(state.energy, (rows * rows).sum(), STEP_MEMORY)
        return a.reshape(shape)

    @periodic("every", doubling=True)
    @only_with("left", "right")
    def refresh_in_full(self, w: np.ndarray, g: np.ndarray, state: State) -> None:
        if self._full_outputs(w):
            state.left = _whitener(state.left_moments, self.left_power)
        if self._is_full(prod(w.shape[1:])):
            state.right = _whitener(state.right_moments, POWER)

    @periodic("every", doubling=True)
    @only_with("sketch")
    def refresh_tracked(self, w: np.ndarray, g: np.ndarray, state: State) -> None:
        """One step of subspace iteration, on the running average of GᵀGU that the steps have kept."""
        if self.tracked and self._rank(w):
            energy = float(state.energy) + 1e-30
            state.basis, values, levels = _iterated(
                state.sketch / energy, _or_first_basis(state.basis), TRACKED_DAMPING
            )
            state.sketch, state.shrinkage = state.basis * (energy * values), levels**TRACKED_POWER - 1

    @periodic("every", first=4)
    @only_with("eigenvalues", reads="g")
    def refresh(self, w: np.ndarray, g: np.ndarray, state: State) -> None:
        """One step of subspace iteration, on a running average of GᵀG/outputs that is kept in low rank."""
        if self.tracked or not self._rank(w):
            return
        g, kept, basis = g.reshape(len(g), -1), min(MEMORY, 1 - 1 / state.step), _or_first_basis(state.basis)
        outputs = len(g)
        trace = average(float(state.trace), float(np.linalg.norm(g)) ** 2 / outputs + 1e-30, kept)
        g = g * (outputs * trace) ** -0.5  # so that the eigenvalues add up to 1
        sketch = average(basis * (state.eigenvalues / trace), g.T @ (g @ basis), kept)
        state.basis, values, levels = _iterated(sketch, basis, DAMPING)
        state.eigenvalues, state.trace, state.shrinkage = trace * values, trace, np.sqrt(levels) - 1


def _matrix(a: Any) -> Any:
    return a.stored().reshape(len(a), -1)


def _gram(a: Any) -> Any:
    return matmul(a.T, a)


@lru_cache(16)
def _first_basis(n: int, rank: int) -> np.ndarray:
    """Orthonormal columns, the same at each call."""
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((n, rank)))[0]
    basis.flags.writeable = False
    return basis


def _or_first_basis(basis: np.ndarray) -> np.ndarray:
    """The basis, or the first one if it is all zeros, as an untracked one is until its first refresh."""
    return basis if basis.any() else _first_basis(*basis.shape).astype(basis.dtype)


def _iterated(sketch: np.ndarray, basis: np.ndarray, damping: float) -> tuple[np.ndarray, ...]:
    """One step of subspace iteration, given the sketch CU of moments C whose trace is 1. Both are (n, rank).

    It gives the new basis, its eigenvalues, and the level of the other directions as a share of each of those.
    """
    (n, rank), z = basis.shape, sketch.astype(float) + 1e-6 * basis
    squares, vectors = np.linalg.eigh(z.T @ z)
    values = np.sqrt(np.maximum(squares, 1e-14))
    rest = max(1 - values.sum(), 0) / (n - rank) if n > rank else values.min()
    return z @ (vectors / values), values, np.minimum(1, (rest + damping / n) / (values + damping / n))


def _whitener(moments: np.ndarray, power: float) -> np.ndarray:
    """A power of the damped moments' inverse, scaled to leave the median direction as it is."""
    values, vectors = np.linalg.eigh(moments.astype(float))
    values = np.maximum(values, 0) + DAMPING * values.mean() + 1e-60
    return vectors * (values / values[len(values) // 2]) ** -power @ vectors.T


def gain(w: np.ndarray) -> float:
    """How many times larger a weight is than PyTorch would draw it; or 1, if that is usual or it is all zeros."""
    found = float(np.linalg.norm(w)) * (3 / len(w)) ** 0.5
    return 1.0 if not found or USUAL_GAINS[0] <= found <= USUAL_GAINS[1] else found
