"""The arguments of one call of `Trainer.fit`, and the feed that they make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from solvers.checks import Count, Whole, checked

from ..data.columns import Column
from ..data.feed import ArrayFeed
from ..data.iterable_feed import IterableFeed
from ..data.loaders import require_batches
from ..data.per_class import PerClassFeed
from ..data.ragged import feed_type
from ..losses import BarlowTwins
from ..model.forms import Forms
from ..model.samples import Samples, batch_columns, is_data, labelled, unaugmented
from ..run.loop import Feed
from ..run.outlook import Target
from ..run.processes import SingleProcess
from ..run.state import Run


@dataclass
class Request:
    """`Trainer.fit` says what these mean."""

    data: tuple[Any, Any, Any]  # x, y and sample_weight
    epochs: int | None
    steps: int | None
    validation: Any
    metrics: Any
    shuffle: bool
    progress: bool
    augment: Any
    hogwild: int | None
    per_class: int | None

    def __post_init__(self) -> None:
        for name, hint in (("epochs", Whole), ("steps", Whole), ("hogwild", Count)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, checked(name, hint, value))
        if self.augment:
            checked("augment", Callable[..., Any], self.augment)

    @property
    def target(self) -> Target:
        return self.epochs, self.steps


class Feeds:
    """Makes each fit's feed, and keeps what can serve the next: an array's plans, and a place in an iterable."""

    def __init__(self, run: Run, processes: SingleProcess) -> None:
        self._run, self._processes = run, processes
        self._iterable: IterableFeed | None = None
        self._spare: ArrayFeed | None = None

    def open(self, request: Request) -> tuple[Feed, Samples]:
        """The feed, and what can be checked of its samples beforehand."""
        model, (x, y, weights) = self._run.model, request.data
        read = unaugmented if request.augment else labelled
        has_data = is_data(model, x, y)
        if request.per_class is not None and (y is None or not request.shuffle):
            raise ValueError(
                "per_class draws its batches at random from x and y; give both, and leave shuffle on"
            )
        if has_data:
            samples = read(model, x, y, weights)
            return self._of_arrays(request, samples.columns), samples
        require_batches("fit", x, weights)
        return self._of_batches(x, Forms(model, read)), Samples([], model.classes, model.column_names)

    def _of_arrays(self, request: Request, columns: list[Column]) -> Feed:
        model, options, under_way = self._run.model, self._run.options, self._run.progress.signature
        if request.per_class is not None:
            return PerClassFeed(columns, request.per_class, options.batch_size, options.seed, under_way)
        pairs_halves = any(isinstance(loss, BarlowTwins) for loss in model.losses.values())
        if pairs_halves and request.shuffle and not request.augment:
            self._processes.warn(
                "BarlowTwins pairs the halves of a batch, and shuffling parts those views; "
                "give fit a list of batches, or an augment that makes both views. With shuffle=False, "
                "each batch_size rows of x must hold both views of their samples"
            )
        order = checked("shuffle", bool, request.shuffle), options.seed, options.update_size
        return feed_type(columns)(model.backend, columns, *order, under_way, self._spare)

    def _of_batches(self, batches: Any, forms: Forms) -> Feed:
        read, position = partial(batch_columns, self._run.model, forms.read), self._run.progress.position
        if self._iterable and self._iterable.batches is batches:  # it carries on where it stands
            self._iterable.read = read
        else:
            self._iterable = IterableFeed(batches, read)
            if position and isinstance(batches, Iterator) and not self._run.is_resumed:
                self._processes.warn(
                    f"the epoch under way has had {position} batches, so as many of this iterator's "
                    "are passed over; if they are new data, call trainer.end_epoch() first"
                )
        self._iterable.shortcut = forms.source
        return self._iterable

    def close(self, feed: Feed) -> None:
        self._spare = feed if isinstance(feed, ArrayFeed) and feed.is_worth_keeping else None
