"""What a fit's data and target tell of the training to come."""

from math import ceil

from .loop import Feed
from .outlook import Outlook, Target
from .rules.balance import label_balance
from .state import Run


def outlook_for(run: Run, feed: Feed, target: Target, total: int | None) -> Outlook:
    """For a fit that will end when its stage has taken `total` steps, if that is known."""
    length, size = feed.length, run.options.update_size
    stride = feed.stride(run.options.batch_size, run.options.accumulate)
    steps = total and total - run.progress.steps_in_stage
    epoch_steps = ceil(length / run.choice.copies / stride) if length else None
    epochs = total / epoch_steps if total and epoch_steps else None
    if length and run.choice.measures_data and not feed.is_streamed:
        size = min(size, length)
    return Outlook(
        target,
        steps or None,
        epochs,
        epoch_steps,
        size,
        balance=label_balance(run.model, feed.columns),
        last_factor=run.scheduler.last_given_factor(total) if total else 0,
    )
