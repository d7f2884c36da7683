"""How far a net's first and last layers must grow to suit the data's units, judged from one batch.

Adam moves each weight by about the rate, however large the error. At a usual rate a net would never reach
targets such as prices, nor notice inputs such as word frequencies. So the layers that meet them get rates
in proportion, as if the data had been standardised. So does a bias that must offset inputs such as incomes.
A weight that takes inputs such as raw pixels must shrink instead.
"""

from collections.abc import Callable, Collection, Iterator
from math import inf, prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from ...data.batch import Batch
from ...data.columns import WEIGHTS, Role, X, Y
from ...losses.trials import is_in_units_of_targets
from ...model.model import Model
from .ends import EndLayer, fed_size

LARGEST_TARGETS, SMALLEST_INPUTS = 3, 0.125  # the root mean squares that need no help
LARGEST_INPUTS = 2  # the most that a bias can keep up with
FEWEST_SAMPLES, MOST_FOR_INPUTS = 8, 32  # since a first batch may be quiet, as at the start of an episode
OFFSET = 1 / 3  # the share of their squares that inputs' mean must make up, for them to count as offset
LEAST_SPREAD = 1 / 8
MARGIN = 4  # on the ratio of targets to inputs, as a new net's outputs are smaller than its inputs


class Reach(NamedTuple):
    """Factors on a layer's rate: on its weight for small inputs, on all of it for large targets, and on its bias."""

    inputs: float = 1
    targets: float = 1
    bias: float = 1  # for large inputs
    is_offset: bool = False  # whether the inputs are mostly their mean, as raw pixels are
    spread: float = 1  # how much a regressor's inputs vary beside its targets, if that is less
    columns: float = (
        1  # the size that most inputs exceed, over that of any large targets, if even that is large
    )


def reaches(
    model: Model,
    waiting: Collection[EndLayer],
    batch: Batch,
    gathered: Callable[[Any], list[Any]],
    tries_own_layers: bool,
) -> dict[str, Reach]:
    """Each waiting layer's factors, by path. `gathered` collects a value from every replica, so that they agree."""
    shares = gathered(dict(_sizes(model, batch)))
    samples = {role: np.concatenate([share[role] for share in shares]) for role in shares[0]}
    sizes = {role: _typical(each) for role, each in samples.items()}
    found = dict.fromkeys((end.path for end in waiting), Reach())
    unlabelled = [name for name, head in model.heads.items() if not head.class_count]
    is_regressor = len(unlabelled) == len(model.heads) == 1
    targets = _Moments.of(batch, Role(Y, *unlabelled), gathered) if is_regressor else _Moments()
    # Of several inputs or targets that meet one layer, the largest decides.
    largest = {(end.path, end.role.kind): end for end in sorted(waiting, key=lambda x: sizes.get(x.role, 0))}
    for path, role in largest.values():
        size = sizes.get(role, 0)
        if role.kind == X and size > LARGEST_INPUTS:
            roles = dict.fromkeys(x.role for x in waiting if x.path == path and x.role.kind == X)
            each = np.concatenate([_Moments.of(batch, x, gathered).sizes for x in roles])
            quartile = np.quantile(each[each > 0], 0.25) if (each > 0).any() else 0
            quartile /= max([1, *(sizes.get(Role(Y, name), 0) for name in unlabelled)])
            columns = _power_of_two(quartile) if quartile > LARGEST_INPUTS else 1
            found[path] = found[path]._replace(bias=_power_of_two(size / LARGEST_INPUTS), columns=columns)
        elif role.kind == X and size and len(samples[role]) >= FEWEST_SAMPLES:
            found[path] = found[path]._replace(
                inputs=_power_of_two(min(SMALLEST_INPUTS / size, MOST_FOR_INPUTS))
            )
        elif role.kind == Y and size > LARGEST_TARGETS and _must_reach(model, role.name, size):
            fed = fed_size(model, role.name, sizes, tries_own_layers)
            found[path] = found[path]._replace(targets=_power_of_two(MARGIN * size / fed))
        if role.kind == X:
            moments = _Moments.of(batch, role, gathered)
            spread = _spread(moments.deviation * found[path].inputs, targets.deviation)
            found[path] = found[path]._replace(is_offset=moments.is_offset, spread=spread)
    return found


class _Moments(NamedTuple):
    """Of one input or target, over the samples of all replicas."""

    samples: int = 0
    total: Any = 0.0  # of the samples, in the shape of one
    squares: Any = 0.0  # likewise, of their squares

    @staticmethod
    def of(batch: Batch, role: Role, gathered: Callable[[Any], list[Any]]) -> "_Moments":
        """Sparse inputs have none. A sample is left out if any of its targets has no weight."""
        arrays = {x.role: y for x, y in zip(batch.shape.fields, batch.arrays, strict=True) if not x.capacity}
        if role not in arrays:
            return _Moments()
        x = batch.backend.read(arrays[role]).astype(float).clip(-1e100, 1e100)
        if role.kind == Y and (weights := arrays.get(Role(WEIGHTS, role.name))) is not None:
            x = x[_by_row(batch.backend.read(weights) == 0) == 0]
        return _Moments(*map(sum, zip(*gathered((len(x), x.sum(0), (x * x).sum(0))), strict=True)))

    @property
    def sizes(self) -> np.ndarray:
        """The root mean square of each of a sample's numbers."""
        return np.sqrt(np.ravel(self.squares) / max(self.samples, 1))

    @property
    def is_offset(self) -> bool:
        """Whether the mean product of two different samples is much of a sample's with itself."""
        squares = np.sum(self.squares)
        return bool(np.sum(self.total**2) - squares > OFFSET * (self.samples - 1) * squares)

    @property
    def deviation(self) -> float:
        """The root of the numbers' mean variance from sample to sample; or 0 if there are too few to tell."""
        if self.samples < FEWEST_SAMPLES:
            return 0
        centred = np.sum(self.squares) - np.sum(self.total**2) / self.samples
        return sqrt(centred / (self.samples - 1) / np.size(self.total)) if 0 < centred < inf else 0


def _spread(inputs: float, targets: float) -> float:
    """From their deviations. That of large targets counts as 1, since the last layer's factor sees to the rest."""
    return 1 / _power_of_two(min(min(targets, 1) / inputs, 1 / LEAST_SPREAD)) if inputs else 1


def _must_reach(model: Model, head: str, size: float) -> bool:
    loss, node, _ = model.heads[head]
    return is_in_units_of_targets(loss, model.wiring.shape_of(node), _power_of_two(size), model.backend)


def _sizes(model: Model, batch: Batch) -> Iterator[tuple[Role, np.ndarray]]:
    """Each sample's root mean square, in each input and target, over the numbers that count; or NaN if none does.

    Indices count as 0. A target of weight 0 may hold anything, and so does not count.
    """
    fields = batch.by_role
    limits = dict(zip((Role(X, name) for name in model.inputs), model.wiring.index_limits, strict=True))
    read = batch.backend.read

    for field, array in zip(batch.shape.fields, batch.arrays, strict=True):
        counts = np.full(batch.size, prod(field.shape))
        if field.capacity:
            runs = _by_row(_squares(read(array.values)))
            sums = np.bincount(read(array.rows)[runs > 0], runs[runs > 0], batch.size)
        elif field.role.kind == X:
            is_index = np.isfinite(limits[field.role])
            is_index = is_index if is_index.shape == field.shape else is_index.any()
            sums = _by_row(np.where(is_index, 0, _squares(read(array))))
        elif field.role.kind == Y and array.dtype.kind == "f":
            weights = fields.get(Role(WEIGHTS, field.role.name))
            has_weight = np.broadcast_to(weights is None or read(weights).T > 0, array.shape[::-1]).T
            sums, counts = _by_row(np.where(has_weight, _squares(read(array)), 0)), _by_row(has_weight)
        else:
            continue
        yield field.role, np.sqrt(sums / np.where(counts, counts, np.nan))


def _squares(array: np.ndarray) -> np.ndarray:
    return array.astype(float).clip(-1e100, 1e100) ** 2


def _by_row(array: np.ndarray) -> np.ndarray:
    return array.sum(tuple(range(1, array.ndim)))


def _typical(sizes: np.ndarray) -> float:
    """The median of those that are not 0, times their share. Neither a few outliers nor many zeros mislead it."""
    sizes = sizes[np.isfinite(sizes)]
    return float(np.median(sizes[sizes > 0]) * np.mean(sizes > 0)) if sizes.any() else 0


def _power_of_two(factor: float) -> float:
    """The nearest power of 2 that is at least 1, so that most batches of the same data give one result."""
    return 2.0 ** round(np.log2(max(factor, 1)))
