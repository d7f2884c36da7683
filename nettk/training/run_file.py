"""A trainer as JSON settings and named arrays, and back. docs/file-format.md describes the result."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from math import prod
from typing import TYPE_CHECKING, Any, get_type_hints

import numpy as np

from solvers import LBFGS, Solver
from solvers.options import Configurable, Edits, Positive, Whole, checked, decoded, encoded

from .. import model_file
from ..layers.containers import Container
from ..lazy import Touched
from ..model_file import fetched
from ..net import AnyPath, Net, _restored
from ..wiring import shapes_of
from .assignment import check_plain
from .log import Figures, Point
from .plateau import Plateau
from .progress import Progress
from .replicas import Alone, checksum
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
    arrays |= {name: net._backend.read(array) for name, array in _pending(trainer).items()}
    return {"net": model_file.described(net, arrays), "trainer": settings}, arrays


def _function_name(schedule: Schedule | None) -> str | None:
    return getattr(schedule.function, "__name__", "schedule") if isinstance(schedule, Function) else None


def _pending(trainer: Trainer) -> dict[str, Any]:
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
    device: str,
    replicas: Alone | None = None,
) -> Trainer:
    from .saver import Saver

    if "trainer" not in settings:
        raise ValueError(
            "it holds a model but no trainer; open it with nt.load, and give that to a new Trainer"
        )
    saved, trainer = settings["trainer"], cls.__new__(cls)
    trainer._start(net := _restored(settings["net"], arrays, device), replicas or Alone())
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

    hints = get_type_hints(Progress)
    for name in hints:
        hint = Whole if hints[name] is int else hints[name]
        setattr(trainer._progress, name, checked(name, hint, saved["progress"][name]))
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
    _fill_pending(trainer, arrays)
    return trainer


def _rows(kind: Any, table: np.ndarray) -> list[Any]:
    """The shape comes first, since an empty array may declare any number of rows."""
    if table.shape[1:] != (len(kind._fields),):
        raise ValueError(f"its log has a table of shape {table.shape}, not of {len(kind._fields)} columns")
    return [kind(*row) for row in table.astype(float).tolist()]


def _must_copy(array: Any) -> bool | None:
    return True if isinstance(array, np.ndarray) else None


def _fill_pending(trainer: Trainer, arrays: Mapping[str, Any]) -> None:
    if trainer._progress.pending:
        trainer._engine.refresh()
        for name in (name for name in arrays if name.startswith("pending/rows/")):
            trainer._engine.step.make_room(prod(arrays[name].shape) // trainer.accumulate)
    for name, target in _pending(trainer).items():
        if arrays[name].shape != target.shape:
            raise ValueError(f"{name!r} has shape {arrays[name].shape}, not {target.shape}")
        if (
            name.startswith("pending/statistics/") or not trainer._replicas.rank
        ):  # the ranks' sum is what counts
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


# Carrying on in a script that is run again


def settings_of(trainer: Trainer) -> dict[str, str]:
    """All that a script chooses about a run, as {what: its value}."""
    net, schedule = trainer.net, trainer._schedule
    settings = {name: repr(getattr(trainer, name)) for name in PLAIN_OPTIONS[:5]}
    settings |= {"clip_norm": repr(trainer.clip_norm), "the net's seed": repr(net.seed)}
    settings |= {"input_shape": repr(net.input_shape), "dtype": net.dtype.name}
    paths = " ".join(place.path for place in net._wiring.places)
    settings["the order of the layers"] = paths if len(paths) < 200 else _digest(paths.encode())

    def add(what: str, thing: Configurable | None, **more: Any) -> None:
        settings[what] = (
            "a function" if isinstance(thing, Function) else type(thing).__name__ if thing else "None"
        )
        if thing and not isinstance(thing, Function | Container):
            settings.update(
                {f"{what}: {name}": _text(value) for name, value in (thing._values() | more).items()}
            )

    add("the loss", net.loss)
    add("the schedule", schedule)
    for path, layer in net._wiring.layers.items():
        add(f"layer {path!r}", layer, frozen=layer.frozen)
    for path, solver in trainer.solvers._current().items():
        add(f"the solver of {path!r}", solver)
    return settings


def state_of(trainer: Trainer) -> dict[str, object]:
    """What must be equal for replicas to take the same step."""
    progress, arrays = trainer._progress, map(trainer.net._backend.read, trainer.net._arrays().values())
    return {
        **{
            what: re.sub(r" at 0x\w+", "", text) for what, text in settings_of(trainer).items()
        },  # no addresses
        "lr_scale": trainer.lr_scale,
        "having a checkpoint": trainer.checkpoint is not None,
        "the step, epoch and place in it": (progress.steps, progress.epochs, progress.position),
        "the weights' checksum": checksum(*arrays),
    }


def _digest(data: bytes) -> str:
    return f"<checksum {hashlib.sha256(data).hexdigest()[:12]}>"


def _text(value: Any) -> str:
    if isinstance(value, Configurable):
        return f"{type(value).__name__}({', '.join(map(_text, value._values().values()))})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 8 else _digest(value.tobytes())
    return repr(value)


def refuse_edits(given: Trainer, saved: Trainer, function: str | None, path: AnyPath) -> None:
    """The script must say what it said when the run began, or what is in force now."""
    new, began, now = given._began, saved._began, settings_of(saved)
    if function:
        now["the schedule"] = "a function"
    changes = [
        f"{what} was {began.get(what, 'absent')} and is now {new.get(what, 'absent')}"
        for what in began | new
        # An option that only one side has comes with another class, or with a later release.
        if new.get(what) not in (began.get(what), now.get(what))
        and (": " not in what or (what in new and what in began))
    ]
    if function and new["the schedule"] != "a function":
        changes.append(f"the schedule has become the function {function!r}, which must be given again")
    if changes:
        listed = "".join(f"\n  {change}" for change in changes[:12]) + f"\n  and {len(changes) - 12} more" * (
            len(changes) > 12
        )
        raise ValueError(
            f"{path} holds a run that began with other settings:{listed}\nTo start afresh, delete the file or "
            "name another. To carry on with changes, open it with nt.Trainer.load and edit that trainer."
        )


def adopt(trainer: Trainer, saved: Trainer, keep_schedule: bool) -> None:
    """Put a new trainer and its net in the saved state."""
    net, solvers, pending = trainer.net, trainer.solvers, _pending(saved)
    owned = saved.solvers._current()
    _adopt_net(net, saved.net)
    solvers._rules, solvers._owned = (
        saved.solvers._rules,
        {net[path]: solver for path, solver in owned.items()},
    )
    own = {
        "_net",
        "_replicas",
        "_solvers",
        "_engine",
        "_saver",
        "checkpoint_every",
        *["_schedule"] * keep_schedule,
    }
    vars(trainer).update({name: value for name, value in vars(saved).items() if name not in own})
    trainer._engine = type(trainer._engine)(trainer)
    Edits.count += 1
    _fill_pending(trainer, pending)


def _adopt_net(net: Net, saved: Net) -> None:
    """In place, so that the user's layers and arrays stay good; unless a layer was replaced in mid-run."""

    def outline(net: Net) -> object:
        fixed = [
            {name: _text(x) for name, x in layer._values().items() if not layer._is_editable(name)}
            for layer in net._wiring.layers.values()
            if not isinstance(layer, Container)
        ]
        shapes = [shapes_of(declared) for declared in net._wiring.declared.values()]
        return [(type(place.layer), place.path) for place in net._wiring.places], shapes, fixed

    if outline(net) != outline(saved):
        vars(net).update(vars(saved))
        return
    for path, layer in net._wiring.layers.items():
        vars(layer).update({name: x for name, x in saved[path]._values().items() if layer._is_editable(name)})
        layer._frozen = saved[path].frozen
    for target, array in zip(net._arrays().values(), saved._arrays().values(), strict=True):
        net._backend.write(target, array)
    net._loss, net._classes, net._draws = saved._loss, saved._classes, saved._draws
