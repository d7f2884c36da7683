"""A run of dlib's `dnn_trainer`, carried on by one of ours."""

import os
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from solvers import Solver, presets
from solvers.checks import Positive, Whole, checked, warn

from ..losses import FocalLoss
from ..net import Net
from ..run.plateau import Plateau
from ..run.schedules import Schedule, Table
from ..storage import AnyPath, FileFormatError
from ..training.trainer import Trainer, run_of
from .dlib import InputShape, Pixels, imported
from .dlib_builder import built
from .dlib_files import Contents, DlibRun, as_import_errors, read
from .dlib_xml import Record

LONGEST_TABLE = 2**23  # steps, for a run with a schedule of rates


def import_dlib_trainer(
    path: AnyPath,
    input_shape: InputShape = None,
    *,
    pixels: Pixels = None,
    wiring: AnyPath | None = None,
    device: str = "auto",
) -> Trainer:
    """A trainer that takes the steps that dlib's would take next, from its synchronization file.

    dlib writes to `path` and to the same name with "_" in turn, and the newer is taken. `import_dlib`
    describes the other arguments.
    """
    path, (records, saved) = _newest(os.fspath(path))
    if saved is None:
        raise FileFormatError(f"{path} holds a net but no trainer; open it with nt.import_dlib")
    net = imported(path, records, input_shape, pixels, wiring, device)
    with as_import_errors(path):
        if net.loss is None:
            raise ValueError(f"nettk has no {records[-1].kind!r:.80}; nt.import_dlib gives the net alone")
        solver = _solver(*saved.solvers[0], saved.rate)
        trainer = Trainer(net, solver, batch_size=saved.batch_size, schedule=_schedule(saved))
        _set_solvers(trainer, records, saved)
    for where, layer in net.select("*").items():
        if getattr(layer, "bias", True) is False and layer.bias_lr_mult != 1:
            warn(
                f"dlib gives the last few weights of layer {where!r} the rate of its disabled bias; "
                "nettk trains all its weights alike, so the steps will differ a little"
            )
            break
    if any(record.kind == "embeddings" for record in records):
        warn(
            "dlib trains its embeddings by a rule of their own; nettk uses the solver, so the steps will differ"
        )
    run = run_of(trainer)
    run.progress.steps, run.gradient_factor = saved.steps, _gradient_factor(records[-1].kind, net)
    if losses := [float(loss) for loss in saved.losses if np.isfinite(loss)]:
        weights = np.full(len(losses), float(_loss_factor(records[-1].kind, net)))
        run.scheduler.observe_steps(np.array(losses), weights, saved.steps)
    return trainer


def _newest(path: str) -> tuple[str, Contents]:
    """A kill while dlib was writing leaves the newer file cut short, and then the older is taken."""
    existing = filter(os.path.exists, [f"{path}_", path])
    newer, *older = sorted(existing, key=os.path.getmtime, reverse=True) or [path]
    try:
        return newer, read(newer)
    except FileFormatError as error:
        if not older:
            raise
        warn(f"{error}. Trying {older[0]}, which is older")
        return older[0], read(older[0])


def _solver(name: str, fields: list[Any], rate: float) -> Solver:
    if name == "sgd2":
        return presets.dlib_sgd(rate, weight_decay=fields[1], momentum=fields[2])
    return presets.dlib_adam(rate, weight_decay=fields[3], betas=fields[4:6])


def _set_solvers(trainer: Trainer, records: list[Record], saved: DlibRun) -> None:
    """dlib has a solver for every layer but its input, loss, tags and skips."""
    owners = [record for record in records[1:-1] if record.kind not in ("tag", "skip")]
    if len(owners) != len(saved.solvers) or len({name for name, _ in saved.solvers}) > 1:
        raise ValueError(f"its {len(saved.solvers)} solvers do not suit its {len(owners)} layers")
    solvers = {f"{x.kind}{x.index}": solver for x, solver in zip(owners, saved.solvers, strict=True)}

    def buffers(place: int) -> dict[str | None, dict[str, np.ndarray]]:
        """One of each solver's buffers. They lie as the parameters do, so a builder cuts them up alike."""
        swapped = []
        for record in records:
            name = f"{record.kind}{record.index}"
            flat = solvers[name][1][place] if name in solvers else np.zeros(0)
            if len(flat) not in (0, len(record.numbers)) or not np.isfinite(flat).all():
                raise ValueError(f"the state of layer {record.index}'s solver is damaged")
            swapped.append(replace(record, numbers=flat if len(flat) else np.zeros_like(record.numbers)))
        return {layer.name: x for layer, x in built(swapped, trainer.net.input_shape).arrays.items()}

    first = buffers(0)
    second = buffers(1) if saved.solvers[0][0] == "adam2" else {}
    for path, layer in trainer.net.select("*").items():
        if not (layer.params and layer.name in solvers):
            continue
        name, fields = solvers[layer.name]
        trainer.set_solver(path, _solver(name, fields, saved.rate))
        if name == "sgd2":  # dlib keeps the step itself, sign included
            state = {key: {"momentum": -first[layer.name][key], "step": saved.steps} for key in layer.params}
        else:
            m, v = first[layer.name], second[layer.name]
            state = {key: {"m": m[key], "v": v[key], "step": fields[-1]} for key in layer.params}
        if len(fields[0]):  # or else the layer has never been updated
            trainer.solvers[path].state = state


def _schedule(saved: DlibRun) -> Schedule | None:
    """As factors on the present rate."""
    rate, steps = checked("its rate", Positive, saved.rate), checked("its step count", Whole, saved.steps)
    if saved.schedule is None:
        floor = max(saved.least_rate / rate, np.finfo(float).tiny)
        return None if saved.shrink == 1 else Plateau(max(saved.patience, 3), saved.shrink, floor)
    if steps > LONGEST_TABLE:
        raise ValueError(f"it has a schedule of rates, and more than the limit of {LONGEST_TABLE:,} steps")
    return Table(np.concatenate([np.ones(steps + 1), np.divide(saved.schedule, rate)]))


def _loss_factor(loss: str, net: Net) -> int:
    """dlib's loss over ours. It sums over outputs that are no pixels."""
    return prod(net.output_shape) if loss in ("loss_mean_squared_multioutput", "loss_multibinary_log") else 1


def _gradient_factor(loss: str, net: Net) -> float:
    """dlib's gradient over ours. It also leaves out a square's factor of 2."""
    if loss == "loss_barlow_twins" or isinstance(net.loss, FocalLoss):
        warn(f"nettk takes the true gradient of {loss}, so its steps may differ from dlib's")
    is_halved = loss.startswith(("loss_mean_squared", "loss_metric"))
    return _loss_factor(loss, net) * (0.5 if is_halved else 1.0)
