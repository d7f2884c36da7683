"""The two kinds of update: each layer's own rule, planned into the step; and a line search over the whole net."""

from collections.abc import Mapping, Sequence

import numpy as np

from solvers import LBFGS, NonFiniteError
from solvers.compiler import Segment
from solvers.rule import Trainee
from solvers.update import Update, is_elementwise

from ..layers.parameters import lazy_axis
from ..runtime.step import Counters, PlannedStep
from .processes import SingleProcess
from .state import Run


class PerLayerRules:
    """The solvers are traced into the step's commit, so many updates can run with no Python between them."""

    def __init__(self, run: Run, processes: SingleProcess) -> None:
        self.run, self.processes = run, processes

    def check(self, trainees: Mapping[str, Trainee]) -> None:
        """Raise unless it can train these parameters, with this run's options."""
        for name, trainee in trainees.items():
            if lazy_axis(trainee.parameter) is None:
                continue
            if self.processes.has_communicator:
                why = "comm: replicas sum whole gradients"
            elif not self._is_elementwise(trainee):
                rule = " and ".join(
                    type(x).__name__ for x in (trainee.solver, *trainee.parameter.regularizers)
                )
                why = (
                    f"{rule}: there a weight's step depends on the others, which a lazy update does not visit"
                )
            else:
                continue
            raise ValueError(f"{name!r} is lazy, which does not combine with {why}; leave out one of them")

    def _is_elementwise(self, trainee: Trainee) -> bool:
        return is_elementwise(trainee, has_whole_rows=lazy_axis(trainee.parameter) == 0)

    def check_output_grad(self) -> None:
        """Raise unless it can take an update from gradients alone."""

    def adapt(self, step: PlannedStep, trainees: Mapping[str, Trainee]) -> bool:
        """Take up edited numbers. False if more has changed, so that the step needs a new `traced` update."""
        return bool(step.update and step.update.adapt(list(trainees.values())))

    def traced(self, trainees: Mapping[str, Trainee]) -> Update | None:
        return Update(list(trainees.values()))

    def apply(self, step: PlannedStep, gradients: Sequence[Segment], factor: float, drawn: int) -> bool:
        """Run an update's last gradients, and take it. False if it was not finite, and so changed nothing."""
        return step.succeeds(step.program(*gradients, step.commit, *step.write_out), 1)


class LineSearch(PerLayerRules):
    """LBFGS evaluates the batch several times from the host, and the step's commit only moves the statistics."""

    def __init__(self, run: Run, processes: SingleProcess, solver: LBFGS) -> None:
        super().__init__(run, processes)
        self.solver = solver

    def check(self, trainees: Mapping[str, Trainee]) -> None:
        if self.processes.has_communicator:
            raise ValueError(
                "LBFGS does not combine with comm: its line search takes many gradients to an update, "
                "and replicas sum only one; leave out comm"
            )
        super().check(trainees)
        self.solver.check_parameters({name: trainee.parameter for name, trainee in trainees.items()})
        options = self.run.options
        if len(self.run.scheduler.tracks) > 1:
            raise ValueError("LBFGS takes one step for the whole net, so give it one schedule")
        if options.accumulate > 1 or self.run.clipping.rules or options.loss_scale is not None:
            raise ValueError(
                "LBFGS needs each batch's true gradient, so leave out accumulate, clip_norm and loss_scale"
            )

    def _is_elementwise(self, trainee: Trainee) -> bool:
        return False

    def check_output_grad(self) -> None:
        raise ValueError(
            "LBFGS searches along the loss, so it takes no output_grad; give the net a loss, and y"
        )

    def adapt(self, step: PlannedStep, trainees: Mapping[str, Trainee]) -> bool:
        self.check(trainees)
        return step.update is None

    def traced(self, trainees: Mapping[str, Trainee]) -> None:
        return None

    def apply(self, step: PlannedStep, gradients: Sequence[Segment], factor: float, drawn: int) -> bool:
        """Each evaluation has the same dropout mask, and the statistics move once, by the first."""
        backend, parameters, program = step.backend, step.parameters.values(), step.program(*gradients)
        watched = [step.totals, *(x.staged for x in step.statistics.values()), *(p.grad for p in parameters)]
        before = [np.array(backend.read(p.value)) for p in parameters]
        first: list[np.ndarray] = []

        def closure() -> float:
            step.set_counters(Counters(drawn=drawn))
            program(1)
            if not first:
                first.extend(np.array(backend.read(array)) for array in watched)
            is_finite = all(np.isfinite(x).all() for x in first[: 1 + len(step.statistics)])
            return step.loss_of(step.get_totals()) if is_finite else np.nan

        try:
            self.solver.minimize(step.parameters, closure, factor)
        except NonFiniteError:
            return False
        for array, values in zip(watched, first, strict=True):
            backend.write(array, values)
        step.program(step.commit)(1)
        after = [backend.read(p.value) for p in parameters]
        sums = [((old * old).sum(), ((new - old) ** 2).sum()) for old, new in zip(before, after, strict=True)]
        backend.write(step.figures[1:], np.transpose(sums))
        return True


def method_for(run: Run, processes: SingleProcess) -> PerLayerRules:
    solver = run.solvers.whole_net
    return LineSearch(run, processes, solver) if solver else PerLayerRules(run, processes)
