"""Carrying on from a checkpoint in a script that is run again."""

from pathlib import Path

from solvers.registry import preferring

from .. import storage
from ..model.model import Model
from ..model.replacing import take_over
from ..net import model_file
from ..run import records
from ..run.engine import Engine
from ..run.state import Run
from ..storage import Record
from .outline import A_FUNCTION, SCHEDULE, START, settings_of, weights_checksum

WAYS_ON = (
    "To start afresh, delete the file or name another. "
    "To carry on with changes, open it with nt.Trainer.load and edit that trainer."
)


def resume(engine: Engine, path: Path, is_again: bool) -> None:
    """Put a script's run and net in the state of a verified file, or else leave them as they are."""
    run = engine.run
    with storage.read(path, verify=False) as file, preferring(map(type, run.configured)):
        with model_file.as_file_errors(path):  # a run of its own first shows that the file makes sense
            net, record = records.halves(file.settings, file.arrays)
            model = model_file.rebuilt(net, run.model.backend.name)
            saved = records.rebuilt(model, record).run
        if not is_again:
            _refuse_edits(run, saved, path)
            _warn_of_other_weights(engine, saved, path)
        del saved  # its solvers' state need not be in memory twice
        _adopt(engine, model, record)


def go_back(engine: Engine, earlier: Record) -> None:
    """Put a run and its net in a state that `records.described` gave."""
    with preferring(map(type, engine.run.configured)):
        net, record = records.halves(*earlier)
        _adopt(engine, model_file.rebuilt(net, engine.run.model.backend.name), record)


def _adopt(engine: Engine, model: Model, record: Record) -> None:
    run, every = engine.run, engine.run.options.checkpoint_every
    with run.operation(), run.model.updating:
        take_over(run.model, model)
        records.restore(engine, record)
        run.options.checkpoint_every = every


def listed(changes: list[str]) -> str:
    lines = changes if len(changes) <= 12 else [*changes[:12], f"and {len(changes) - 12} more"]
    return "".join(f"\n  {line}" for line in lines)


def _refuse_edits(given: Run, saved: Run, path: Path) -> None:
    """Raise if the script has a setting that the run neither began with nor has now."""
    new, began, now = given.provenance.began, saved.provenance.began, settings_of(saved)
    changes = [
        f"{what} was {began.get(what, 'absent')} and is now {new.get(what, 'absent')}"
        for what in began | new
        if what != START
        and new.get(what) not in (began.get(what), now.get(what))
        # An option that only one side has comes with another class, or with a later release.
        and (what.endswith(("'", '"')) or (what in new and what in began))
    ]
    function, fit = saved.scheduler.function_name, saved.provenance.latest_fit
    may_come = saved.provenance.stages or A_FUNCTION in (new[SCHEDULE], fit and fit.settings.get(SCHEDULE))
    if function and not may_come:
        changes.append(f"the schedule has become the function {function!r}, which must be given again")
    if changes:
        raise ValueError(f"{path} holds a run that began with other settings:{listed(changes)}\n{WAYS_ON}")


def _warn_of_other_weights(engine: Engine, saved: Run, path: Path) -> None:
    """Warn if the run began with other weights than the net has.

    It is only a warning, since a script may draw them at random, and a notebook may hold later ones.
    """
    weights = engine.run.provenance.began[START]
    if saved.provenance.began.get(START, weights) != weights and weights != weights_checksum(saved.model):
        engine.processes.warn(
            f"{path} holds a run that began with other weights than this net has, and the file's are used; "
            "to start from this net's, delete the file or name another"
        )
