"""Where a run stands."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class Progress:
    steps: int = 0
    epochs: int = 0
    drawn: int = 0  # batches, skipped ones included
    pending: int = 0  # batches accumulated towards the next update
    skipped: int = 0  # updates lost to non-finite values, in all
    skipped_in_a_row: int = 0
    data: str | None = None  # the latest fit's fingerprint

    # The epoch under way
    position: int = 0  # samples done, or batches of an iterable
    signature: Any = None  # of the data and its order
    epoch_steps: int = 0
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    augmented: bool = False

    def next_epoch(self) -> None:
        self.epochs += 1
        self.position, self.signature = 0, None
        self.epoch_steps, self.epoch_loss, self.epoch_weight = 0, 0.0, 0.0


@dataclass
class Stage:
    """The latest fit."""

    epochs: int  # done when it began
    steps: int
    target: tuple[int | None, int | None]  # its `epochs` and `steps`
    settings: Mapping[str, str]  # those changed between fits, then or earlier, as they were last set

    def is_after(self, epochs: int | None, steps: int | None) -> bool:
        return (epochs is not None and epochs <= self.epochs) or (steps is not None and steps <= self.steps)
