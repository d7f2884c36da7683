"""A trainer as JSON settings and named arrays, and back. docs/file-format.md describes the result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from math import prod
from typing import TYPE_CHECKING, Any, get_type_hints

import numpy as np

from solvers import LBFGS, Solver
from solvers.options import Positive, Whole, checked, decoded, encoded

from .. import model_file
from ..lazy import Touched
from ..model_file import fetched
from ..net import Net, _restored
from .assignment import check_plain
from .log import Figures, Point
from .plateau import Plateau
from .progress import Progress, Stage
from .replicas import Alone
from .schedules import Function, Schedule

if TYPE_CHECKING:
    from .trainer import Trainer

PLAIN_OPTIONS = (
    "batch_size",
    "accumulate",
    "loss_scale",
    "on_nonfinite",
    "seed",
    "checkpoint_every",
    "lr_scale",
)
OVERRIDES = (*PLAIN_OPTIONS, "schedule", "clip_norm", "checkpoint", "comm")

Arrays = dict[str, np.ndarray]


def described(trainer: Trainer) -> tuple[dict[str, Any], Arrays]:
    """Arrays on the host are not copied."""
    if trainer._progress.pending:
        trainer._engine.refresh()
    arrays: Arrays = {}
    net, schedule, log, whole = trainer.net, trainer._schedule, trainer._log, trainer.solvers._whole_net
    settings = {
        **{name: getattr(trainer, name) for name in PLAIN_OPTIONS},
        "clip_norm": [list(rule) for rule in trainer._clip_rules],
        "schedule": None if isinstance(schedule, Function) else encoded(schedule, arrays),
        "schedule_function": _function_name(schedule),
        "plateau": [schedule._cuts, schedule._finished] if isinstance(schedule, Plateau) else None,
        "rules": [[selector, solver.config()] for selector, solver in trainer.solvers._rules],
        "solvers": {path: solver.config() for path, solver in trainer.solvers.items() if not whole},
        "has_checkpoint": trainer.checkpoint is not None,
        "began": trainer._began,
        "stage": trainer._stage and asdict(trainer._stage),
        "progress": asdict(trainer._progress),
        "history": {name: list(values) for name, values in trainer.history.items()},
        "log": [log.loss, log.weight, log.factor],
    }
    states = {
        f"{path}.{name}": x
        for path, own in trainer.solvers.items()
        if not whole
        for name, x in own.state.items()
    }
    for name, buffers in (whole.state if whole else states).items():
        folder = "/".join(name.rsplit(".", 1))
        arrays |= {
            f"solvers/{folder}/{key}": x if isinstance(x, np.ndarray) else net._backend.read(x)
            for key, x in buffers.items()
        }
    if isinstance(schedule, Plateau):
        arrays["plateau"] = schedule._losses
    arrays["log/points"] = np.array(log.points, float).reshape(-1, len(Point._fields))
    arrays |= {f"log/series/{name}": np.array(series, float) for name, series in log.series.items()}
    arrays |= {f"log/latest/{name}": np.array(figures, float) for name, figures in log.latest.items()}
    for age in ("good", "recent") if trainer.on_nonfinite == "rollback" else ():
        arrays |= {
            f"rollback/{age}/{name}": array for name, array in getattr(trainer._snapshots, age).items()
        }
    arrays |= {name: net._backend.read(array) for name, array in pending_arrays(trainer).items()}
    return {"net": model_file.described(net, arrays), "trainer": settings}, arrays


def _function_name(schedule: Schedule | None) -> str | None:
    return getattr(schedule.function, "__name__", "schedule") if isinstance(schedule, Function) else None


def pending_arrays(trainer: Trainer) -> dict[str, Any]:
    """The arrays of an update whose batches are still being accumulated."""
    if not trainer._progress.pending:
        return {}
    step = trainer._engine.step
    arrays = {}
    for name, target in zip(step.parameters, step.targets.values(), strict=True):
        if isinstance(target, Touched):
            arrays[f"pending/rows/{name}"], target = target.index, target.gradient
        arrays[f"pending/gradients/{name}"] = target
    arrays |= {f"pending/statistics/{k}": staged for k, (_, staged) in enumerate(step.statistics)}
    return arrays | {"pending/totals": step.totals}


def rebuilt(
    cls: type[Trainer],
    settings: Mapping[str, Any],
    arrays: Mapping[str, Any],
    device: str | Net,
    replicas: Alone | None = None,
) -> Trainer:
    """`device` is where to rebuild the net, or else the net itself."""
    from .saver import Saver

    if "trainer" not in settings:
        raise ValueError(
            "it holds a model but no trainer; open it with nt.load, and give that to a new Trainer"
        )
    saved, trainer = settings["trainer"], cls.__new__(cls)
    net = device if isinstance(device, Net) else _restored(settings["net"], arrays, device)
    trainer._start(net, replicas or Alone())
    net._require_loss()

    def folder(prefix: str) -> Arrays:
        return {
            key.removeprefix(prefix): np.array(fetched(arrays[key]), copy=_must_copy(arrays[key]))
            for key in arrays
            if key.startswith(prefix)
        }

    for name in PLAIN_OPTIONS:
        setattr(trainer, name, saved[name])
    trainer._clip_rules = [
        (selector, checked("clip_norm", Positive, bound)) for selector, bound in saved["clip_norm"]
    ]
    schedule = decoded(saved["schedule"], lambda name: fetched(arrays[name]))
    trainer._schedule = checked("schedule", Schedule | None, schedule)
    if isinstance(schedule, Plateau):
        schedule._cuts, schedule._finished = checked("plateau", tuple[Whole, bool], saved["plateau"])
        schedule._losses = fetched(arrays["plateau"]).astype(float).ravel()
    _restore_solvers(trainer, saved, folder("solvers/"))
    for selector, _ in trainer._clip_rules + trainer.solvers._rules:
        check_plain(selector)

    vars(trainer._progress).update(_fields(Progress, saved["progress"]))
    trainer._stage = None if saved["stage"] is None else Stage(**_fields(Stage, saved["stage"]))
    if trainer._progress.position and not checked("signature", list, trainer._progress.signature):
        raise ValueError("it stands inside an epoch, but does not say over what data")
    trainer._began = checked("began", Mapping[str, str], saved["began"])
    trainer._history = {
        name: [x if type(x) is int else float(x) for x in values] for name, values in saved["history"].items()
    }
    log = trainer._log
    log.loss, log.weight, log.factor = map(float, saved["log"])
    log.points = _rows(Point, fetched(arrays["log/points"]))
    log.series = {name: _rows(Figures, rows) for name, rows in folder("log/series/").items()}
    log._latest = {name: _rows(Figures, row[None])[0] for name, row in folder("log/latest/").items()}
    trainer._snapshots.good, trainer._snapshots.recent = folder("rollback/good/"), folder("rollback/recent/")
    trainer._saver, trainer._is_resumed = Saver(trainer, None), True
    fill_pending(trainer, arrays)
    return trainer


def _fields(kind: type, saved: Mapping[str, Any]) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {name: checked(name, Whole if hint is int else hint, saved[name]) for name, hint in hints.items()}


def _rows(kind: Any, table: np.ndarray) -> list[Any]:
    """The shape comes first, since an empty array may declare any number of rows."""
    if table.shape[1:] != (len(kind._fields),):
        raise ValueError(f"its log has a table of shape {table.shape}, not of {len(kind._fields)} columns")
    return [kind(*row) for row in table.astype(float).tolist()]


def _must_copy(array: Any) -> bool | None:
    return True if isinstance(array, np.ndarray) else None


def fill_pending(trainer: Trainer, arrays: Mapping[str, Any]) -> None:
    if trainer._progress.pending:
        trainer._engine.refresh()
        for name in (name for name in arrays if name.startswith("pending/rows/")):
            trainer._engine.step.make_room(prod(arrays[name].shape) // trainer.accumulate)
    for name, target in pending_arrays(trainer).items():
        if arrays[name].shape != target.shape:
            raise ValueError(f"{name!r} has shape {arrays[name].shape}, not {target.shape}")
        # The ranks' sum is what counts.
        if name.startswith("pending/statistics/") or not trainer._replicas.rank:
            trainer.net._backend.write(target, fetched(arrays[name]))
        else:
            trainer.net._backend.write(target, np.zeros(target.shape))


def _restore_solvers(trainer: Trainer, saved: Mapping[str, Any], arrays: Arrays) -> None:
    net, solvers, parameters = trainer.net, trainer.solvers, trainer.net.params
    solvers._rules = [
        (selector, checked("a solver", Solver, decoded(config))) for selector, config in saved["rules"]
    ]
    states: dict[str, dict[str, Arrays]] = {}
    for key, array in arrays.items():
        path, name, buffer = key.split("/")
        states.setdefault(path, {}).setdefault(name, {})[buffer] = array
    if whole := solvers._whole_net:
        if [selector for selector, _ in solvers._rules] != ["*"]:
            raise ValueError("its LBFGS is not the one solver of the whole net")
        solvers._current()
        whole.state = {f"{path}.{name}": x for path, state in states.items() for name, x in state.items()}
        for name, buffers in whole._state.items():
            whole._check_shapes(name, buffers, parameters[name].value.shape)
        return
    for path in {name.rpartition(".")[0] for name in parameters} | set(states):
        solver = solvers._owned[net[path]] = checked("a solver", Solver, decoded(saved["solvers"][path]))
        if isinstance(solver, LBFGS):
            raise ValueError(f"layer {path!r} has an LBFGS of its own")
        solver.state = states.pop(path, {})
        solvers._follow_net(solver, net[path])
