from math import prod
from typing import Annotated, Any

from solvers.checks import MustBe, Whole

from .layer import Plain, Shape

Extent = Annotated[int, MustBe("1 or more, or -1", lambda size: size >= 1 or size == -1)]


class _Reshaping(Plain):
    def function(self, x: Any) -> Any:
        return x.reshape(len(x), *self.build(x.shape[1:]))


class Flatten(_Reshaping):
    """Each sample as one vector, in row-major order."""

    def build(self, shape: Shape) -> Shape:
        return (prod(shape),)


class Reshape(_Reshaping):
    """Each sample in a new shape. One size may be -1, for whatever is left."""

    shape: Extent | tuple[Extent, ...]

    def build(self, shape: Shape) -> Shape:
        sizes = (self.shape,) if isinstance(self.shape, int) else self.shape
        if len(sizes) > 32:  # before any product, which takes long for a long list
            raise ValueError(f"its shape has {len(sizes)} axes")
        result = tuple(prod(shape) // abs(prod(sizes)) if size == -1 else size for size in sizes)
        if prod(result) != prod(shape) or sizes.count(-1) > 1:
            raise ValueError(f"{prod(shape)} numbers cannot take the shape {sizes}")
        return result


class Transpose(Plain):
    """Reorders each sample's axes. By default it swaps two, as between an Embedding and a Conv or a pool."""

    axes: tuple[Whole, ...] = (1, 0)

    def build(self, shape: Shape) -> Shape:
        if sorted(self.axes) != list(range(len(shape))):
            raise ValueError(f"its axes must be 0 to {len(shape) - 1} in some order, not {self.axes}")
        return tuple(shape[axis] for axis in self.axes)

    def function(self, x: Any) -> Any:
        return x.transpose(0, *(axis + 1 for axis in self.axes))
