from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from math import prod
from typing import Annotated, Any, ClassVar, TypeGuard

import numpy as np

from solvers.checks import Count, Fraction, MustBe, NonNegative, Positive, warn
from solvers.compiler import Array, Backend, Tensor
from solvers.compiler.backend import to_host
from solvers.compiler.operations import widened
from solvers.compiler.view import broadcasts_to

from .axes import AlongAxis, Axis, FeaturesLast
from .layer import Layer, Plain, Shape, Traced
from .parameters import Declaration
from .passes import Pass
from .windows import CHANNELS_LAST

UNCACHED = 2**18  # elements that a second-level cache cannot be counted on to hold
MANY_PLACES = 64  # in one channel of one sample, beside which its own mean and variance cost little

Eps = Annotated[Positive, MustBe("at most 1 (the number of channels is not an argument)", lambda x: x <= 1)]


class _Norm(Layer):
    eps: Eps = 1e-5
    _: KW_ONLY
    wd_mult: NonNegative = 0.0
    bias_wd_mult: NonNegative = 1.0

    _adjustable: ClassVar[tuple[str, ...]] = ("eps",)

    def _begin(self, args: Sequence[Any]) -> None:
        super()._begin(args)
        if args and self.eps == 1:
            warn(
                f"{type(self).__name__} takes no number of channels, so this one has an eps of 1; leave it out"
            )


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel, in one pass over all of x.

    It measures from the mean of a quarter of x. Whatever the data, that is within √3 standard deviations of
    the whole mean, so no offset can swamp the variance. A CPU first measures each large sample from an origin
    of its own, since it can do that while the sample is still in the cache.
    """
    by_sample = x.plan.backend.lanes > 1 and x.size >= UNCACHED and prod(x.shape[2:]) >= MANY_PLACES
    axes = (*([] if by_sample else [0]), *range(2, x.ndim))
    origin = widened((x[:, :, ::4] if x.ndim > 2 else x).mean(axes, keepdims=True)).stored()
    deviation = widened(x) - origin
    offset, square = deviation.mean(axes, keepdims=True), (deviation**2).mean(axes, keepdims=True)
    if by_sample:  # From an origin that is `shift` lower, the mean of d² becomes that of (d + shift)².
        common = origin.mean(0, keepdims=True).stored()
        origin, shift = common, origin - common
        offset, square = offset + shift, square + shift * (2 * offset + shift)
        offset, square = offset.mean(0, keepdims=True), square.mean(0, keepdims=True)
    return (origin + offset).astype(x.dtype).stored(), np.maximum(square - offset**2, 0).astype(x.dtype)


class BatchNorm(AlongAxis, _Norm):
    """y = weight·(x − mean)/√(variance + eps) + bias, for each channel or feature.

    Those lie along `axis`: 1, or by default -1 in a sequence.

    Training uses the batch's mean and biased variance, and moves the running mean and the running unbiased
    variance towards them by `momentum`; or, given a `window`, by 1/(min(batches so far, window) + 1), as
    dlib does. Inference, a frozen layer and a batch with one value per channel use the running ones.
    With `fixed_statistics` it always uses those and never moves them, while its weight and bias may train:
    dlib's `affine`.
    """

    momentum: Fraction = 0.1
    window: Count | None = None
    _: KW_ONLY
    axis: Axis = None
    fixed_statistics: bool = False

    _adjustable = ("eps", "momentum", "window", "fixed_statistics")

    @property
    def running_mean(self) -> Array:
        return self.buffers["running_mean"]

    @property
    def running_var(self) -> Array:
        return self.buffers["running_var"]

    def build(self, shape: Shape) -> Shape:
        if not shape:
            raise ValueError("it needs channels or features")
        channels = self._features_first(shape)[:1]
        self._declared["weight"] = Declaration(channels, 1.0, unit_axis=0)
        self.add_param("bias", channels, 0.0)
        self._declared["running_mean"] = Declaration(channels, 0.0, statistic=True)
        self._declared["running_var"] = Declaration(channels, 1.0, statistic=True)
        self._declared["num_batches_tracked"] = Declaration((), 0, statistic=True)
        return shape

    def _trace(self, x: Tensor, run: Pass) -> Traced:
        y, backward = self._trace_channels(self._to_first(x), run)
        return self._from_first(y), lambda dy: self._from_first(backward(self._to_first(dy)))

    def _trace_channels(self, x: Tensor, run: Pass) -> Traced:
        axes, channel = (0, *range(2, x.ndim)), (1, -1, *[1] * (x.ndim - 2))
        count = x.size // x.shape[1]
        from_batch = run.training and is_tracking(self) and count > 1
        if from_batch:
            mean, variance = _moments(x)
            self._track(run, running_mean=mean, running_var=variance * (count / (count - 1)))
        else:
            mean = run.plan.array(self.running_mean).reshape(channel)
            variance = run.plan.array(self.running_var).reshape(channel)
            if run.training and not self.frozen:
                self._track(run)
        weight, bias = (run.read(parameter).reshape(channel) for parameter in self.params.values())
        inverse_std = (1 / np.sqrt(variance + self.eps)).stored()
        scale = (weight * inverse_std).stored()

        def backward(dy: Tensor) -> Tensor:
            if from_batch and dy.is_costly:  # it is needed again once the sums are known
                dy = dy.stored(x)
            d_bias = dy.sum(axes, keepdims=True)
            d_weight = (dy * (x - mean)).sum(axes, keepdims=True) * inverse_std
            run.add_gradient(self.params["weight"], d_weight)
            run.add_gradient(self.params["bias"], d_bias)
            if from_batch:
                dy = dy - d_bias / count - (x - mean) * (d_weight * inverse_std / count)
            return dy * scale

        return (x - mean) * scale + bias, backward

    def _track(self, run: Pass, **batch: Any) -> None:
        tracked, seen = run.statistic(self._path, "num_batches_tracked")
        rate = 1 / (np.minimum(seen, self.window) + 1) if self.window else self.momentum
        for name in ("running_mean", "running_var"):
            staged, old = run.statistic(self._path, name)
            run.plan.assign((staged, (1 - rate) * old + rate * batch[name].reshape(-1) if batch else old))
        run.plan.assign((tracked, seen + int(bool(batch))))


def is_tracking(layer: Layer | None) -> TypeGuard[BatchNorm]:
    """Whether it is a batch norm whose statistics follow the batches that it trains on."""
    return isinstance(layer, BatchNorm) and not (layer.frozen or layer.fixed_statistics)


def measure_statistics(layer: BatchNorm, batches: Iterable[Array], backend: Backend) -> None:
    """Make its running statistics the mean and the unbiased variance of all these inputs to it."""
    origin, count, sums = backend.read(layer.running_mean).astype(float), 0, np.zeros(())
    for x in batches:
        deviations = np.moveaxis(to_host(x), layer._feature_axis, -1).reshape(-1, len(origin)) - origin
        count, sums = count + len(deviations), sums + np.stack([deviations, deviations**2]).sum(1)
    if count < 2 or not np.isfinite(sums).all():
        raise ValueError(f"layer {layer._path!r} needs two or more samples to measure, and no NaN among them")
    backend.write(layer.running_mean, origin + sums[0] / count)
    backend.write(layer.running_var, np.maximum(sums[1] - sums[0] ** 2 / count, 0) / (count - 1))


class RMSNorm(_Norm):
    """y = weight·x/√(mean(x²) + eps), over each sample's last axis."""

    def build(self, shape: Shape) -> Shape:
        self.add_param("weight", _last_axis(shape), 1.0)
        return shape

    def function(self, x: Any, weight: Any) -> Any:
        return _over_root_mean_square(x, self.eps) * weight


class LayerNorm(_Norm):
    """y = weight·(x − mean)/√(variance + eps) + bias, with the statistics of each sample's last axis."""

    def build(self, shape: Shape) -> Shape:
        self.add_param("weight", _last_axis(shape), 1.0)
        self.add_param("bias", shape[-1:], 0.0)
        return shape

    def function(self, x: Any, weight: Any, bias: Any) -> Any:
        return _over_root_mean_square(x - x.mean(-1, keepdims=True), self.eps) * weight + bias


def _last_axis(shape: Shape) -> Shape:
    if not shape:
        raise ValueError("it needs features")
    return shape[-1:]


def _over_root_mean_square(x: Any, eps: float) -> Any:
    return x * ((x * x).mean(-1, keepdims=True) + eps) ** -0.5


class Normalize(Plain):
    """y = (x − mean)/std, fixed. Each is a number, one for each channel or feature, or a whole sample."""

    mean: float | np.ndarray
    std: Positive | Annotated[np.ndarray, MustBe("above 0 (give a constant feature 1)", lambda x: x > 0)]

    # These are found when it is built, since a free length may later equal the number of features.
    _is_along_last = _has_features_last = False

    def build(self, shape: Shape) -> Shape:
        self._fitted(shape)
        if len(shape) == 2 and shape[1] > 1 and shape[1:] in (np.shape(self.mean), np.shape(self.std)):
            self._is_along_last |= shape[0] != shape[1]
            self._has_features_last |= isinstance(shape, FeaturesLast)
        return shape

    def _forget_shapes(self) -> None:
        self._is_along_last = self._has_features_last = False

    def _fitted(self, shape: Shape) -> list[np.ndarray]:
        """The mean and the std, shaped to broadcast over a sample."""
        fitted, is_last = [], self._is_along_last and len(shape) == 2 and shape[0] == shape[1]
        for name, values in (("mean", np.asarray(self.mean)), ("std", np.asarray(self.std))):
            if values.ndim == 1 and values.shape == shape[:1] and not is_last:
                values = values.reshape(-1, *[1] * (len(shape) - 1))
            is_row_of_image = values.ndim == 1 and values.size > 1 and len(shape) > 2
            if is_row_of_image or not broadcasts_to(values.shape, shape):
                hint = CHANNELS_LAST if values.shape == shape[-1:] else ""
                raise ValueError(f"its {name} has shape {values.shape}, not one value for each channel{hint}")
            fitted.append(values)
        return fitted

    def function(self, x: Any) -> Any:
        if self._has_features_last and not self._is_along_last:
            warn(
                f"Normalize works along axis 1, but the features of samples of shape {x.shape[1:]} are last; "
                f"give its values the shape {(1, x.shape[2])}, or {(x.shape[1], 1)} if this is meant"
            )
        mean, std = self._fitted(x.shape[1:])
        return (x - mean) * np.asarray(1 / std)
