"""Calls a user's `forward`, and the backward function that it returns, between a plan's kernels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from solvers import Parameter
from solvers.compiler import Array, Backend, Tensor
from solvers.compiler.backend import is_on_gpu
from solvers.compiler.view import Shape

from .axes import members
from .passes import Pass


class Eager(NamedTuple):
    """One layer's `forward`, with the names of the arguments that it takes."""

    path: str
    prepare: Callable[[], None]  # before each call, in either direction
    forward: Callable[..., Any]
    arguments: Collection[str]
    params: Mapping[str, Parameter]

    def trace(self, x: Any, output: Shape, run: Pass) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
        """Its outputs, and a function from their gradient to those of x and then of the parameters."""
        backend, training = run.plan.backend, run.training  # a plan must not hold its own pass, in a cycle
        where, is_tuple, latest = f"layer {self.path!r}", isinstance(x, tuple), {}
        names = [*([f"x[{k}]" for k in range(len(x))] if is_tuple else "x"), *self.params]

        def forward(key: Array, *arrays: Array) -> None:
            *inputs, y = arrays
            extras: dict[str, Any] = {"training": training} if "training" in self.arguments else {}
            if "rng" in self.arguments:
                rng = np.random.default_rng(int(key))
                extras["rng"] = _Uploading(rng, backend) if is_on_gpu(y) else rng
            values = {name: p.value for name, p in self.params.items()}
            self.prepare()
            result = self.forward(tuple(inputs) if is_tuple else inputs[0], **values, **extras)
            if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
                raise TypeError(f"{where}: forward must return the outputs and a backward function")
            fill(y, result[0], f"{where}: the output", backend)
            latest["backward"] = result[1]

        def backward(dy: Array, *arrays: Array) -> None:
            self.prepare()
            results = latest["backward"](dy)
            results = results if isinstance(results, tuple | list) else (results,)
            if is_tuple and results and isinstance(results[0], tuple | list):
                results = [*results[0], *results[1:]]
            if len(results) != len(names):
                raise TypeError(f"{where}: backward must return the gradients of {', '.join(names)}")
            for name, target, result in zip(names, arrays[-len(names) :], results, strict=True):
                fill(target, result, f"{where}: the gradient of {name}", backend)

        # Its own copies, to change or to look at again
        kept = [part.copy().moved_to(run.plan.empty(part.shape)) for part in members(x)]
        (y,) = run.plan.call(forward, [run.key(self.path), *kept], [(len(kept[0]), *output)])

        def trace_backward(dy: Tensor) -> Sequence[Tensor]:
            shapes = [*(part.shape for part in kept), *(p.value.shape for p in self.params.values())]
            dy = dy.copy().moved_to(run.plan.empty(dy.shape))
            return run.plan.call(backward, [dy, *kept, y], shapes)

        for parameter in self.params.values():
            run.read(parameter)
        return y, trace_backward


class _Uploading:
    """A generator whose arrays go to the device, so that a user's layer draws the same numbers on any."""

    def __init__(self, rng: np.random.Generator, backend: Backend) -> None:
        self._rng, self._backend = rng, backend

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def draw(*args: Any, **options: Any) -> Any:
            drawn = getattr(self._rng, name)(*args, **options)
            return self._backend.upload(drawn) if isinstance(drawn, np.ndarray) else drawn

        return draw


def fill(target: Array, result: Any, what: str, backend: Backend) -> None:
    """Copy what a user's code returned, which must never be broadcast."""
    if getattr(result, "shape", None) != target.shape:
        raise ValueError(f"{what} has shape {getattr(result, 'shape', None)}, but must have {target.shape}")
    backend.write(target, result)
