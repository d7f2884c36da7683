"""How far a net's first and last layers must grow to suit the data's units, judged from one batch.

Adam moves each weight by about the rate, however large the error. At a usual rate a net would never reach
targets such as prices, nor notice inputs such as word frequencies. So the layers that meet them get rates
in proportion, as if the data had been standardised.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .. import layers as kinds
from ..data.batch import Batch
from ..data.columns import WEIGHTS, Role, X, Y
from ..layers.dense import Affine
from ..losses import EpsilonInsensitive, Huber, MeanSquaredError
from ..model.model import Model

USUAL_TARGETS, USUAL_INPUTS = 3, 0.125  # root mean squares: the most and the least that need no help
FEWEST_SAMPLES, MOST_FOR_INPUTS = 8, 32  # since a first batch may be quiet, as at the start of an episode
MARGIN = 4  # on the ratio of targets to inputs, as a new net's outputs are smaller than its inputs
DISTANCES = MeanSquaredError, Huber, EpsilonInsensitive  # losses whose outputs are in the targets' units
KEEPING = kinds.Flatten, kinds.Reshape, kinds.Transpose, kinds.Dropout, kinds.ReLU  # the units
NORMS = kinds.BatchNorm, kinds.GroupNorm, kinds.LayerNorm, kinds.RMSNorm
BOUNDING = *NORMS, kinds.GRU, kinds.LSTM  # whose outputs do not grow with the weights
LEVELLING = *BOUNDING, kinds.Normalize, kinds.L2Normalize, kinds.Tanh, kinds.Sigmoid  # nor with the inputs


class Reach(NamedTuple):
    """Factors on a layer's rate. That for small inputs leaves its bias alone."""

    inputs: float = 1
    targets: float = 1


class End(NamedTuple):
    """A layer that takes one of the net's inputs, or whose outputs must match a head's targets."""

    path: str
    role: Role


def ends(model: Model) -> Iterator[End]:
    nodes = model.wiring.nodes

    def origin(number: int) -> int:
        while isinstance(nodes[number].layer, KEEPING):
            number = nodes[number].sources
        return number

    normalised = {node.sources for node in nodes if isinstance(node.layer, NORMS)}
    for number, node in enumerate(nodes):
        is_scaled = isinstance(node.layer, Affine) and number not in normalised
        if is_scaled and not (source := nodes[origin(node.sources)]).layer:
            yield End(node.path, Role(X, source.path))
    for head, (loss, number, _) in model.heads.items():
        if isinstance(loss, DISTANCES) and isinstance((node := nodes[origin(number)]).layer, Affine):
            yield End(node.path, Role(Y, head))


def reaches(
    model: Model, ends: Collection[End], batch: Batch, gathered: Callable[[Any], list[Any]]
) -> dict[str, Reach]:
    """That of each of these layers, by path. `gathered` lists what each replica gives it."""
    shares = gathered(dict(_sizes(model, batch)))
    samples = {role: np.concatenate([share[role] for share in shares]) for role in shares[0]}
    sizes = {role: _typical(each) for role, each in samples.items()}
    found = dict.fromkeys((end.path for end in ends), Reach())
    for path, role in ends:
        size = sizes.get(role, 0)
        if role.kind == X and size and len(samples[role]) >= FEWEST_SAMPLES:
            found[path] = found[path]._replace(
                inputs=_power_of_two(min(USUAL_INPUTS / size, MOST_FOR_INPUTS))
            )
        elif role.kind == Y and size > USUAL_TARGETS:
            found[path] = found[path]._replace(
                targets=_power_of_two(MARGIN * size / _fed(model, role.name, sizes))
            )
    return found


def _fed(model: Model, head: str, sizes: Mapping[Role, float]) -> float:
    """About how large the inputs of the head's layer are."""
    nodes = [model.wiring.nodes[k] for k in model.wiring.ancestors([model.heads[head].node])]
    if any(isinstance(node.layer, LEVELLING) for node in nodes):
        return 1
    return max(1, *(sizes[Role(X, node.path)] for node in nodes if not node.layer))


def _sizes(model: Model, batch: Batch) -> Iterator[tuple[Role, np.ndarray]]:
    """Each sample's root mean square, in each input and target. Indices count as 0, like unweighted targets."""
    fields = dict(zip((field.role for field in batch.shape.fields), batch.arrays, strict=True))
    limits = dict(zip((Role(X, name) for name in model.inputs), model.wiring.index_limits, strict=True))

    def squares(array: Any) -> np.ndarray:
        return np.square(batch.backend.read(array).astype(float).clip(-1e100, 1e100))

    for field, array in zip(batch.shape.fields, batch.arrays, strict=True):
        if field.capacity:
            runs = _by_row(squares(array.values))
            sums = np.bincount(batch.backend.read(array.rows)[runs > 0], runs[runs > 0], batch.size)
        else:
            is_index = np.isfinite(limits.get(field.role, np.inf))
            is_index = is_index if is_index.shape == field.shape else is_index.any()
            sums = _by_row(np.where(is_index, 0, squares(array)))
        if field.role.kind == Y and (weights := fields.get(Role(WEIGHTS, field.role.name))) is not None:
            sums = np.where(_by_row(squares(weights)) > 0, sums, 0)
        yield field.role, np.sqrt(sums / prod(field.shape))


def _by_row(array: np.ndarray) -> np.ndarray:
    return array.sum(tuple(range(1, array.ndim)))


def _typical(sizes: np.ndarray) -> float:
    """The median of those that say anything, or 0."""
    telling = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(telling)) if len(telling) else 0


def _power_of_two(factor: float) -> float:
    """The nearest that is at least 1, so that most batches of the same data give the same."""
    return 2.0 ** round(np.log2(max(factor, 1)))
