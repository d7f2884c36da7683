"""The planned update of a solver that is used on its own, through `solver.step`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import combinations
from operator import attrgetter

import numpy as np

from .checks import NonFiniteError, NonNegative, checked
from .compiler import Plan
from .compiler.backend import is_on_gpu
from .options import Edits
from .parameter import Parameter
from .rule import Rule, Trainee
from .update import Update

UNWATCHED = 64  # steps that a solver on its own takes on a GPU before it waits to see whether its rule failed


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
            self._failed, self._unwatched = backend.zeros((), np.int64), 0
            failed = plan.array(self._failed)
            with plan.unless(failed) if self.update.doubted else nullcontext():
                lr_scales, grad_scales = ([scales[k]] * len(trainees) for k in (0, 1))
                self.update.trace(plan, lr_scales, gradients, grad_scales, failed=failed)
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

    def step(self, solver: Rule) -> None:
        """Take a step, raise if its rule failed, and do any periodic work that is due."""
        if not (update := self.update) or (update.horizon() == sys.maxsize and not update.doubted):
            return self.run(1)
        self.run(1)
        trainees = [Trainee(solver, name, p) for name, p in self.params.items() if p.is_trained]
        self._unwatched = (self._unwatched + 1) % (UNWATCHED if is_on_gpu(self._failed) else 1)
        if (not self._unwatched or update.horizon() == 1) and (fault := update.fault(trainees)):
            update.backend.write(self._failed, np.zeros(()))
            raise NonFiniteError(
                f"{fault}, so nothing was changed from then on; check the rule and the gradient"
            )
        update.advance(1, trainees, attrgetter("grad"))

    def set_scales(self, lr_scale: float, grad_scale: float) -> None:
        self.scales = checked("lr_scale", NonNegative, lr_scale), checked("grad_scale", float, grad_scale)
        if self.update:
            self.update.backend.write(self._scales, np.array(self.scales))
