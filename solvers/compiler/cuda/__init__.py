"""The "cuda" back end: kernels as CUDA C, compiled by CuPy and replayed as graphs."""

from .backend import Cuda, describe_cards, is_usable

__all__ = ["Cuda", "describe_cards", "is_usable"]
