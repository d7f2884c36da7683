"""What a run does about values that are not finite: explain them, skip the update, or roll back."""

from math import isfinite

import numpy as np

from solvers import NonFiniteError
from solvers.options import Edits

from ..data.batch import Source
from ..runtime.diagnosis import OVERFLOW, Finding
from ..runtime.step import PlannedStep
from . import rollback
from .processes import SingleProcess
from .state import Run

MOST_SKIPS = 50  # in a row, before the run is given up
LEAST_SCALE = rollback.SLOWING**MOST_SKIPS  # and likewise after as many rollbacks, with good steps between


class Divergence(NonFiniteError):
    """The run itself, not its data, is at fault; so it must not take the place of the last good file."""


def recover(run: Run, step: PlannedStep, processes: SingleProcess, finding: Finding, source: Source) -> None:
    """Raise, or else do what `on_nonfinite` says of an update that failed at this batch, with this finding."""
    progress, policy = run.progress, run.options.on_nonfinite
    progress.pending = 0
    findings = processes.gathered(finding)
    where, row = min(findings, key=lambda finding: finding.vagueness)
    what = f"step {progress.steps + 1}: {where}" + ("" if row is None else f" in {source.row(row)}")
    advice = _advice(run, where, is_in_data=row is not None)
    if (update := step.update) and (fault := update.fault(update.trainees)):
        what = f"step {progress.steps + 1}: {fault}, from finite gradients"
        advice = "Look for 0/0, or the root of a negative number, in its rule; raise any eps that is 0"
    elif row is None and (ruined := _ruined_parameter(run, step, what)):
        what, advice = ruined
    rolls_back = policy == "rollback" and row is None
    is_hopeless = rolls_back and 0 < run.options.lr_scale <= LEAST_SCALE
    if policy == "raise" or progress.skipped_in_a_row >= MOST_SKIPS or is_hopeless:
        kind = Divergence if row is None else NonFiniteError
        raise kind(f"{what}. The step was not taken. {advice}")
    if rolls_back:
        run.snapshots.roll_back(run.moving_arrays(), run.model.backend)
        run.solvers.forget_curvature()
        Edits.count += 1  # so that periodic work follows the solvers' steps back
        run.options.lr_scale *= rollback.SLOWING
        processes.warn(f"{what}. Rolled back, with lr_scale now {run.options.lr_scale:g}", RuntimeWarning)
    elif not progress.skipped:
        processes.warn(f"{what}. It was skipped; trainer.skipped counts such steps", RuntimeWarning)


def _advice(run: Run, where: str, is_in_data: bool) -> str:
    if run.progress.skipped_in_a_row >= MOST_SKIPS and run.options.on_nonfinite != "raise":
        return f"So were the {MOST_SKIPS} batches before it; mend the data, or go back to a checkpoint"
    if run.options.on_nonfinite != "raise":
        return f"Rollbacks have brought lr_scale down to {run.options.lr_scale:.2g}; look at the data and the layers"
    if is_in_data:
        advice = 'Mend the data, or use on_nonfinite="skip"'
    elif where.startswith(OVERFLOW):  # the norm itself is too large to clip by
        advice = "Scale the inputs and targets to about 1, lower the rate, or use float64"
    elif where.startswith("the loss") and any(x.integer_targets for x in run.model.losses.values()):
        advice = "Look at the loss's arithmetic, and for a label that indexes past the last output"
    elif not run.progress.steps:  # no rate is to blame yet
        advice = "Look at that arithmetic, and at the scale of the data and of the starting weights"
    else:
        clip = "lower" if run.clipping.rules else "set"
        advice = f'Lower the rate, {clip} clip_norm, or use on_nonfinite="rollback"'
    if run.checkpoint:
        advice += "; to change a checkpoint's settings, open it with nt.Trainer.load"
    return advice


def _ruined_parameter(run: Run, step: PlannedStep, symptom: str) -> tuple[str, str] | None:
    """If a parameter is itself not finite, how that came about, and what to do."""
    read = step.backend.read
    changes = dict(zip(step.parameters, read(step.figures)[2].tolist(), strict=True))
    for name, (solver, _, parameter, _) in run.solvers.members().items():
        if np.isfinite(read(parameter.value)).all():
            continue
        if isfinite(changes.get(name, 0)):
            return (
                f"{symptom}; nor is {name!r}",
                "No update did that, so look at where its values came from",
            )
        culprit = f"step {run.progress.steps}: {type(solver).__name__}"
        what = f"{culprit} made {name!r} not finite, from finite gradients"
        return what, 'Lower the rate, or use on_nonfinite="rollback"'
    return None


def refuse_overflow(run: Run, step: PlannedStep) -> None:
    """A step's check comes before its update, so only the next step would notice that one's overflow."""
    changes = step.backend.read(step.figures)[2].tolist()
    for name, change in zip(step.parameters, changes, strict=True):
        if not isfinite(change):
            overflow = f"step {run.progress.steps} made {name!r} overflow", "Lower the rate"
            raise Divergence(". ".join(_ruined_parameter(run, step, overflow[0]) or overflow))
