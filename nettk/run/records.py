"""A run with its net as one record, and back. docs/file-format.md describes the result."""

from collections.abc import Mapping
from typing import Any

from ..model.model import Model
from ..net import model_file
from ..storage import Record
from .engine import Engine
from .processes import SingleProcess
from .state import Run


def described(engine: Engine) -> Record:
    """Arrays on the host are not copied, so use the record within one `Run.operation`."""
    if engine.run.progress.pending:
        engine.refresh()  # which drops gradients that have gone stale
    net, arrays = model_file.described(engine.run.model)
    engine.run.save(record := Record({}, arrays))
    engine.planner.save(record)
    return Record({"net": net, "trainer": record.settings}, arrays)


def halves(settings: Mapping[str, Any], arrays: Mapping[str, Any]) -> tuple[Record, Record]:
    """The net's record and the run's, from a whole one."""
    if "trainer" not in settings:
        raise ValueError(
            "it holds a model but no trainer; open it with nt.load, and give that to a new Trainer"
        )
    return Record(settings["net"], dict(arrays)), Record(settings["trainer"], dict(arrays))


def restore(engine: Engine, record: Record) -> None:
    """Put an engine and its run in a saved state. The model is in that state already."""
    engine.run.restore(record)
    engine.restore(record)


def rebuilt(model: Model, record: Record) -> Engine:
    """A new run in a saved state, on one process."""
    restore(engine := Engine(Run(model), SingleProcess()), record)
    return engine
