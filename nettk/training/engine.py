"""Takes a trainer's updates: keeps the planned step in line with its settings, runs it, and does the books."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from math import isfinite
from typing import TYPE_CHECKING

import numpy as np

from solvers import LBFGS, NonFiniteError, Parameter
from solvers.kernels import Array, Program, Segment
from solvers.options import Edits
from solvers.update import Trainee, Update, is_elementwise

from ..data import Capacity
from ..step import LONGEST_RUN, OVERFLOW, Counters, Step, is_lazy, mean
from . import rollback
from .assignment import matching
from .feed import ArrayFeed, Source
from .log import next_point
from .plateau import Plateau
from .replicas import Replicas

if TYPE_CHECKING:
    from .trainer import Trainer

MOST_SKIPS = 50  # in a row, before the run is given up


class Failure(Exception):
    """The update was not finite, and changed nothing. `row` is set if the data itself was at fault."""

    def __init__(self, where: str, row: str | None) -> None:
        self.where, self.row = where, row


class Divergence(NonFiniteError):
    """The run itself, not its data, is at fault; so it must not take the place of the last good file."""


class Engine:
    step: Step
    batch_loss: float  # of the latest batch that `update` took

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.net, self.progress = trainer, trainer.net, trainer._progress
        self.replicas = trainer._replicas
        self._edits, self._structure, self._loads = -1, object(), self.net._loads
        self.pace = 1  # updates that may run on before the host looks in
        self.token = self.net._gradients_of = object()
        self.error: Exception | None = None  # from a user's layer, held until the steps before it are booked

    def refresh(self) -> None:
        """Take up any edit: new numbers are written to the device, and a new structure is planned again."""
        if self.net._gradients_of is not self.token:
            self.net._gradients_of = self.token
            self._drop_pending("compute_gradients, backward or another trainer overwrote their gradients")
        if self._loads != self.net._loads:  # a rollback must not undo that
            self._loads, self._edits = self.net._loads, -1
            self.trainer._snapshots = rollback.Snapshots()
            self._drop_pending("weights were loaded, or a layer replaced")
        if self._edits == Edits.count:
            return
        trainer, trainees = self.trainer, self.trainer.solvers._trainees()
        trainer.solvers._warn_of_edits()
        self._plan_for(trainees)
        self.rates = [(s.lr * p.lr_mult, s.weight_decay * p.wd_mult) for s, _, p in trainees.values()]
        if trainer.on_nonfinite == "rollback" and not trainer._snapshots.fit(self.lasting()):
            trainer._snapshots.take(self.lasting(), self.step.backend)
        self._edits = Edits.count

    def _plan_for(self, trainees: Mapping[str, Trainee]) -> None:
        """Keep as much as still fits: the whole step, or else its gradients, or else nothing."""
        trainer, whole = self.trainer, self.trainer.solvers._whole_net
        parameters = {name: x.parameter for name, x in trainees.items()}
        self._check_trainable(parameters)
        is_split = trainer.accumulate > 1 or self.replicas.size > 1
        nominal = trainer.batch_size * trainer.accumulate if is_split else None
        options = (trainer.loss_scale or 1.0, nominal, trainer.accumulate)
        structure = (self.net._structure(), parameters, trainer.seed, bool(whole), options)
        is_same, clips = structure == self._structure, self._clips(list(parameters))
        fits = is_same and clips == self.step.clips
        if fits and (not self.step.update or self.step.update.adapt(list(trainees.values()))):
            return
        self.check_combinations(trainees)
        trainer._log.read()  # the old step's figures, while they can be
        update = None if whole else Update(list(trainees.values()))
        if is_same:
            return self.step.set_update(update, clips)
        self._drop_pending("the net or the trainer changed")
        self.step = Step(self.net, parameters, trainer.seed, update, clips, *options)
        self._structure, self.pace = structure, 1
        self._summing = self.replicas.summing(self.step)

    def _check_trainable(self, parameters: Mapping[str, Parameter]) -> None:
        trainer = self.trainer
        if not parameters:
            raise ValueError("there is nothing to train: every parameter is frozen or has lr_mult 0")
        if whole := trainer.solvers._whole_net:
            whole._check_parameters(parameters)
            if trainer.accumulate > 1 or trainer.clip_norm is not None or trainer.loss_scale is not None:
                raise ValueError(
                    "LBFGS needs each batch's true gradient, so leave out accumulate, clip_norm and loss_scale"
                )

    def check_combinations(self, trainees: Mapping[str, Trainee]) -> None:
        has_comm, whole = isinstance(self.replicas, Replicas), self.trainer.solvers._whole_net
        if has_comm and whole:
            raise ValueError(
                "LBFGS does not combine with comm: its line search takes many gradients to an update, "
                "and replicas sum only one; leave out comm"
            )
        for name, trainee in trainees.items():
            if not is_lazy(trainee.parameter):
                continue
            if has_comm:
                why = "comm: replicas sum whole gradients"
            elif whole or not is_elementwise(trainee):
                rule = " and ".join(
                    type(x).__name__ for x in (trainee.solver, *trainee.parameter.regularizers)
                )
                why = (
                    f"{rule}: there a weight's step depends on the others, which a lazy update does not visit"
                )
            else:
                continue
            raise ValueError(f"{name!r} is lazy, which does not combine with {why}; leave out one of them")

    def warn(self, message: str, category: type[Warning] = RuntimeWarning, stacklevel: int = 5) -> None:
        if not self.replicas.rank:
            warnings.warn(message, category, stacklevel=stacklevel + 1)

    def _drop_pending(self, why: str) -> None:
        if self.progress.pending and hasattr(self, "step"):
            self.warn(f"{self.progress.pending} accumulated batches were dropped: {why}", UserWarning)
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
        for name, (solver, own_name, _) in self.trainer.solvers._trainees().items():
            buffers = {} if self.trainer.solvers._whole_net else solver._state.get(own_name, {})
            arrays.update({f"{'/'.join(name.rsplit('.', 1))}.{key}": x for key, x in buffers.items()})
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

    def _program(self, *segments: Segment) -> Program:
        return self.step.plans.program(self.step.backend, segments)

    def _begin(self, count: int, first_sample: int) -> np.ndarray:
        factors = self.trainer._factors(self.progress.steps, count)
        self.step.backend.write(self.step.factors[:count], factors)
        self.step.set_counters(Counters(0, 0, self.progress.pending, self.progress.drawn, first_sample))
        return factors

    def replayer(self, step: Step, feed: ArrayFeed, start: int, capacity: Capacity | None) -> Program:
        """Each run takes one update from the feed, going on from `start`."""
        size, share = self.trainer.batch_size, self.replicas.share(self.trainer.batch_size)
        batch, gradients = step.gradients(len(share), feed.columns, capacity)
        earlier = [[gradients]] * (self.trainer.accumulate - 1)
        return feed.program(
            batch, start + share.start, size, *earlier, [gradients, *self._summing, step.commit]
        )

    def replay(self, feed: ArrayFeed, start: int, capacity: Capacity | None, count: int) -> np.ndarray:
        """Up to `count` updates, with no Python between them. Returns their sums.

        It stops short of one that fails, which `update` can then take again and explain.
        """
        program = self.replayer(self.step, feed, start, capacity)
        factors = self._begin(count, self.replicas.share(self.trainer.batch_size).start)
        try:
            program(count)
        except Exception as error:
            self.error = error
        reader, end = self.trainer._log.reader(self.step), self.progress.steps + count
        if end == next_point(end - 1):
            reader.start()
        done = self.step.get_counters().done
        reader.has_run &= done == count
        self.progress.drawn += done * self.trainer.accumulate
        return self.account(factors[:done], self.step)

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
        share = self.replicas.share(source.size)
        batch, gradients = step.gradients(
            len(share), source.columns, source.capacity, self.progress.pending > 0
        )
        if share:
            source.fill(batch, share.start)
        factors = self._begin(1, share.start)
        if whole:
            is_finite = self._minimize(whole, self._program(gradients), factors[0])
        else:
            self._program(gradients, *([*self._summing, step.commit] if commit else []))(1)
        totals = step.get_totals() if commit else self.replicas.total(*step.get_totals())
        if not whole:
            is_finite = isfinite(sum(totals)) and not (commit and step.get_counters().failed)
        if not is_finite:
            findings = self.replicas.gathered(step.culprit(batch, self.progress.drawn, share.start))
            where, row = min(findings, key=lambda found: (found[1] is None, found[0].startswith(OVERFLOW)))
            raise Failure(where, None if row is None else source.row(row))
        self.batch_loss = mean(*totals[-2:])
        self.progress.drawn += 1
        self.progress.pending = 0 if commit else self.progress.pending + 1
        return self.account(factors[: int(commit)], step)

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

    def account(self, factors: np.ndarray, step: Step, sums: np.ndarray | None = None) -> np.ndarray:
        """Returns each update's sum of losses and of weights, which unless given are the step's."""
        trainer, progress, log = self.trainer, self.progress, self.trainer._log
        if not len(factors):
            return np.zeros((0, 2))
        sums = (step.backend.read(step.losses[: len(factors)]) if sums is None else sums).astype(float)
        progress.steps, progress.skipped_in_a_row = progress.steps + len(sums), 0
        log.loss, log.weight = added(sums, log.loss, log.weight)
        log.note(step, progress.steps, float(factors[-1]), self.rates)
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
            if trainer.checkpoint and trainer.on_nonfinite == "raise":
                advice += "; to change a checkpoint's settings, open it with nt.Trainer.load"
            kind = NonFiniteError if failure.row else Divergence
            raise kind(f"{what}. The step was not taken. {advice}") from None
        progress.skipped, progress.skipped_in_a_row = progress.skipped + 1, progress.skipped_in_a_row + 1
        if trainer.on_nonfinite == "rollback" and not failure.row:
            trainer._snapshots.restore(self.lasting(), self.step.backend)
            if whole := trainer.solvers._whole_net:
                whole.state = {}
            trainer.lr_scale *= rollback.SLOWING
            self.warn(f"{what}. Rolled back, with lr_scale now {trainer.lr_scale:g}")
        elif progress.skipped == 1:
            self.warn(f"{what}. It was skipped; trainer.skipped counts such steps")


def added(sums: np.ndarray, loss: float, weight: float) -> list[float]:
    """Running totals, added one by one so that they do not depend on where a run was stopped."""
    return np.add.accumulate(np.concatenate([[[loss, weight]], sums]))[-1].tolist()
