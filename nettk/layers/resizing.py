"""Layers that enlarge or resize images, and the arithmetic that containers share with them."""

from typing import Any

import numpy as np

from .axes import Channels
from .layer import Plain, Shape
from .windows import Sizes, per_axis


def resized(x: Any, sizes: Shape, align_corners: bool = True) -> Any:
    """A batch with these sizes after its channels, by linear interpolation along each axis in turn."""
    for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
        if old != new:
            centres = (np.arange(new) + 0.5) * old / new - 0.5
            sources = np.linspace(0, old - 1, new) if align_corners else centres
            weights = np.maximum(1 - abs(np.arange(old)[:, None] - sources.clip(0, old - 1)), 0)
            x = np.moveaxis(np.moveaxis(x, axis, -1) @ weights, -1, axis)
    return x


def padded(x: Any, shape: Shape) -> Any:
    """A batch of samples of this shape, with zeros added at the far end of each axis."""
    if x.shape[1:] == shape:
        return x
    return np.pad(x, [(0, 0), *((0, new - old) for old, new in zip(x.shape[1:], shape, strict=True))])


class Resize(Plain):
    """Each channel at this size, by bilinear interpolation with the corners aligned: dlib's `resize_to`."""

    size: Sizes

    def build(self, shape: Shape) -> Shape:
        return Channels((shape[0], *per_axis("size", self.size, shape)))

    def function(self, x: Any) -> Any:
        return resized(x, self.build(x.shape[1:])[1:])
