"""What each layer did at the latest update, with a remark on any that is far out of line."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile, groupby
from math import hypot, isinf, isnan, nan, sqrt
from typing import Any

import numpy as np

from solvers.compiler.backend import to_host
from solvers.rule import Trainee

from ..layers import BatchNorm, Conv, Dense, Embedding, GroupNorm, Layer, LayerNorm, RMSNorm
from ..layers.parameters import LayerParameter, is_bias
from ..run.log import Figures, Point
from ..run.state import Run
from ..tables import Table

Row = dict[str, Any]

RACING, STALLED = 30, 100  # times faster, and slower, than the usual layer
SLOW_BY_NATURE = 100  # more slack for gains and embeddings, which are near 1 and so move by a small share
BRISK = 1e-4  # an update ratio that is no cause for alarm, however slow the other layers are
STILL = 1e-5  # one that is too slow, even for the fastest layer
WILD = 0.5  # one that is too fast, however fast the others are
RUN_OUT = 20  # the fall of the schedule, within the last tenth of the run, that shows it to be ending
LONG_ENOUGH = 100  # steps, for a run that was stopped on the way to be worth finishing
DEAD = 0.75  # of the units; healthy ReLU layers reach half
UNSCALED = 10  # a size of inputs that is to blame for dead units

ADVICE = {
    "racing": f"over {RACING} times the usual update ratio, or above {WILD}; lower its lr_mult, or the rate",
    "stalled": f"under 1/{STALLED} of the usual update ratio; raise its lr_mult, or try trainer.tune_multipliers",
    "dead": f"{DEAD:.0%} or more of its units get no gradient; lower the rate, or try another init or LeakyReLU",
    "no gradient": "nothing reaches it; look for dead units or zero weights next to it, or a loss that is already 0",
}
ALL_STALLED = "every layer has all but stopped; unless the loss is as low as it can go, raise the rate"
OFF_COURSE = "The loss is far above its best. Unless the data has changed, lower the rate or the decay."
COLUMNS = {
    "lr": "lr",
    "bias_lr": "bias lr",
    "weight_decay": "decay",
    "bias_weight_decay": "bias dec",
    "weight_norm": "|w|",
    "grad_norm": "|grad|",
    "update_ratio": "|dw|/|w|",
}


class Report(Mapping[str, Row]):
    """{path: that layer's figures}, which prints as a table. A figure that does not exist is NaN.

    `ranking` lists the layers being trained, from the highest update ratio to the lowest.
    """

    _notes: Sequence[str] = ()  # which a pickle from 0.1.0 lacks

    def __init__(self, rows: dict[str, Row], ranking: list[str], step: int, notes: list[str]) -> None:
        self._rows, self.ranking, self.step, self._notes = rows, ranking, step, notes

    def __getitem__(self, path: str) -> Row:
        if path not in self._rows:
            raise KeyError(f"no layer with parameters is at {path!r}; there are {', '.join(self._rows):.300}")
        return self._rows[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _table(self) -> Table:
        rows = []
        for is_frozen, group in groupby(self, lambda path: self[path]["remark"] == "frozen"):
            if len(paths := list(group)) > 1 and is_frozen:
                rows.append(_cells(f"{paths[0]} to {paths[-1]}", _folded([self[path] for path in paths])))
            else:
                rows += [_cells(path, self[path]) for path in paths]
        when = f"At step {self.step:,}." if self.step else "No step has been taken yet."
        if len(self.ranking) > 1:
            when += f" Fastest: {self.ranking[0]}. Slowest: {self.ranking[-1]}."
        header = ["layer", "solver", *COLUMNS.values(), "dead", "state", ""]
        return Table(header, rows, "<<>>>>>>>>><", [when, *self._notes])

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def report(run: Run, planned: Mapping[str, LayerParameter] | None) -> Report:
    """See `Trainer.report`. `planned` has the parameters of the latest planned step, if there has been one."""
    members, layers = run.solvers.members(), run.model.layers
    rows = {path: _row(run, path, members, planned) for path in run.solvers.by_path()}
    point, series = _telling_point(run), {}
    for path in (path for path, row in rows.items() if not (row["remark"] or isnan(row["grad_norm"]))):
        figures = [x for x in run.log.series_of(path, weights_of(layers[path])) if x.step <= point.step]
        if figures and figures[-1].step == point.step and figures[-1].lr:
            series[path] = figures
    ratios = {path: x[-1].update_ratio for path, x in series.items() if not isnan(x[-1].update_ratio)}
    remarks = {} if run.solvers.whole_net else _remarks(layers, series, point.factor)  # LBFGS has no rates
    advice = dict(ADVICE)
    is_still = 0 < max(ratios.values(), default=0) * run.options.lr_scale < STILL * point.factor
    if is_still and not run.solvers.whole_net:
        remarks = dict.fromkeys(ratios, "stalled") | {k: x for k, x in remarks.items() if x != "racing"}
        advice["stalled"] = ALL_STALLED
    for path, remark in remarks.items():
        rows[path]["remark"] = remark
    notes = _choices(run)
    if point.step != run.progress.steps:
        notes.append(f"The rate has all but run out, so layers are compared at step {int(point.step):,}.")
    notes += [f"{remark}: {text}" for remark, text in advice.items() if remark in remarks.values()]
    if {"dead", "no gradient"} & set(remarks.values()) and (size := _size_of_inputs(run)) > UNSCALED:
        notes.append(
            f"The likely cause is unscaled inputs: they seem to be about {size:.0f} in size; standardise them"
        )
    if not run.is_on_course and run.choice.novelty is None:  # a loaded net's best may be where it began
        notes.append(OFF_COURSE)
    return Report(rows, sorted(ratios, key=lambda path: -ratios[path]), run.progress.steps, notes)


def _choices(run: Run) -> list[str]:
    """What the trainer has chosen that the table does not show."""
    notes = []
    if paths := run.solvers.chosen_paths:
        rates = sorted({run.solvers.of(path).lr for path in paths})
        listed = " to ".join(dict.fromkeys(map(_short, (rates[0], rates[-1]))))
        notes.append(f"Chosen: trainer.solvers, with rates of {listed} before the schedule.")
    if not run.scheduler.is_all_given:
        notes.append(f"Chosen: trainer.schedule, {run.scheduler.main.schedule!r}.")
        step, end = run.progress.steps_in_stage, run.scheduler.main.end
        if end and step >= LONG_ENOUGH and run.scheduler.factor_at(step) > 0.5:
            notes.append(
                f"The rate is still high, and so the weights are noisy. To end the run here, let it decay in a last "
                f"fit with steps={step + step // 10}."
            )
    return notes


def _size_of_inputs(run: Run) -> float:
    """The rough RMS of a layer's inputs, or NaN. A weight's gradient is its bias's times the input."""
    first, *later = dropwhile(lambda place: not place.layer.params, run.model.wiring.places)
    is_normalised = later and isinstance(later[0].layer, BatchNorm | GroupNorm | LayerNorm | RMSNorm)
    weight, bias = (run.log.series_of(first.path, [name]) for name in ("weight", "bias"))
    if is_normalised or not (isinstance(first.layer, Dense | Conv) and weight and bias and bias[0].grad_norm):
        return nan
    return weight[0].grad_norm / bias[0].grad_norm / sqrt(first.layer.params["weight"].value[0].size)


def weights_of(layer: Layer) -> dict[str, LayerParameter]:
    """What counts as a layer's weight: all but its biases, unless it has nothing else."""
    return {name: p for name, p in layer.params.items() if not is_bias(name)} or dict(layer.params)


def _row(
    run: Run, path: str, members: Mapping[str, Trainee], planned: Mapping[str, LayerParameter] | None
) -> Row:
    layer, solver = run.model.layers[path], run.solvers.of(path)
    own = {name: members[f"{path}.{name}"] for name in layer.params}
    figures = {name: _figures(run, f"{path}.{name}", member, planned) for name, member in own.items()}
    weight = Figures.joined([figures[name] for name in weights_of(layer)])
    bias = next((figures[name] for name in layer.params if is_bias(name)), None)
    state = [array for member in own.values() for array in member.held.values()]
    return {
        "solver": type(solver).__name__,
        "lr": weight.lr,
        "bias_lr": bias.lr if bias else nan,
        "weight_decay": weight.weight_decay,
        "bias_weight_decay": bias.weight_decay if bias else nan,
        "weight_norm": weight.weight_norm,
        "grad_norm": weight.grad_norm,
        "update_ratio": weight.update_ratio,
        "dead": weight.dead,
        "state_bytes": sum(x.nbytes for x in state),
        "remark": "frozen" if layer.frozen else "" if layer.lr_mult else "lr_mult 0",
    }


def _figures(run: Run, name: str, member: Trainee, planned: Mapping[str, LayerParameter] | None) -> Figures:
    """A parameter's figures from the latest update; or, if it took no part in that, from its settings."""
    parameter = member.parameter
    is_replaced = planned is not None and planned.get(name) is not parameter
    if parameter.is_trained and name in run.log.latest and not is_replaced:
        return run.log.latest[name]
    norm = float(np.linalg.norm(to_host(parameter.value).astype(float)))
    if not parameter.is_trained:
        return Figures(nan, 0.0, 0.0, norm, 0.0, 0.0, nan)
    factor = run.log.factor if run.progress.steps else run.options.lr_scale
    lr, decay = member.rates
    return Figures(nan, lr * factor, decay, norm, nan, nan, nan)


def _telling_point(run: Run) -> Point:
    """The update at which layers are compared: the latest, unless the rate has decayed into rounding error."""
    points = run.log.points_so_far(run.progress.steps)
    recent = [point for point in points if point.step >= 0.9 * run.progress.steps]
    highest = max(point.factor for point in recent)
    return next((point for point in reversed(recent) if point.factor >= highest / RUN_OUT), points[-1])


def _remarks(
    layers: Mapping[str, Layer], series: Mapping[str, list[Figures]], factor: float
) -> dict[str, str]:
    remarks, ratios = {}, {}
    for path, figures in series.items():
        if not figures[-1].grad_norm:
            remarks[path] = "no gradient"
        elif all(x.dead >= DEAD for x in figures[-4:]):  # and not just for one small batch
            remarks[path] = "dead"
        elif all(x.weight_norm for x in figures):  # weights that began at zero rightly move by a large share
            ratios[path] = figures[-1].update_ratio
    slack = {path: SLOW_BY_NATURE if _is_slow_by_nature(layers[path]) else 1 for path in ratios}
    moving = {path: ratio for path, ratio in ratios.items() if ratio}
    if peers := [ratio for path, ratio in moving.items() if slack[path] == 1] or list(moving.values()):
        usual = max(np.exp(np.median(np.log(peers))), min(max(peers), BRISK * factor))
        remarks |= {path: "stalled" for path, x in ratios.items() if x < usual / STALLED / slack[path]}
        remarks |= {path: "racing" for path, x in ratios.items() if x > min(RACING * usual, WILD)}
    return remarks


def _is_slow_by_nature(layer: Layer) -> bool:
    return isinstance(layer, Embedding) or all(p.value.ndim < 2 for p in weights_of(layer).values())


def _cells(label: str, row: Row) -> list[str]:
    dead = "-" if isnan(row["dead"]) else f"{row['dead']:.0%}"
    figures = (_short(row[key]) for key in COLUMNS)
    return [label, row["solver"], *figures, dead, _size(row["state_bytes"]), row["remark"]]


def _folded(rows: list[Row]) -> Row:
    """One row for a run of frozen layers."""
    return rows[0] | {
        "solver": f"{len(rows)} layers",
        "weight_norm": hypot(*(row["weight_norm"] for row in rows)),
        "state_bytes": sum(row["state_bytes"] for row in rows),
    }


def _short(number: float) -> str:
    if isnan(number):
        return "-"
    if not number or isinf(number) or 0.01 <= number < 999:
        return f"{number:.{3 if number >= 1 else 2}g}"
    digits, exponent = f"{number:.1e}".split("e")
    return f"{digits}e{int(exponent)}"


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
