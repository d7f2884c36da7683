"""Turns the records of a dlib net into nettk's layers, their arrays and a loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .. import losses
from ..layers import Layer
from ..storage.errors import quoted
from .dlib_graph import Graph, NotNested
from .dlib_layers import READERS
from .dlib_xml import Record

_LOSSES: dict[str, Callable[..., losses.Loss]] = {
    "loss_multiclass_log": losses.SoftmaxCrossEntropy,
    "loss_multiclass_log_weighted": losses.SoftmaxCrossEntropy,
    "loss_multiclass_log_per_pixel": partial(losses.SoftmaxCrossEntropy, ignore_label=65535),
    "loss_multiclass_log_per_pixel_weighted": losses.SoftmaxCrossEntropy,
    "loss_binary_log": losses.BinaryCrossEntropy,
    "loss_binary_log_per_pixel": losses.BinaryCrossEntropy,
    "loss_multibinary_log": lambda gamma=0: losses.FocalLoss(gamma) if gamma else losses.BinaryCrossEntropy(),
    "loss_binary_hinge": losses.Hinge,
    "loss_mean_squared": losses.MeanSquaredError,
    "loss_mean_squared_multioutput": losses.MeanSquaredError,
    "loss_mean_squared_per_pixel": losses.MeanSquaredError,
    "loss_mean_squared_per_channel_and_pixel": losses.MeanSquaredError,
    "loss_epsilon_insensitive": losses.EpsilonInsensitive,
    "loss_metric": losses.MetricLoss,
    "loss_barlow_twins": losses.BarlowTwins,
}
_LOSS_OPTIONS = {"distance_threshold": "threshold", "lambda": "off_diagonal"}  # where our names differ


class Built(NamedTuple):
    """The parts of a net, with the values that each layer's arrays are to have."""

    layers: list[Layer]
    arrays: dict[Layer, dict[str, np.ndarray]]
    loss: losses.Loss | None


def built(records: Sequence[Record], shape: Sequence[int | None], has_bytes: bool = False) -> Built:
    """With `has_bytes`, an input that does not say what its pixels are takes them from 0 to 255."""
    try:
        return _built(records, Graph(shape, has_bytes, nests=True))
    except NotNested:
        return _built(records, Graph(shape, has_bytes, nests=False))


def _built(records: Sequence[Record], graph: Graph) -> Built:
    loss = None
    for record in records:
        record = replace(record, attributes=dict(record.attributes))  # a copy, as it is used up
        graph.begin(f"{record.kind}{record.index}")
        try:
            if record.kind.startswith("loss_") and record.index == 0:
                loss = _read_loss(graph, record)
            else:
                _read_layer(graph, record)
        except (TypeError, ValueError) as error:
            raise ValueError(f"layer {record.index}, {quoted(record.kind)}: {error}") from None
    return Built(graph.finished(keeps_all=records[0].is_binary), graph.arrays, loss)


def _read_layer(graph: Graph, record: Record) -> None:
    if record.kind not in READERS:
        raise ValueError("nettk has no such layer")
    if not record.flag("disabled", False):  # else dlib's fuse_layers has moved its work into a convolution
        READERS[record.kind](graph, record)
    record.check_used_up()


def _read_loss(graph: Graph, record: Record) -> losses.Loss | None:
    if "pixel" not in record.kind and graph.top.shape[1:] == (1, 1):
        graph.as_vector()
    if record.kind not in _LOSSES:
        return None
    options = {_LOSS_OPTIONS.get(name, name): record.number(name) for name in list(record.attributes)}
    return _LOSSES[record.kind](**options)
