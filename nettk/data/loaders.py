"""Data that comes as an iterable of batches, such as a list, a generator or PyTorch's DataLoader."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from solvers.compiler import Backend

from .batch import Source
from .columns import Column, as_array


class IterableFeed:
    """Batches (x, y) or (x, y, sample_weight). A place in an epoch is found again by passing over batches."""

    def __init__(self, batches: Iterable[Any], read: Callable[..., list[Column]]) -> None:
        """read(x, y, sample_weight) checks a batch, and gives its columns."""
        self.batches, self._read = batches, read
        self.length = _length(batches)
        self.signature = [self.length]
        self._iterator: Iterator[Any] = iter(())
        self._place: tuple[int, int] | None = None

    def sources(
        self, backend: Backend, epoch: int, position: int, size: int, count: int
    ) -> tuple[list[Source], int]:
        """Up to `count` batches from this place in the epoch, and how far they take it."""
        if self._place != (epoch, position):
            is_spent = self._place is not None and isinstance(self.batches, Iterator)
            self._iterator = iter(self.batches)
            if not is_spent and sum(1 for _ in islice(self._iterator, position)) < position:
                raise ValueError(
                    f"the run stopped after {position} batches of an epoch, but these are fewer; "
                    "if they are new data, call trainer.end_epoch() first"
                )
        self._place = -1, -1
        sources = [self._source(batch, position + k) for k, batch in enumerate(islice(self._iterator, count))]
        if position + len(sources) == self.length and next(self._iterator, None) is not None:
            raise ValueError(
                f"len() of the batches is {self.length}, but there are more; mend or remove __len__"
            )
        self._place = epoch, position + len(sources)
        if not (sources or position):
            raise ValueError(
                "the batches ran out; for several epochs give a list, or an object whose __iter__ starts anew"
            )
        return sources, len(sources)

    def _source(self, batch: Any, number: int) -> Source:
        if not _is_batch(batch):
            raise TypeError(
                f"without y, fit takes batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
            )
        try:
            columns = self._read(*batch)
        except ValueError as error:
            raise ValueError(f"batch {number}: {error}") from None
        for column in columns:  # a loader may use its buffers again for the next batch
            column.source = column.source[:].copy()
        return Source.of(columns)


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # a DataLoader over a stream has a __len__ that raises
        return None


def joined(batches: Iterable[Sequence[Any]], look: Callable[[Any], object]) -> list[Any]:
    """The batches as whole arrays. `look` is shown each x as it came, while a frame still has its names."""
    parts = []
    for number, batch in enumerate(batches):
        if not _is_batch(batch):
            raise TypeError(
                f"validation takes batches (x, y) or (x, y, sample_weight), but number {number} is {batch!r:.80}"
            )
        look(batch[0])
        # A loader may use its buffers again for the next batch.
        parts.append([as_array(part, "validation")[:].copy() for part in batch])
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _is_batch(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and len(batch) in (2, 3)


def is_loader(validation: Any) -> bool:
    """Whether it is an iterable of batches, and not the one pair (x, y)."""
    if not isinstance(validation, list):
        return isinstance(validation, Iterable) and not (
            isinstance(validation, Sequence | Mapping) or hasattr(validation, "shape")
        )
    if not all(_is_batch(batch) and getattr(batch[0], "shape", ()) for batch in validation):
        return False
    # PyTorch's batches are lists. So might x and y be, but then their rows would have one shape.
    return not _is_batch(validation) or all(
        isinstance(batch, tuple) or batch[0].shape != getattr(batch[1], "shape", None) for batch in validation
    )
