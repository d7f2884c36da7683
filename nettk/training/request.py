"""The arguments of one call of `Trainer.fit`, and the feed that they make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from solvers.checks import Count, Whole, checked

from ..data import loaders
from ..data.columns import Column
from ..data.feed import ArrayFeed
from ..data.iterable_feed import IterableFeed
from ..data.loaders import require_batches
from ..data.per_class import PerClassFeed
from ..data.ragged import feed_type
from ..losses import BarlowTwins
from ..model.forms import Forms
from ..model.samples import Samples, is_data, labelled, takes_targets, unaugmented
from ..run.loop import Feed
from ..run.processes import SingleProcess
from ..run.situation import Target
from ..run.state import Run


@dataclass
class Request:
    """`Trainer.fit` says what these mean."""

    x: Any
    y: Any
    epochs: int | None
    steps: int | None
    validation: Any
    sample_weight: Any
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
        model, options, progress, x = self._run.model, self._run.options, self._run.progress, request.x
        read = unaugmented if request.augment else labelled
        has_data = is_data(model, x, request.y)
        if request.per_class is not None and (request.y is None or not request.shuffle):
            raise ValueError(
                "per_class draws its batches at random from x and y; give both, and leave shuffle on"
            )
        if has_data:
            samples = read(model, x, request.y, request.sample_weight)
            if request.per_class is not None:
                drawing = request.per_class, options.batch_size, options.seed
                return PerClassFeed(samples.columns, *drawing, progress.signature), samples
            if (
                request.shuffle
                and not request.augment
                and any(isinstance(x, BarlowTwins) for x in model.losses.values())
            ):
                self._processes.warn(
                    "BarlowTwins pairs the halves of a batch, and shuffling parts those views; "
                    "give fit a list of batches, or an augment that makes both views. With shuffle=False, "
                    "each batch_size rows of x must hold both views of their samples"
                )
            order = checked("shuffle", bool, request.shuffle), options.seed, options.update_size
            feed = feed_type(samples.columns)(
                model.backend, samples.columns, *order, progress.signature, self._spare
            )
            return feed, samples
        require_batches("fit", x, request.sample_weight)

        forms = Forms(model, read)

        def read_batch(batch: Any, number: int) -> list[Column]:
            return loaders.read(forms.read, takes_targets(model), batch, number).give_names_to(model)

        if self._iterable and self._iterable.batches is x:  # it carries on where it stands
            self._iterable.read = read_batch
        else:
            self._iterable = IterableFeed(x, read_batch)
            if progress.position and isinstance(x, Iterator) and not self._run.is_resumed:
                self._processes.warn(
                    f"the epoch under way has had {progress.position} batches, so as many of this iterator's "
                    "are passed over; if they are new data, call trainer.end_epoch() first"
                )
        self._iterable.shortcut = forms.source
        return self._iterable, Samples([], model.classes, model.column_names)

    def close(self, feed: Feed) -> None:
        self._spare = feed if isinstance(feed, ArrayFeed) and feed.is_worth_keeping else None
