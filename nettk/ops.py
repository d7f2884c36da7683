"""What NumPy lacks, for the `function` of a layer or a loss. Each also takes plain arrays."""

from solvers.compiler.autodiff import erf, log_softmax, positions, scan, sigmoid, softmax, stop_gradient

__all__ = ["erf", "log_softmax", "positions", "scan", "sigmoid", "softmax", "stop_gradient"]
