"""Seeded random functions of every operation that can be differentiated, each in NumPy and in PyTorch.

RANDOM_SEEDS=100-5000 runs those seeds in place of the usual few.
"""

import os
from typing import NamedTuple

import numpy as np
import scipy.special
import torch
import torch.nn.functional as F

import nettk as nt
from nettk import ops


class Operation(NamedTuple):
    """Of x and y, which broadcast together, and of k, one of x's axes."""

    ours: object
    theirs: object = None  # if it is not the same text
    is_exact: bool = False  # for small multiples of 1/2, so that ties are the same in both libraries
    has_corners: bool = False


def named(name, prepared=lambda x: x, theirs=None, **flags):
    return Operation(
        lambda x, y, k: getattr(np, name)(prepared(x)),
        lambda x, y, k: getattr(torch, theirs or name)(prepared(x)),
        **flags,
    )


def paired(name, theirs=None, **flags):
    return Operation(
        lambda x, y, k: getattr(np, name)(x, y), lambda x, y, k: getattr(torch, theirs or name)(x, y), **flags
    )


def exact(ours, theirs=None):
    return Operation(ours, theirs, is_exact=True)


def cornered(ours, theirs=None):
    return Operation(ours, theirs, is_exact=True, has_corners=True)


def along(x, k, part):
    return x[(slice(None),) * k + (part,)]


def picks(x):
    return np.random.default_rng(0).integers(1000, size=x.shape)


def rows(x):
    return x.reshape(x.shape[0], -1)


def guarded(function):
    """The branch that is not taken is not finite. PyTorch must be kept out of it."""
    return Operation(
        lambda x, y, k: np.where(x > 0, function(np, x), y),
        lambda x, y, k: torch.where(x > 0, function(torch, torch.where(x > 0, x, 1)), y),
        has_corners=True,
    )


def recurrence(x, y, k):
    return ops.scan(lambda h, row: np.tanh(h * y.mean() + row), rows(x)[:, :1], rows(x)[..., None], k % 2)


def unrolled(x, y, k):
    states, h = {}, rows(x)[:, :1]
    for t in range(rows(x).shape[1])[:: -1 if k % 2 else 1]:
        h = states[t] = torch.tanh(h * y.mean() + rows(x)[:, t, None])
    return torch.stack([states[t] for t in sorted(states)], 1)


def remainders(x, y, k):
    """PyTorch has no derivative for `//`, nor for a number's remainder by a tensor."""
    return x % 1.5 + torch.tensor(3.0) % (y * y + 1) + y * (x.detach() // -0.5)


def padded(mode):
    return exact(
        lambda x, y, k: np.pad(x, [(2, 1) if axis == k else (0, 0) for axis in range(x.ndim)], mode),
        lambda x, y, k: along(x, k, np.pad(np.arange(x.shape[k]), (2, 1), mode)),
    )


CORNERS = {"is_exact": True, "has_corners": True}
OPERATIONS = [
    *(named(name) for name in ["tanh", "sin", "cos", "arctan"]),
    *(named(name, lambda x: x / (1 + x * x)) for name in ("exp", "expm1")),
    *(named(name, lambda x: x * x + 0.5) for name in ["sqrt", "log", "log1p", "reciprocal"]),
    *(
        named(name, is_exact=True)
        for name in ["negative", "positive", "square", "ravel", "zeros_like", "ones_like"]
    ),
    *(
        named(name, **CORNERS)
        for name in ["absolute", "sign", "floor", "ceil", "isnan", "isfinite", "logical_not"]
    ),
    named("fabs", theirs="abs", **CORNERS),
    named("rint", theirs="round", **CORNERS),
    named("copy", theirs="clone", is_exact=True),
    *(paired(name, is_exact=True) for name in ("add", "subtract", "multiply")),
    *(
        paired(name, **CORNERS)
        for name in ["maximum", "minimum", "less", "less_equal", "greater", "greater_equal"]
    ),
    *(paired(name, **CORNERS) for name in ("not_equal", "logical_and", "logical_or")),
    paired("equal", "eq", **CORNERS),
    paired("logaddexp"),
    Operation(lambda x, y, k: x / (y * y + 1)),
    Operation(lambda x, y, k: (1 + 1 / (x * x + 1)) ** (y / (y * y + 1)) + (x * x + 1) ** -0.5 + x**3),
    cornered(lambda x, y, k: x * ((x > 0) & (y > 0) | ~(x > y) ^ (y < 1))),
    cornered(lambda x, y, k: np.where(x > y, x, 2 * y), lambda x, y, k: torch.where(x > y, x, 2 * y)),
    cornered(lambda x, y, k: x.clip(-0.5, 1)),
    cornered(lambda x, y, k: x.astype(int) * y, lambda x, y, k: x.long() * y),
    guarded(lambda library, x: library.log(x)),
    guarded(lambda library, x: library.sqrt(x) + x / (x + x * x)),
    Operation(lambda x, y, k: ops.sigmoid(x) + ops.erf(y), lambda x, y, k: x.sigmoid() + y.erf()),
    Operation(lambda x, y, k: scipy.special.erf(x), lambda x, y, k: x.erf()),
    Operation(lambda x, y, k: ops.softmax(x, k), lambda x, y, k: x.softmax(k)),
    Operation(lambda x, y, k: ops.log_softmax(x, k), lambda x, y, k: x.log_softmax(k)),
    exact(lambda x, y, k: ops.stop_gradient(x) * y, lambda x, y, k: x.detach() * y),
    exact(lambda x, y, k: x * ops.positions(x, -1), lambda x, y, k: x * torch.arange(x.shape[-1])),
    exact(lambda x, y, k: x.sum(k) + y.sum()),
    Operation(lambda x, y, k: x - x.mean(k, keepdims=True)),
    cornered(lambda x, y, k: x.max(k) - y.min(), lambda x, y, k: x.amax(k) - y.amin()),
    Operation(lambda x, y, k: x.var(k), lambda x, y, k: x.var(k, correction=0)),
    Operation(lambda x, y, k: x.std(), lambda x, y, k: x.std(correction=0), has_corners=True),
    Operation(lambda x, y, k: np.linalg.norm(x, axis=k), lambda x, y, k: x.norm(dim=k), has_corners=True),
    exact(lambda x, y, k: along(x, k, slice(None, None, 2)) * along(x, k, slice(-1, None))),
    exact(lambda x, y, k: along(x, k, slice(None, None, -1)) + x, lambda x, y, k: x.flip(k) + x),
    exact(lambda x, y, k: x[..., None, -1] - x[0].sum()),
    exact(lambda x, y, k: along(x, k, np.array([[0, -1], [0, 0]]))),
    exact(lambda x, y, k: rows(x)[np.array([0, -1, 0]), np.array([-1, 0, -1])]),
    exact(
        lambda x, y, k: np.take_along_axis(x, picks(x) % x.shape[k], k),
        lambda x, y, k: x.gather(k, torch.tensor(picks(x) % x.shape[k])),
    ),
    exact(lambda x, y, k: x.swapaxes(0, k).reshape(-1) + x.reshape(-1)),
    exact(
        lambda x, y, k: np.moveaxis(x, k, -1).T,
        lambda x, y, k: x.moveaxis(k, -1).permute(*range(x.ndim)[::-1]),
    ),
    exact(lambda x, y, k: np.expand_dims(x.squeeze(), 0), lambda x, y, k: x.squeeze()[None]),
    exact(lambda x, y, k: np.broadcast_to(x, (2, *np.shape(x))), lambda x, y, k: x.expand(2, *x.shape)),
    exact(lambda x, y, k: np.full_like(x, np.ndim(x)) * y, lambda x, y, k: torch.full_like(x, x.ndim) * y),
    exact(lambda x, y, k: np.concatenate([x, 2 * x], k), lambda x, y, k: torch.cat([x, 2 * x], k)),
    exact(lambda x, y, k: np.stack([x * y, x + y], k), lambda x, y, k: torch.stack([x * y, x + y], k)),
    exact(
        lambda x, y, k: np.multiply(*np.split(np.concatenate([x, x + 1], -1).ravel(), 2)),
        lambda x, y, k: torch.mul(*torch.cat([x, x + 1], -1).ravel().chunk(2)),
    ),
    exact(
        lambda x, y, k: np.pad(x, (1, 0), constant_values=2),
        lambda x, y, k: F.pad(x, (1, 0) * x.ndim, value=2),
    ),
    *map(padded, ("edge", "reflect", "wrap")),
    exact(lambda x, y, k: x[..., None] @ y[..., None, :]),
    exact(lambda x, y, k: (x + y)[..., None, :] @ (x * y)[..., None]),
    exact(lambda x, y, k: np.dot(rows(x).T, rows(x)[:, 0]), lambda x, y, k: rows(x).T @ rows(x)[:, 0]),
    exact(
        lambda x, y, k: np.einsum("...i,...j->j...", x, y),
        lambda x, y, k: torch.einsum("...i,...j->j...", x, y),
    ),
    Operation(recurrence, unrolled),
    exact(lambda x, y, k: np.flip(x, k) - np.flip(x), lambda x, y, k: x.flip(k) - x.flip(*range(x.ndim))),
    exact(
        lambda x, y, k: np.roll(x, (1, -5), (k, -1)) * np.roll(x, 2),
        lambda x, y, k: x.roll((1, -5), (k, -1)) * x.roll(2),
    ),
    exact(
        lambda x, y, k: np.repeat(x, 2, k) - np.repeat(x, 2).reshape(np.repeat(x, [2], k).shape),
        lambda x, y, k: (z := x.repeat_interleave(2, k)) - x.repeat_interleave(2).reshape(z.shape),
    ),
    exact(lambda x, y, k: np.tile(x, (2, 1, 2)), lambda x, y, k: x.tile(2, 1, 2)),
    *(
        named(name, lambda x: x / (1 + x * x))
        for name in ("sinh", "cosh", "tan", "arcsin", "arccos", "arctanh")
    ),
    *(named(name, lambda x: x * x + 0.5) for name in ("log2", "log10")),
    named("isinf", **CORNERS),
    cornered(lambda x, y, k: x.round() + y.round(decimals=-1)),
    cornered(lambda x, y, k: x % 1.5 + 3 % (y * y + 1) + y * (x // -0.5), remainders),
    cornered(lambda x, y, k: (x > 0).any(k) | (y != 0).all()),
    cornered(lambda x, y, k: x.argmax(k) - y.argmin()),
    exact(lambda x, y, k: x.cumsum(k)),
    exact(lambda x, y, k: np.hstack([x, 2 * x]), lambda x, y, k: torch.hstack([x, 2 * x])),
    Operation(lambda x, y, k: scipy.special.expit(x), lambda x, y, k: x.sigmoid()),
    Operation(
        lambda x, y, k: sum(np.linalg.norm(x, order, k) for order in (1, 1.5, 3, np.inf)),
        lambda x, y, k: sum(x.norm(order, k) for order in (1, 1.5, 3, np.inf)),
        has_corners=True,
    ),
    Operation(lambda x, y, k: (x / (1 + x * x)).cumprod(k) + (y / (1 + y * y)).prod()),
    exact(lambda x, y, k: np.outer(x[..., 0], y), lambda x, y, k: x[..., 0].ravel().outer(y.ravel())),
    exact(
        lambda x, y, k: np.diff(np.concatenate([x, x * x], k), axis=k),
        lambda x, y, k: torch.cat([x, x * x], k).diff(dim=k),
    ),
    exact(
        lambda x, y, k: np.tril(rows(x), k - 1) - 2 * np.triu(rows(x)),
        lambda x, y, k: rows(x).tril(k - 1) - 2 * rows(x).triu(),
    ),
    exact(
        lambda x, y, k: np.diag(np.diag(rows(x)), k - 1) * rows(x).trace() + x[None].diagonal(0, 0, -1).sum(),
        lambda x, y, k: rows(x).diag().diag(k - 1) * rows(x).trace() + x[None].diagonal(0, 0, -1).sum(),
    ),
    cornered(
        lambda x, y, k: np.where(x > 0, y > 0, x < -1) + np.maximum(x > 1, y > 1) + (x > 0).max(),
        lambda x, y, k: torch.where(x > 0, y > 0, x < -1) + torch.maximum(x > 1, y > 1) + (x > 0).max(),
    ),
    cornered(
        lambda x, y, k: np.amax(x, k) - np.amin(y) + np.around(x).sum(),
        lambda x, y, k: x.amax(k) - y.amin() + x.round().sum(),
    ),
    Operation(
        lambda x, y, k: np.arctan2(x * x - 1, y - 0.25) + np.hypot(x, y - 0.25),
        lambda x, y, k: torch.arctan2(x * x - 1, y - 0.25) + torch.hypot(x, y - 0.25),
        has_corners=True,
    ),
    named("arcsinh"),
    named("exp2", lambda x: x / (1 + x * x)),
    exact(
        lambda x, y, k: np.einsum("...i,...i,j...->j...", x, y, np.einsum("...i->i...", x)),
        lambda x, y, k: torch.einsum("...i,...i,j...->j...", x, y, torch.einsum("...i->i...", x)),
    ),
    exact(
        lambda x, y, k: np.tensordot(x, x + y, (k, k)), lambda x, y, k: torch.tensordot(x, x + y, ([k], [k]))
    ),
    exact(
        lambda x, y, k: (
            np.take(x, [-1, 0], k) * x.take(0) + np.array_split(np.hstack([x.ravel()] * 3), 2)[0].sum()
        ),
        lambda x, y, k: along(x, k, [-1, 0]) * x.ravel()[0] + x.ravel().tile(3).tensor_split(2)[0].sum(),
    ),
    cornered(
        lambda x, y, k: np.sort(x, k) * np.argsort(y),
        lambda x, y, k: x.sort(dim=k, stable=True)[0] * y.argsort(stable=True),
    ),
    Operation(lambda x, y, k: np.logaddexp.reduce(x, k), lambda x, y, k: x.logsumexp(k)),
    Operation(
        lambda x, y, k: np.copysign(x, y - 0.25) + np.vdot(x, np.nan_to_num(np.where(x > 0, np.nan, x))),
        lambda x, y, k: x.copysign(y - 0.25) + (x * torch.where(x > 0, 0, x)).sum(),
        has_corners=True,
    ),
]
SHARE = 10  # operations that each seed takes in turn, so that the usual seeds have them all
SEEDS = range(*map(int, os.environ.get("RANDOM_SEEDS", f"0-{-(-len(OPERATIONS) // SHARE)}").split("-")))


def leaves(seed):
    """Three arrays that broadcast together, with many ties."""
    rng = np.random.default_rng([seed, 0])
    shape = rng.choice([2, 3, 4, 17], rng.integers(1, 4))
    shapes = [shape, np.where(rng.random(len(shape)) < 0.5, shape, 1), shape[-1:]]
    return [rng.integers(-3, 4, each) / 2 for each in shapes]


def results(seed, *arrays):
    """A number from each of a chain of operations. It makes the same choices in both libraries."""
    rng, is_theirs = np.random.default_rng([seed, 1]), isinstance(arrays[0], torch.Tensor)
    values, found = [(x, 0) for x in arrays], []  # each with the exact steps behind it, or infinity

    def noise(x):
        return (torch.tensor if is_theirs else np.asarray)(rng.uniform(0.1, 1, x.shape))

    numbers = [*range(seed * SHARE, (seed + 1) * SHARE), *rng.integers(len(OPERATIONS), size=3)]
    for operation in (OPERATIONS[number % len(OPERATIONS)] for number in rng.permutation(numbers)):
        x, depth = values[rng.integers(len(values))]
        fitting = [
            (y, steps)
            for y, steps in values
            if y.ndim <= x.ndim
            and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        y, steps = fitting[rng.integers(len(fitting))]
        if (depth := max(depth, steps) + 1) > 2 and operation.has_corners:  # rounding must not decide a tie
            x, depth = x + noise(x), np.inf
        z = (is_theirs and operation.theirs or operation.ours)(x, y, int(rng.integers(x.ndim)))
        z = z.double() if is_theirs else z.astype(float)
        found.append((z * noise(z)).mean())
        if 0 < z.ndim < 5 and np.prod(z.shape) < 2000:
            values.append((z, depth if operation.is_exact else np.inf))
    return (torch if is_theirs else np).stack([*found, sum(x.mean() for x in arrays)])


class RandomFunction(nt.Layer):
    """x times the results for its three parameters."""

    seed: int

    def build(self, shape):
        for name, values in zip("abc", leaves(self.seed), strict=True):
            self.add_param(name, values.shape, values)

    def function(self, x, a, b, c):
        return x * results(self.seed, a, b, c)
