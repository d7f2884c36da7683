"""Random changes to images, made inside the training step."""

from typing import Any

import numpy as np

from solvers.checks import Fraction

from .axes import Channels
from .layer import Plain, Shape
from .windows import Margins, Sizes, per_axis


class RandomFlip(Plain):
    """In training, mirrors each sample from left to right with probability `rate`."""

    rate: Fraction = 0.5

    _adjustable = ("rate",)

    def function(self, x: Any, training: bool, rng: Any) -> Any:
        if not training:
            return x
        return np.where(rng.random((len(x), *[1] * (x.ndim - 1))) < self.rate, x[..., ::-1], x)


class RandomCrop(Plain):
    """A window of this size from each sample, after `padding` zeros on every side.

    In training, each sample's window has its own random place. Inference takes the centre.
    """

    size: Sizes
    padding: Margins = 0

    def build(self, shape: Shape) -> Shape:
        sizes, margins = per_axis("size", self.size, shape), per_axis("padding", self.padding, shape)
        padded = [length + 2 * margin for length, margin in zip(shape[1:], margins, strict=True)]
        if any(size > length for size, length in zip(sizes, padded, strict=True)):
            raise ValueError(f"its size, {self.size}, is larger than the padded sample")
        return Channels((shape[0], *sizes))

    def function(self, x: Any, training: bool, rng: Any) -> Any:
        sizes, margins = self.build(x.shape[1:])[1:], per_axis("padding", self.padding, x.shape[1:])
        x = np.pad(x, [(0, 0), (0, 0), *((margin, margin) for margin in margins)])
        spares = np.subtract(x.shape[2:], sizes).tolist()
        if not training:
            centre = (slice(spare // 2, spare // 2 + size) for spare, size in zip(spares, sizes, strict=True))
            return x[(..., *centre)]
        starts = (rng.random((len(x), len(sizes))) * np.add(spares, 1)).astype(int)
        samples, *places = np.ix_(np.arange(len(x)), *map(np.arange, sizes))
        places = [starts[:, k].reshape(samples.shape) + place for k, place in enumerate(places)]
        return np.moveaxis(x[(samples, slice(None), *places)], -1, 1)
