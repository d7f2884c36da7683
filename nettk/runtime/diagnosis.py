"""Finds out, once a step's check has failed, where a value first stopped being finite."""

from typing import Any, NamedTuple

import numpy as np

from solvers.compiler import Program, Tensor

from ..data.batch import Batch
from ..data.columns import WEIGHTS, Role, X, Y
from ..data.sparse import Entries
from ..layers.row_gradient import RowGradient
from .step import Counters, PlannedStep

OVERFLOW = "a sum of squares overflowed"
OUTLYING = 1e6  # times the median sample's size, from which one that may overflow is taken for a fill value


class Finding(NamedTuple):
    """The place at which a value first stopped being finite, in words."""

    where: str
    row: int | None = None  # of the batch, if the data itself is at fault

    @property
    def vagueness(self) -> tuple[bool, bool]:
        """Of several replicas' findings, the least vague is reported."""
        return self.row is None, self.where.startswith(OVERFLOW)


def diagnose(step: PlannedStep, batch: Batch, drawn: int, first_sample: int = 0) -> Finding:
    """Go over the batch again, looking at the data, each layer's results and each gradient in turn."""
    read = step.backend.read
    if not batch.size:
        return Finding(OVERFLOW)
    arrays = batch.by_role
    rows = {role: read(x).reshape(batch.size, -1) for role, x in arrays.items() if not isinstance(x, Entries)}
    for (kind, name), values in rows.items():
        is_bad = ~np.isfinite(values)
        if kind == Y and (weights := rows.get(Role(WEIGHTS, name))) is not None:
            is_bad &= ~np.isnan(values) | weights.all(1, keepdims=True)  # else it may only be missing
        if is_bad.any():
            return Finding(f"{_title(kind, name)} is not finite", first_sample + int(is_bad.any(1).argmax()))
    stages, gradients = _stages(step, batch, drawn, first_sample)
    for role, values in rows.items():
        if (row := _outlier(values)) is not None:
            size = np.fmax.reduce(abs(values[row]))
            if _passes_without(step, batch, row, drawn, first_sample):
                return Finding(f"{_title(*role)} overflows, with a size of {size:.2g}", first_sample + row)
    for where, values in stages:
        if not np.isfinite(values).all():
            return Finding(f"{where} is the first value that is not finite")
    largest = max(gradients, key=lambda name: abs(gradients[name]).max(), default=None)
    return Finding(f"{OVERFLOW}; the largest gradient is that of {largest!r}")


def _stages(
    step: PlannedStep, batch: Batch, drawn: int, first_sample: int
) -> tuple[list[tuple[str, Any]], dict[str, np.ndarray]]:
    """Each stage of the pass in order, with values that are finite if its own are; and the gradients by name."""
    read = step.backend.read
    program, probes = step.plans.get_or_make(("watched", batch), lambda: _watched(step, batch))
    step.set_counters(Counters(drawn=drawn, first_sample=first_sample))
    program(1)
    stages = [(where, np.array(read(probe))) for where, probe in probes]
    middle = sum(where.startswith("the output") for where, _ in stages)
    losses = zip(step.model.ends, step.by_head(read(step.totals))[:, 0], strict=True)
    stages[middle:middle] = [("the loss" + (path and f" on {path!r}"), loss) for path, loss in losses]
    shares = step.store.shares
    gradients = {
        name: np.array([read(x[p].gradient if isinstance(x[p], RowGradient) else x[p]) for x in shares])
        for name, p in step.parameters.items()
    }
    stages += [(f"the gradient of {name!r}", gradients[name]) for name in reversed(gradients)]
    return stages, gradients


def _passes_without(step: PlannedStep, batch: Batch, row: int, drawn: int, first_sample: int) -> bool:
    """Whether nothing overflows once that row is given its neighbour's values. If not, the weights are at fault."""
    backend, arrays = step.backend, [x for x in batch.arrays if not isinstance(x, Entries)]
    held = [np.array(backend.read(x)) for x in arrays]
    for array, values in zip(arrays, held, strict=True):
        backend.write(array[row : row + 1], values[row - 1])
    stages, gradients = _stages(step, batch, drawn, first_sample)
    for array, values in zip(arrays, held, strict=True):
        backend.write(array, values)
    bound = np.finfo(step.model.dtype).max ** 0.75  # since a run that diverges may be only just short of it
    with np.errstate(all="ignore"):
        squares = sum((x * x).sum() for x in gradients.values())
    return all(np.isfinite(values).all() for _, values in stages) and bool(squares < bound)


def _title(kind: str, name: str) -> str:
    return "the " + {X: "input", Y: "target"}.get(kind, kind) + (name and f" {name!r}")


def _outlier(rows: np.ndarray) -> int | None:
    """The row of a number that dwarfs the other rows', and could overflow: the check squares a squared error."""
    if rows.dtype.kind != "f" or not rows.size:
        return None
    sizes = np.fmax.reduce(abs(rows), 1, initial=0).astype(float)
    harmless, usual = float(np.finfo(rows.dtype).max) ** 0.25, np.quantile(sizes, 0.5, method="lower")
    return int(sizes.argmax()) if sizes.max() > max(harmless, OUTLYING * float(usual)) else None


def _watched(step: PlannedStep, batch: Batch) -> tuple[Program, list[tuple[str, Any]]]:
    """The gradients' pass, and for each stage of it a number that will be finite if its values are."""
    probes = []

    def watch(path: str, stage: str, values: Tensor) -> None:
        if values.layout.buffer is not None:  # else zeros, which for a sparse input would be vast
            probe = step.backend.zeros((), step.model.dtype)
            probes.append((f"the {stage} of layer {path!r}", probe))
            values.plan.assign((values.plan.array(probe), (values.stored() * 0).sum()))

    plan, _ = step.trace_gradients(batch, watch)
    return step.backend.program(plan.compile()), probes
