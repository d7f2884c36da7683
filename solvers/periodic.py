"""Work that a solver does only every so many steps. It runs on the host between updates, so it may use all of NumPy."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

import numpy as np

from .checks import Count, NonFiniteError, Whole, checked, nearest, warn
from .compiler import backend_for
from .compiler.backend import one_blas_thread
from .options import UnknownOptionError, values_of
from .registry import is_built_in
from .rule import Rule, Trainee, only_zeros, timings_of
from .state import Buffers, narrowed, widened

Method = TypeVar("Method", bound=Callable[..., None])
Gradient = Callable[[], np.ndarray]

ONLY_STATE = "a periodic method can only set the buffers in `state`, for `direction` to use"


class PeriodicFailure(NonFiniteError):
    """A solver's periodic work gave a value that is not finite."""


def periodic(every: int | str, first: int = 0, doubling: bool = False) -> Callable[[Method], Method]:
    """Have a solver's method(self, w, g, state) called after each of the `first` steps and then `every` so many.

    `every` is a number, or the name of an option. With `doubling` it is also called after steps 1, 2, 4, 8 and so on,
    below `every`. The method is given that step's new weights and its gradient as NumPy arrays, and changes the
    buffers in `state`.
    """
    timing = checked("every", Count | str, every), checked("first", Whole, first), doubling

    def mark(method: Method) -> Method:
        vars(method)["periodic"] = timing
        return method

    return mark


def only_with(*buffers: str, reads: str = "") -> Callable[[Method], Method]:
    """Spare a built-in solver's periodic method the parameters that have none of these buffers.

    `reads` names the arguments to fetch from the device: "w", "g" or "wg". Any other is given as zeros.
    """

    def mark(method: Method) -> Method:
        vars(method).update(only_with=buffers, reads=reads)
        return method

    return mark


class Job(NamedTuple):
    """One periodic method of a solver."""

    method: str
    every: int
    first: int
    doubling: bool

    def wait(self, step: int) -> int:
        """How many more steps are taken, after this one, before it is called."""
        if self.doubling and step >= self.first and (power := 1 << step.bit_length()) < self.every:
            return power - step
        return 1 if step < self.first else self.every - step % self.every


def jobs_of(solver: Rule, buffers: Buffers) -> list[Job]:
    """Those for a parameter with these buffers."""
    timings = timings_of(type(solver))  # type: ignore[arg-type]
    return [
        Job(name, _period(solver, name, every), *rest)
        for name, (every, *rest) in timings.items()
        if not (is_built_in(type(solver)) and _is_idle(getattr(solver, name), buffers))
    ]


def _period(solver: Rule, method: str, every: int | str) -> int:
    if isinstance(every, str) and not hasattr(solver, every):
        raise UnknownOptionError(
            f"{type(solver).__name__}.{method} takes its period from {every!r}, which is no option; "
            f"{nearest(every, values_of(solver))}"
        )
    return checked(str(every), Count, getattr(solver, every) if isinstance(every, str) else every)


def _is_idle(method: Callable[..., None], buffers: Buffers) -> bool:
    return buffers.keys().isdisjoint(getattr(method, "only_with", buffers))


class _HostState(SimpleNamespace):
    """Copies a buffer only once it is asked for, as most periodic work leaves the large ones alone."""

    __slots__ = ("_fetch",)

    def __init__(self, fetch: Callable[[str], np.ndarray], step: int) -> None:
        self._fetch, self.step = fetch, step

    def __getattr__(self, name: str) -> np.ndarray:
        setattr(self, name, values := self._fetch(name))
        return values


def run_jobs(due: Iterable[tuple[Job, Trainee, Buffers, int, Gradient]]) -> None:
    """Do each job for its parameter, given its buffers, its step and a function that fetches its gradient."""
    # The number of BLAS's threads could also change the results.
    with one_blas_thread(), np.errstate(all="ignore"):
        for each in due:
            _run(*each)


def _run(job: Job, trainee: Trainee, buffers: Buffers, step: int, gradient: Gradient) -> None:
    """The buffers change only if all the results are sound."""
    parameter, where = trainee.parameter, f"{type(trainee.solver).__name__}.{job.method}"
    backend, dtype = backend_for(parameter.device), parameter.value.dtype

    def fetch(name: str) -> np.ndarray:
        if name not in buffers:
            raise AttributeError(
                f"{where} reads state.{name}, which is not among the buffers of {trainee.title!r}"
            )
        return np.array(widened(backend.read(buffers[name])), dtype)

    state, method = _HostState(fetch, step), getattr(trainee.solver, job.method)
    reads = getattr(method, "reads", "wg") if is_built_in(type(trainee.solver)) else "wg"
    zeros = only_zeros(parameter.value.shape)
    w = backend.read(parameter.value).view() if "w" in reads else zeros
    w.flags.writeable = False
    try:
        if method(w, gradient() if "g" in reads else zeros, state) is not None:
            warn(f"what {where} returns is not used; {ONLY_STATE}")
        results = {name: np.asarray(x, dtype) for name, x in vars(state).items() if name != "step"}
        faults = [f"state.{name} is not finite" for name, x in results.items() if not np.isfinite(x).all()]
    except np.linalg.LinAlgError as error:
        faults = [str(error)]
    except ValueError as error:
        if "read-only" in str(error):
            error.add_note(f"In {where}, w cannot be changed; {ONLY_STATE}")
        raise
    if faults:
        raise PeriodicFailure(
            f"{where} failed for {trainee.title!r} after its step {step}: {faults[0]}. "
            "The weights and buffers are as that step left them; mend the method"
        )
    trainee.check_results(job.method, results, {name: x.shape for name, x in buffers.items()})
    for name, values in results.items():
        backend.write(buffers[name], np.asarray(narrowed(values, buffers[name].dtype)))
