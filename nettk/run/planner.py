"""Keeps a run's planned step in line with its settings."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from solvers.compiler import Array
from solvers.options import Edits
from solvers.rule import Trainee

from ..layers.parameters import LayerParameter
from ..layers.row_gradient import RowGradient
from ..runtime.step import PlannedStep
from ..storage import Record
from .methods import method_for
from .processes import SingleProcess
from .rules.ends import EndLayer
from .state import Run


class Planner:
    """Owns the planned step, and so the gradients of an update whose batches are still being accumulated.

    Those gradients are all that it saves.
    """

    step: PlannedStep  # from the first `take_up_edits` on

    def __init__(self, run: Run, processes: SingleProcess) -> None:
        self.run, self.processes = run, processes
        self._token = object()  # not the planner itself, which the model would then keep alive
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._edits, self._looks, self._loads = -1, Edits.looks, self.run.model.loads
        self._structure: object = None
        self.unsized: list[EndLayer] = []  # whose rates wait for the next batch
        self.run.model.claim_gradients(self._token)

    @property
    def parameters(self) -> Mapping[str, LayerParameter] | None:
        """Those that the latest step was planned for, if there has been one."""
        return self.step.parameters if hasattr(self, "step") else None

    @property
    def is_fresh(self) -> bool:
        """Whether `take_up_edits` would have nothing to do."""
        model, is_unedited = self.run.model, self._edits == Edits.count and self._looks == Edits.looks
        return is_unedited and self._loads == model.loads and model.gradients_of is self._token

    def take_up_edits(self) -> bool:
        """Bring the step up to date, within a `Run.operation`. True if that took a new one."""
        run, model, structure = self.run, self.run.model, self._structure
        self._looks = Edits.looks  # the update times its periodic work anew by itself
        if not model.claim_gradients(self._token):
            self._drop_pending("compute_gradients, backward or another trainer overwrote their gradients")
        if self._loads != model.loads:
            self._loads, self._edits = model.loads, -1
            run.forget_weights_before_load()
            self._drop_pending("weights were loaded, or a layer replaced")
        if self._edits == Edits.count:
            return False
        run.solvers.follow_freezing()
        trainees = run.solvers.trainees()
        run.solvers.warn_of_edits()
        self._plan_for(trainees)
        self.unsized = run.solvers.unsized_ends()
        self.rates = [trainee.rates for trainee in trainees.values()]
        if run.options.on_nonfinite != "rollback":
            run.snapshots.clear()  # or they would be stale if it were set again
        elif not run.snapshots.match(arrays := run.moving_arrays()):
            run.snapshots.take(arrays, model.backend)
        self._edits = Edits.count
        return self._structure is not structure

    def note_first_update(self) -> None:
        """Every layer's rate has now seen a batch."""
        self.unsized = []

    def _plan_for(self, trainees: Mapping[str, Trainee]) -> None:
        """Keep as much as still fits: the whole step, or else its gradients, or else nothing."""
        run, options, method = self.run, self.run.options, method_for(self.run, self.processes)
        parameters: dict[str, Any] = {name: trainee.parameter for name, trainee in trainees.items()}
        if not parameters:
            raise ValueError("there is nothing to train: every parameter is frozen or has lr_mult 0")
        is_split = options.accumulate > 1 or self.processes.size > 1
        scaling = (options.loss_scale or 1.0, options.update_size if is_split else None, options.accumulate)
        lanes = run.scheduler.lanes(list(parameters))
        structure = (
            lanes,
            run.average.follow(options.average),
            run.model.structure,
            parameters,
            options.seed,
            type(method),
            scaling,
            run.gradient_factor,
        )
        is_same, clips = structure == self._structure, run.clipping.groups(run.model.layers, list(parameters))
        self.method = method
        if is_same and clips == self.step.clips and method.adapt(self.step, trainees):
            return
        method.check(trainees)
        if not is_same and options.accumulate > 1 and (name := run.model.comparing_loss):
            self.processes.warn(
                f"{name} compares a batch's samples, but not those of different batches in one update; "
                "for more pairs, raise batch_size in the place of accumulate"
            )
        run.log.read()  # the old step's figures, while they can be
        if is_same:
            return self.step.set_update(method.traced(trainees), clips)
        step = PlannedStep(
            run.model,
            parameters,
            options.seed,
            method.traced(trainees),
            clips,
            *scaling,
            run.gradient_factor,
            lanes,
            run.average.trace,
        )
        self._drop_pending("the net or the trainer changed")
        self.summing = self.processes.summing(step)
        self.step, self._structure = step, structure

    def _drop_pending(self, why: str) -> None:
        if (progress := self.run.progress).pending and self._structure:
            self.processes.warn(f"{progress.pending} accumulated batches were dropped: {why}")
            progress.pending = 0

    # Files

    def save(self, record: Record) -> None:
        record.arrays.update({name: self.step.backend.read(x) for name, x in self._pending_arrays().items()})

    def restore(self, record: Record) -> None:
        """The run has been restored already."""
        self._forget_plans()
        if self.run.progress.pending:
            self.take_up_edits()
            for name in (name for name in record.arrays if name.startswith("pending/rows/")):
                self.step.store.reserve(prod(record.arrays[name].shape) // self.step.batches)
        for name, target in self._pending_arrays().items():
            if (shape := record.arrays[name].shape) != target.shape:
                raise ValueError(f"{name!r} has shape {shape}, not {target.shape}")
            # The file has the replicas' sum, which rank 0 alone takes.
            is_summed = self.processes.rank and not name.startswith("pending/statistics/")
            self.step.backend.write(target, np.zeros(shape) if is_summed else record.array(name))

    def _pending_arrays(self) -> dict[str, Array]:
        if not self.run.progress.pending:
            return {}
        arrays = {"pending/totals": self.step.totals}
        for number, share in enumerate(self.step.store.shares):
            for name, target in zip(self.step.parameters, share.values(), strict=True):
                key = f"{name}.{number}" if number else name
                if isinstance(target, RowGradient):
                    arrays[f"pending/rows/{key}"], target = target.index, target.gradient
                arrays[f"pending/gradients/{key}"] = target
        return arrays | {
            f"pending/statistics/{k}": x.staged for k, x in enumerate(self.step.statistics.values())
        }
