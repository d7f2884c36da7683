"""Nets that have a run's averaged weights."""

import copy
from typing import Any

import numpy as np

from solvers.checks import warn

from ..layers.normalization import is_tracking, measure_statistics
from ..model import samples
from ..model.model import Model
from ..net.net import Net, model_of
from ..run.rules.traits import matrices
from ..run.state import Run
from ..runtime.inference import Inference

ROWS = 256  # that are measured at one time
MOST_TURNING = 0.1  # beyond it, averaged statistics cost over a tenth of the loss in most nets


def averaged(net: Net, run: Run) -> Net:
    """A new net with the averaged weights. It warns if the averaged statistics are unlikely to suit them."""
    twin = _with_averages(net, run)
    if _turning(run.model, model_of(twin)) > MOST_TURNING:
        warn(
            "the weights have moved too far for batch norm's averaged statistics to suit their average, so this "
            "net may be far worse than it could be; use trainer.averaged_on(x), with some of the training inputs"
        )
    return twin


def averaged_on(net: Net, run: Run, x: Any) -> Net:
    """Each batch norm is measured in inference mode, after those before it have their new statistics."""
    model = model_of(twin := _with_averages(net, run))
    columns, inference = [column.checked() for column in samples.inputs(model, x)], Inference(model)
    pieces = np.split(np.arange(len(columns[0])), range(ROWS, len(columns[0]), ROWS))
    for layer in filter(is_tracking, model.layers.values()):
        sources = tuple(node.sources for node in model.wiring.nodes if node.layer is layer)
        found = (inference.outputs([column.taken(rows) for column in columns], sources) for rows in pieces)
        measure_statistics(layer, (inputs for uses in found for inputs in uses), model.backend)
    return twin


def _with_averages(net: Net, run: Run) -> Net:
    if run.options.average is None:
        raise AttributeError("this trainer keeps no average of the weights; give it average=0.999, say")
    with run.operation():
        run.average.write_to(model := model_of(twin := copy.copy(net)))
    model.save_guard = copy.copy(run.model.save_guard)
    return twin


def _turning(model: Model, twin: Model) -> float:
    """Σ(1 − cos θ) over the matrices that lead to a batch norm, where θ is the angle between the two nets' own."""
    nodes, total = model.wiring.nodes, 0.0
    earlier = model.wiring.ancestors(k for k, node in enumerate(nodes) if is_tracking(node.layer))
    for path in {nodes[k].path for k in earlier if nodes[k].layer}:
        for a, b in zip(matrices(model.layers[path]), matrices(twin.layers[path]), strict=True):
            if lengths := float(np.linalg.norm(a) * np.linalg.norm(b)):
                total += 1 - float(np.sum(a * b)) / lengths
    return total
