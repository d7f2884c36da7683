"""One call of `Trainer.step` with all its checks. Later calls skip these while nothing changes; see `Tab`."""

from typing import Any

from solvers.checks import warn

from ..checkpoint.stages import Stages
from ..data.batch import Source
from ..model.samples import Samples, with_output_grad
from ..run.engine import Engine
from ..run.outcome import Outcome
from ..run.outlook import Outlook
from ..run.state import Run


def with_own_gradient(
    run: Run, x: Any, y: Any, sample_weight: Any, output_grad: Any
) -> tuple[Source, Samples]:
    """A batch that has the user's gradient of the outputs, and the dropout of the forward pass that gave those."""
    if y is not None or sample_weight is not None:
        raise TypeError("output_grad takes the place of the loss, so leave out y and sample_weight")
    if run.scheduler.plateaus and not run.scheduler.is_chosen:
        warn("a Plateau never moves without a loss; with output_grad, use a schedule such as Cosine")
    samples = with_output_grad(run.model, x, output_grad)
    draw = run.model.draws.of_forward_pass(samples.columns, is_last_use=True)
    return Source.of(samples.columns)._replace(draw=draw), samples


def take_step(engine: Engine, stages: Stages, source: Source, samples: Samples | None) -> float:
    """Train on one batch, save if that is due, and return the loss. `samples` may name classes and columns."""
    run, saver = engine.run, stages.saver
    run.settle()
    engine.processes.require_same(
        lambda: {"the size of the batch": source.shape.size, "the step": run.progress.steps}
    )
    stages.script.enter_step()
    if run.chooses and not run.turn.is_calling_back:  # a step in a callback belongs to that fit
        outlook = Outlook(update_size=source.shape.size * run.options.accumulate)
        run.steering.choose_for(outlook, is_streamed=True)
    if any(x.monitor == "val_loss" for x in run.scheduler.plateaus) and not run.turn.is_calling_back:
        warn(
            'this Plateau watches the validation loss, which only fit measures; for step, use monitor="loss"'
        )
    engine.refresh()

    def take() -> Outcome:
        commits = run.progress.pending + 1 >= run.options.accumulate
        outcome = engine.with_census(lambda: engine.update([source], commits), [source])
        if samples and not outcome.is_skipped:
            samples.give_names_to(run.model)
        return outcome

    if saver.path:
        saver.claim()
        had_finished = run.has_finished
        run.book(take)
        saver.save_if_due(is_due=run.has_finished and not had_finished)
    else:
        run.book(take)
    if engine.can_update_on_tab:
        engine.open_tab(saver.horizon)
    return run.loss
