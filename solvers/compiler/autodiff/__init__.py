"""Reverse-mode differentiation above the tracer, which knows nothing of it."""

from . import functions  # noqa: F401  (it fills in the table of NumPy's functions)
from .primitives import constant, erf, log_softmax, positions, sigmoid, softmax, stop_gradient
from .scan import scan
from .variable import Unknown, Variable, ancestors, gradients

__all__ = [
    "Unknown",
    "Variable",
    "ancestors",
    "constant",
    "erf",
    "gradients",
    "log_softmax",
    "positions",
    "scan",
    "sigmoid",
    "softmax",
    "stop_gradient",
]
