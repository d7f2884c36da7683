"""Short runs that all start where a run stands. They are made on a copy, so the run itself is never touched."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from solvers import NonFiniteError
from solvers.checks import checked
from solvers.registry import preferring

from ..data.ragged import feed_type
from ..model.samples import is_data, labelled
from ..net import Net, model_of
from ..run import records
from ..run.engine import Divergence
from ..run.loop import Loop
from ..run.progress import Progress
from ..run.schedules import Table
from ..run.state import Outcome, Run
from ..storage import Record


class Trials:
    """Every trial has the same batches and dropout masks, so that two differ by their rates alone."""

    def __init__(self, net: Net, run: Run, x: Any, y: Any, sample_weight: Any, augment: Any) -> None:
        if run.solvers.whole_net:
            raise ValueError("LBFGS finds the length of each step itself, so it has no rates to tune")
        if not is_data(run.model, x, y):
            raise TypeError("trials go over the same samples many times, so give x and y, not batches")
        self.net = copy.copy(net)
        model = model_of(self.net)
        run.save(record := Record({}, {}))
        record.settings["progress"] = vars(Progress())
        with preferring(map(type, run.configured)):
            engine = records.rebuilt(model, record)
        self._loop = Loop(engine, checked("augment", Callable[..., Any] | None, augment or None))
        self.twin = twin = self._loop.run
        twin.options.on_nonfinite = "raise"  # a trial that overflows has lost
        self._may_skip = run.options.on_nonfinite != "raise"
        self._loop.engine.refresh()
        columns = labelled(model, x, y, sample_weight).teach(model)
        self._feed = feed_type(columns)(
            model.backend, columns, True, twin.options.seed, twin.options.update_size
        )
        self._start = {
            name: np.array(model.backend.read(array)) for name, array in twin.moving_arrays().items()
        }
        self.paths = [
            path
            for path, layer in model.layers.items()
            if layer.params and layer.lr_mult and not layer.frozen
        ]
        self.cost = 0  # updates, in all trials

    def run(self, factors: np.ndarray, watch: Callable[[np.ndarray], bool] | None = None) -> bool:
        """Train the twin from the start, with a factor on the rates for each step. False if it ended early.

        `watch` is given each update's summed loss and weight, and returns whether to go on.
        """
        twin = self.twin
        for name, array in twin.moving_arrays().items():
            twin.model.backend.write(array, self._start[name])
        twin.progress, twin.is_stopping = Progress(), False
        twin.log.clear()
        twin.scheduler.set(Table(factors))
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                self._train(len(factors), watch)
            return twin.progress.steps == len(factors)
        except NonFiniteError as error:
            is_in_data = not isinstance(error, Divergence)
            if not (is_in_data and self._may_skip):
                if is_in_data or not twin.progress.steps:  # no rate is to blame
                    raise
                return False
        finally:
            self.cost += twin.progress.steps
        twin.options.on_nonfinite, self._may_skip = "skip", False
        return self.run(factors, watch)

    def _train(self, steps: int, watch: Callable[[np.ndarray], bool] | None) -> None:
        twin, loop = self.twin, self._loop

        def then(outcome: Outcome, samples: int) -> None:
            twin.is_stopping = bool(watch and len(outcome.totals) and not watch(np.ravel(outcome.sums)))

        while twin.progress.steps < steps and not twin.is_stopping:
            most = 1 if watch else steps - twin.progress.steps
            if loop.is_at_end_of_epoch(self._feed) or not loop.advance(self._feed, most, then):
                twin.progress.next_epoch()
        loop.engine.refuse_overflow()
