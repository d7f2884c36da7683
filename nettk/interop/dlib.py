"""A net that dlib wrote with `net_to_xml`, as one of ours."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from solvers.checks import Count, Positive, checked
from solvers.compiler import backend_for

from .. import layers, losses
from ..layers import Layer
from ..layers.layer import Shape
from ..net import Net, model_of
from ..storage import AnyPath
from ..storage.errors import FileFormatError, quoted
from .dlib_xml import Record, records

MOST_PADDING_WEIGHTS = 2**24  # in a net: the only arrays that are not in the file
MOST_BRANCHES = 256  # of one concat

_MULTIPLIERS = {
    "lr_mult": "learning_rate_mult",
    "wd_mult": "weight_decay_mult",
    "bias_lr_mult": "bias_learning_rate_mult",
    "bias_wd_mult": "bias_weight_decay_mult",
}
_ACTIVATIONS = {
    "relu": layers.ReLU,
    "sig": layers.Sigmoid,
    "htan": layers.Tanh,
    "gelu": layers.GELU,
    "silu": layers.SiLU,
}
_LOSSES: dict[str, Callable[[], losses.Loss]] = {
    "loss_multiclass_log": losses.SoftmaxCrossEntropy,
    "loss_multiclass_log_weighted": losses.SoftmaxCrossEntropy,
    "loss_multiclass_log_per_pixel": partial(losses.SoftmaxCrossEntropy, ignore_label=65535),
    "loss_binary_log": losses.BinaryCrossEntropy,
    "loss_binary_hinge": losses.Hinge,
    "loss_mean_squared": losses.MeanSquaredError,
    "loss_mean_squared_multioutput": losses.MeanSquaredError,
    "loss_mean_squared_per_pixel": losses.MeanSquaredError,
    "loss_mean_squared_per_channel_and_pixel": losses.MeanSquaredError,
}
_BATCH_NORM = (
    "the XML lacks its running statistics. In dlib, declare the same net with `affine` in place of bn_con "
    "and bn_fc, assign the trained net to that one, and give it to net_to_xml"
)
_REFUSED = {
    "bn_con": _BATCH_NORM,
    "bn_fc": _BATCH_NORM,
    "upsample": "dlib's is bilinear, but nettk's Upsample repeats values",
    "layer_norm": "dlib's spans a whole sample, but nettk's LayerNorm spans the last axis",
}


def import_dlib(path: AnyPath, input_shape: int | Sequence[int], *, device: str = "auto") -> Net:
    """The net in a file from dlib's `net_to_xml`, which does not record the shape of a sample.

    A layer is named after dlib's, with its index: `layer<5>(net)` in dlib might be `net["con5"]`.
    """
    shape = checked("input_shape", Count | tuple[Count, ...], input_shape)
    shape = (shape,) if isinstance(shape, int) else shape
    if not 1 <= len(shape) <= 3:
        raise ValueError(
            f"input_shape must be (channels, rows, columns) or a number of features, not {shape}"
        )
    backend_for(device)
    builder = _Builder(shape)
    try:
        for record in records(Path(path).read_bytes()):
            builder.read(record)
        net = Net(_between(builder.start, builder.top), shape, builder.loss, device=device)
    except ValueError as error:
        raise FileFormatError(f"{path} cannot be imported: {error}") from None
    for (where, name), array in model_of(net).arrays().items():
        if name in (given := builder.arrays[net[where]]):
            model_of(net).backend.write(array, given[name])
    if builder.record.kind.startswith("loss_") and not net.loss:
        warnings.warn(f"nettk has no {quoted(builder.record.kind)}; to train, set net.loss", stacklevel=2)
    return net


@dataclass(eq=False, repr=False)
class _Node:
    """An output: that of `layer`, given the output of `source`."""

    shape: Shape
    layer: Layer | None = None
    source: _Node | None = None
    depth: int = 0
    is_used: bool = False


def _between(start: _Node, end: _Node) -> list[Layer]:
    chain = []
    while end is not start and end.source and end.layer:
        if end.is_used:
            raise ValueError(f"{end.layer.name} feeds branches that cross, but nettk's branches must nest")
        end.is_used = True
        chain.append(end.layer)
        end = end.source
    return chain[::-1]


def _fork(first: _Node, second: _Node) -> _Node:
    """The last output that both come from."""
    while first is not second:
        deeper, second = (first, second) if first.depth >= second.depth else (second, first)
        first = deeper.source or deeper
    return first


class _Builder:
    """dlib's net is a list with tags and skips. We follow it, and nest branches where they join.

    Every sample is an image to dlib. Here a vector of n features stands for one of shape (n, 1, 1).
    """

    record: Record

    def __init__(self, shape: Shape) -> None:
        self.start = self.top = _Node(shape)
        self.arrays: dict[Layer, dict[str, np.ndarray]] = {}
        self.loss: losses.Loss | None = None
        self._tags: dict[int, _Node] = {}
        self._helpers = self._padding_weights = 0

    def read(self, record: Record) -> None:
        self.record, self._helpers, kind = record, 0, record.kind
        try:
            if kind.startswith("loss_") and record.index == 0:
                return self._end()
            if kind not in _ACTIVATIONS and not hasattr(self, f"_read_{kind}"):
                raise ValueError(_REFUSED.get(kind, "nettk has no such layer"))
            if record.flag("disabled", False):  # dlib's fuse_layers has moved its work into a convolution
                pass
            elif kind in _ACTIVATIONS:
                self._add(_ACTIVATIONS[kind]())
            else:
                getattr(self, f"_read_{kind}")(record)
            record.check_used_up()
        except ValueError as error:
            raise ValueError(f"layer {record.index}, {quoted(kind)}: {error}") from None

    def _end(self) -> None:
        if self.record.kind in _LOSSES:
            self.loss = _LOSSES[self.record.kind]()
        if "pixel" not in self.record.kind and self.top.shape[1:] == (1, 1):
            self._as_vector()

    # Adding layers

    def _add(self, layer: Layer, shape: Shape = (), **arrays: np.ndarray) -> None:
        layer.name = layer.name or f"{self.record.kind}{self.record.index}"
        self.arrays[layer] = arrays
        self.top = _Node(shape or tuple(layer.build(self.top.shape)), layer, self.top, self.top.depth + 1)

    def _add_helper(self, layer: Layer, **arrays: np.ndarray) -> None:
        """A layer that dlib has no need of, named like "fc1_flatten1"."""
        self._helpers += 1
        layer.name = f"{self.record.kind}{self.record.index}_{type(layer).__name__.lower()}{self._helpers}"
        self._add(layer, (), **arrays)

    def _as_vector(self) -> int:
        if len(self.top.shape) > 1:
            self._add_helper(layers.Flatten())
        return self.top.shape[0]

    def _as_image(self) -> Shape:
        if len(self.top.shape) == 1:
            self._add_helper(layers.Reshape((-1, 1, 1)))
        return self.top.shape

    # Inputs

    def _read_input(self, record: Record) -> None:
        if len(self.top.shape) == 2:
            self._add(layers.Reshape((1, *self.top.shape)))

    def _read_input_rgb_image(self, record: Record) -> None:
        if len(self.top.shape) != 3 or self.top.shape[0] != 3:
            raise ValueError(f"it needs an input_shape of (3, rows, columns), not {self.top.shape}")
        self._add(layers.Normalize(np.array([record.number(colour) for colour in "rgb"]), 256))

    def _read_input_rgb_image_sized(self, record: Record) -> None:
        if self.top.shape != (shape := (3, record.number("nr", int), record.number("nc", int))):
            raise ValueError(f"it needs an input_shape of {shape}, not {self.top.shape}")
        self._read_input_rgb_image(record)

    # Layers with parameters

    def _read_fc(self, record: Record) -> None:
        outputs, has_bias = record.number("num_outputs", int), record.kind == "fc"
        layer = layers.Dense(outputs, has_bias and record.flag("use_bias", True), **_multipliers(record))
        weight = record.take(self._as_vector(), outputs).T
        self._add(layer, weight=weight, **_bias(record, outputs * layer.bias))

    _read_fc_no_bias = _read_fc

    def _read_con(self, record: Record) -> None:
        channels, filters = self._as_image()[0], record.number("num_filters", int)
        size, stride, padding = self._window(record)
        cls = layers.Conv if record.kind == "con" else layers.ConvTranspose
        layer = cls(
            filters, size, stride, padding, bias=record.flag("use_bias", True), **_multipliers(record)
        )
        weight = record.take(*((filters, channels) if cls is layers.Conv else (channels, filters)), *size)
        self._add(layer, (), weight=weight, **_bias(record, filters * layer.bias))
        if record.flag("use_relu", False):
            self._add_helper(layers.ReLU())

    _read_cont = _read_con

    def _window(self, record: Record) -> tuple[Shape, Shape, Shape]:
        """Its size, in which 0 means the whole input, its stride and its padding."""
        _, rows, columns = self._as_image()
        size = record.number("nr", int) or rows, record.number("nc", int) or columns
        return size, record.pair("stride_{}"), record.pair("padding_{}")

    def _read_affine_con(self, record: Record) -> None:
        """A frozen batch norm whose statistics change nothing."""
        layer, count = layers.BatchNorm(), self.top.shape[0]
        layer._freeze(True)
        weight, bias = record.take(2, count)
        self._add(layer, weight=weight, bias=bias, running_var=np.full(count, 1 - layer.eps))

    def _read_affine_fc(self, record: Record) -> None:
        shape = self.top.shape
        self._as_vector()
        self._read_affine_con(record)
        if len(shape) > 1:
            self._add_helper(layers.Reshape(shape))

    def _read_prelu(self, record: Record) -> None:
        record.number("initial_param_value")
        self._add(layers.PReLU(), weight=record.take(1))

    # Layers without

    def _read_max_pool(self, record: Record) -> None:
        self._add(layers.MaxPool(*self._window(record)))

    def _read_avg_pool(self, record: Record) -> None:
        size, stride, padding = self._window(record)
        if any(padding):
            raise ValueError("dlib leaves padding out of the mean, but nettk's AvgPool counts it")
        self._add(layers.AvgPool(size, stride))

    def _read_leaky_relu(self, record: Record) -> None:
        self._add(layers.LeakyReLU(record.number("alpha")))

    def _read_elu(self, record: Record) -> None:
        if (alpha := record.number("alpha")) != 1:
            raise ValueError(f"its alpha is {alpha}, but that of nettk's ELU is 1")
        self._add(layers.ELU())

    def _read_softmax(self, record: Record) -> None:
        """Over the channels, or in dlib's plane-wise mode along each row."""
        if (mode := record.text("mode", "channel_wise")) == "channel_wise":
            return self._add(layers.Softmax())
        if mode != "plane_wise":
            raise ValueError(f"nettk does not know its mode {quoted(mode)}")
        shape = self._as_image()
        self._add_helper(layers.Reshape((-1, shape[-1])))
        self._add(layers.Softmax())
        self._add_helper(layers.Reshape(shape))

    def _read_multiply(self, record: Record) -> None:
        self._add(layers.Normalize(0, 1 / checked("its val", Positive, record.number("val"))))

    def _read_dropout(self, record: Record) -> None:
        """dlib does not scale up what it keeps, so our scaling is undone."""
        self._add(dropout := layers.Dropout(record.number("drop_rate")))
        self._add_helper(layers.Normalize(0, 1 / (1 - dropout.rate)))

    # Branches

    def _read_tag(self, record: Record) -> None:
        self._tags[record.number("id", int)] = self.top

    def _read_skip(self, record: Record) -> None:
        self.top = self._tagged(record.number("id", int))

    def _tagged(self, tag: int) -> _Node:
        if tag not in self._tags:
            raise ValueError(f"no layer before it has the tag {tag}")
        return self._tags[tag]

    def _read_add_prev(self, record: Record) -> None:
        ends = self._alike([self.top, self._tagged(record.number("tag", int))])
        shape = tuple(map(max, *(end.shape for end in ends)))
        main, shortcut = self._branches([self._padded(end, shape) for end in ends])
        self._add(layers.Residual(main, shortcut or None), shape)

    def _read_concat(self, record: Record) -> None:
        if len(tags := record.text("tags").split(",")) > MOST_BRANCHES:
            raise ValueError(f"it joins more than the limit of {MOST_BRANCHES} branches")
        ends = self._alike([self._tagged(int(tag)) for tag in tags])
        layer = layers.Concat(self._branches(ends))
        self._add(layer, layer._joined_shape([end.shape for end in ends]))

    def _alike(self, ends: list[_Node]) -> list[_Node]:
        """All as images, if any is one."""
        if len({len(end.shape) for end in ends}) > 1:
            for place, self.top in enumerate(ends):
                self._as_image()
                ends[place] = self.top
        return ends

    def _branches(self, ends: list[_Node]) -> list[list[Layer]]:
        """The layers on the way to each end from their fork, which becomes the top."""
        self.top = reduce(_fork, ends)
        return [_between(self.top, end) for end in ends]

    def _padded(self, end: _Node, shape: Shape) -> _Node:
        """dlib adds unequal shapes as if the smaller ended in zeros. A fixed identity does the same."""
        if end.shape == shape:
            return end
        taps = [wanted - size + 1 for wanted, size in zip(shape[1:], end.shape[1:], strict=True)]
        self._padding_weights += end.shape[0] * shape[0] * prod(taps)
        if self._padding_weights > MOST_PADDING_WEIGHTS:
            raise ValueError(f"the shapes that it adds, {end.shape} and {shape}, are too far apart")
        weight = np.zeros((end.shape[0], shape[0], *taps), np.float32)
        weight.reshape(*weight.shape[:2], -1)[..., 0] = np.eye(end.shape[0], shape[0], dtype=np.float32)
        layer = (
            layers.ConvTranspose(shape[0], tuple(taps), bias=False) if taps else layers.Dense(shape[0], False)
        )
        self.top = end
        layer._freeze(True)
        self._add_helper(layer, weight=weight if taps else weight.T)
        return self.top


def _multipliers(record: Record) -> dict[str, Any]:
    names = list(_MULTIPLIERS)[: 2 if record.kind == "fc_no_bias" else 4]
    return {name: record.number(_MULTIPLIERS[name]) for name in names}


def _bias(record: Record, count: int) -> dict[str, Any]:
    return {"bias": record.take(count)} if count else {}
