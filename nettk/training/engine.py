"""Takes a trainer's updates: keeps the planned step in line with its settings, runs it, and does the books."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers import LBFGS, NonFiniteError
from solvers.kernels import Array, Program, Segment
from solvers.options import Edits
from solvers.update import Update

from ..step import LONGEST_RUN, Counters, Step, mean
from . import rollback
from .assignment import matching
from .feed import ArrayFeed, Source
from .log import next_point
from .plateau import Plateau

if TYPE_CHECKING:
    from .trainer import Trainer

MOST_SKIPS = 50  # in a row, before the run is given up


class Failure(Exception):
    """The update was not finite, and changed nothing. `row` is set if the data itself was at fault."""

    def __init__(self, where: str, row: str | None) -> None:
        self.where, self.row = where, row


class Engine:
    step: Step

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.net, self.progress = trainer, trainer.net, trainer._progress
        self._edits, self._structure, self._draws = -1, object(), self.net._draws

    def refresh(self) -> None:
        """Take up any edit: new numbers are written to the device, and a new structure is planned again."""
        if self._draws != self.net._draws:
            self._draws = self.net._draws
            self._drop_pending("compute_gradients or backward overwrote their gradients")
        if self._edits == Edits.count:
            return
        trainer, trainees = self.trainer, self.trainer.solvers._trainees()
        trainer.solvers._warn_of_edits()
        parameters, whole = {name: x.parameter for name, x in trainees.items()}, trainer.solvers._whole_net
        if not parameters:
            raise ValueError(
                "there is nothing to train: the net's parameters are all frozen or have lr_mult 0"
            )
        if whole:
            whole._check_parameters(parameters)
            if trainer.accumulate > 1 or trainer.clip_norm is not None or trainer.loss_scale is not None:
                raise ValueError(
                    "LBFGS needs each batch's true gradient, so leave out accumulate, clip_norm and loss_scale"
                )
        nominal = trainer.batch_size * trainer.accumulate if trainer.accumulate > 1 else None
        options = (self._clips(list(parameters)), trainer.loss_scale or 1.0, nominal)
        structure = (self.net._structure(), parameters, trainer.seed, bool(whole), options)
        is_same = structure == self._structure
        if not is_same or (self.step.update and not self.step.update.adapt(list(trainees.values()))):
            trainer._log.latest  # noqa: B018  (read the old step's figures while they can be)
            update = None if whole else Update(list(trainees.values()))
            if is_same:
                self.step.set_update(update)
            else:
                self._drop_pending("the net or the trainer changed")
                self.step, self._structure = (
                    Step(self.net, parameters, trainer.seed, update, *options),
                    structure,
                )
        self.rates = [(s.lr * p.lr_mult, s.weight_decay * p.wd_mult) for s, _, p in trainees.values()]
        if trainer.on_nonfinite == "rollback" and not trainer._snapshots.fit(self.lasting()):
            trainer._snapshots.take(self.lasting(), self.step.backend)
        self._edits = Edits.count

    def _drop_pending(self, why: str) -> None:
        if self.progress.pending and hasattr(self, "step"):
            warnings.warn(f"{self.progress.pending} accumulated batches were dropped: {why}", stacklevel=5)
            self.progress.pending = 0

    def _clips(self, names: Sequence[str]) -> list[tuple[list[int], float]]:
        """A parameter belongs to the last selector that matches it."""
        rules, owners = self.trainer._clip_rules, {}
        for number, (selector, _) in enumerate(rules):
            paths = matching(self.net, selector)
            owners.update({k: number for k, name in enumerate(names) if name.rpartition(".")[0] in paths})
        return [
            ([k for k in owners if owners[k] == number], rules[number][1])
            for number in sorted(set(owners.values()))
        ]

    def lasting(self) -> dict[str, Array]:
        """Every array that an update changes."""
        arrays = {
            "/".join(key): array for key, array in self.net._arrays().items() if not self.net[key[0]].frozen
        }
        for path, solver in (
            {} if self.trainer.solvers._whole_net else self.trainer.solvers._current().items()
        ):
            for name, buffers in () if self.net[path].frozen else solver._state.items():
                arrays.update({f"{path}/{name}.{key}": array for key, array in buffers.items()})
        return arrays

    def horizon(self) -> int:
        """How many updates may be taken before the host must look."""
        steps, schedule = self.progress.steps, self.trainer._schedule
        limits = [LONGEST_RUN, next_point(steps) - steps]
        if isinstance(schedule, Plateau):
            limits.append(schedule._horizon(steps))
        if self.trainer.on_nonfinite == "rollback":
            limits.append(rollback.INTERVAL - steps % rollback.INTERVAL)
        return min(limits)

    def _program(self, *segments: Segment, plans: Any = None) -> Program:
        """The cache holds the segments, so their ids stay theirs."""
        plans = self.step.plans if plans is None else plans
        return plans.get_or_make(
            tuple(map(id, segments)), lambda: (self.step.backend.program(*segments), segments), 12
        )[0]

    def _begin(self, count: int) -> np.ndarray:
        factors = self.trainer._factors(self.progress.steps, count)
        self.step.backend.write(self.step.factors[:count], factors)
        self.step.set_counters(Counters(pending=self.progress.pending, drawn=self.progress.drawn))
        return factors

    def replay(self, feed: ArrayFeed, count: int) -> np.ndarray:
        """Up to `count` updates from the feed's cursor, with no Python between them. Returns their sums.

        It stops short of one that fails, which `update` can then take again and explain.
        """
        batch, gradients = self.step.gradients(self.trainer.batch_size, feed.columns)
        segments = [feed.gather(batch), gradients] * self.trainer.accumulate
        factors = self._begin(count)
        self._program(*segments, self.step.commit, plans=feed.plans)(count)
        done = self.step.get_counters().done
        self.progress.drawn += done * self.trainer.accumulate
        return self._account(factors[:done])

    def update(self, sources: Sequence[Source], commit: bool = True) -> np.ndarray | None:
        """Add these batches to the update under way, and apply it if told to. Returns its sums; None if skipped."""
        first = self.progress.drawn
        try:
            for number, source in enumerate(sources, 1):
                sums = self._add(source, commit and number == len(sources))
        except Failure as failure:
            self.progress.pending, self.progress.drawn = 0, first
            self._recover(failure)
            self.progress.drawn += len(sources)
            return None
        return sums

    def _add(self, source: Source, commit: bool) -> np.ndarray:
        step, whole = self.step, self.trainer.solvers._whole_net
        batch, gradients = step.gradients(source.size, source.columns)
        source.fill(batch)
        factors = self._begin(1)
        if whole:
            is_finite = self._minimize(whole, self._program(gradients), factors[0])
        else:
            self._program(gradients, *[step.commit] * commit)(1)
            is_finite = not step.get_counters().failed and isfinite(sum(step.get_totals()))
        if not is_finite:
            where, row = step.culprit(batch, self.progress.drawn)
            raise Failure(where, None if row is None else source.row(row))
        self.progress.drawn += 1
        self.progress.pending = 0 if commit else self.progress.pending + 1
        return self._account(factors[: int(commit)])

    def _minimize(self, solver: LBFGS, gradients: Callable[[int], None], factor: float) -> bool:
        """Each evaluation has the same dropout mask, and the statistics move once, by the first."""
        step, backend = self.step, self.step.backend
        watched = [
            step.totals,
            *(staged for _, staged in step.statistics),
            *(p.grad for p in step.parameters.values()),
        ]
        before = [np.array(backend.read(p.value)) for p in step.parameters.values()]
        first: list[np.ndarray] = []

        def closure() -> float:
            step.set_counters(Counters(drawn=self.progress.drawn))
            gradients(1)
            if not first:
                first.extend(np.array(backend.read(array)) for array in watched)
            is_finite = all(np.isfinite(x).all() for x in first[: 1 + len(step.statistics)])
            return mean(*step.get_totals()[:2]) if is_finite else np.nan

        try:
            solver.minimize(step.parameters, closure, factor)
        except NonFiniteError:
            return False
        for array, values in zip(watched, first, strict=True):
            backend.write(array, values)
        self._program(step.commit)(1)
        after = [backend.read(p.value) for p in step.parameters.values()]
        sums = [((old * old).sum(), ((new - old) ** 2).sum()) for old, new in zip(before, after, strict=True)]
        backend.write(step.figures[1:], np.transpose(sums))
        return True

    def _account(self, factors: np.ndarray) -> np.ndarray:
        """Returns each update's sum of losses and of weights."""
        trainer, progress, log = self.trainer, self.progress, self.trainer._log
        if not len(factors):
            return np.zeros((0, 2))
        sums = self.step.backend.read(self.step.losses[: len(factors)]).astype(float)
        progress.steps, progress.skipped_in_a_row = progress.steps + len(sums), 0
        log.loss, log.weight = added(sums, log.loss, log.weight)
        log.note(self.step, progress.steps, float(factors[-1]), self.rates)
        if isinstance(trainer._schedule, Plateau):
            trainer._schedule._observe_steps(sums[:, 0] / np.where(sums[:, 1], sums[:, 1], 1), progress.steps)
        if trainer.on_nonfinite == "rollback" and progress.steps % rollback.INTERVAL == 0:
            trainer._snapshots.take(self.lasting(), self.step.backend)
        return sums

    def _recover(self, failure: Failure) -> None:
        trainer, progress = self.trainer, self.progress
        what = f"step {progress.steps + 1}: {failure.where}" + (f" in {failure.row}" if failure.row else "")
        if trainer.on_nonfinite == "raise" or progress.skipped_in_a_row >= MOST_SKIPS:
            if trainer.on_nonfinite != "raise":
                advice = (
                    f"So were the {MOST_SKIPS} batches before it; mend the data, or go back to a checkpoint"
                )
            elif failure.row:
                advice = 'Mend the data, or use on_nonfinite="skip"'
            else:
                advice = 'Lower the rate, set clip_norm, or use on_nonfinite="rollback"'
            error = NonFiniteError(f"{what}. The step was not taken. {advice}")
            error.is_in_data = bool(failure.row)  # type: ignore[attr-defined]
            raise error from None
        progress.skipped, progress.skipped_in_a_row = progress.skipped + 1, progress.skipped_in_a_row + 1
        if trainer.on_nonfinite == "rollback" and not failure.row:
            trainer._snapshots.restore(self.lasting(), self.step.backend)
            if whole := trainer.solvers._whole_net:
                whole.state = {}
            trainer.lr_scale *= rollback.SLOWING
            warnings.warn(
                f"{what}. Rolled back, with lr_scale now {trainer.lr_scale:g}", RuntimeWarning, stacklevel=5
            )
        elif progress.skipped == 1:
            warnings.warn(
                f"{what}. It was skipped; trainer.skipped counts such steps", RuntimeWarning, stacklevel=5
            )


def added(sums: np.ndarray, loss: float, weight: float) -> list[float]:
    """Running totals, added one by one so that they do not depend on where a run was stopped."""
    return np.add.accumulate(np.concatenate([[[loss, weight]], sums]))[-1].tolist()
