"""All that a script chooses about a run, as {what: its value}, for telling one script from another.

Checkpoints hold these keys and texts, so they are part of the file format and must never be reworded.
"""

import hashlib
import re
from typing import Any

import numpy as np

from solvers.options import Configurable, attributes_of, options_of, unedited, values_of

from ..data.columns import checksum
from ..layers.containers import Container, chains_of
from ..layers.dense import Dense
from ..model.model import Model, listed
from ..run.schedules import Function
from ..run.state import Run

START = "the starting weights"
SCHEDULE, A_FUNCTION = "the schedule", "a function"
FREE_OPTIONS = ("checkpoint_every", "lr_scale")  # in which a script that resumes may differ


def settings_of(run: Run, is_start: bool = False) -> dict[str, str]:
    """The run's options, layers, losses, schedules and solvers, as texts by their labels.

    What the trainer has chosen is left out, as it follows from the weights, the data and the loss so far.
    At the start, so are any edits of the chosen solvers.
    """
    model, clipping = run.model, run.clipping
    paths = " ".join(place.path for place in model.wiring.places)
    settings = {name: repr(value) for name, value in vars(run.options).items() if name not in FREE_OPTIONS}
    settings |= {
        "the net's seed": repr(model.seed),
        "the classes": repr(listed(model.classes)),
        "clip_norm": repr(clipping.rules if isinstance(clipping.bounds, dict) else clipping.bounds),
        "input_shape": repr(model.input_shape),
        "dtype": model.dtype.name,
        "the order of the layers": paths if len(paths) < 200 else _digest(paths.encode()),
    }

    def add(what: str, thing: Configurable | None, **more: Any) -> None:
        kind = type(thing).__name__ if thing else "None"
        settings[what] = A_FUNCTION if isinstance(thing, Function) else kind
        if thing and not isinstance(thing, Function | Container):
            for name, value in (values_of(thing) | attributes_of(thing) | more).items():
                settings[f"{what}: {name}"] = _text(value)

    add("the loss", None)
    for path, loss in model.losses.items():
        weight = {"its weight": model.loss_weights[path]} if path else {}
        add("the loss" + (path and f" on {path!r}"), loss, **weight)
    add(SCHEDULE, run.scheduler.main.schedule)
    for path, track in run.scheduler.by_path.items():
        if track is not run.scheduler.main:
            add(f"the schedule of {path!r}", track.schedule)
    if run.scheduler.function_name:
        settings[SCHEDULE] = A_FUNCTION
    for path, layer in model.layers.items():
        add(f"layer {path!r}", layer, frozen=layer.frozen)
        if isinstance(layer, Container):
            settings[f"layer {path!r}: the lengths of its chains"] = repr(list(map(len, chains_of(layer))))
    chosen = run.solvers.chosen_paths
    for path, solver in run.solvers.by_path().items():
        what = f"the solver of {path!r}"
        if is_start and path in chosen:
            settings[what] = "chosen"
            continue
        add(what, solver)
        for name in unedited(solver, values_of(solver)) if path in chosen else ():
            del settings[f"{what}: {name}"]
    return settings


def state_of(run: Run) -> dict[str, object]:
    """What must be equal for replicas to take the same step."""
    progress = run.progress
    without_addresses = {what: re.sub(r" at 0x\w+", "", text) for what, text in settings_of(run).items()}
    return {
        **without_addresses,
        "lr_scale": run.options.lr_scale,
        "having a checkpoint": run.checkpoint is not None,
        "the step, epoch and place in it": (progress.steps, progress.epochs, progress.position),
        "the weights' checksum": weights_checksum(run.model),
    }


def weights_checksum(model: Model) -> str:
    """Released checkpoints hold this, so its order is fixed: that of memory, but by columns for any `Dense` weight."""
    dense = {f"{path}/weight" for path, layer in model.layers.items() if isinstance(layer, Dense)}
    arrays = ((name, model.backend.read(x)) for name, x in model.arrays().items())
    return checksum(*(np.asfortranarray(x) if name in dense else x for name, x in arrays))


def _digest(data: bytes) -> str:
    return f"<checksum {hashlib.sha256(data).hexdigest()[:12]}>"


def _text(value: Any) -> str:
    if isinstance(value, Configurable):
        # A keyword-only option at its default may have come with a later release.
        defaults = {
            name: _text(x.default) for name, x in options_of(type(value)).items() if x.kind is x.KEYWORD_ONLY
        }
        given = (x for name, x in values_of(value).items() if _text(x) != defaults.get(name))
        return type(value).__name__ + _text(tuple(given))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 8 else _digest(value.tobytes())
    return repr(value)
