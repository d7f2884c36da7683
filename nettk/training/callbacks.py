"""Code that `fit` calls. Those here judge by the history alone, which is why they survive a resume."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from solvers.checks import Count, NonNegative, Whole, checked, nearest

from ..run.interrupts import Abandoned
from ..run.processes import SingleProcess
from ..run.state import Run
from ..storage import AnyPath

Mode = Literal["auto", "min", "max"]


class Callback:
    """Calls function(trainer) after each epoch, or after `every` so many steps. Subclasses define `__call__`.

    A plain function given to `fit` is called after each epoch. To end the fit, call `trainer.stop()`.
    """

    every: int | None = None

    def __init__(self, function: Callable[[Any], object], every: int | None = None) -> None:
        if isinstance(function, type):
            raise TypeError(f"a callback must be made first, as in {function.__name__}(...)")
        self._function = checked("a callback", Callable[..., Any], function)
        self.every = checked("every", Count | None, every)

    def __call__(self, trainer: Any) -> None:
        self._function(trainer)

    def _require(self, run: Run, names: list[str], processes: SingleProcess) -> None:
        """Raise unless it can serve in a fit that records these names."""

    def _is_done(self, run: Run) -> bool:
        return False


class _Monitor(Callback):
    start_epoch = 0

    def __init__(self, monitor: str, mode: Mode) -> None:
        self.monitor, self.mode = checked("monitor", str, monitor), checked("mode", Mode, mode)
        if mode == "auto" and not monitor.endswith(("loss", "accuracy")):
            raise ValueError(f'say whether a good {monitor!r} is low or high, with mode="min" or mode="max"')

    def _require(self, run: Run, names: list[str], processes: SingleProcess) -> None:
        if self.monitor not in names:
            hint = (
                "pass validation=(x, y) to fit"
                if self.monitor.startswith("val_") and "val_loss" not in names
                else nearest(self.monitor, names)
            )
            raise ValueError(
                f"{type(self).__name__} watches {self.monitor!r}, which this fit does not record; {hint}"
            )

    def _epochs_since_best(self, history: Mapping[str, list[float]], margin: float = 0.0) -> int:
        sign = -1 if self.mode == "max" or (self.mode == "auto" and self.monitor.endswith("accuracy")) else 1
        best, since = np.inf, 0
        for value in history.get(self.monitor, [])[self.start_epoch :]:
            if sign * value < best - margin:
                best, since = sign * value, 0
            elif best < np.inf:  # epochs from before it was recorded do not count
                since += 1
        return since


class EarlyStopping(_Monitor):
    """Ends the fit once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    It passes over the first `start_epoch` epochs of the run: a warm-up, or an earlier stage.
    """

    def __init__(
        self,
        patience: int = 5,
        monitor: str = "val_loss",
        *,
        min_delta: float = 0.0,
        mode: Mode = "auto",
        start_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode)
        self.patience = checked("patience", Count, patience)
        self.min_delta = checked("min_delta", NonNegative, min_delta)
        self.start_epoch = checked("start_epoch", Whole, start_epoch)

    def __call__(self, trainer: Any) -> None:
        """Nothing to do: `fit` asks `_is_done` before each epoch."""

    def _is_done(self, run: Run) -> bool:
        return self._epochs_since_best(run.history.columns, self.min_delta) >= self.patience


class KeepBest(_Monitor):
    """Saves the model to `path` after each epoch whose `monitor` is the best so far."""

    def __init__(self, path: AnyPath, monitor: str = "val_loss", *, mode: Mode = "auto") -> None:
        super().__init__(monitor, mode)
        self.path = path

    def _require(self, run: Run, names: list[str], processes: SingleProcess) -> None:
        super()._require(run, names, processes)
        if not (path := Path(self.path).resolve()).parent.is_dir():
            raise FileNotFoundError(f"KeepBest's folder {path.parent} does not exist; make it first")
        if run.checkpoint and path == run.checkpoint.resolve():
            raise ValueError(f"KeepBest would overwrite the checkpoint {path}; give it a file of its own")
        if self._epochs_since_best(run.history.columns) and not path.exists():
            processes.warn(
                f"KeepBest writes {path} only when an epoch beats all of trainer.history[{self.monitor!r}]; "
                "to judge a new phase alone, start it with a new Trainer",
            )

    def __call__(self, trainer: Any) -> None:
        if self._epochs_since_best(trainer.history) == 0 and np.isfinite(trainer.history[self.monitor][-1]):
            trainer.net.save(self.path)


class Callbacks:
    """Those of one fit. `trainer` is only handed on to them."""

    def __init__(self, given: Any, trainer: object, run: Run, processes: SingleProcess) -> None:
        listed = [given] if callable(given) else given or ()
        self.all = [each if isinstance(each, Callback) else Callback(each) for each in listed]
        self._trainer, self._run, self._processes = trainer, run, processes

    @property
    def periods(self) -> list[int]:
        return sorted({each.every for each in self.all if each.every})

    @property
    def can_stop(self) -> bool:
        return any(isinstance(each, EarlyStopping) for each in self.all)

    @property
    def have_stopped(self) -> bool:
        return any(each._is_done(self._run) for each in self.all)

    def require(self, names: list[str]) -> None:
        for each in self.all:
            each._require(self._run, names, self._processes)

    def after_step(self) -> None:
        self._call([each for each in self.all if each.every and self._run.progress.steps % each.every == 0])

    def after_epoch(self) -> None:
        self._call([each for each in self.all if not each.every])

    def _call(self, callbacks: Sequence[Callback]) -> None:
        """One that fails does not keep the later ones from their turn, which a resumed run would not repeat."""
        errors: list[BaseException] = []
        for callback in callbacks:
            try:
                if not (self._processes.rank and isinstance(callback, KeepBest)):  # rank 0 writes the file
                    callback(self._trainer)
            except Abandoned:  # the step is booked, so the run can still be saved
                raise KeyboardInterrupt from None
            except (Exception, KeyboardInterrupt) as error:
                errors.append(error)
                if (
                    self._processes.size > 1
                ):  # the job ends unsaved, and a later one might wait for the others
                    break
        if errors:
            raise errors[0]
