"""The arguments of one call of `Trainer.fit`, all checked before anything is trained."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from solvers.options import Count, checked

from ..data import column_names
from ..sparse import is_sparse
from . import resuming
from .callbacks import Callback, EarlyStopping, _Monitor
from .feed import ArrayFeed, IterableFeed
from .hogwild import Hogwild
from .plateau import Plateau
from .scoring import Metric, Scorer

if TYPE_CHECKING:
    from .trainer import Trainer


@dataclass
class Request:
    trainer: Trainer
    x: Any
    y: Any
    epochs: int | None
    steps: int | None
    validation: Any
    sample_weight: Any
    metrics: Mapping[str, Metric] | Sequence[Metric] | None
    shuffle: bool
    callbacks: Any
    augment: Any
    hogwild: int | None

    def __post_init__(self) -> None:
        trainer, net = self.trainer, self.trainer.net
        self.progress, self.engine = trainer._progress, trainer._engine
        self.replicas = trainer._replicas
        self._read_data()
        given = [self.callbacks] if callable(self.callbacks) else self.callbacks or ()
        self.hooks = [hook if isinstance(hook, Callback) else Callback(hook) for hook in given]
        self.replicas.require_same(self._description)
        self._check()
        self.engine.refresh()
        threads = checked("hogwild", Count | None, self.hogwild) or 1
        self.team = Hogwild(trainer, threads, self.feed, self.augment) if threads > 1 else None
        self.total = self._total()
        trainer._schedule = trainer._schedule and trainer._schedule._fitted(self.total)
        net._classes, net._features = self.scorer.classes, column_names(self.x) or net._features

    def _read_data(self) -> None:
        net = self.trainer.net
        self.feed, classes = self._feed()
        self.scorer = Scorer(net, (self.x, self.y), self.validation, self.metrics, classes)
        self.validation = self.scorer.validation  # a loader's batches, which may come only once
        self.checked_for = net._wiring, net.loss

    def _description(self) -> dict[str, object]:
        """All that replicas must have in common."""
        found = resuming.state_of(self.trainer) | {"the size of the data": self.feed.length}
        found |= {name: getattr(self, name) for name in ("epochs", "steps", "shuffle")}
        found["the size of the validation data"] = (
            len(self.scorer.held_out[0]) if self.scorer.held_out else None
        )
        found["the callbacks' periods"] = sorted({hook.every for hook in self.hooks if hook.every})
        if isinstance(self.feed, ArrayFeed):
            found["the data"] = self.feed.fingerprint()
        return found

    @property
    def _order(self) -> tuple[int, int]:
        """The seed, and the samples to an update."""
        return self.trainer.seed, self.trainer.batch_size * self.trainer.accumulate

    def _feed(self) -> tuple[ArrayFeed | IterableFeed, Any]:
        trainer, net = self.trainer, self.trainer.net
        if self.y is not None:
            columns, classes = net._columns(self.x, self.y, self.sample_weight)
            shuffle = checked("shuffle", bool, self.shuffle)
            feed = ArrayFeed(
                net, columns, shuffle, *self._order, self.progress.signature, trainer._spare_feed
            )
            return feed, classes
        if hasattr(self.x, "shape") or not isinstance(self.x, Iterable) or self.sample_weight is not None:
            raise TypeError("fit takes x and y, or one iterable of batches (x, y) or (x, y, sample_weight)")
        if not (trainer._iterable and trainer._iterable.batches is self.x):  # else carry on where it stands
            trainer._iterable = IterableFeed(net, self.x)
            if self.progress.position and isinstance(self.x, Iterator) and not trainer._is_resumed:
                self.engine.warn(
                    f"the epoch under way has had {self.progress.position} batches, so as many of this iterator's "
                    "are passed over; if they are new data, call trainer.end_epoch() first",
                    UserWarning,
                    6,
                )
        return trainer._iterable, net._classes

    def _check(self) -> None:
        progress, schedule = self.progress, self.trainer._schedule
        can_end = isinstance(schedule, Plateau) or any(isinstance(hook, EarlyStopping) for hook in self.hooks)
        if self.epochs is None and self.steps is None and not can_end:
            raise ValueError(
                "say how long to train: give epochs= or steps=, a Plateau schedule, or EarlyStopping"
            )
        if progress.position and progress.signature != self.feed.signature:
            raise ValueError(
                f"the run stopped inside an epoch over {progress.signature[0]} rows, and must finish it with the "
                f"same size of data (now {self.feed.length}) and shuffle; or call trainer.end_epoch()"
            )
        if progress.augmented and self.augment is None and (progress.position or self.trainer._is_resumed):
            raise ValueError(
                "this run used a function that cannot be saved: pass augment= again, or augment=False"
            )
        checked("augment", Callable[..., Any] | None, self.augment or None)
        if self.augment and is_sparse(self.x):
            raise ValueError("augment takes dense batches; for sparse ones, give fit an iterable of batches")
        if isinstance(schedule, Plateau) and schedule.monitor == "val_loss" and not self.scorer.held_out:
            raise ValueError("this Plateau watches the validation loss; pass validation=(x, y)")
        for hook in self.hooks:
            if isinstance(hook, _Monitor):
                hook._require(self.trainer, ["loss", *self.scorer.names])

    def _total(self) -> int | None:
        """The step at which this fit will end, if that can be known."""
        ends = [] if self.steps is None else [self.steps]
        if self.epochs is not None and self.feed.length is not None:
            group = self.trainer.accumulate * (
                self.trainer.batch_size if isinstance(self.feed, ArrayFeed) else 1
            )
            this, whole = (-(-(self.feed.length - done) // group) for done in (self.progress.position, 0))
            ends.append(self.progress.steps + this + (self.epochs - self.progress.epochs - 1) * whole)
        return max(0, min(ends)) if ends else None
