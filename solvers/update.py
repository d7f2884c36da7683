"""Turns solvers' rules into kernels.

Numbers (rates, decays, betas, the step) are read from device memory, so changing one costs a small write.
Only a change of structure, such as `amsgrad` or a momentum of zero, needs the rule traced again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .checks import is_mixed, package_of
from .compiler import Array, Plan, Tensor, TraceError, backend_for
from .compiler.kernel import Kernel, walk
from .compiler.view import View
from .options import Edits, options_of, revision_of, stand_in, values_of
from .periodic import jobs_of, run_jobs
from .registry import is_built_in, overrides
from .regularizers import Regularizer
from .rule import Rule, State, Trainee
from .state import BFLOAT16, narrowed, rounding_noise, widened


class Rows(NamedTuple):
    """A gradient for only some rows of a matrix, or for some columns if `axis` is 1. Only those are updated."""

    slots: Tensor  # different row numbers, among any number of -1
    gradient: Tensor  # a row for each slot, of zeros for -1
    axis: int

    def of(self, whole: Tensor) -> Tensor:
        return (whole.T if self.axis else whole).rows(self.slots)

    def where_used(self, rows: Any, otherwise: Any) -> Any:
        """These rows, but `otherwise` in each empty slot."""
        return np.where(self.slots[:, None] >= 0, rows, otherwise)


class _Number(Tensor):
    """An option read at run time, which `if` may still test for being zero."""

    def __init__(self, tensor: Tensor, value: float) -> None:
        super().__init__(tensor.plan, tensor.node, ())
        self.is_nonzero = bool(value)

    def __bool__(self) -> bool:
        return self.is_nonzero

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To a user's `isinstance` it is the float that it stands for."""
        return _Number if package_of(sys._getframe(1)) == "solvers" else float


def _with_floats(change: Callable[[float], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_with_floats(change, item) for item in value)
    return change(value) if isinstance(value, float) else value


@cache
def _mixed_options(cls: type[Rule]) -> set[str]:
    """These are built in, so that the rule's code for a plain number is given one."""
    return {name for name, option in options_of(cls).items() if is_mixed(option.annotation)} - {"lr"}


def _options(trainee: Trainee, change: Callable[[float], Any]) -> dict[str, Any]:
    """The solver's options as they apply to this parameter, with each float that is read at run time changed."""
    values = values_of(trainee.solver) | dict(zip(("lr", "weight_decay"), trainee.rates, strict=True))
    mixed = _mixed_options(type(trainee.solver))  # type: ignore[arg-type]
    return {name: x if name in mixed else _with_floats(change, x) for name, x in values.items()}


def _in_full(value: Any) -> object:
    """A form that can be compared. A `repr` would round an array, and leave out the middle of a long one."""
    if isinstance(value, Mapping | list | tuple):
        return list(map(_in_full, value.items() if isinstance(value, Mapping) else value))
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


class Update:
    """One update of several parameters, all on one device, each by its own solver."""

    def __init__(self, trainees: Sequence[Trainee]) -> None:
        self.trainees, self.backend = trainees, backend_for(trainees[0].parameter.device)
        for trainee in trainees:  # all of them, before any is changed
            trainee.check_shapes()
        for trainee in {type(x.solver): x for x in trainees if not is_built_in(type(x.solver))}.values():
            _require_repeatable(trainee)
        self._buffers = [trainee.buffers() for trainee in trainees]
        # These are held so that their ids stay theirs.
        self._held = [(x.parameter.value, x.parameter.regularizers) for x in trainees]
        all_jobs = map(jobs_of, (x.solver for x in trainees), self._buffers)
        self._jobs = {k: jobs for k, jobs in enumerate(all_jobs) if jobs}
        self._wait: int | None = None  # steps until a job is due, so that no step need ask the device
        self._looks = Edits.looks
        self._grad_scales = self.backend.zeros((len(trainees),), np.float64)  # at the latest update, for jobs
        self.doubted = [k for k, trainee in enumerate(trainees) if _may_give_nan(trainee.solver)]
        self._probes = self.backend.zeros((len(trainees),), np.float64)  # NaN where a doubted rule has failed
        self._structure, numbers = self._describe(trainees)
        self._numbers = self.backend.copy_of(numbers)

    def _describe(self, trainees: Sequence[Trainee]) -> tuple[object, np.ndarray]:
        structure, numbers = [], []

        def noted(number: float) -> bool:
            numbers.append(number)
            return bool(number)

        for trainee in trainees:
            solver, name, parameter, _ = trainee
            things = (parameter.value, *parameter.regularizers, *trainee.held.values())
            settings = _options(trainee, noted), revision_of(solver)
            structure.append((id(solver), name, list(map(id, things)), _in_full(settings)))
        return structure, np.array(numbers)

    def adapt(self, trainees: Sequence[Trainee]) -> bool:
        """Take up edited numbers. False if more than numbers has changed, so that a new update is needed."""
        (structure, numbers), self._wait = self._describe(trainees), None
        if structure == self._structure:
            self.backend.write(self._numbers, numbers)
        return structure == self._structure

    @property
    def step_counts(self) -> list[Array]:
        return [buffers["step"] for buffers in self._buffers]

    def horizon(self) -> int:
        """How many updates may be taken before `advance` must be called."""
        if self._wait is None or self._looks != Edits.looks:
            self._look()
        return self._wait or sys.maxsize

    def _look(self) -> dict[int, int]:
        """Read the step of each trainee that has periodic work, and so the time until more is due."""
        self._looks = Edits.looks
        steps = {k: int(self.backend.read(self._buffers[k]["step"])) for k in self._jobs}
        self._wait = min((job.wait(steps[k]) for k, jobs in self._jobs.items() for job in jobs), default=0)
        return steps

    def advance(self, count: int, trainees: Sequence[Trainee], gradient_of: Callable[[Any], Array]) -> None:
        """So many updates have been taken. Do any periodic work that is due, with each parameter's latest gradient."""
        if self._wait and self._wait > count and self._looks == Edits.looks:
            self._wait -= count
        elif self._jobs and count:
            read = self.backend.read

            def gradient(k: int) -> np.ndarray:
                return read(gradient_of(trainees[k].parameter)) * float(read(self._grad_scales)[k])

            run_jobs(
                (job, trainees[k], self._buffers[k], step, partial(gradient, k))
                for k, step in self._look().items()
                for job in self._jobs[k]
                if step and job.wait(step - 1) == 1
            )

    def fault(self, trainees: Sequence[Trainee]) -> str | None:
        """If a rule's result has stopped an update, whose it was. This is told only once."""
        probes = self.backend.read(self._probes).tolist() if self.doubted else []
        for trainee in (trainees[k] for k in self.doubted if np.isnan(probes[k])):
            self.backend.write(self._probes, np.zeros(len(trainees)))
            self._wait = None
            kind = type(trainee.solver).__name__
            return f"{kind}.direction gave {trainee.title!r} a value that is not finite"
        return None

    def trace(
        self,
        plan: Plan,
        lr_scales: Sequence[Tensor],
        gradients: Sequence[Tensor | Rows],
        grad_scales: Sequence[Tensor | float],
        watch: Callable[[int, Tensor, Tensor], None] | None = None,
        failed: Tensor | None = None,
    ) -> None:
        """Add the update to the plan.

        `watch` is given each trainee's number, Σw² and Σ(change of w)². Rules that might give a value that is
        not finite are tried first, with nothing written; if one does, it sets `failed`, the plan's guard.
        """
        numbers, places = plan.array(self._numbers), count()
        values = [g.gradient if isinstance(g, Rows) else g for g in gradients]
        scales = self._with_shared_norm(plan, values, grad_scales)
        all_rows = [g if isinstance(g, Rows) else None for g in gradients]
        all_options = [_options(x, lambda n: _Number(numbers[next(places)], n)) for x in self.trainees]

        def stepped(k: int, step: Tensor) -> tuple[Tensor, Tensor, dict[str, tuple[Tensor, Any]]]:
            """The weights, their new values, and each buffer with its new value."""
            trainee, options, rows = self.trainees[k], all_options[k], all_rows[k]
            whole = plan.array(trainee.parameter.value)
            plan.dtype = whole.dtype
            solver = stand_in(trainee.solver, options | {"lr": options["lr"] * lr_scales[k]})
            buffers = {name: plan.array(x) for name, x in self._buffers[k].items() if name != "step"}
            w = rows.of(whole) if rows else whole
            held = {name: rows.of(x) if rows and x.shape == whole.shape else x for name, x in buffers.items()}
            state = _state(held, w.dtype, step.astype(np.float64))
            traced = trainee._replace(solver=solver)
            new = traced.stepped(_priors(trainee, plan, rows), w.copy(), scaled(values[k], scales[k]), state)
            return w, new, _changes(held, state)

        if self.doubted and failed is not None:
            probes = plan.array(self._probes)
            for k in self.doubted:
                plan.fence()
                _, new, changes = stepped(k, plan.array(self._buffers[k]["step"]) + 1)
                results: list[Any] = [new, *(x for _, x in changes.values() if isinstance(x, Tensor))]
                if rows := all_rows[k]:
                    results = [rows.where_used(x, 0) for x in results]
                plan.assign((probes[k], sum((x.astype(new.dtype) * 0).sum() for x in results)))
            plan.fence()
            plan.assign((failed, np.isnan(probes.sum())))
        if self._jobs:
            plan.fence()
            plan.assign(*((plan.array(self._grad_scales)[k], scales[k]) for k in self._jobs))
        for k, buffers in enumerate(self._buffers):
            plan.fence()
            step, rows = plan.array(buffers["step"]), all_rows[k]
            plan.assign((step, step + 1))
            w, new, changes = stepped(k, step)
            # An empty slot's gradient is 0. Using that as the filler lets both sums join the update's kernel.
            terms = [rows.where_used(x, values[k]) if rows else x for x in (w, new - w)]
            sums = [(x * x).sum().stored() for x in terms] if watch else []
            for name, (x, value) in changes.items():
                if x.dtype == BFLOAT16:
                    like, salt = values[k] if rows and x.ndim else x, list(buffers).index(name)
                    value = value if isinstance(value, Tensor) else plan.full((), value)
                    changes[name] = x, narrowed(value, x.dtype, rounding_noise(like, step, salt))
            _assign_together(plan, (w, new), *changes.values())
            if watch:
                watch(k, *sums)
        plan.fence()

    def _with_shared_norm(
        self, plan: Plan, gradients: Sequence[Tensor], scales: Sequence[Tensor | float]
    ) -> list[Tensor | float]:
        sharing = [k for k, trainee in enumerate(self.trainees) if trainee.shares_norm]
        if not sharing:
            return list(scales)
        squares = plan.empty((len(sharing),), np.float64)
        for place, k in enumerate(sharing):
            plan.fence()
            plan.assign((squares[place], ((gradients[k] * scales[k]) ** 2).sum()))
        plan.fence()
        norm = np.sqrt(squares.sum())
        divisor: Any = np.where(norm > 0, norm, 1)
        divisor.stored()
        return [scale / divisor if k in sharing else scale for k, scale in enumerate(scales)]


def scaled(gradient: Tensor, scale: Tensor | float) -> Tensor:
    """With a plain 1 it stays the array that it is, which a matrix product can read without a copy."""
    return gradient * scale if isinstance(scale, Tensor) or scale != 1 else gradient.copy()


def _may_give_nan(solver: Rule) -> bool:
    """Whether its rule might give NaN from finite gradients. Built-in ones can only by dividing by an eps of 0."""
    epsilons = (x for name, x in values_of(solver).items() if name.endswith("eps"))
    return overrides(type(solver), "direction") or not all(epsilons)


def _state(held: Mapping[str, Tensor], dtype: np.dtype, step: Tensor) -> State:
    return SimpleNamespace(**{name: widened(x).astype(dtype).copy() for name, x in held.items()}, step=step)


def _changes(held: Mapping[str, Tensor], state: State) -> dict[str, tuple[Tensor, Any]]:
    """Each buffer that the rule has set, with its new value."""
    changes = {}
    for name, old in held.items():
        new = getattr(state, name)
        if getattr(new, "node", None) is not old.node:
            changes[name] = old, old.plan.constant(new) if isinstance(new, np.ndarray) else new
    return changes


def _assign_together(plan: Plan, *pairs: tuple[Tensor, Any]) -> None:
    """Like `plan.assign`, for the weights and then their buffers. Buffers of other shapes wait in scratch memory."""
    (w, new), *buffers = pairs
    others = [(x, plan.empty(x.shape, x.dtype), value) for x, value in buffers if x.shape != w.shape]
    for _, scratch, value in others:
        plan.assign((scratch, value))
    alike = [(x, value) for x, value in buffers if x.shape == w.shape]
    read = {node.value.buffer for node in walk([new.node]) if node.op == "load"}
    if alike and read.isdisjoint(x.layout.buffer for x, _ in alike):
        plan.assign(*alike)  # alone, they can join the earlier kernel that has worked them out already
        alike = []
    plan.assign((w, new), *alike)
    for x, scratch, _ in others:
        plan.assign((x, scratch))


def _priors(trainee: Trainee, plan: Plan, rows: Rows | None = None) -> list[Regularizer]:
    def traced(value: Any) -> Tensor:
        tensor = plan.constant(np.asarray(value))
        return rows.of(tensor.broadcast_to(trainee.parameter.value.shape)) if rows and tensor.ndim else tensor

    priors = trainee.parameter.regularizers
    return [stand_in(p, {name: traced(x) for name, x in values_of(p).items()}) for p in priors]


def _sketch(trainee: Trainee) -> tuple[Plan, list[Tensor]]:
    """One update, on arrays that are never made; and those arrays."""
    parameter = trainee.parameter
    plan = Plan(backend_for("numpy"), parameter.value.dtype)
    w, g = plan.empty(parameter.value.shape), plan.empty(parameter.value.shape)
    held = {name: plan.empty(shape) for name, shape in trainee.buffer_shapes.items()}
    state = _state(held, w.dtype, plan.full((), 1, np.float64))
    new = trainee.stepped(_priors(trainee, plan), w.copy(), g.copy(), state)
    _assign_together(plan, (w, new), *_changes(held, state).values())
    return plan, [w, g, *held.values()]


def _require_repeatable(trainee: Trainee) -> None:
    """A rule is run only to trace it, so what it draws or counts for itself would stand still."""
    trainee = trainee._replace(solver=stand_in(trainee.solver, {"_is_copied": False}))
    if _sketch(trainee)[0].fingerprint() != _sketch(trainee)[0].fingerprint():
        raise TraceError(
            f"{type(trainee.solver).__name__}.direction differs from call to call, but is traced once and replayed; "
            "keep what changes in `state`, and add any noise to `.grad`"
        )


def is_elementwise(trainee: Trainee, has_whole_rows: bool = False) -> bool:
    """Whether each weight's step depends on no other weight, so that any rows can be updated alone.

    A rule that `has_whole_rows` of a matrix may also reverse the weights within each.
    """
    plan, arrays = _sketch(trainee)
    if trainee.shares_norm or any(x.shape not in ((), arrays[0].shape) for x in arrays):
        return False
    sizes = {x.layout.buffer: x.size for x in arrays}
    reversible = arrays[0].shape[-1] if has_whole_rows else 0

    def is_plain(view: View) -> bool:
        """False for one that gives positions, or only some of an array's elements, or reverses them."""
        is_whole = bool(view.buffer) and sizes.get(view.buffer, view.count) == view.count
        return is_whole and all(-stride * count <= reversible for axis in view.axes for count, stride in axis)

    kernels = (kernel for kernel in plan.instructions if isinstance(kernel, Kernel))
    return all(not kernel.reduced and all(map(is_plain, kernel.views)) for kernel in kernels)
