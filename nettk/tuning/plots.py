"""Pictures of a run and of the tuning tools' results. They use no pyplot, so no window opens and no state stays."""

from __future__ import annotations

import io
from math import inf
from typing import Any

import numpy as np

from ..extras import require
from ..run.state import Run
from ..storage import AnyPath
from ..tables import printable
from .report import Report, weights_of

BLUE, ORANGE, GREY = "#1f63a8", "#d9730d", "#8c8c8c"
MOST_NAMES = 10  # in a legend, beside as many again that have a remark


def plot(run: Run, rows: Report, path: AnyPath | None) -> Any:
    """See `Trainer.plot`."""
    if not run.progress.steps:
        raise ValueError("there is nothing to plot before the first step; call fit first")
    figure, (top, middle, bottom) = _figure((9, 8), 3, 1, sharex=True, height_ratios=(3, 2, 4))
    steps, losses, _ = np.array(run.log.points_so_far(run.progress.steps)).T
    lines = {"training": top.plot(steps, losses, color=BLUE, marker="." if len(steps) < 3 else "")[0]}
    if held_out := run.history.columns.get("val_loss"):
        marker = "." if len(held_out) < 50 else ""
        lines["validation"] = top.plot(run.history.columns["steps"], held_out, color=ORANGE, marker=marker)[0]
    _legend(top, lines)
    _label_losses(top)

    _plot_layers(run, rows, steps, middle, bottom)
    _log_scale(middle, "rate")
    _log_scale(bottom, "update ratio, |dw| / |w|")
    bottom.set_xlabel("step")
    return _finished(figure, path)


def _plot_layers(run: Run, rows: Report, steps: np.ndarray, rate_axes: Any, ratio_axes: Any) -> None:
    """Coloured by depth, from blue to red. A line has a gap where its layer was frozen."""
    by_rates: dict[bytes, Any] = {}
    lines = {}
    series = {path: x for path in rows if (x := run.log.series_of(path, weights_of(run.model.layers[path])))}
    colours = (
        0.85 * require("matplotlib", "plot").colormaps["turbo"](np.linspace(0.1, 0.92, len(series)))[:, :3]
    )
    for (path, figures), colour in zip(series.items(), colours, strict=True):
        by_step = {x.step: (x.lr, x.update_ratio) for x in figures}
        values = np.array([by_step.get(step, (0, 0)) for step in steps])
        rates, ratios = np.where(values > 0, values, np.nan).T
        style = {"color": colour, "linewidth": 1.2, "marker": "." if len(figures) < 3 else ""}
        if shared := by_rates.get(rates.tobytes()):
            shared.set_color(GREY)
            _legend(rate_axes, {"several layers": shared})
        else:
            by_rates[rates.tobytes()] = rate_axes.plot(steps, rates, **style)[0]
        lines[path] = ratio_axes.plot(steps, ratios, **style)[0]
    remarked = [path for path in lines if rows[path]["remark"]][:MOST_NAMES]
    named = {*list(lines)[:: 1 + len(lines) // MOST_NAMES], *list(lines)[-1:], *remarked}
    labels = {path: f"{path} ({rows[path]['remark']})" if path in remarked else path for path in lines}
    _legend(ratio_axes, {labels[path]: line for path, line in lines.items() if path in named})


def range_test(
    rates: np.ndarray, losses: np.ndarray, smoothed: np.ndarray, lr: float | None, path: AnyPath | None
) -> Any:
    figure, axes = _figure((8, 4.5), 1, 1)
    lines = {
        "each batch": axes.plot(rates, losses, color=BLUE, alpha=0.25, linewidth=1)[0],
        "smoothed": axes.plot(rates, smoothed, color=BLUE, linewidth=2)[0],
    }
    if lr:
        lines[f"suggested: {lr:g}"] = axes.axvline(lr, color=ORANGE, linestyle="--")
    start, lowest = smoothed[0], smoothed.min()
    if span := max(start - lowest, 0.1 * abs(start)):  # the blow-up would flatten all the rest
        axes.set_ylim(lowest - 0.15 * span, start + 0.6 * span)
    axes.set(xscale="log", xlabel="rate", ylabel="loss")
    _legend(axes, lines)
    return _finished(figure, path)


def tuning(
    before: dict[str, float],
    after: dict[str, float],
    trials: list[tuple[str, float, np.ndarray]],
    path: AnyPath | None,
) -> Any:
    """Each layer's multiplier before and after, beside the deciding trials: their names, losses and curves."""
    places = np.arange(len(after))
    figure, (left, right) = _figure((11, min(40, max(4, 1 + 0.2 * len(places)))), 1, 2, width_ratios=(2, 3))
    previous, proposed = list(before.values()), list(after.values())
    left.hlines(places, previous, proposed, color=GREY, linewidth=1)
    left.plot(previous, places, "o", color=GREY, markerfacecolor="white")
    left.plot(proposed, places, "o", color=BLUE)
    left.set_yticks(places, map(_name, after), parse_math=False)
    left.set(xscale="log", xlabel="lr_mult", ylim=(len(places) - 0.5, -0.5))
    left.set_xlim(min(previous + proposed) / 4, max(previous + proposed) * 4)
    _number(left.xaxis)

    lines = {
        f"{name}: {loss:.3g}" if loss < inf else f"{name}: overflow": right.plot(*curve, color=colour)[0]
        for (name, loss, curve), colour in zip(trials, (GREY, BLUE), strict=False)
    }
    _legend(right, lines)
    _label_losses(right)
    right.set_xlabel("step of the deciding trial")
    return _finished(figure, path)


def _figure(size: tuple[float, float], *grid: int, **options: Any) -> tuple[Any, Any]:
    figure = require("matplotlib.figure", "plot").Figure(size, dpi=110, layout="constrained")
    panels = figure.subplots(*grid, **options)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def _name(text: str) -> str:
    return printable(text if len(text) <= 40 else "..." + text[-37:])


def _legend(axes: Any, lines: dict[str, Any]) -> None:
    """Names are set afterwards, because matplotlib would hide "_a" and typeset "$a$"."""
    legend = axes.legend(
        lines.values(),
        ["name"] * len(lines),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=9,
    )
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=_name(name), parse_math=False)


def _log_scale(axes: Any, label: str) -> None:
    """No further down than a thousandth of the lowest line's peak, because a decay ends near 0."""
    axes.set_ylabel(label)
    if drawn := [y[y > 0] for line in axes.lines if ((y := line.get_ydata()) > 0).any()]:
        lowest, peaks = min(map(min, drawn)), list(map(max, drawn))
        axes.set(yscale="log", ylim=(max(lowest, min(peaks) / 1000) / 2, max(peaks) * 2))
        _number(axes.yaxis)


def _label_losses(axes: Any) -> None:
    axes.set_ylabel("loss")
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    if not np.isnan(values).all() and np.nanmax(values) > 10 * np.nanmin(values) > 0:
        axes.set_yscale("log")
        _number(axes.yaxis)


def _number(axis: Any) -> None:
    """On a short logarithmic axis, plain numbers at 1, 2 and 5 read better than a power of ten or two."""
    low, high = axis.get_view_interval()
    if high < 1000 * low:
        ticker = require("matplotlib.ticker", "plot")
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=12))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())


def _finished(figure: Any, path: AnyPath | None) -> Any:
    def png() -> bytes:
        figure.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    vars(figure).update(_repr_png_=png)  # IPython's protocol; without pyplot it would show only a repr
    if path is not None:
        figure.savefig(path)
    return figure
