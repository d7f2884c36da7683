"""Which of a sample's axes holds its channels, features or classes. The class of its shape tells.

A layer may also be given a tuple of samples, whose shape is a `Several`.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from solvers.checks import MustBe, warn
from solvers.compiler.view import Shape

Axis = Annotated[int, MustBe("1 or -1", lambda axis: abs(axis) == 1)] | None


class Channels(tuple[int, ...]):
    """The shape of a sample that is known to have channels first, such as a convolution's output."""


class FeaturesLast(tuple[int, ...]):
    """The shape of a sample from an Embedding or a Dense, whose features are plainly last."""


class SequenceShape(FeaturesLast):
    """(length, features), from a layer that is made for sequences. Only this changes what `axis=None` means."""


class Several(tuple[Any, ...]):
    """The shapes of the samples in a tuple, such as `From(a, b)` gives."""


def members(x: Any) -> tuple[Any, ...]:
    """A layer is given one thing, or a tuple of them. Here it is a tuple in either case."""
    return x if isinstance(x, tuple) else (x,)


def shaped_like(x: Any, items: Sequence[Any]) -> Any:
    """The inverse of `members`."""
    return tuple(items[: len(x)]) if isinstance(x, tuple) else items[0]


def each(change: Callable[[Any], Any], x: Any) -> Any:
    return shaped_like(x, list(map(change, members(x))))


def sample_shape(x: Any) -> Shape:
    return Several(part.shape[1:] for part in x) if isinstance(x, tuple) else x.shape[1:]


def has_channels(shape: Shape) -> bool:
    return len(shape) > 2 or isinstance(shape, Channels)


def marked_like(model: Shape, sizes: Any) -> Shape:
    """These sizes, as a shape of the model's class."""
    return type(model)(sizes) if isinstance(model, Channels | FeaturesLast) else tuple(sizes)


def features_last(shape: Shape, output: Shape) -> Shape:
    """The output's shape, for a layer that takes such an input and puts features last."""
    if len(output) < 2:
        return output
    return SequenceShape(output) if isinstance(shape, SequenceShape) else FeaturesLast(output)


class AlongAxis:
    """A mixin for a layer or loss whose `axis`, if left out, follows from the layers before it."""

    _default_axis = 0  # until it has met a sample of several axes

    def _axis_for(self, shape: Shape) -> int:
        """Settle the axis, on meeting samples of this shape."""
        if getattr(self, "axis", None) in (1, -1) or len(shape) < 2:
            return self._feature_axis
        name, found = type(self).__name__, -1 if isinstance(shape, SequenceShape) else 1
        if self._default_axis == -found:
            raise ValueError(
                f"this {name} has been used with axis={-found}, but would take axis={found} here; make another"
            )
        if type(shape) is FeaturesLast and not self._default_axis and hasattr(self, "axis"):
            warn(
                f"{name} works along axis 1, but the features of samples of shape {shape} are last; "
                "give it axis=-1, or axis=1 if this is meant"
            )
        self._default_axis = found
        return found

    def _forget_shapes(self) -> None:
        self._default_axis = 0

    @property
    def _feature_axis(self) -> int:
        """Of a batch: 1 or -1."""
        axis: Any = getattr(self, "axis", None)
        return axis if axis in (1, -1) else self._default_axis or 1

    def _features_first(self, shape: Shape) -> Shape:
        """A sample's shape with its features moved to the front."""
        return (*shape[-1:], *shape[:-1]) if self._axis_for(shape) == -1 else tuple(shape)

    def _to_first(self, x: Any) -> Any:
        """A batch with its features on axis 1."""
        return x if self._feature_axis == 1 else x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))

    def _from_first(self, x: Any) -> Any:
        return x if self._feature_axis == 1 else x.transpose(0, *range(2, x.ndim), 1)
