"""Where a run stands, and how it got there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import isnan, nan
from typing import Any, get_type_hints

from solvers.checks import Whole, checked

from ..storage import Record


@dataclass
class Progress:
    """A run's counters, and its place in the epoch under way."""

    steps: int = 0
    epochs: int = 0
    drawn: int = 0  # batches, skipped ones included
    pending: int = 0  # batches accumulated towards the next update
    skipped: int = 0  # updates lost to non-finite values, in all
    skipped_in_a_row: int = 0
    data: str | None = None  # the latest fit's fingerprint

    # Where the stage under way began
    stage_steps: int = 0
    stage_epochs: int = 0

    # The epoch under way
    position: int = 0  # samples done, or batches of an iterable
    signature: Any = None  # of the data and its order
    epoch_steps: int = 0
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    epoch_heads: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the sums of each named one
    augmented: bool = False

    def next_epoch(self) -> None:
        self.epochs += 1
        self.position, self.signature = 0, None
        self.epoch_steps, self.epoch_loss, self.epoch_weight, self.epoch_heads = 0, 0.0, 0.0, {}

    @property
    def steps_in_stage(self) -> int:
        return self.steps - self.stage_steps

    @property
    def epochs_in_stage(self) -> int:
        return self.epochs - self.stage_epochs

    def reached(self, epochs: int | None, steps: int | None) -> str | None:
        """How the stage under way has already reached this target, if it has."""
        for unit, target, done in (
            ("epochs", epochs, self.epochs_in_stage),
            ("steps", steps, self.steps_in_stage),
        ):
            if target is not None and done >= target:
                who, count = ("stage", done) if self.stage_steps else ("trainer", f"trainer.{unit}")
                return f"this {who} has already done {done} {unit}; to train further, pass {unit}={count} + n"
        return None

    def save(self, record: Record) -> None:
        record.settings["progress"] = asdict(self)

    def restore(self, record: Record) -> None:
        vars(self).update(
            saved_fields(
                Progress,
                {"stage_steps": 0, "stage_epochs": 0, "epoch_heads": {}} | record.settings["progress"],
            )
        )
        if self.steps_in_stage < 0 or self.epochs_in_stage < 0:
            raise ValueError("its stage begins after the point that it has reached")
        if self.position and not checked("signature", list, self.signature):
            raise ValueError("it stands inside an epoch, but does not say over what data")


class History:
    """The loss and the scores at the end of each epoch."""

    def __init__(self) -> None:
        self.columns: dict[str, list[float]] = {"loss": []}  # each has an entry for every epoch
        self.first_epochs: dict[str, int] = {}  # in which each was measured

    def add(self, epoch: int, row: Mapping[str, float]) -> None:
        """What was not measured, in this epoch or in earlier ones, is NaN."""
        self.first_epochs = dict.fromkeys(row, epoch) | self.first_epochs
        self.columns |= {name: [nan] * epoch for name in row if name not in self.columns}
        for name, values in self.columns.items():
            values.append(row.get(name, nan))

    def latest_epoch_steps(self, start: int) -> int:
        """How many steps the latest epoch had; or 0, unless all of them came after that step."""
        *_, before, end = 0, 0, *self.columns.get("steps", [])[-2:]
        return int(end - before) if before >= start else 0

    def losses_after(self, step: int) -> list[float]:
        """Of the epochs that ended after this step."""
        epochs = zip(self.columns["loss"], self.columns.get("steps", ()), strict=False)
        return [loss for loss, end in epochs if end > step and not isnan(loss)]

    def copied(self) -> dict[str, list[float]]:
        return {name: list(values) for name, values in self.columns.items()}

    def save(self, record: Record) -> None:
        record.settings.update(history=self.copied(), first_epochs=self.first_epochs)

    def restore(self, record: Record) -> None:
        self.columns = {
            name: [x if type(x) is int else float(x) for x in values]
            for name, values in record.settings["history"].items()
        }
        self.first_epochs = dict(
            checked("first_epochs", Mapping[str, Whole], record.settings.get("first_epochs", {}))
        )
        # Release 0.1.0 kept none, and some later ones then took the epoch at which they resumed for the first.
        for name, values in self.columns.items():
            if measured := [epoch for epoch, x in enumerate(values) if not isnan(x)]:
                self.first_epochs[name] = min(measured[0], self.first_epochs.get(name, measured[0]))


def saved_fields(kind: type, saved: Mapping[str, Any]) -> dict[str, Any]:
    """A dataclass's fields from a file, each checked against its annotation."""
    hints = get_type_hints(kind)
    return {name: checked(name, Whole if hint is int else hint, saved[name]) for name, hint in hints.items()}
