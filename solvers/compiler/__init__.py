"""Private: the tracer, the plan and the back ends. docs/architecture.md explains how they fit."""

from .backend import Array, Backend, Program, Segment
from .devices import backend_for, backend_of
from .operations import erf, matmul, scramble
from .tracer import Plan, Tensor, TraceError

__all__ = [
    "Array",
    "Backend",
    "Plan",
    "Program",
    "Segment",
    "Tensor",
    "TraceError",
    "backend_for",
    "backend_of",
    "erf",
    "matmul",
    "scramble",
]
