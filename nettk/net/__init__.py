"""`Net`, and its model and weights files."""

from .net import Net, load, model_of
from .net import restored as _restored  # noqa: F401  (pickles name it here)

__all__ = ["Net", "load", "model_of"]
