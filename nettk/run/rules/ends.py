"""Which of a net's layers meet the data in its own units, and how the size of values passes through the others."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from math import isclose
from typing import Any, NamedTuple

import numpy as np

from solvers.compiler import Plan, backend_for
from solvers.registry import is_built_in

from ... import layers as kinds
from ...data.columns import Role, X, Y
from ...layers.axes import Several, members
from ...layers.dense import Affine
from ...layers.layer import Shape, trace_layer, with_random_arrays
from ...layers.passes import Pass
from ...layers.traceable import is_function
from ...model.model import Model
from ...model.wiring import Node, Wiring

RESHAPING = kinds.Flatten, kinds.Reshape, kinds.Transpose, kinds.Concat, kinds.Upsample, kinds.Resize
SIZE_KEEPING = *RESHAPING, kinds.Dropout, kinds.PReLU, kinds.Residual, kinds.AvgPool, kinds.GlobalAvgPool
NORMS = kinds.BatchNorm, kinds.GroupNorm, kinds.LayerNorm, kinds.RMSNorm
BOUNDING = *NORMS, kinds.GRU, kinds.LSTM  # whose outputs do not grow with the weights
LEVELLING = *BOUNDING, kinds.Normalize, kinds.L2Normalize, kinds.Tanh, kinds.Sigmoid  # nor with the inputs
TRIED_SIZES = 20, 2000

Kinds = tuple[type[kinds.Layer], ...]


class EndLayer(NamedTuple):
    """A layer that takes one of the net's inputs, or whose outputs must match a head's targets."""

    path: str
    role: Role


def end_layers(model: Model, tries_own_layers: bool) -> Iterator[EndLayer]:
    """Those that meet the data in its own units. One layer may be at both ends."""
    yield from input_ends(model.wiring)
    yield from target_ends(model, tries_own_layers)


def input_ends(wiring: Wiring) -> Iterator[EndLayer]:
    """The Dense layers and convolutions to which inputs come at their own size, and which no normalisation follows."""
    nodes, normalised = wiring.nodes, normalised_nodes(wiring)
    for number, node in enumerate(nodes):
        if isinstance(node.layer, Affine) and number not in normalised:
            sources = [nodes[k] for k in _origins(wiring, node.sources)]
            if not any(source.layer for source in sources):
                yield from (EndLayer(node.path, Role(X, source.path)) for source in sources)


def target_ends(model: Model, tries_own_layers: bool) -> Iterator[EndLayer]:
    """The layers whose weights set the size of the outputs, for each head that has no classes."""

    def is_linear(node: Node) -> bool:
        is_known = isinstance(node.layer, Affine | kinds.Take)
        return is_known or (tries_own_layers and own_gain(model.wiring, node) > 0)

    for name, head in model.heads.items():
        if not head.class_count:
            paths = last_layers(model.wiring, head.node, is_linear)
            yield from (EndLayer(path, Role(Y, name)) for path in paths)


def normalised_nodes(wiring: Wiring) -> set[int]:
    """Those that feed a normalisation, which makes up for the size of their values."""
    return {k for node in wiring.nodes if isinstance(node.layer, NORMS) for k in members(node.sources)}


def _is_affine(node: Node) -> bool:
    return isinstance(node.layer, Affine)


def last_layers(wiring: Wiring, end: int, is_linear: Callable[[Node], bool] = _is_affine) -> list[str]:
    """The linear layers whose weights set the size of this node's values, and which do not feed one another."""
    found = [k for k in _origins(wiring, end, is_linear) if is_linear(wiring.nodes[k])]
    earlier = wiring.ancestors(wiring.nodes[k].sources for k in found)
    return [wiring.nodes[k].path for k in found if k not in earlier]


def fed_by(wiring: Wiring, feeders: Kinds) -> set[str]:
    """The Dense layers and convolutions whose inputs have the size that layers of these kinds give them."""
    return {
        node.path
        for node in wiring.nodes
        if isinstance(node.layer, Affine)
        and all(isinstance(wiring.nodes[k].layer, feeders) for k in _origins(wiring, node.sources))
    }


def _origins(wiring: Wiring, end: int, is_linear: Callable[[Node], bool] = _is_affine) -> list[int]:
    """The nodes whose large values come to this one at about the same size, or through weightless linear layers."""
    found, waiting = set(), {end}
    while waiting:
        waiting.remove(number := max(waiting))
        node = wiring.nodes[number]
        if node.layer and (_keeps_size(node.layer) or (not node.layer.params and is_linear(node))):
            waiting.update(members(node.sources))
        else:
            found.add(number)
    return sorted(found)


def _keeps_size(layer: kinds.Layer) -> bool:
    """An activation does if it passes large numbers on, as ReLU and its smooth relatives do."""
    if isinstance(layer, kinds.Activation):
        with suppress(Exception), np.errstate(all="ignore"):  # a user's may need more than x
            return bool(np.all(abs(layer.function(np.full((1, 1), 20.0)) - 20) <= 2))
    return isinstance(layer, SIZE_KEEPING)


def fed_size(model: Model, head: str, sizes: Mapping[Role, float], tries_own_layers: bool) -> float:
    """About how large the inputs of the head's layer are: as large as any input that reaches it unlevelled."""
    fed: list[float] = []
    for node in model.wiring.nodes:
        passed = [] if isinstance(node.layer, LEVELLING) else [fed[k] for k in members(node.sources)]
        gain = (tries_own_layers and own_gain(model.wiring, node)) or 1
        fed.append(max([1, *(gain * x for x in passed)]) if node.layer else sizes[Role(X, node.path)])
    return fed[model.heads[head].node]


def own_gain(wiring: Wiring, node: Node) -> float:
    """How many times larger a user's `function` makes its inputs; or 0 unless it is linear in their size.

    That is found by trying it. One that has a matrix must be linear in the size of its parameters instead.
    """
    if not node.layer or is_built_in(type(node.layer)) or not is_function(node.layer):
        return 0
    if (params := node.layer.params.values()) and all(p.value.ndim < 2 for p in params):
        return 0
    with suppress(Exception), np.errstate(all="ignore"):  # it may refuse such numbers
        low, high = (_output_size(node.layer, wiring.shape_of(node.sources), x) / x for x in TRIED_SIZES)
        if isclose(low, high, rel_tol=0.1):
            return max(high, 1) if params else high
    return 0


def _output_size(layer: kinds.Layer, shape: Shape, size: float) -> float:
    """The root mean square of its outputs, if its parameters are scaled by `size`, or its inputs if it has none."""
    rng, plan = np.random.default_rng(0), Plan(backend_for("numpy"), np.float64)
    layer, result = with_random_arrays(layer, shape, rng), np.zeros(())
    for parameter in layer.params.values():
        parameter.value[...] *= size
    shapes: Any = shape if isinstance(shape, Several) else [shape]
    inputs = [plan.constant(rng.uniform(0.5, 1.5, (2, *x)) * (1 if layer.params else size)) for x in shapes]
    y, _ = trace_layer(layer, tuple(inputs) if shapes is shape else inputs[0], Pass(plan))
    plan.assign((plan.array(result), np.sqrt((y * y).mean())))
    plan.backend.program(plan.compile())(1)
    return result.item()
