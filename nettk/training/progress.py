"""Where a run stands."""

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

    # The epoch under way
    position: int = 0  # samples done, or batches of an iterable
    signature: Any = None  # of the data and its order
    epoch_steps: int = 0
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    augmented: bool = False

    def next_epoch(self) -> None:
        self.epochs += 1
        self.position, self.signature, self.epoch_steps, self.epoch_loss, self.epoch_weight = (
            0,
            None,
            0,
            0.0,
            0.0,
        )
