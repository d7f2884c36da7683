"""The "cuda" back end: kernels as CUDA C, compiled by CuPy and replayed as graphs."""

from .backend import Cuda, is_usable

__all__ = ["Cuda", "is_usable"]
