"""Carrying on from a checkpoint in a script that is run again."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers.options import Configurable, Edits

from ..layers import Layer
from ..layers.containers import Container
from ..net import AnyPath, Net
from ..wiring import Wiring, shapes_of
from .replicas import checksum
from .run_file import fill_pending, pending_arrays
from .schedules import Function

if TYPE_CHECKING:
    from .trainer import Trainer

CHOSEN = ("batch_size", "accumulate", "loss_scale", "on_nonfinite", "seed")
START = "the starting weights"
WAYS_ON = (
    "To start afresh, delete the file or name another. "
    "To carry on with changes, open it with nt.Trainer.load and edit that trainer."
)


def settings_of(trainer: Trainer) -> dict[str, str]:
    """All that a script chooses about a run, as {what: its value}."""
    net, schedule = trainer.net, trainer._schedule
    settings = {name: repr(getattr(trainer, name)) for name in CHOSEN}
    settings |= {"the net's seed": repr(net.seed), "the classes": repr(net.classes)}
    settings["clip_norm"] = (
        repr(trainer._clip_rules) if isinstance(trainer.clip_norm, dict) else repr(trainer.clip_norm)
    )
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
        add(f"layer {path!r}", layer, frozen=layer._frozen)
        if isinstance(layer, Container):
            settings[f"layer {path!r}: the lengths of its chains"] = repr([len(x) for x in layer._chains])
    for path, solver in trainer.solvers._current().items():
        add(f"the solver of {path!r}", solver)
    return settings


def state_of(trainer: Trainer) -> dict[str, object]:
    """What must be equal for replicas to take the same step."""
    progress = trainer._progress
    without_addresses = {what: re.sub(r" at 0x\w+", "", x) for what, x in settings_of(trainer).items()}
    return {
        **without_addresses,
        "lr_scale": trainer.lr_scale,
        "having a checkpoint": trainer.checkpoint is not None,
        "the step, epoch and place in it": (progress.steps, progress.epochs, progress.position),
        "the weights' checksum": weights_checksum(trainer.net),
    }


def weights_checksum(net: Net) -> str:
    return checksum(*map(net._backend.read, net._arrays().values()))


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


def listed(changes: list[str]) -> str:
    lines = changes if len(changes) <= 12 else [*changes[:12], f"and {len(changes) - 12} more"]
    return "".join(f"\n  {line}" for line in lines)


def refuse_edits(given: Trainer, saved: Trainer, function: str | None, path: AnyPath) -> None:
    """The script must say what it said when the run began, or what is in force now."""
    now = settings_of(saved) | ({"the schedule": "a function"} if function else {})
    new, began = given._began, saved._began
    changes = [
        f"{what} was {began.get(what, 'absent')} and is now {new.get(what, 'absent')}"
        for what in began | new
        if what != START
        and new.get(what) not in (began.get(what), now.get(what))
        # An option that only one side has comes with another class, or with a later release.
        and (what.endswith(("'", '"')) or (what in new and what in began))
    ]
    is_given_later = saved._stage and saved._stage.settings.get("the schedule") == "a function"
    if function and new["the schedule"] != "a function" and not is_given_later:
        changes.append(f"the schedule has become the function {function!r}, which must be given again")
    if changes:
        raise ValueError(f"{path} holds a run that began with other settings:{listed(changes)}\n{WAYS_ON}")
    # Only a warning, since a script may draw them at random, and a notebook may hold later ones.
    weights = given._began[START]
    if saved._began.get(START, weights) != weights and weights != weights_checksum(saved.net):
        given._engine.warn(
            f"{path} holds a run that began with other weights than this net has, and its own are used; "
            "to start from this net's, delete the file or name another",
            UserWarning,
            4,
        )


def adopt(trainer: Trainer, saved: Trainer, function: str | None) -> None:
    """Put a new trainer and its net in the saved state. `saved` is used up."""
    net, pending, solvers = trainer.net, pending_arrays(saved), saved.solvers._current()
    for path, own in trainer.solvers._current().items():  # which the script may be holding on to
        if type(own) is type(solvers.get(path)) and not saved.solvers._whole_net:
            vars(own).update(vars(solvers[path]))
            solvers[path] = own
    _adopt_net(net, saved.net)
    trainer.solvers._rules = saved.solvers._rules
    trainer.solvers._owned = {net[path]: solver for path, solver in solvers.items()}
    options = (*CHOSEN, "lr_scale", "_clip_rules")
    for name in (*options, "_began", "_stage", "_progress", "_history", "_log", "_snapshots", "_is_resumed"):
        setattr(trainer, name, getattr(saved, name))
    if not function:
        trainer._schedule = saved._schedule
    elif not isinstance(trainer._schedule, Function):
        trainer._schedule = Function(_missing(function))
    trainer._engine = type(trainer._engine)(trainer)
    Edits.count += 1
    fill_pending(trainer, pending)


def _missing(name: str) -> Callable[[int], float]:
    """Stands in for a schedule's function until a later stage of the script gives it."""

    def function(step: int) -> float:
        raise ValueError(
            f"the run's schedule is the function {name!r}, which cannot be saved; set trainer.schedule"
        )

    function.__name__ = name
    return function


def _adopt_net(net: Net, saved: Net) -> None:
    """The script's own layers and arrays stay in use, but for any that were replaced in mid-run."""
    kept: dict[Layer, Layer] = {}

    def outline(owner: Net, path: str) -> object:
        layer, declared = owner[path], owner._wiring.declared.get(path, {})
        options = {} if isinstance(layer, Container) else layer._values()
        fixed = {name: _text(value) for name, value in options.items() if not layer._is_editable(name)}
        return type(layer), shapes_of(declared), fixed

    for path, layer in saved._wiring.layers.items():
        kept[layer] = net[path] if path in net and outline(net, path) == outline(saved, path) else layer
    targets = net._arrays()
    for (path, name), array in saved._arrays().items():
        if kept[saved[path]] is not saved[path]:
            net._backend.write(targets[path, name], array)
    for layer, own in kept.items():
        if isinstance(layer, Container):
            vars(own).update(layer._mapped(kept.__getitem__))
        else:
            vars(own).update({name: x for name, x in layer._values().items() if layer._is_editable(name)})
        own._frozen = layer._frozen
    net._layers = tuple(kept[layer] for layer in saved.layers)
    net._wiring = Wiring(net._layers, net.input_shape)
    for name in ("_loss", "_classes", "_features", "_draws"):
        setattr(net, name, getattr(saved, name))
