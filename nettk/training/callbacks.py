"""The callbacks of `fit`. The built-in ones judge by the history alone, which is why they survive a resume."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from solvers.checks import Count, NonNegative, Whole, checked, nearest, warn
from solvers.options import Edits

from ..interrupts import Abandoned
from ..run.processes import SingleProcess
from ..run.schedules import Schedule
from ..run.state import Run
from ..storage import AnyPath
from .habits import require_arguments, with_advice

Mode = Literal["auto", "min", "max"]

# What an option may later be set to. A patience of 0 or infinity ends a fit at once, or never.
ASSIGNABLE = {"monitor": str, "mode": Mode, "start_epoch": Whole, "patience": Real, "min_delta": Real}


class Callback:
    """Calls function(trainer) after each epoch, or after `every` so many steps. Subclasses define `__call__`.

    A plain function given to `fit` is called after each epoch. To end the fit, call `trainer.stop()`.
    """

    every: int | None = None

    def __init__(self, function: Callable[[Any], object], every: int | None = None) -> None:
        if isinstance(function, type):
            raise TypeError(f"a callback must be made first, as in {function.__name__}(...)")
        if isinstance(function, Schedule):
            raise TypeError(f"{type(function).__name__} is no callback; give it as Trainer(..., schedule=)")
        self._function = checked("a callback", Callable[..., Any], function)
        self.every = checked("every", Count | None, every)

    def __call__(self, trainer: Any) -> None:
        self._function(trainer)

    def _require(self, run: Run, names: list[str], processes: SingleProcess) -> None:
        """Raise unless it can serve in a fit that records these names."""
        function = getattr(self, "_function", None) if type(self).__call__ is Callback.__call__ else self
        if function is None:
            raise TypeError(f"{type(self).__name__} must define __call__(self, trainer)")
        require_arguments(
            function, "a callback is a function(trainer), with the scores in trainer.history", None
        )


class _Scan(NamedTuple):
    """What one column of a history has shown, up to the epoch `end`."""

    column: list[float] | None = None
    terms: object = None  # all else that the result depends on
    end: int = 0
    best: float = np.inf
    since: int = 0  # epochs after the best
    stalls: float = 0  # epochs that were no better, of which each better one forgives half


class _Monitor(Callback):
    """A callback that watches one column of the history."""

    start_epoch = 0
    _scan = _Scan()

    def __init__(self, monitor: str, mode: Mode) -> None:
        self.monitor, self.mode = checked("monitor", str, monitor), checked("mode", Mode, mode)
        if doubt := self._doubt:
            raise ValueError(doubt)

    def __setattr__(self, name: str, value: Any) -> None:
        """Check an option as it is set. A subclass is not checked, since it may have attributes of its own."""
        if type(self) in (EarlyStopping, KeepBest) and not name.startswith("_"):
            options = {"every", *inspect.signature(type(self)).parameters}
            if name not in options:
                warn(
                    f"{type(self).__name__} has no option {name!r}, so it does nothing; {nearest(name, options)}"
                )
            elif name in ASSIGNABLE:
                checked(name, ASSIGNABLE[name], value)
        super().__setattr__(name, value)

    @property
    def _doubt(self) -> str | None:
        """If nothing says which way the monitor should go, a sentence that asks."""
        if self.mode == "auto" and not self.monitor.endswith(("loss", "accuracy")):
            return f'say whether a good {self.monitor!r} is low or high, with mode="min" or mode="max"'
        return None

    def _require(self, run: Run, names: list[str], processes: SingleProcess) -> None:
        if doubt := self._doubt:
            processes.warn(f"{type(self).__name__} takes the lowest score for the best; {doubt}")
        if self.monitor not in names:
            lacks_validation = self.monitor.startswith("val_") and "val_loss" not in names
            hint = "pass validation=(x, y) to fit" if lacks_validation else nearest(self.monitor, names)
            raise ValueError(
                f"{type(self).__name__} watches {self.monitor!r}, which this fit does not record; {hint}"
            )

    def _first_epoch(self, run: Run) -> int:
        """The first epoch whose score counts."""
        first_measured = run.history.first_epochs.get(self.monitor, 0)
        return max(first_measured, run.progress.stage_epochs + self.start_epoch)

    def _scores(self, run: Run, start: int = 0) -> list[float]:
        """The monitor in each epoch that counts, from epoch `start` on, signed so that lower is better."""
        sign = -1 if self.mode == "max" or (self.mode == "auto" and self.monitor.endswith("accuracy")) else 1
        first = max(self._first_epoch(run), start)
        return [sign * x for x in run.history.columns.get(self.monitor, [])[first:]]

    def _latest_score(self, run: Run) -> float:
        return next(iter(self._scores(run, run.progress.epochs - 1)), np.nan)

    def _scanned(self, run: Run, margin: float = 0.0) -> _Scan:
        """The best score and the epochs since. It goes on from where it last stopped, or a long fit would slow down."""
        column, terms = run.history.columns.get(self.monitor, []), (self.mode, margin, self._first_epoch(run))
        scan = self._scan if self._scan.column is column and self._scan.terms == terms else _Scan()
        best, since, stalls = scan.best, scan.since, scan.stalls
        for score in self._scores(run, scan.end):
            if score < best - margin:
                best, since, stalls = score, 0, stalls / 2
            else:
                since, stalls = since + 1, stalls + 1
        self._scan = _Scan(column, terms, len(column), best, since, stalls)
        return self._scan

    def _why_no_score(self, run: Run) -> str | None:
        """If there have been epochs, and none had a score, a sentence that says so."""
        if (scores := self._scores(run)) and not np.isfinite(scores).any():
            return f"{self.monitor!r} was not finite in any of {len(scores)} epochs; look at that metric and its data"
        return None


class EarlyStopping(_Monitor):
    """Ends the fit once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    It passes over the first `start_epoch` epochs of the run, or of its stage. With `restore_best`, the fit ends
    with the best epoch's weights, however it ends. A schedule that the trainer chose is cut as patience runs out.
    """

    restore_best = False
    _was_asked_to_restore = False

    @with_advice
    def __init__(
        self,
        patience: int = 5,
        monitor: str = "val_loss",
        *,
        min_delta: float = 0.0,
        mode: Mode = "auto",
        start_epoch: int = 0,
        restore_best: bool = False,
    ) -> None:
        super().__init__(monitor, mode)
        self.patience = checked("patience", Count, patience)
        self.min_delta = checked("min_delta", NonNegative, min_delta)
        self.start_epoch = checked("start_epoch", Whole, start_epoch)
        if checked("restore_best", bool, restore_best):
            self.restore_best = self._was_asked_to_restore = True

    def __call__(self, trainer: Any) -> None:
        """Nothing to do: `fit` asks `_is_done` before each epoch."""

    def _is_done(self, run: Run) -> bool:
        return self._scanned(run, self.min_delta).since >= self.patience

    def _impatience(self, run: Run) -> float:
        """How near it is to stopping: 0 while the score improves, 1 with one epoch left, and never over 2."""
        return min(self._scanned(run, self.min_delta).stalls / max(self.patience - 1, 1), 2)

    @property
    def _contest(self) -> str | None:
        """What the best weights are judged by, or None unless it restores them. A subclass must ask in `__init__`."""
        restores = self.restore_best and (self._was_asked_to_restore or type(self) is EarlyStopping)
        return f"{self.monitor} {self.mode} {self.start_epoch}" if restores else None


class KeepBest(_Monitor):
    """Saves the model to `path` after each epoch whose `monitor` is the best so far."""

    def __init__(self, path: AnyPath, monitor: str = "val_loss", *, mode: Mode = "auto") -> None:
        super().__init__(monitor, mode)
        self.path = path

    def _require(self, run: Run, names: list[str], processes: SingleProcess) -> None:
        super()._require(run, names, processes)
        if not (path := Path(self.path).resolve()).parent.is_dir():
            raise FileNotFoundError(f"KeepBest's folder {path.parent} does not exist; make it first")
        if path.is_dir():
            raise IsADirectoryError(f"KeepBest's path {path} is a folder; name a file, such as best.h5")
        if self.path in names:
            processes.warn(
                f"KeepBest will write a file called {self.path!r}; to watch that score, give monitor="
            )
        if run.checkpoint and path == run.checkpoint.resolve():
            raise ValueError(f"KeepBest would overwrite the checkpoint {path}; give it a file of its own")
        if self._scanned(run).since and not (path.exists() or self._why_no_score(run)):
            processes.warn(
                f"KeepBest writes {path} only when an epoch beats all of trainer.history[{self.monitor!r}]; "
                "to judge a new phase alone, begin it with trainer.stage(name)",
            )

    def __call__(self, trainer: Any) -> None:
        if np.isfinite(self._latest_score(run := trainer._run_state)) and not self._scanned(run).since:
            trainer.net.save(self.path)
        elif run.progress.epochs == self._first_epoch(run) + 1 and (why := self._why_no_score(run)):
            warn(f"KeepBest has not written {self.path}: {why}")


class Callbacks:
    """Checks and calls the callbacks of one fit. `trainer` is only handed on to them."""

    def __init__(self, given: Any, trainer: object, run: Run, processes: SingleProcess) -> None:
        listed = [given] if callable(given) else given or ()
        self.all = [each if isinstance(each, Callback) else Callback(each) for each in listed]
        self._periods = [each.every for each in self.all]
        self._stoppers = [each for each in self.all if isinstance(each, EarlyStopping)]
        self._trainer, self._run, self._processes = trainer, run, processes
        self._has_had_best = run.is_resumed  # whether the best epoch may be one of this fit's

    @property
    def periods(self) -> list[int]:
        return sorted({each.every for each in self.all if each.every})

    @property
    def can_stop(self) -> bool:
        return bool(self._stoppers)

    @property
    def have_stopped(self) -> bool:
        return any(each._is_done(self._run) for each in self._stoppers)

    @property
    def impatience(self) -> float:
        """How near the fit has come to an early stop: 0 while its scores improve, and 1 in its last allowed epoch."""
        return max((each._impatience(self._run) for each in self._stoppers), default=0)

    def explain_stop(self) -> None:
        for each in self._stoppers:
            if each._is_done(self._run) and (why := each._why_no_score(self._run)):
                self._processes.warn(f"EarlyStopping ended the fit: {why}")

    def begin(self) -> None:
        """The fit is about to train, so `restore_best` has work to do at its end."""
        if any(each._contest for each in self._stoppers):
            self._run.best.reopen()

    def restore_best(self) -> None:
        for each in self._stoppers:
            if each._contest and self._run.restore_best(each._contest) and not self._has_had_best:
                self._processes.warn(
                    f"restore_best has undone this whole fit, since an earlier one had a better {each.monitor!r}; "
                    "to judge a new phase alone, begin it with trainer.stage(name)"
                )

    def require(self, names: list[str]) -> None:
        for each in self.all:
            each._require(self._run, names, self._processes)
        if len({each._contest for each in self._stoppers} - {None}) > 1:
            raise ValueError(
                "a fit can end with only one epoch's weights; give restore_best to one EarlyStopping"
            )

    def after_step(self) -> None:
        steps = self._run.steps
        self._call([each for each in self.all if each.every and steps % each.every == 0])
        if (periods := [each.every for each in self.all]) != self._periods:
            self._periods = periods
            Edits.count += 1  # so that the loop takes up the new ones

    def after_epoch(self) -> None:
        for each in self._stoppers:
            if each._contest:
                self._has_had_best |= self._run.best.offer(each._contest, each._latest_score(self._run))
        self._call([each for each in self.all if not each.every])
        if len(set(map(len, self._run.history.columns.values()))) > 1:
            warn("trainer.history no longer has one entry for each epoch; to add a score, give fit metrics=")

    def _call(self, callbacks: Sequence[Callback]) -> None:
        """One that fails does not keep the later ones from their turn, which a resumed run would not repeat."""
        errors: list[BaseException] = []
        for callback in callbacks:
            try:
                if not (self._processes.rank and isinstance(callback, KeepBest)):  # rank 0 writes the file
                    callback(self._trainer)
            except Abandoned:  # the step is booked, so the run can still be saved
                raise KeyboardInterrupt from None
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                errors.append(error)
                # A job of replicas ends unsaved, and a later callback might wait for the others.
                if self._processes.size > 1:
                    break
        if errors:
            raise errors[0]
