"""Normalisations whose statistics are those of one sample, or of a group of its channels."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from solvers.checks import Count, NonNegative, Positive, warn

from .layer import Layer, Plain, Shape
from .normalization import Eps


class GroupNorm(Layer):
    """y = weight·(x − mean)/√(variance + eps) + bias, with a weight and a bias for each channel.

    Wu and He, 2018. The channels form `groups` equal groups, and the statistics are those of one sample's
    group. One group gives dlib's `layer_norm`, and one for each channel gives instance normalisation.
    """

    groups: Count
    _: KW_ONLY
    eps: Eps = 1e-5
    wd_mult: NonNegative = 0.0
    bias_wd_mult: NonNegative = 1.0

    _adjustable = ("eps",)

    def build(self, shape: Shape) -> Shape:
        if not shape or shape[0] % self.groups:
            raise ValueError(f"its {self.groups} groups must divide the number of channels")
        self.add_param("weight", shape[:1], 1.0)
        self.add_param("bias", shape[:1], 0.0)
        return shape

    def function(self, x: Any, weight: Any, bias: Any) -> Any:
        places, channel = tuple(range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))

        def group_mean(a: Any) -> Any:
            """For each channel. Taking the channels' own means first keeps whole vectors of them together."""
            means = a.mean(places).reshape(len(x), self.groups, -1)
            return np.broadcast_to(means.mean(2, keepdims=True), means.shape).reshape(len(x), *channel)

        deviation = x - group_mean(x)
        gain = weight.reshape(channel) / np.sqrt(group_mean(deviation**2) + self.eps)
        return deviation * gain + bias.reshape(channel)


class L2Normalize(Plain):
    """y = x/√(Σx² + eps), where the sum is over the whole sample, as in dlib's `l2normalize`."""

    eps: Positive = 1e-5

    _adjustable = ("eps",)

    def build(self, shape: Shape) -> Shape:
        if self.eps in (1, 2):
            warn(f"L2Normalize takes no axis or order, so this one has an eps of {self.eps:g}; leave it out")
        return super().build(shape)

    def function(self, x: Any) -> Any:
        return x / np.sqrt((x * x).sum(tuple(range(1, x.ndim)), keepdims=True) + self.eps)
