"""What the trainer's choice reads off a net: its shape, and whether its weights have been trained."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod, sqrt

import numpy as np

from solvers.compiler.backend import to_host
from solvers.whitened_adam import gain

from ...layers import ConvTranspose, Embedding, GroupNorm, Layer, LayerNorm, Positions, RMSNorm
from ...layers.axes import Several, members
from ...layers.dense import Affine
from ...layers.initializers import initial_values
from ...layers.normalization import is_tracking
from ...layers.parameters import is_bias, lazy_axis
from ...model.model import Model
from ...model.wiring import Place, Wiring
from .ends import BOUNDING, Kinds

STRUCTURED = 1.1  # times the largest singular value of noise, which training soon leaves behind
UNEVEN, MOST_ROWS = 6, 128  # standard deviations above noise; and how many rows are looked at


def has_matrix(layer: Layer) -> bool:
    """Whether it multiplies its inputs by a weight, which a table does not."""
    is_table = isinstance(layer, Embedding | Positions)
    return not is_table and any(p.value.ndim > 1 for p in layer.params.values())


def has_filters(layer: Layer) -> bool:
    return any(p.value.ndim > 2 for p in layer.params.values())


def matrices(layer: Layer) -> list[np.ndarray]:
    return [to_host(p.value) for p in layer.params.values() if p.value.ndim > 1]


def gain_of(layer: Layer) -> float:
    """The largest of the gains by which WhitenedAdam would scale its matrices' steps."""
    return max(map(gain, matrices(layer))) if has_matrix(layer) else 1


def fan_in(layer: Layer) -> int:
    """The length of the rows of its widest matrix."""
    return max(prod(p.value.shape[1:]) for p in layer.params.values())


def is_lazy(layer: Layer) -> bool:
    return any(lazy_axis(parameter) is not None for parameter in layer.params.values())


def weight_count(layers: Iterable[Layer]) -> int:
    return sum(p.value.size for layer in layers for p in layer.params.values()) or 1


def positions(place: Place) -> int:
    """At how many pixels, or places in a sequence, a layer uses its weights on one sample."""
    if has_filters(place.layer):
        return prod((place.input_shape if isinstance(place.layer, ConvTranspose) else place.output_shape)[1:])
    return 1 if isinstance(place.input_shape, Several) else prod(place.input_shape[:-1])


def depth(wiring: Wiring) -> int:
    """The most matrices in a row that have no normalisation among them and no shortcut around them."""
    return _count_on_the_way(wiring, has_matrix, min, restart=BOUNDING)


def longest_chain(wiring: Wiring) -> int:
    """The most matrices on any way through the net."""
    return _count_on_the_way(wiring, has_matrix, max)


def unavoidable_norms(wiring: Wiring) -> int:
    """How many normalisations of single samples no shortcut passes by."""
    return _count_on_the_way(wiring, lambda layer: isinstance(layer, GroupNorm | LayerNorm | RMSNorm), min)


def _count_on_the_way(
    wiring: Wiring, counts: Callable[[Layer], bool], pick: Callable[..., int], restart: Kinds = ()
) -> int:
    """The most such layers before any node. Where ways join, `pick` chooses among their counts."""
    totals: list[int] = []
    for node in wiring.nodes:
        if not node.layer or isinstance(node.layer, restart):
            totals.append(0)
        else:
            totals.append(pick(totals[k] for k in members(node.sources)) + counts(node.layer))
    return max(totals)


def least_momenta(wiring: Wiring) -> dict[str, float]:
    """For each layer whose outputs come to any running statistics, the momentum of the slowest of those."""
    ends: dict[float, list[int]] = {}
    for number, node in enumerate(wiring.nodes):
        if is_tracking(norm := node.layer):
            ends.setdefault(1 / (norm.window + 1) if norm.window else norm.momentum, []).append(number)
    slowest_last = sorted(ends, reverse=True)
    return {wiring.nodes[k].path: x for x in slowest_last for k in wiring.ancestors(ends[x])}


def first_matrices(wiring: Wiring) -> list[str]:
    """The paths of the layers with a matrix to which the inputs come through no other."""
    raw, found = set[int](), []  # the nodes whose values have met no matrix or table
    for number, node in enumerate(wiring.nodes):
        if node.layer and not raw.issuperset(members(node.sources)):
            continue
        if node.layer and has_matrix(node.layer):
            found.append(node.path)
        elif not isinstance(node.layer, Embedding):
            raw.add(number)
    return found


def lone_layer(wiring: Wiring) -> str | None:
    """The path of the last layer with weights, if it is linear and no other is trained."""
    places = [place for place in wiring.places if place.layer.params]
    trained = [x.path for x in places if any(p.is_trained for p in x.layer.params.values())]
    is_lone = places and trained == [places[-1].path] and isinstance(places[-1].layer, Affine)
    return trained[0] if is_lone else None


def layers_after(wiring: Wiring, path: str) -> list[Layer]:
    """Those to which a layer's outputs come, directly or not."""
    reached = {number for number, node in enumerate(wiring.nodes) if node.layer and node.path == path}
    found = []
    for number, node in enumerate(wiring.nodes):
        if node.layer and reached.intersection(members(node.sources)):
            reached.add(number)
            found.append(node.layer)
    return found


def is_as_drawn(model: Model, path: str) -> bool:
    """Whether a layer's first weight is still the one that it started with, or a multiple of that.

    A copy or a file keeps no array or function that gave the weight, so there the bias stands for it.
    """
    layer = model.layers[path]
    is_given = isinstance(layer.init, str) and layer.init == "given"
    name = (max if is_given else min)(layer.params, key=is_bias)
    if isinstance(layer.init, np.ndarray):
        return not any(map(is_structured, matrices(layer)))
    if is_given and (not is_bias(name) or any(map(is_structured, matrices(layer)))):
        return False
    w = to_host(layer.params[name].value)
    init = layer.init if layer.init and not is_bias(name) else model.wiring.declared[path][name].init
    drawn = initial_values(init, w.shape, model.seed, f"{path}.{name}")
    size, drawn_size = np.linalg.norm(w), np.linalg.norm(drawn)
    if not drawn_size:
        return not size
    parts = (slice(1), ...) if w.ndim else (...,)  # one row tells most loaded weights, and far sooner
    pairs = ((w[part] * drawn_size, drawn[part] * size) for part in parts)
    return all((abs(found - expected) <= 1e-3 * abs(expected)).all() for found, expected in pairs)


def is_structured(w: np.ndarray) -> bool:
    """Whether it has a stronger direction than independent numbers would: rms·(√rows + √columns)."""
    w = w.reshape(len(w), -1)
    w = w / (np.linalg.norm(w) / sqrt(prod(w.shape)) or 1)
    direction = np.random.default_rng(0).standard_normal(len(w), np.float32)
    for _ in range(10):
        direction = w @ (direction / (np.linalg.norm(direction) or 1) @ w)
    return sqrt(np.linalg.norm(direction)) > STRUCTURED * sum(map(sqrt, w.shape))


def is_uneven(w: np.ndarray) -> bool:
    """Whether its singular values differ more than those of independent numbers would, by John's test of sphericity.

    That finds a layer that has learnt several directions, of which none stands out alone.
    """
    w = w.reshape(len(w), -1)
    w = (w if len(w) <= w.shape[1] else w.T)[:MOST_ROWS].astype(float)
    (rows, columns), gram = w.shape, w @ w.T
    spread = rows * np.sum(gram**2) / (np.trace(gram) ** 2 or 1) - 1
    return bool((columns * spread - rows - 1) / 2 > UNEVEN)
