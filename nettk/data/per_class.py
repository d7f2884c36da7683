"""Batches that hold the same number of samples of each of a few classes, as a metric loss needs."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from solvers.checks import Count, checked
from solvers.compiler import Backend
from solvers.compiler.backend import to_host

from .batch import Source
from .columns import Column, Y
from .feed import WHOLE
from .iterable_feed import IterableFeed
from .order import permutation


class PerClassFeed(IterableFeed):
    """Each batch draws its classes at random, and then samples of each. A class with too few repeats them.

    An epoch has as many batches as it would otherwise, and each depends only on the seed and its place.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        per_class: int,
        batch_size: int,
        seed: int,
        under_way: Sequence[Any] | None = None,
    ) -> None:
        """An epoch that is `under_way` keeps the seed of that signature."""
        match under_way:
            case [_, _, _, True, int(earlier)] if 0 <= earlier < 2**63:
                seed = earlier
        targets = [column for column in columns if column.role.kind == Y]
        if not targets:
            raise ValueError("per_class needs labels, but this net's loss takes none")
        labels = next((column for column in targets if column.dtype.kind == "i"), targets[0])
        super().__init__(range(-(-len(labels) // batch_size)), lambda batch, number: [])
        self._per_class, self._seed = checked("per_class", Count, per_class), seed
        if prod(labels.shape) != 1:
            raise ValueError(
                f"per_class needs one label for each sample, but y has rows of shape {labels.shape}"
            )
        y = to_host(labels.read(0, len(labels)))
        _, numbered, counts = np.unique(y, return_inverse=True, return_counts=True)
        self._members = np.split(np.argsort(numbered.ravel(), kind="stable"), counts.cumsum()[:-1])
        self._classes, spare = divmod(batch_size, self._per_class)
        if spare or self._classes > len(counts):
            raise ValueError(
                f"with per_class={per_class} and {len(counts)} classes, batch_size must be a multiple of "
                f"{per_class} up to {per_class * len(counts)}, not {batch_size}"
            )
        # Small files are read once.
        is_small = len(labels) * sum(column.row_bytes for column in columns) <= WHOLE
        self.columns = [replace(x, source=x.source[:]) if is_small else x for x in columns]
        self.signature = [len(labels), batch_size, self._per_class, True, seed]

    def is_outdated(self, seed: int, batch_size: int, accumulate: int) -> bool:
        return (self._seed, self._classes * self._per_class) != (seed, batch_size)

    def sources(
        self, backend: Backend, epoch: int, position: int, size: int, count: int
    ) -> tuple[list[Source], int]:
        sources = [self._batch(epoch, number) for number in self.batches[position : position + count]]  # type: ignore[index]
        return sources, len(sources)

    def _batch(self, epoch: int, number: int) -> Source:
        rows = []
        for label in permutation(len(self._members), self._seed, epoch, number)[: self._classes].tolist():
            order = permutation(len(self._members[label]), self._seed, epoch, number, label)
            rows += self._members[label][np.resize(order, self._per_class)].tolist()
        return Source.of_rows(self.columns, np.array(rows))
