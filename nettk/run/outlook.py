"""What is known of the training to come, by which a trainer chooses its rates and schedule."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

LIKELY_EPOCHS = 60  # the most that a fit is taken to last if it may stop early, as its target is only a bound

Target = tuple[int | None, int | None]  # a fit's `epochs` and `steps`


class Outlook(NamedTuple):
    """The length of a fit or a loop, and of its epochs, as far as those are known."""

    target: Target = (None, None)
    steps: int | None = None
    epochs: float | None = None  # in all, by its end
    epoch_steps: int | None = None
    update_size: int | None = None  # in samples
    has_own_schedule: bool = False  # one that the user gave
    balance: float = 1  # of a classifier's labels; see rules/balance.py
    may_stop_early: bool = False
    last_factor: float = 0  # that of the user's schedule at the fit's end, if that can be foreseen

    @property
    def likely(self) -> Outlook:
        """This outlook, cut to the length that a fit which may stop early is likely to have."""
        if not (self.may_stop_early and self.steps and self.epochs and self.epoch_steps):
            return self
        spare = max(self.steps - LIKELY_EPOCHS * self.epoch_steps, 0)
        return self._replace(steps=self.steps - spare, epochs=self.epochs - spare / self.epoch_steps)

    @property
    def samples(self) -> int:
        """The number of samples in an epoch, or 0 if it is not known."""
        return (self.epoch_steps or 0) * (self.update_size or 0)

    @property
    def share_of_stage(self) -> float:
        """This fit's share of all the steps that its stage will have taken by its end, or 1 if that is not known."""
        in_all = round((self.epochs or 0) * (self.epoch_steps or 0))
        return min(self.steps / in_all, 1) if self.steps and in_all else 1

    @property
    def repetition(self) -> float:
        """How much the samples repeat, from 0 in a run of 2 epochs to 1 in a run of 12, which can memorise them."""
        epochs = self.epochs or (inf if self.epoch_steps else 0)
        return min(max((epochs - 2) / 10, 0), 1)
