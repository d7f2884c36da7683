"""How far a regressor's last layer must grow to reach its targets, judged from one batch.

Adam moves each weight by about the rate, however large the error. At a usual rate a net would never reach
targets such as prices, so its last layer gets a rate in proportion to them, as if they had been standardised.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..data.batch import Batch
from ..data.columns import WEIGHTS, Role, X, Y
from ..layers import (
    GRU,
    LSTM,
    BatchNorm,
    Flatten,
    GroupNorm,
    LayerNorm,
    Normalize,
    ReLU,
    Reshape,
    RMSNorm,
    Sigmoid,
    Tanh,
    Transpose,
)
from ..layers.dense import Affine
from ..losses import EpsilonInsensitive, Huber, MeanSquaredError
from ..model.model import Model

USUAL_TARGETS = 3  # the size up to which they need no help
MARGIN = 4  # on the ratio of sizes, as a new net's outputs are smaller than its inputs
DISTANCES = MeanSquaredError, Huber, EpsilonInsensitive  # losses whose outputs are in the targets' units
BOUNDING = BatchNorm, GroupNorm, LayerNorm, RMSNorm, GRU, LSTM  # whose outputs do not grow with the weights


def regressors(model: Model) -> dict[str, str]:
    """For each head that must match its targets, the layer that gives them their size, if one plainly does."""
    found, nodes = {}, model.wiring.nodes
    for head, (loss, number, _) in model.heads.items():
        while isinstance(nodes[number].layer, Flatten | Reshape | Transpose | ReLU):
            number = nodes[number].sources
        if isinstance(loss, DISTANCES) and isinstance(nodes[number].layer, Affine):
            found[head] = nodes[number].path
    return found


def reach(model: Model, head: str, batch: Batch, gathered: Callable[[Any], list[Any]]) -> float:
    """The factor on that layer's rate: a power of 2, by the median sample. `gathered` lists each replica's thing."""
    sizes = np.concatenate(gathered(_sizes(model, head, batch)))
    if not len(sizes := sizes[np.isfinite(sizes).all(1)]):
        return 1
    target, fed = np.median(sizes, 0)
    return 2.0 ** round(np.log2(max(MARGIN * target / fed, 1))) if target > USUAL_TARGETS else 1


def _sizes(model: Model, head: str, batch: Batch) -> np.ndarray:
    """For each sample that counts, the size of its target, and about that of what the last layer is fed."""
    arrays = {
        field.role: batch.backend.read(array).astype(float)
        for field, array in zip(batch.shape.fields, batch.arrays, strict=True)
        if not field.capacity
    }
    if Role(Y, head) not in arrays or not batch.size:
        return np.zeros((0, 2))
    fed, wiring = np.ones(batch.size), model.wiring
    upstream = wiring.ancestors([model.heads[head].node])
    if not any(isinstance(wiring.nodes[k].layer, (*BOUNDING, Normalize, Tanh, Sigmoid)) for k in upstream):
        for number, name in enumerate(model.inputs):
            if number in upstream and (x := arrays.get(Role(X, name))) is not None:
                is_index = np.isfinite(limits := wiring.index_limits[number])
                is_index = is_index if np.shape(limits) == x.shape[1:] else is_index.any()
                fed = np.maximum(fed, _root_mean_square(np.where(is_index, 0, x)))
    counts = _root_mean_square(arrays.get(Role(WEIGHTS, head), fed)) > 0
    return np.stack([_root_mean_square(arrays[Role(Y, head)]), fed], 1)[counts]


def _root_mean_square(samples: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.sqrt((samples.reshape(len(samples), -1) ** 2).mean(1))
