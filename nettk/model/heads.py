"""The layers that have a loss, and how much each loss counts."""

from collections import UserDict
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from solvers.checks import NonNegative, checked, nearest
from solvers.compiler import Array, Backend

from ..losses.loss import Loss
from .wiring import Wiring


class Head(NamedTuple):
    """A loss, and the output that it judges."""

    loss: Loss
    node: int  # whose output it judges
    class_count: int  # that the outputs tell apart: 0 unless it is a classifier

    @property
    def has_probabilities(self) -> bool:
        return type(self.loss).predict_proba is not Loss.predict_proba


def checked_losses(loss: Any) -> dict[str, Loss]:
    """Each loss by the path of its layer. A net's one loss on its output has the path ""."""
    if not isinstance(loss, Mapping):
        if isinstance(loss, str | FunctionType):
            raise TypeError(
                f"loss must be a Loss or None, not {loss!r:.80}; give one like nt.MeanSquaredError(), "
                "or subclass nt.Loss and define function(self, outputs, targets)"
            )
        return {} if checked("loss", Loss | None, loss) is None else {"": loss}
    if not loss or "" in loss:
        raise ValueError("loss must be a Loss, or {path: loss} with at least one layer's path")
    return {checked("a loss's path", str, k): checked(f"loss[{k!r}]", Loss, x) for k, x in loss.items()}


def heads_of(wiring: Wiring, losses: Mapping[str, Loss]) -> dict[str, Head]:
    """Each loss with its output. This raises unless each has one layer's output to judge, in a shape that it takes."""
    heads = {}
    for path, loss in losses.items():
        if path and path not in wiring.layers:
            raise ValueError(
                f"there is a loss on {path!r}, but no such layer; {nearest(path, wiring.layers)}"
            )
        if sum(place.path == path for place in wiring.places) > 1:
            raise ValueError(
                f"layer {path!r} is used twice, so it cannot have a loss; put the use that is meant in a named "
                "Sequential, and the loss on that"
            )
        node = wiring.node_at(path) if path else wiring.output
        try:
            counts = set()
            shapes = (each.nodes[node].shape for each in (wiring, wiring.twin or wiring))
            for shape in sorted(shapes, key=lambda x: x[:1] == x[-1:]):  # a square one cannot settle an axis
                if isinstance(size := loss.target_shape(shape), int) and loss.takes_targets():
                    raise ValueError(f"its target_shape must return a tuple, like ({size},)")
                counts.add(loss._class_count(shape))
            if len(counts) > 1:
                raise ValueError("its classes would lie along the free axis; give it axis=-1")
        except ValueError as error:
            name, shape = type(loss).__name__ + (path and f" on {path!r}"), wiring.free_shape(node)
            raise ValueError(f"{name} cannot take outputs of shape {shape}: {error}") from None
        heads[path] = Head(loss, node, counts.pop())
    return heads


class Losses(dict[str, Loss]):
    """{path: loss}, which cannot be edited. A copy is a plain dict, which can."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _refuse(self, *args: Any, **options: Any) -> Any:
        raise TypeError("net.loss cannot be edited; assign a new dict, such as net.loss | {path: loss}")

    __setitem__ = __delitem__ = __ior__ = update = setdefault = pop = popitem = clear = _refuse


class LossWeights(UserDict[str, float]):
    """{path: the factor on that loss}. Kernels read them from memory, so setting one plans nothing again."""

    def __init__(self, paths: Mapping[str, Any]) -> None:
        self.data = dict.fromkeys(paths, 1.0)
        self._arrays: dict[Backend, Array] = {}

    def assign(self, weights: Any) -> None:
        """Take all these weights, or none. Those left out become 1."""
        weights = checked("loss_weights", Mapping | None, weights) or {}
        for path in weights.keys() - self.data.keys():
            advice = nearest(path, self.data) if self.data else "give the net loss={path: loss} first"
            raise ValueError(f"loss_weights names {path!r}, which has no loss; {advice}")
        self.data = {k: checked(f"loss_weights[{k!r}]", NonNegative, weights.get(k, 1)) for k in self.data}
        for backend, array in self._arrays.items():
            backend.write(array, np.array([*self.data.values()]))

    def on(self, backend: Backend, dtype: np.dtype) -> Array:
        if backend not in self._arrays:
            self._arrays[backend] = backend.upload(np.array([*self.data.values()], dtype))
        return self._arrays[backend]

    def __setitem__(self, path: str, weight: float) -> None:
        self.assign(self.data | {path: weight})

    def __delitem__(self, path: str) -> None:
        self[path] = 1.0

    def clear(self) -> None:
        self.assign(None)

    def __or__(self, other: Any) -> Any:
        return self.data | dict(other)

    def __ior__(self, other: Any) -> Any:
        self.assign(self | other)
        return self

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.data

    def __reduce__(self) -> Any:
        """Any copy is a plain dict, which no kernel reads."""
        return dict, (self.data,)

    def copy(self) -> Any:
        return dict(self)

    __copy__ = copy
