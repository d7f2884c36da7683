"""Small programs for the tracer, which NumPy can run too."""

import numpy as np

from solvers.compiler import Plan, Tensor, backend_for, erf, scramble


def traced(device, function, *arrays):
    backend = backend_for(device)
    plan = Plan(backend, np.float32)
    result = function(*(plan.array(backend.copy_of(array)) for array in arrays))
    out = backend.zeros(result.shape, result.dtype)
    plan.assign((plan.array(out), result))
    backend.program(plan.compile())(1)
    return backend.read(out)


def windows(x, size, stride):
    if isinstance(x, Tensor):
        return x.sampled(x.ndim - 1, 0, ((x.shape[-1] - size) // stride + 1, stride), (size, 1))
    return np.lib.stride_tricks.sliding_window_view(x, size, -1)[..., ::stride, :]


def repeated(x, shape):
    return x.broadcast_to(shape) if isinstance(x, Tensor) else np.broadcast_to(x, shape)


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


CASES = {
    "arithmetic": (lambda a, b: (a + 2) * b - abs(a) / (b * b + 1), [(7, 37), (37,)]),
    "choices": (lambda a, b: np.where(a > b, np.sign(a), np.clip(b, -0.3, 0.4)) * (a <= 0), [(67,), (67,)]),
    "functions": (lambda a: np.tanh(a) + erf(a) + np.log(a * a + 1) + np.sin(a) + np.log1p(abs(a)), [(133,)]),
    "rounding": (lambda a: np.floor(a * 3) + np.ceil(a) + np.rint(a * 5) + abs(a) ** 1.5, [(41,)]),
    "angles": (
        lambda a, b: np.arctan2(a, b) + np.arcsinh(np.hypot(a, b)) + np.amax(a) * np.amin(b),
        [(37,), (37,)],
    ),
    "transpose": (lambda a, b: a.T + b, [(35, 50), (50, 35)]),
    "transposed_sums": (
        lambda a, b: (a.T * b).sum(0)[:35] + np.tanh(a.T + b).sum(1)[:35],
        [(37, 50), (50, 37)],
    ),
    "group_means": (lambda a, b: a - repeated(b, (5, 8, 4)).reshape(5, 1, 32), [(5, 7, 32), (5, 8, 1)]),
    "slices": (lambda a: a[::-1, 1:30:3] - a[2, None, 5:15], [(6, 31)]),
    "mixed_cuts": (lambda a, b: a.T.reshape(6) + b.T.reshape(6), [(2, 3), (3, 2)]),
    "impossible_view": (lambda a: a.T.reshape(5, 7)[1:3], [(5, 7)]),
    "softmax": (softmax, [(19, 23)]),
    "column_sums": (lambda a: a.sum(0) + a.min(0) + (a * a).mean(0), [(3001, 21)]),
    "repeated_sums": (lambda a, b: repeated(a, (64, 2, 9)).sum((0, 2)) + b, [(64, 1, 1), (2,)]),
    "whole_sum": (lambda a: np.linalg.norm(a) + a.max(), [(50021,)]),
    "scalar": (lambda a: a * 2 + a.sum(), [()]),
    "product": (lambda a, b, c: np.maximum(a @ b + c, 0), [(33, 70), (70, 45), (45,)]),
    "product_transposed": (lambda a, b: a.T @ b.T, [(37, 18), (50, 37)]),
    "product_long": (lambda a, b: a.T @ b, [(4099, 5), (4099, 17)]),
    "product_thin": (lambda a, b: a @ b, [(1, 130), (130, 1)]),
    "convolution": (
        lambda x, w: (windows(x, 5, 2)[:, None] * w[:, :, None]).sum((2, 4)),
        [(3, 4, 41), (6, 4, 5)],
    ),
    "pooling": (lambda x: windows(np.maximum(x, 0), 3, 2).max(-1), [(5, 4, 41)]),
    "hash": (lambda a: (scramble(7, a.view(np.uint32)) >> 8).astype(np.float32), [(53,)]),
}
