"""Solvers for NumPy and CuPy arrays, each rule traced into one fused kernel. Public names are in __all__."""

from . import presets
from .adadelta import Adadelta
from .adagrad import Adagrad
from .adam import Adam, AdamW
from .checks import NonFiniteError
from .lamb import Lamb
from .lbfgs import LBFGS
from .muon import Muon
from .options import options_of
from .parameter import Parameter
from .periodic import periodic
from .regularizers import L1, L2, LowerBound, Orthogonal
from .rmsprop import RMSprop
from .sgd import SGD
from .solver import Solver, from_config
from .whitened_adam import WhitenedAdam

__all__ = [
    "L1",
    "L2",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "LowerBound",
    "Muon",
    "NonFiniteError",
    "Orthogonal",
    "Parameter",
    "RMSprop",
    "Solver",
    "WhitenedAdam",
    "from_config",
    "periodic",
    "presets",
    "table",
]


def table() -> str:
    """Every solver and its defaults, as a Markdown table."""
    rows = ["| Solver | Options and their defaults |", "|---|---|"]
    for name, cls in sorted(globals().items()):
        if name in __all__ and isinstance(cls, type) and issubclass(cls, Solver) and cls is not Solver:
            options = ", ".join(f"`{key}={option.default!r}`" for key, option in options_of(cls).items())
            rows.append(f"| `{name}` | {options} |")
    return "\n".join(rows)
