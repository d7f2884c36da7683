"""Turns solvers' rules into kernels.

Numbers (rates, decays, betas, the step) are read from device memory, so changing one costs a small write.
Only a change of structure, such as `amsgrad` or a momentum of zero, needs the rule traced again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, count
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .checks import NonNegative, checked
from .compiler import Array, Plan, Tensor, TraceError, backend_for
from .compiler.kernel import Kernel
from .options import Configurable, Edits, values_of
from .parameter import Parameter
from .registry import is_built_in
from .regularizers import Regularizer
from .rule import Rule, Trainee
from .state import narrowed, rounding_noise, widened

T = TypeVar("T", bound=Configurable)


class Rows(NamedTuple):
    """A gradient for only some rows of a matrix, or for some columns if `axis` is 1. Only those are updated."""

    slots: Tensor  # different row numbers, among any number of -1
    gradient: Tensor  # a row for each slot, of zeros for -1
    axis: int

    def of(self, whole: Tensor) -> Tensor:
        return (whole.T if self.axis else whole).rows(self.slots)


class _Number(Tensor):
    """An option read at run time, which `if` may still test for being zero."""

    def __init__(self, tensor: Tensor, value: float) -> None:
        super().__init__(tensor.plan, tensor.node, ())
        self.is_nonzero = bool(value)

    def __bool__(self) -> bool:
        return self.is_nonzero


def _with_floats(change: Callable[[float], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_with_floats(change, item) for item in value)
    return change(value) if isinstance(value, float) else value


def _options(trainee: Trainee, change: Callable[[float], Any]) -> dict[str, Any]:
    """The solver's options as they apply to this parameter, with each float changed."""
    solver, _, parameter = trainee
    scaled = {"lr": solver.lr * parameter.lr_mult, "weight_decay": solver.weight_decay * parameter.wd_mult}
    return {name: _with_floats(change, value) for name, value in (values_of(solver) | scaled).items()}


def _stand_in(original: T, options: Mapping[str, Any]) -> T:
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **options)
    return copy


class Update:
    """One update of several parameters, all on one device, each by its own solver."""

    def __init__(self, trainees: Sequence[Trainee]) -> None:
        self.trainees, self.backend = trainees, backend_for(trainees[0].parameter.device)
        for trainee in trainees:  # all of them, before any is changed
            trainee.check_shapes()
        for trainee in {type(x.solver): x for x in trainees if not is_built_in(type(x.solver))}.values():
            _require_repeatable(trainee)
        self._buffers = [trainee.buffers() for trainee in trainees]
        self._held = [(p.value, p.regularizers) for _, _, p in trainees]  # so that their ids stay theirs
        self._structure, numbers = self._describe(trainees)
        self._numbers = self.backend.copy_of(numbers)

    def _describe(self, trainees: Sequence[Trainee]) -> tuple[object, np.ndarray]:
        structure, numbers = [], []

        def noted(number: float) -> bool:
            numbers.append(number)
            return bool(number)

        for trainee in trainees:
            solver, name, parameter = trainee
            things = (parameter.value, *parameter.regularizers, *trainee.held.values())
            structure.append((id(solver), name, list(map(id, things)), repr(_options(trainee, noted))))
        return structure, np.array(numbers)

    def adapt(self, trainees: Sequence[Trainee]) -> bool:
        """Take up edited numbers. False if more than numbers has changed, so that a new update is needed."""
        structure, numbers = self._describe(trainees)
        if structure == self._structure:
            self.backend.write(self._numbers, numbers)
        return structure == self._structure

    @property
    def step_counts(self) -> list[Array]:
        return [buffers["step"] for buffers in self._buffers]

    def trace(
        self,
        plan: Plan,
        lr_scale: Tensor,
        gradients: Sequence[Tensor | Rows],
        grad_scales: Sequence[Tensor],
        watch: Callable[[int, Tensor, Tensor], None] | None = None,
    ) -> None:
        """Add the update to the plan. `watch` is given each trainee's number, Σw² and Σ(change of w)²."""
        numbers, places = plan.array(self._numbers), count()
        values = [g.gradient if isinstance(g, Rows) else g for g in gradients]
        scales = self._with_shared_norm(plan, values, grad_scales)
        for k, (trainee, buffers) in enumerate(zip(self.trainees, self._buffers, strict=True)):
            plan.fence()
            plan.dtype = trainee.parameter.value.dtype
            options = _options(trainee, lambda value: _Number(numbers[next(places)], value))
            traced = trainee._replace(
                solver=_stand_in(trainee.solver, options | {"lr": options["lr"] * lr_scale})
            )
            step = plan.array(buffers["step"])
            plan.assign((step, step + 1))
            rows = given if isinstance(given := gradients[k], Rows) else None
            part = rows.of if rows else lambda whole: whole
            w = part(plan.array(trainee.parameter.value))
            held = {name: part(plan.array(buffers[name])) for name in trainee.buffer_names}
            state = SimpleNamespace(**{name: widened(x).astype(w.dtype).copy() for name, x in held.items()})
            state.step = step.astype(np.float64)
            new = traced.stepped(_priors(trainee, plan, rows), w.copy(), values[k] * scales[k], state)
            # An empty slot's gradient is 0. Using that as the filler lets both sums join the update's kernel.
            terms: Any = [
                np.where(rows.slots[:, None] >= 0, x, values[k]) if rows else x for x in (w, new - w)
            ]
            sums = [(x * x).sum().stored() for x in terms] if watch else []
            noises = [
                rounding_noise(values[k] if rows else x, step, salt) for salt, x in enumerate(held.values())
            ]
            kept = [
                (x, narrowed(getattr(state, name), x.dtype, noise))
                for (name, x), noise in zip(held.items(), noises, strict=True)
            ]
            plan.assign((w, new), *kept)
            if watch:
                watch(k, *sums)
        plan.fence()

    def _with_shared_norm(
        self, plan: Plan, gradients: Sequence[Tensor], scales: Sequence[Tensor]
    ) -> list[Tensor]:
        sharing = {
            k: place for place, k in enumerate(k for k, t in enumerate(self.trainees) if t.shares_norm)
        }
        if not sharing:
            return list(scales)
        squares = plan.empty((len(sharing),), np.float64)
        for k, place in sharing.items():
            plan.fence()
            plan.assign((squares[place], ((gradients[k] * scales[k]) ** 2).sum()))
        plan.fence()
        norm = np.sqrt(squares.sum())
        divisor: Any = np.where(norm > 0, norm, 1)
        divisor.stored()
        return [scale / divisor if k in sharing else scale for k, scale in enumerate(scales)]


def _priors(trainee: Trainee, plan: Plan, rows: Rows | None = None) -> list[Regularizer]:
    def traced(value: Any) -> Tensor:
        tensor = plan.constant(np.asarray(value))
        return rows.of(tensor.broadcast_to(trainee.parameter.value.shape)) if rows and tensor.ndim else tensor

    priors = trainee.parameter.regularizers
    return [_stand_in(p, {name: traced(x) for name, x in values_of(p).items()}) for p in priors]


def _sketch(trainee: Trainee) -> tuple[Plan, list[Tensor]]:
    """One update, on arrays that are never made; and those arrays."""
    parameter = trainee.parameter
    plan = Plan(backend_for("numpy"), parameter.value.dtype)
    w, g, *buffers = arrays = [
        plan.empty(parameter.value.shape) for _ in range(2 + len(trainee.buffer_names))
    ]
    held = dict(zip(trainee.buffer_names, buffers, strict=True))
    state = SimpleNamespace(**{name: x.copy() for name, x in held.items()}, step=plan.full((), 1, np.float64))
    new = trainee.stepped(_priors(trainee, plan), w.copy(), g.copy(), state)
    plan.assign((w, new), *((x, getattr(state, name)) for name, x in held.items()))
    return plan, arrays


def _require_repeatable(trainee: Trainee) -> None:
    """A rule is run only to trace it, so what it draws or counts for itself would stand still."""
    trainee = trainee._replace(solver=_stand_in(trainee.solver, {"_is_copied": False}))
    first, second = (
        [x.code for x in plan.instructions if isinstance(x, Kernel)]
        + [x.array.tobytes() for x in plan.buffers.values()]
        for plan, _ in (_sketch(trainee), _sketch(trainee))
    )
    if first != second:
        raise TraceError(
            f"{type(trainee.solver).__name__}.direction differs from call to call, but is traced once and replayed; "
            "keep what changes in `state`, and add any noise to `.grad`"
        )


def is_elementwise(trainee: Trainee) -> bool:
    """Whether each weight's step depends on no other weight, so that any rows can be updated alone."""
    plan, arrays = _sketch(trainee)
    views = {x.layout.buffer: x.layout for x in arrays}
    return not trainee.shares_norm and all(
        not kernel.reduced and all(views.get(view.buffer, view).count == view.count for view in kernel.views)
        for kernel in plan.instructions
        if isinstance(kernel, Kernel)
    )


def trained(params: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """Those of a user's parameters that are to be updated."""
    if not isinstance(params, Mapping) or not all(isinstance(p, Parameter) for p in params.values()):
        raise TypeError(
            f'params must map names to Parameters, like {{"w": Parameter(w)}}, not {params!r:.200}'
        )
    for (first, a), (second, b) in combinations(params.items(), 2):
        if a.device != b.device:
            raise ValueError(
                f"{first!r} is on {a.device} and {second!r} on {b.device}; use a solver for each"
            )
        if np.may_share_memory(a.value, b.value) and np.shares_memory(a.value, b.value):
            raise ValueError(
                f"{first!r} and {second!r} share their memory, and would be updated twice; give one"
            )
    return {name: parameter for name, parameter in params.items() if parameter.is_trained}


class Stepper:
    """A solver's own planned update, checked once and then replayed for as long as nothing changes."""

    def __init__(self, trainees: Sequence[Trainee]) -> None:
        self.params: dict[str, Parameter] = {}
        self.edits, self.scales = -1, (1.0, 1.0)
        self.update = Update(trainees) if trainees else None
        self.run: Callable[[int], None] = lambda times: None
        if self.update:
            backend = self.update.backend
            plan, self._scales = Plan(backend, np.float32), backend.copy_of(np.ones(2))
            scales, gradients = plan.array(self._scales), [plan.array(x.parameter.grad) for x in trainees]
            self.update.trace(plan, scales[0], gradients, [scales[1]] * len(trainees))
            self.run = backend.program(plan.compile())
            self.update.trainees = ()  # which hold the solver, and the solver holds this

    @staticmethod
    def fitting(solver: Rule, params: Mapping[str, Parameter], old: Stepper | None) -> Stepper:
        is_checked = old and params == old.params
        active = {name: p for name, p in params.items() if p.is_trained} if is_checked else trained(params)
        trainees = [Trainee(solver, name, parameter) for name, parameter in active.items()]
        stepper = old if old and old.update and old.update.adapt(trainees) else Stepper(trainees)
        stepper.params, stepper.edits = dict(params), Edits.count
        return stepper

    def set_scales(self, lr_scale: float, grad_scale: float) -> None:
        self.scales = checked("lr_scale", NonNegative, lr_scale), checked("grad_scale", float, grad_scale)
        if self.update:
            self.update.backend.write(self._scales, np.array(self.scales))
