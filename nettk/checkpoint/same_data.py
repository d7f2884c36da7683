"""A run that has resumed should meet the data that it had, and in the same order."""

from functools import partial

from ..data.columns import WEIGHTS
from ..data.feed import fingerprint
from ..data.iterable_feed import IterableFeed
from ..data.loaders import has_random_sampler
from ..run.loop import Feed
from . import resuming
from .saver import Saver
from .script import NAME_THEM

SHUFFLED = ", in changing order"
WEIGHTED = "the sample weights"  # a label among the settings of the run's latest fit


class SameData:
    """Warns if the first fit after resuming has other data, or another order, than the run had."""

    def __init__(self, saver: Saver) -> None:
        self.saver, self.run, self.processes = saver, saver.engine.run, saver.processes
        self.is_expected = False  # from resuming until the next fit has seen its data

    def check(self, feed: Feed, may_be_earlier_fit: bool) -> None:
        """Warn of other data, as when all the folds of a cross-validation name one checkpoint."""
        progress = self.run.progress
        if isinstance(feed, IterableFeed) and not feed.columns:
            feed.watch = (
                partial(self._check_order, has_random_sampler(feed.batches)) if self.saver.path else None
            )
            return
        data = fingerprint(feed.columns) if self.saver.path else None
        if self.is_expected and data and progress.data not in (None, data):
            if may_be_earlier_fit:
                raise ValueError(
                    f"{self.saver.path} was last trained on other data, after a change to its weights or solvers, "
                    f"so this fit may be one that it has already done. {NAME_THEM} {resuming.WAYS_ON}"
                )
            self.processes.warn(
                f"{self.saver.path} was trained on other data ({progress.data}, and now {data}); "
                "if this is meant to be a new run, delete the file or name another",
            )
            self.is_expected = False
        if data and (fit := self.run.provenance.latest_fit):
            weights = fingerprint(feed.columns, [WEIGHTS])
            if self.is_expected and progress.data and fit.settings.get(WEIGHTED, weights) != weights:
                self.processes.warn(
                    f"sample_weight has been added, removed or changed since {self.saver.path} was trained; "
                    "if this is meant to be a new run, delete the file or name another"
                )
            fit.settings = {**fit.settings, WEIGHTED: weights}
        self.is_expected, progress.data = False, data

    def _check_order(self, is_shuffled: bool, first_batch: str) -> None:
        """A loader's order is its own, so a run that resumes with one that shuffles is not the unbroken run."""
        progress, data = self.run.progress, f"batches that begin with {first_batch}"
        before = progress.data if progress.data and progress.data.startswith("batches") else data
        is_shuffled |= before != data
        is_same_epoch = progress.position and before.removesuffix(SHUFFLED) == data
        if self.is_expected and progress.steps_in_stage and is_shuffled and not is_same_epoch:
            self.processes.warn(
                "these batches change their order, which no checkpoint holds, so the run goes on in another order "
                "than it would have, unless their seed is trainer.epochs; give fit x and y, and it shuffles repeatably"
            )
        self.is_expected, progress.data = False, data + SHUFFLED if is_shuffled else data
