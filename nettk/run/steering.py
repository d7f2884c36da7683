"""Keeps the chosen solvers and schedule in line with what a run finds out on its way."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from .assignment import Assignment
from .choice import Choice
from .log import Log
from .options import Options
from .outlook import Outlook
from .progress import History, Progress
from .rules.ends import EndLayer
from .rules.reach import Reach
from .rules.situation import USUAL_NOVELTY
from .scheduler import Scheduler

LAST_TRY = 0.1  # the factor on the rate in the last epoch that early stopping allows


class Steering(NamedTuple):
    """Updates the chosen solvers and schedule as the run learns more of its length, its data and its loss.

    It has no state of its own. Each method gives the choice some news, and has the solvers and schedule follow.
    """

    choice: Choice
    solvers: Assignment
    scheduler: Scheduler
    options: Options
    progress: Progress
    history: History
    log: Log
    operation: Callable[[], AbstractContextManager[object]]  # the context of any change to the run

    def choose_for(self, outlook: Outlook, is_streamed: bool = False) -> None:
        """Fit what the trainer has chosen to a new fit or loop. One that is only taken up again keeps its own.

        It `is_streamed` if the batches are the user's own.
        """
        choice, scheduler, step = self.choice, self.scheduler, self.progress.steps_in_stage
        has_other_epochs = outlook.steps and outlook.epoch_steps != choice.outlook.epoch_steps
        is_spent = has_other_epochs and scheduler.is_chosen and scheduler.main.has_run_out(step)
        is_under_way = choice.made_at is not None and choice.made_at < self.progress.steps
        if is_under_way and outlook.target == choice.outlook.target and not is_spent:
            return self._carry_on(outlook, is_streamed)
        with self.operation():
            choice.begin(outlook, self.progress.steps, self.progress.drawn if is_streamed else None)
            self.follow_own_schedule(is_provisional := outlook == Outlook())
            if not step:
                choice.look_at_weights(is_later_stage=self.progress.steps > 0)
            self.solvers.follow_choice(is_provisional)
            if scheduler.is_chosen:
                scheduler.choose(choice.schedule(), step)

    def begin_stage(self) -> None:
        """Until its first fit or step, a stage has a provisional choice."""
        self.choice.made_at = None
        self.choose_for(Outlook())
        if self.progress.steps and self.choice.renew(self.progress.steps):
            self.solvers.renew_chosen()
            self.solvers.follow_choice(is_provisional=True)

    def _carry_on(self, outlook: Outlook, is_streamed: bool) -> None:
        """The same fit or loop is taken up again, and may bring news."""
        self._follow_update_size(outlook)
        self.follow_own_schedule()
        if (census := self.choice.census) and census.first is not None and outlook.epoch_steps:
            with self.operation():
                census.take_up(outlook, is_streamed)
                self.solvers.follow_choice()

    def follow_own_schedule(self, is_provisional: bool = False) -> None:
        """A run of unknown length has other rates if the user has given it a schedule."""
        if self.scheduler.is_all_given and self.choice.assumes_chosen_schedule:
            with self.operation():
                left = self.scheduler.steps_of_decay(self.progress.steps_in_stage)
                self.choice.follow_own_schedule(
                    left and left + self.progress.steps - (self.choice.made_at or 0)
                )
                self.solvers.follow_choice(is_provisional)

    def _follow_update_size(self, outlook: Outlook) -> None:
        """A fit whose updates have changed in size goes on as if it had been known from the first to be this long."""
        choice, progress = self.choice, self.progress
        if not (
            outlook.steps
            and choice.outlook.steps
            and choice.outlook.update_size not in (None, outlook.update_size)
        ):
            return
        with self.operation():
            taken = progress.steps - (choice.made_at or 0)
            choice.outlook = outlook._replace(steps=taken + outlook.steps)
            if choice.census:
                choice.census.update_size = None
            self.solvers.follow_choice()
            if self.scheduler.is_chosen:
                self.scheduler.choose(choice.schedule(), progress.steps_in_stage - taken)

    def follow_loader(self, batch_size: int) -> None:
        """A loader's batches need not have the trainer's `batch_size`, so its first one stands for them."""
        census = self.choice.census
        if census and (self.choice.made_at == self.progress.steps or not census.update_size):
            with self.operation():
                census.update_size = batch_size * self.options.accumulate
                self.solvers.follow_choice()

    def follow_end(self, steps_left: int) -> None:
        """An epoch has shown where the fit will end. If that was not known at all, its decay begins here."""
        choice, scheduler, step = self.choice, self.scheduler, self.progress.steps_in_stage
        steps = self.progress.steps - (choice.made_at or 0) + steps_left
        if not (scheduler.is_chosen and choice.has_misjudged(steps, steps_left)):
            return
        with self.operation():
            origin = scheduler.main.origin if choice.outlook.steps else step
            choice.outlook = choice.outlook._replace(steps=steps)
            scheduler.choose(choice.schedule_for_guess(step + steps_left - origin), origin)
            self.solvers.follow_choice()

    @property
    def heeds_early_stopping(self) -> bool:
        return self.scheduler.is_chosen and self.choice.heeds_early_stopping

    def follow_impatience(self, impatience: float) -> None:
        """Cut the chosen schedule as an early stop draws near, for a score often stalls only because the rate is high.

        `impatience` is 0 while the score improves, and 1 when only one more epoch is allowed.
        """
        self.scheduler.set_cut(LAST_TRY**impatience if self.heeds_early_stopping else 1.0)

    @property
    def census_wait(self) -> int:
        """How many of the user's batches may pass before the choice must see one."""
        return self.choice.census.wait(self.progress.drawn) if self.choice.census else sys.maxsize

    def take_census(self, marks: np.ndarray) -> None:
        """Show the census the checksums of a batch that has just been booked."""
        assert self.choice.census
        latest = self.history.latest_epoch_steps(self.choice.made_at or 0) if self.choice.measures_data else 0
        if self.choice.census.look_at(marks, self.options.accumulate, latest):
            self.solvers.follow_choice()
        self.follow_loss()

    def follow_reaches(self, reaches: Mapping[str, Reach]) -> None:
        """Give these layers those factors on their chosen rates. Factors of 1 are not kept."""
        reaches = {path: x for path, x in {**self.choice.reaches, **reaches}.items() if x != Reach()}
        if reaches != self.choice.reaches:
            self.choice.reaches = reaches
            self.solvers.follow_choice()

    @property
    def awaits_novelty(self) -> bool:
        """Whether the first step is yet to show how well a loaded net suits the data."""
        is_first = self.progress.steps == self.choice.renewed_at
        return is_first and self.solvers.chooses and self.choice.novelty is not None

    def follow_novelty(
        self, novelty: float | None, measure: Callable[[list[EndLayer]], Mapping[str, Reach]]
    ) -> None:
        """Take up what the first step has shown, which may be nothing. `measure` finds reaches from its batch."""
        self.choice.novelty = novelty or USUAL_NOVELTY
        self.follow_reaches(self.choice.trained_reaches(measure))
        self.solvers.follow_choice()

    def follow_loss(self) -> None:
        """Fit the chosen decay to the epochs' losses."""
        if self.solvers.chooses and self.log.points:
            misfit = self.choice.misfit_at(self.progress.steps, self._losses_after, self.log.points[0].loss)
            if misfit != self.choice.misfit:
                self.choice.misfit = misfit
                self.solvers.follow_choice()

    def _losses_after(self, step: int) -> list[float]:
        """Those of the epochs since then. Until a stream has ended one, stretches of the log stand in."""
        return self.history.losses_after(step) or self.log.losses_after(step)
