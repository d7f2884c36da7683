"""The "cuda" back end: kernels as CUDA C, compiled by CuPy and replayed as graphs."""

from .backend import Cuda, card, describe_cards

__all__ = ["Cuda", "card", "describe_cards"]
