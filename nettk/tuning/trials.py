"""Short runs that all start where a run stands. They are made on a copy, so the run itself is never touched."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from solvers import NonFiniteError
from solvers.checks import checked
from solvers.periodic import PeriodicFailure
from solvers.registry import preferring

from ..data.feed import ArrayFeed
from ..data.iterable_feed import IterableFeed
from ..data.loaders import require_batches
from ..data.ragged import feed_type
from ..model.samples import batch_columns, is_data, labelled, unaugmented
from ..net import Net, model_of
from ..run import records
from ..run.foresight import outlook_for
from ..run.loop import Loop, Watch
from ..run.outcome import Outcome
from ..run.progress import Progress
from ..run.recovery import Divergence, refuse_overflow
from ..run.schedules import Table
from ..run.state import Run
from ..storage import Record
from .splitting import FOLDS, split_batches, split_samples


class Trials:
    """Every trial has the same batches and dropout masks, so that two differ by their rates alone."""

    def __init__(
        self, net: Net, run: Run, data: Sequence[Any], augment: Any, steps: int, holds_out: bool = False
    ) -> None:
        """`data` is x, y and the weights, as `fit` takes them. No trial will be longer than `steps`."""
        if run.solvers.whole_net:
            raise ValueError("LBFGS finds the length of each step itself, so it has no rates to tune")
        self.net = copy.copy(net)
        model = model_of(self.net)
        run.save(record := Record({}, {}))
        record.settings.update(progress=vars(Progress()), choice_renewed_at=0)
        with preferring(map(type, run.configured)):
            engine = records.rebuilt(model, record)
        self._loop = Loop(engine, checked("augment", Callable[..., Any] | None, augment or None))
        self.twin = twin = self._loop.run
        twin.options.on_nonfinite = "raise"  # a trial that overflows has lost
        self.peaks = [1.0] * len(twin.scheduler.all)  # a further factor on the rates under each schedule
        self._may_skip = run.options.on_nonfinite != "raise"
        self._loop.engine.refresh()
        self.held_out: list[Any] = []  # batches
        self._read = partial(unaugmented if augment else labelled, model)
        has_data = is_data(model, *data[:2])
        self._feed = self._samples(data, holds_out) if has_data else self._batches(data, steps, holds_out)
        self._note_start()
        self.paths = [path for path, x in model.layers_with_params.items() if x.lr_mult and not x.frozen]
        self.cost = 0  # updates, in all trials

    def _note_start(self) -> None:
        read = self.twin.model.backend.read
        self._start = {name: np.array(read(array)) for name, array in self.twin.moving_arrays().items()}
        self._unstarted = [name for name, x in self.twin.solvers.trainees().items() if not x.has_started]

    def _go_back(self) -> None:
        """Put the twin back at the start. A new solver starts afresh, as a first batch may reshape its buffers."""
        twin, trainees = self.twin, self.twin.solvers.trainees()
        for name, array in twin.moving_arrays().items():
            if name in self._start and self._start[name].shape == array.shape:
                twin.model.backend.write(array, self._start[name])
        for name in self._unstarted:
            trainees[name].restart()
        twin.progress, twin.is_stopping = Progress(), False
        twin.log.clear()

    def _samples(self, data: Sequence[Any], holds_out: bool) -> ArrayFeed:
        model, options = self.twin.model, self.twin.options
        columns = self._read(*data).give_names_to(model)
        if holds_out:
            if not self._may_skip:
                self.net.evaluate(*data)  # so that a bad row is named by its number in the user's data
            kept, self.held_out = split_samples(data, columns, self._may_skip)
            columns = self._read(*kept).columns
        return feed_type(columns)(model.backend, columns, True, options.seed, options.update_size)

    def _batches(self, data: Sequence[Any], steps: int, holds_out: bool) -> IterableFeed:
        """A loader may shuffle, or give its batches only once, so the trials have copies."""
        read, count = (
            partial(batch_columns, self.twin.model, self._read),
            steps * self.twin.options.accumulate,
        )
        require_batches("a trial", data[0], data[2])
        count += count // (FOLDS - 1) + 2 if holds_out else 0
        batches = list(map(copy.deepcopy, islice(data[0], count)))
        for number, batch in enumerate(batches):
            read(batch, number)
        if holds_out:
            batches, self.held_out = split_batches(batches)
        return IterableFeed(batches, read)

    def choose_for(self, steps: int) -> None:
        """Give the twin the rates that a trainer with no solver would choose for a fit of this length."""
        twin, feed, is_loader = self.twin, self._feed, isinstance(self._feed, IterableFeed)
        twin.steering.choose_for(outlook_for(twin, feed, (None, steps), steps), is_loader)
        if is_loader:
            (first,), _ = feed.sources(twin.model.backend, 0, 0, twin.options.update_size, 1)
            twin.steering.follow_loader(first.shape.size)
        self._loop.engine.refresh()
        self._note_start()  # since the solvers' state may now have other shapes

    def run(self, factors: np.ndarray, watch: Callable[[np.ndarray], bool] | None = None) -> bool:
        """Train the twin from the start, with a factor on the rates for each step. False if it ended early.

        `watch` is given each update's summed loss and weight, and returns whether to go on.
        """
        twin = self.twin
        self._go_back()
        twin.scheduler.set_each([Table(peak * factors) for peak in self.peaks])
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                self._train(len(factors), watch)
            return twin.progress.steps == len(factors)
        except NonFiniteError as error:
            is_in_data = not isinstance(error, Divergence | PeriodicFailure)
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
            twin.is_stopping = bool(watch and not watch(np.concatenate(outcome.sums, dtype=float)))

        while twin.progress.steps < steps and not twin.is_stopping:
            most = 1 if watch else steps - twin.progress.steps
            if loop.is_at_end_of_epoch(self._feed) or not loop.advance(self._feed, most, Watch(then)):
                twin.progress.next_epoch()
        refuse_overflow(twin, loop.engine.step)
