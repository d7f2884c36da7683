"""Trains a net with a solver for each layer, and never loses the run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from math import nan
from typing import Any, Literal

import numpy as np

from solvers import Solver
from solvers.kernels import backend_for
from solvers.options import Count, Edits, NonNegative, Positive, UnknownOptionError, Whole, checked, nearest

from .. import storage
from ..model_file import blaming
from ..net import AnyPath, Net
from ..wiring import Selector
from . import plots, range_test, resuming, run_file, tuning
from .assignment import Assignment, plain, selector_from
from .engine import Engine
from .feed import ArrayFeed, IterableFeed, Source
from .fitting import Fit, end_epoch, reached
from .interrupts import uninterrupted
from .log import Log
from .progress import Progress, Stage
from .replicas import Alone, joined
from .report import report
from .rollback import Snapshots
from .saver import Saver
from .schedules import Function, Schedule
from .scoring import Metric
from .stages import Stages

OPTIONS = {
    "batch_size": Count,
    "accumulate": Count,
    "loss_scale": Positive | None,
    "on_nonfinite": Literal["raise", "skip", "rollback"],
    "checkpoint_every": Count | None,
    "seed": Whole,
    "lr_scale": NonNegative,
}


class Trainer:
    """Each layer gets its own clone of `solver`, or of the last entry of `per_layer` that matches it.

    `clip_norm` bounds the norm of all gradients, or maps selectors to bounds on theirs. If the `checkpoint`
    file exists, the trainer and the net carry on from it. Most options are attributes, to be set at any time.
    With `comm`, an mpi4py communicator, its ranks share each batch; docs/scaling.md has the rules.
    """

    batch_size: int
    accumulate: int
    loss_scale: float | None
    on_nonfinite: str
    checkpoint_every: int | None
    seed: int
    lr_scale: float

    def __init__(
        self,
        net: Net,
        solver: Solver,
        *,
        per_layer: Mapping[Any, Solver] | None = None,
        batch_size: int = 128,
        schedule: Schedule | Callable[[int], float] | None = None,
        accumulate: int = 1,
        clip_norm: float | Mapping[Any, float] | None = None,
        loss_scale: float | None = None,
        on_nonfinite: Literal["raise", "skip", "rollback"] = "raise",
        checkpoint: AnyPath | None = None,
        checkpoint_every: int | None = None,
        seed: int = 0,
        comm: Any = None,
    ) -> None:
        replicas = joined(comm)
        self._start(checked("net", Net, net), replicas)
        net._require_loss()
        self.batch_size, self.accumulate = batch_size, accumulate
        self.loss_scale, self.seed = loss_scale, seed
        self.on_nonfinite, self.checkpoint_every = on_nonfinite, checkpoint_every
        self.schedule, self.clip_norm = schedule, clip_norm
        if checkpoint_every and checkpoint is None:
            raise ValueError("checkpoint_every needs a file to save to; give checkpoint= too")
        self._solvers._assign(None, solver)
        for selector, own in checked("per_layer", Mapping | None, per_layer or {}).items():
            self._solvers._assign(selector, own)
        self._engine.check_combinations(self._solvers._trainees())
        if self._solvers._whole_net:
            self._engine.refresh()
        self._began = resuming.settings_of(self)
        if checkpoint is not None:
            self._began[resuming.START] = resuming.weights_checksum(net)
        self._saver = Saver(self, checkpoint)
        replicas.require_same(lambda: resuming.state_of(self))
        self._stages.mark(has_resumed=self._saver.resume())

    def _start(self, net: Net, replicas: Alone) -> None:
        """A trainer with no solvers or options yet."""
        self._replicas = replicas
        replicas.place(net)
        self._net, self._solvers, self._progress = net, Assignment(net), Progress()
        self._log, self._snapshots, self._engine = Log(), Snapshots(), Engine(self)
        self._stages = Stages(self)
        self._stage: Stage | None = None
        self._history: dict[str, list[float]] = {"loss": []}
        self._iterable: IterableFeed | None = None
        self._spare_feed: ArrayFeed | None = None
        self._is_stopping = self._is_resumed = False
        self.lr_scale = 1.0

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS:
            value = checked(name, OPTIONS[name], value)
            Edits.count += name != "lr_scale"
        elif type(self) is Trainer and not (name.startswith("_") or hasattr(Trainer, name)):
            raise UnknownOptionError(f"a Trainer has no option {name!r}; {nearest(name, run_file.OVERRIDES)}")
        super().__setattr__(name, value)

    net = property(lambda self: self._net)
    steps = property(lambda self: self._progress.steps, doc="The updates taken, in all.")
    epochs = property(lambda self: self._progress.epochs, doc="The epochs finished, in all.")
    skipped = property(lambda self: self._progress.skipped, doc="The updates lost to non-finite values.")
    history = property(lambda self: self._history, doc="{name: its value at the end of each epoch}")
    checkpoint = property(lambda self: self._saver.path)

    report = report
    plot = plots.plot
    find_lr = range_test.find_lr
    tune_multipliers = tuning.tune_multipliers

    @property
    def solvers(self) -> Assignment:
        """{path: that layer's own solver}, which may be edited at any time."""
        return self._solvers

    def set_solver(self, selector: Selector, solver: Solver, keep_state: bool = False) -> list[str]:
        """Give each selected layer a clone of this solver; returns their paths.

        `keep_state` carries the buffers over, and is refused unless they mean the same to both.
        """
        paths = self._solvers._assign(selector, solver, keep_state)
        self._stages.resets += not keep_state
        self._snapshots = Snapshots()
        Edits.count += 1
        return paths

    @property
    def schedule(self) -> Schedule | Callable[[int], float] | None:
        return self._schedule.function if isinstance(self._schedule, Function) else self._schedule

    @schedule.setter
    def schedule(self, schedule: Schedule | Callable[[int], float] | None) -> None:
        if isinstance(schedule, type) or not (schedule is None or callable(schedule)):
            raise TypeError(
                f"schedule must be like nt.schedules.Cosine(), or a function of the step, not {schedule!r:.80}"
            )
        if schedule is not None:
            schedule = schedule.clone() if isinstance(schedule, Schedule) else Function(schedule)
        self._schedule: Schedule | None = schedule
        self._stages.resets += 1

    @property
    def clip_norm(self) -> float | dict[Any, float] | None:
        if [selector for selector, _ in self._clip_rules] in ([], ["*"]):
            return self._clip_rules[0][1] if self._clip_rules else None
        return {selector_from(selector): bound for selector, bound in self._clip_rules}

    @clip_norm.setter
    def clip_norm(self, bounds: float | Mapping[Any, float] | None) -> None:
        for selector in bounds if isinstance(bounds, Mapping) else ():
            self._net._with_params(selector)
        rules = bounds.items() if isinstance(bounds, Mapping) else [] if bounds is None else [("*", bounds)]
        self._clip_rules = [
            (plain(selector), checked("clip_norm", Positive, bound)) for selector, bound in rules
        ]
        Edits.count += 1

    def _factors(self, first: int, count: int) -> np.ndarray:
        """On every rate, at each of so many steps."""
        if self._schedule is None:
            return np.full(count, self.lr_scale)
        factors = self._schedule.at(np.arange(first, first + count))
        if np.shape(factors) != (count,) or not np.all((factors >= 0) & (factors < np.inf)):
            raise ValueError(
                f"{self._schedule!r} must give a finite factor, 0 or more, for each step from {first} on"
            )
        return factors * self.lr_scale

    def step(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """Train on one batch, and return its loss: NaN if it was skipped. Every `accumulate` batches make an update."""
        columns, classes = self._net._columns(x, y, sample_weight)
        self._replicas.require_same(
            lambda: {"the size of the batch": len(columns[0]), "the step": self.steps}
        )
        self._stages.enter_step()
        self._engine.refresh()
        self._saver.claim()
        with uninterrupted():
            commit = self._progress.pending + 1 >= self.accumulate
            if self._engine.update([Source.of(columns)], commit) is None:
                return nan
            self._net._classes = classes
        self._saver.save_if_due()
        return self._engine.batch_loss

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        validation: Sequence[Any] | None = None,
        sample_weight: Any = None,
        metrics: Mapping[str, Metric] | Sequence[Metric] | None = None,
        shuffle: bool = True,
        progress: bool = True,
        callbacks: Sequence[Callable[[Trainer], object]] = (),
        augment: Callable[..., Any] | Literal[False] | None = None,
        hogwild: int | None = None,
    ) -> dict[str, list[float]]:
        """Train until this trainer has done so many epochs or steps *in all*, and return the history.

        Without y, x is an iterable of batches. Each of `metrics` is metric(y, net.predict(x)) after each epoch,
        on the validation data if there is any; one whose second argument is named like `y_score` or `y_proba`
        is given probabilities. augment(x, y, rng) returns a batch's new x, or (x, y).
        With `hogwild`, so many threads update the parameters without locks, and results do not repeat.
        """
        epochs, steps = checked("epochs", Whole | None, epochs), checked("steps", Whole | None, steps)
        if self._stages.enter(epochs, steps):
            options = validation, sample_weight, metrics, shuffle, callbacks, augment, hogwild
            Fit(self, x, y, epochs, steps, *options).run(progress)
        else:
            self._engine.warn(f"fit took no step: {reached(self._progress, epochs, steps)}", UserWarning, 2)
        return {name: list(values) for name, values in self._history.items()}

    def stop(self) -> None:
        """From a callback or another thread: end the fit under way, at the step that it has reached."""
        self._is_stopping = True

    def end_epoch(self) -> None:
        """Count a part-done epoch as finished, so that the next fit may have other data."""
        if self._progress.position:
            end_epoch(self, {})

    def save(self, path: AnyPath) -> None:
        """Write everything that `Trainer.load` needs to carry on."""
        self._saver.save_as(path)

    @classmethod
    def load(cls, path: AnyPath, device: str = "auto", **overrides: Any) -> Trainer:
        """The trainer in a checkpoint, with any of its options changed."""
        backend_for(device)
        for name in overrides:
            if name not in run_file.OVERRIDES:
                raise UnknownOptionError(f"load cannot change {name!r}; {nearest(name, run_file.OVERRIDES)}")
        replicas = joined(overrides.pop("comm", None))
        # This also waits until rank 0 has saved.
        replicas.require_same(lambda: {"the set of options changed": sorted(overrides)})
        with storage.read(path) as file:
            with blaming(path):
                trainer = run_file.rebuilt(cls, file.settings, file.arrays, device, replicas)
                saved = file.settings["trainer"]
                function, had_checkpoint = saved["schedule_function"], saved["has_checkpoint"]
            if function and "schedule" not in overrides:
                raise ValueError(
                    f"{path} was trained with the function {function!r}, which cannot be saved; pass schedule="
                )
        trainer._saver = Saver(
            trainer, overrides.pop("checkpoint", path if had_checkpoint else None), loaded_from=path
        )
        trainer._stages.mark()
        for name, value in overrides.items():
            setattr(trainer, name, value)
        replicas.require_same(lambda: resuming.state_of(trainer))
        return trainer

    def __reduce__(self) -> Any:
        """A copy or pickle is an independent trainer and net in the same state, which save nowhere."""
        settings, arrays = run_file.described(self)
        arrays = {name: array for name, array in arrays.items() if not name.startswith("layers/")}
        function = {"_schedule": self._schedule} if isinstance(self._schedule, Function) else None
        return run_file.rebuilt, (type(self), settings, arrays, self._net), function

    def __copy__(self) -> Trainer:
        rebuild, (cls, settings, arrays, net), function = self.__reduce__()
        twin = rebuild(cls, settings, arrays, copy.copy(net))
        vars(twin).update(function or {})
        return twin

    def __repr__(self) -> str:
        return f"<Trainer at step {self.steps}, epoch {self.epochs}, of {self._net!r}>"
