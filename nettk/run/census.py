"""What a user's own batches show of the data behind them: how large they are, and how many make an epoch."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from math import sqrt
from zlib import crc32

import numpy as np

from solvers.checks import Count, Whole, checked
from solvers.compiler import backend_for

from ..data.batch import Batch, Source
from ..data.columns import X
from ..data.sparse import Entries
from ..storage import Record
from .outlook import Outlook

MARKS, WINDOW = 16, 256  # the samples that are remembered from one batch, and the batches
TARGET_BITS = 31  # of a mark
SPACING = (3 - sqrt(5)) / 2  # irrational, so that the looks keep in step with no length of epoch
OVERSHOOT = 1.4  # of the estimate, as a sample recurs only in other epochs, and may not be marked again
MOST_DOUBT = 10_000  # the factor on the estimate if no input keeps its target
FEWEST_BATCHES = 50  # before an estimate is believed, since a loop may take a few steps on each batch
AGREEMENT = 4  # the factor within which the estimate bears out the length of a loader's epoch
LEEWAY = 1.5  # by which a figure must move before all is chosen again


@dataclass
class Census:
    """Estimates the size of a loop's updates and the length of its epochs, from how often its samples recur.

    It marks a few samples of ever rarer batches and sees how many come again, as one counts the fish in a pond.
    With k looks in the first 0.4·k² batches, even data in a fixed order is met again about once an epoch.
    """

    first: int | None  # the run's batch from which it looks; None if an epoch's length is known without
    looks: int = 0
    update_size: int | None = None
    epoch_steps: int | None = None
    marks: np.ndarray = field(default_factory=lambda: np.zeros((0, MARKS), np.int64))  # padded with -1

    def completed(self, outlook: Outlook) -> Outlook:
        """The outlook, with what has been found."""
        if self.epoch_steps:
            epochs = outlook.steps and outlook.steps / self.epoch_steps
            outlook = outlook._replace(epoch_steps=self.epoch_steps, epochs=epochs)
        return outlook._replace(update_size=self.update_size or outlook.update_size)

    def wait(self, drawn: int) -> int:
        """How many batches may pass unseen, after so many of the run's."""
        return sys.maxsize if self.first is None else max(self.first + self._span - drawn, 0)

    @property
    def _span(self) -> int:
        """The batches from its first up to the next look."""
        return self.looks + int(SPACING * self.looks**2)

    def take_up(self, outlook: Outlook, is_streamed: bool) -> None:
        """Stop looking, since the loop is carried on by a fit that knows its epochs' length."""
        self.first, self.epoch_steps = None, outlook.epoch_steps
        self.update_size = None if is_streamed else outlook.update_size

    def look_at(self, marks: np.ndarray, accumulate: int, latest_epoch: int) -> bool:
        """Take in a batch's marks, and tell whether more is known. An epoch's length is believed after two epochs.

        The steps of a loader's `latest_epoch` are exact, but count only if its samples recur about that often.
        """
        lowest = np.unique(marks)[:MARKS]  # which are much the same part of the data in any order
        row = np.pad(lowest, (0, MARKS - len(lowest)), constant_values=-1)
        self.marks, self.looks = np.vstack([self.marks[1 - WINDOW :], row]), self.looks + 1
        before, size = (self.update_size, self.epoch_steps), len(marks) * accumulate
        if size > LEEWAY * (self.update_size or 0):  # a smaller batch may be only an epoch's last
            self.update_size = size
        steps = max(1, round((batches := self._batches_in_an_epoch()) / accumulate))
        is_believed = self.epoch_steps or self._span >= max(2 * batches, FEWEST_BATCHES)
        if self._has_recurred and 1 / AGREEMENT < latest_epoch / steps < AGREEMENT:
            self.epoch_steps = latest_epoch
        elif is_believed and not 1 / LEEWAY < (self.epoch_steps or 0) / steps < LEEWAY:
            self.epoch_steps = steps
        return (self.update_size, self.epoch_steps) != before

    @property
    def _has_recurred(self) -> bool:
        marks = self.marks[self.marks >= 0]
        return len(np.unique(marks)) < len(marks)

    def _batches_in_an_epoch(self) -> float:
        """By Chao's estimate, f₁(f₁ − 1)/(2f₂ + 2) samples have not been met, where fₙ have been met n times."""
        marks = self.marks[self.marks >= 0]
        meetings = np.unique(marks, return_counts=True)[1]
        once, twice = np.sum(meetings == 1), np.sum(meetings == 2)
        samples = len(meetings) + once * (once - 1) / (2 * twice + 2)
        # Inputs that come again with other targets, as a text's letters do, are more likely drawn afresh.
        inputs = np.unique(marks >> TARGET_BITS, return_counts=True)[1]
        doubt = min((len(meetings) - len(inputs)) / (int(np.sum(inputs > 1)) or 1), 1)
        return float(samples / len(marks) * len(self.marks) / OVERSHOOT * MOST_DOUBT ** (doubt**2))

    def save(self, record: Record) -> None:
        record.settings["census"] = [self.first, self.looks, self.update_size, self.epoch_steps]
        if self.looks:
            record.arrays["census"] = self.marks

    @staticmethod
    def restored(record: Record) -> Census | None:
        if "census" not in record.settings:
            return None
        saved = tuple[Whole | None, Whole, Count | None, Count | None]
        census = Census(*checked("census", saved, record.settings["census"]))
        if census.looks:
            census.marks = record.array("census").astype(np.int64).reshape(-1, MARKS)
        return census


def marks_of(source: Source) -> np.ndarray:
    """For each sample, a checksum of its inputs, followed by one of its targets and weights."""
    batch = Batch(backend_for("numpy"), source.shape)
    source.fill(batch, 0)
    sums = np.zeros((2, batch.size), np.int64)
    for column, x in zip(source.shape.fields, batch.arrays, strict=True):
        if isinstance(x, Entries):
            x = np.bincount(x.rows, (x.values * np.sin(x.columns + 1.0)).sum(1), batch.size)
        own = sums[int(column.role.kind != X)]
        own[:] = list(map(crc32, x.reshape(batch.size, -1), own.tolist()))
    return sums[0] << TARGET_BITS | sums[1] % 2**TARGET_BITS
