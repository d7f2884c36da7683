"""What each layer did at the latest update, with a remark on any that is far out of line."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import isnan, nan
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from ..layers import Embedding, Layer
from ..layers.layer import LayerParameter
from ..tables import Table
from .log import Figures

if TYPE_CHECKING:
    from .trainer import Trainer

Row = dict[str, Any]

RACING, STALLED = 30, 100  # times faster, and slower, than the usual layer
SLOW_BY_NATURE = (
    100  # more slack for gains and embeddings, whose weights are near 1 and so move by a small share
)
BRISK = 1e-4  # an update ratio that is no cause for alarm, however slow the other layers are
WILD = 0.5  # one that is, however fast they are
DEAD = 0.75  # of the units; healthy ReLU layers reach half

ADVICE = {
    "racing": f"over {RACING} times the usual update ratio, or above {WILD}; lower its lr_mult, or the rate",
    "stalled": f"under 1/{STALLED} of the usual update ratio; raise its lr_mult, or try trainer.tune_multipliers",
    "dead": f"{DEAD:.0%} or more of its units get no gradient; lower the rate, or try another init or LeakyReLU",
    "no gradient": "nothing reaches it; look for dead units or zero weights next to it, or a loss that is already 0",
}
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
    """{path: that layer's figures}, which prints as a table. A figure that does not exist is NaN."""

    def __init__(self, rows: dict[str, Row], step: int) -> None:
        self._rows, self.step = rows, step

    def __getitem__(self, path: str) -> Row:
        if path not in self._rows:
            raise KeyError(f"no layer with parameters is at {path!r}; there are {', '.join(self._rows):.300}")
        return self._rows[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def ranking(self) -> list[str]:
        """The paths of the layers that were trained, from the highest update ratio to the lowest."""
        paths = [path for path, row in self.items() if row["lr"] and not isnan(row["update_ratio"])]
        return sorted(paths, key=lambda path: -self[path]["update_ratio"])

    def _table(self) -> Table:
        rows = [
            [
                path,
                row["solver"],
                *(_short(row[key]) for key in COLUMNS),
                "-" if isnan(row["dead"]) else f"{row['dead']:.0%}",
                _size(row["state_bytes"]),
                row["remark"],
            ]
            for path, row in self.items()
        ]
        notes = [f"At step {self.step:,}." if self.step else "No step has been taken yet."]
        if len(ranking := self.ranking) > 1:
            notes[0] += f" Fastest: {ranking[0]}. Slowest: {ranking[-1]}."
        notes += [f"{remark}: {ADVICE[remark]}" for remark in ADVICE if any(x[-1] == remark for x in rows)]
        return Table(["layer", "solver", *COLUMNS.values(), "dead", "state", ""], rows, "<<>>>>>>>>><", notes)

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


def report(trainer: Trainer) -> Report:
    """Each layer's rates, norms, update ratio, dead units and solver memory at the latest update. Print it.

    `report()[path]` is a dict. Its "lr" includes the schedule and the multipliers, "grad_norm" is taken before
    clipping, and "update_ratio" is the norm of the weight's change over that of the weight before it.
    """
    result = Report({path: _row(trainer, path) for path in trainer.solvers}, trainer.steps)
    _remark(trainer, result)
    return result


def weights_of(layer: Layer) -> dict[str, LayerParameter]:
    """What counts as a layer's weight: all but its biases, unless it has nothing else."""
    return {name: p for name, p in layer.params.items() if not p._is_bias} or dict(layer.params)


def _row(trainer: Trainer, path: str) -> Row:
    layer, solver = trainer.net[path], trainer.solvers[path]
    figures = {name: _figures(trainer, path, name) for name in layer.params}
    weight = Figures.joined([figures[name] for name in weights_of(layer)])
    bias = next((figures[name] for name, p in layer.params.items() if p._is_bias), None)
    if trainer.solvers._whole_net:
        state = [x for name in layer.params for x in solver._state.get(f"{path}.{name}", {}).values()]
    else:
        state = [x for buffers in solver._state.values() for x in buffers.values()]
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


def _figures(trainer: Trainer, path: str, name: str) -> Figures:
    """From the latest update; or, for a parameter that took no part in it, from its settings."""
    parameter, solver, key = trainer.net[path].params[name], trainer.solvers[path], f"{path}.{name}"
    step = getattr(trainer._engine, "step", None)
    is_replaced = step is not None and step.parameters.get(key) is not parameter
    if parameter._is_trained and key in trainer._log.latest and not is_replaced:
        return trainer._log.latest[key]
    norm = float(np.linalg.norm(parameter._backend.read(parameter.value).astype(float)))
    if not parameter._is_trained:
        return Figures(nan, 0.0, 0.0, norm, 0.0, 0.0, nan)
    factor = trainer._log.factor if trainer.steps else trainer.lr_scale
    lr, decay = solver.lr * parameter.lr_mult * factor, solver.weight_decay * parameter.wd_mult
    return Figures(nan, lr, decay, norm, nan, nan, nan)


def _remark(trainer: Trainer, result: Report) -> None:
    ratios, slack = {}, {}
    for path in result.ranking:
        row, layer, past = (
            result[path],
            trainer.net[path],
            trainer._log.series_of(path, weights_of(trainer.net[path])),
        )
        if not row["grad_norm"]:
            row["remark"] = "no gradient"
        elif all(
            share >= DEAD for share in [row["dead"], *(x.dead for x in past[-3:])]
        ):  # not just one batch
            row["remark"] = "dead"
        elif not past or past[0].weight_norm:  # weights that began at zero rightly move by a large share
            is_gain = all(p.value.ndim < 2 for p in weights_of(layer).values())
            ratios[path] = row["update_ratio"]
            slack[path] = SLOW_BY_NATURE if is_gain or isinstance(layer, Embedding) else 1
    if not any(ratios.values()):
        return
    peers = [x for path, x in ratios.items() if x and slack[path] == 1] or [x for x in ratios.values() if x]
    usual = max(np.exp(median(np.log(peers))), min(max(peers), BRISK * trainer._log.factor))
    for path, ratio in ratios.items():
        if ratio > min(RACING * usual, WILD):
            result[path]["remark"] = "racing"
        elif ratio < usual / STALLED / slack[path]:
            result[path]["remark"] = "stalled"


def _short(number: float) -> str:
    if isnan(number):
        return "-"
    if not number or 0.01 <= number < 999:
        return f"{number:.{3 if number >= 1 else 2}g}"
    digits, exponent = f"{number:.1e}".split("e")
    return f"{digits}e{int(exponent)}"


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
