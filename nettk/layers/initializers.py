"""Starting weights. They are drawn on the host, so a seed gives the same ones on every device."""

import hashlib
from collections.abc import Callable
from math import prod, sqrt
from typing import Annotated, Any

import numpy as np

from solvers.checks import MustBe
from solvers.compiler.backend import to_host
from solvers.compiler.view import Shape

Scheme = Callable[[Shape, np.random.Generator], Any]


def fan_in(shape: Shape) -> int:
    return prod(shape[1:] or shape)


def _fans(shape: Shape) -> int:
    return fan_in(shape) + prod(shape[:1] + shape[2:])


def uniform(bound: float, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(-bound, bound, shape)


def _orthogonal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    rows, columns = shape[0], prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # which makes the choice uniform
    return (q if rows > columns else q.T).reshape(shape)


def _not_kept(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    raise ValueError("the array or function that it started from was not kept; give init= again")


SCHEMES: dict[str, Scheme] = {
    "pytorch": lambda shape, rng: uniform(1 / sqrt(fan_in(shape)), shape, rng),
    "dlib": lambda shape, rng: uniform(sqrt(6 / (fan_in(shape) + shape[0])), shape, rng),
    "glorot": lambda shape, rng: uniform(sqrt(6 / _fans(shape)), shape, rng),
    "glorot_normal": lambda shape, rng: rng.normal(0, sqrt(2 / _fans(shape)), shape),
    "he": lambda shape, rng: rng.normal(0, sqrt(2 / fan_in(shape)), shape),
    "he_uniform": lambda shape, rng: uniform(sqrt(6 / fan_in(shape)), shape, rng),
    "normal": lambda shape, rng: rng.standard_normal(shape),
    "orthogonal": _orthogonal,
    "zeros": lambda shape, rng: np.zeros(shape),
    "ones": lambda shape, rng: np.ones(shape),
}
_ALIASES = {
    "glorot": ("xavier", "xavier_uniform", "glorot_uniform"),
    "glorot_normal": ("xavier_normal",),
    "he": ("kaiming", "kaiming_normal", "he_normal"),
    "he_uniform": ("kaiming_uniform",),
}
_NAMED = {alias: SCHEMES[name] for name in SCHEMES for alias in (name, *_ALIASES.get(name, ()))}
_NAMED["given"] = _not_kept

SchemeName = Annotated[str, MustBe(f"one of {', '.join(map(repr, SCHEMES))}", _NAMED.__contains__)]
Init = SchemeName | Callable[..., Any] | np.ndarray


def initial_values(init: Any, shape: Shape, seed: int, key: str) -> np.ndarray:
    """Each parameter has its own generator, so that adding a layer changes no other's weights."""
    if isinstance(init, int | float):
        return np.broadcast_to(init, shape)
    scheme = _NAMED[init] if isinstance(init, str) else init
    entropy = int.from_bytes(hashlib.sha256(f"{seed} {key}".encode()).digest())
    values = to_host(scheme(shape, np.random.default_rng(entropy)) if callable(scheme) else scheme)
    if values.shape != shape:
        raise ValueError(f"init gives shape {values.shape}, but the parameter has {shape}")
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise ValueError("init must give finite numbers")
    return values
