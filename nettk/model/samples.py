"""Checks a user's data against a model, before anything is changed."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from solvers.checks import reworded, warn
from solvers.compiler import Array

from ..data import arrays, columns, loaders, sparse
from ..data.arrays import Names
from ..data.columns import LENGTHS, OUTPUT_GRAD, WEIGHTS, Column, Role, Shape, X, Y
from ..data.ragged import RaggedColumn, end_to_end, is_ragged, with_length
from ..layers import Normalize
from ..layers.axes import FeaturesLast, marked_like
from ..layers.traceable import warn_of_other_order
from ..losses.loss import Classes
from ..losses.weighting import weight_shape
from .model import Model, by_name


class Samples(NamedTuple):
    """Checked data, and what a model that trains on it learns of its labels and columns."""

    columns: list[Column]  # the inputs and any lengths, and then each head's targets and weights
    classes: dict[str, Classes]
    column_names: dict[Role, Names]

    def give_names_to(self, model: Model) -> list[Column]:
        """Have the model remember these classes and names. Returns the columns."""
        model.classes, model.column_names = self.classes, self.column_names
        return self.columns


def takes_targets(model: Model) -> bool:
    return any(head.loss.takes_targets() for head in model.require_loss().values())


def is_data(model: Model, x: Any, y: Any) -> bool:
    """Whether x is samples, and not an iterable of batches."""
    if y is not None or takes_targets(model):
        return y is not None
    if isinstance(x, list | tuple) and x and None in (shape := model.inputs.get("", ())):
        with suppress(TypeError, ValueError):  # a batch need not be a regular array
            return columns.fits(arrays.numbers(x[0], X).shape, shape)
    return isinstance(x, Mapping) or hasattr(x, "shape")


def inputs(model: Model, x: Any) -> list[Column]:
    return _Reader(model, x, None).columns


def labelled(
    model: Model, x: Any, y: Any = None, sample_weight: Any = None, after: Samples | None = None
) -> Samples:
    """Inputs with their targets, for the model as it is, or as it will be `after` training on other samples."""
    model.require_loss()
    return _Reader(model, x, after).with_targets(y, sample_weight)


def unaugmented(model: Model, x: Any, y: Any = None, sample_weight: Any = None) -> Samples:
    """Like `labelled`, for samples that `augment` may bring to the net's size, with any map of targets."""
    model.require_loss()
    return _Reader(model, x, None, is_any_size=True).with_targets(y, sample_weight)


def batch_columns(model: Model, read: Callable[..., Samples], batch: Any, number: int) -> list[Column]:
    """One of a loader's batches, checked by read(x, y, sample_weight). The model learns its classes and names."""
    return loaders.read(read, takes_targets(model), batch, number).give_names_to(model)


def with_output_grad(model: Model, x: Any, output_grad: Any) -> Samples:
    return _Reader(model, x, None).with_output_grad(output_grad)


def unpadded(model: Model, batch: Array, node: int, data: Sequence[Column]) -> Any:
    """A node's values for this data, as users get them: a list, if they are sequences of unequal lengths."""
    lengths = {column.role.name: column.source for column in data if column.role.kind == LENGTHS}
    if not lengths or node not in model.padding.tracks:
        return batch
    before, own = (slice(None),) * model.padding.axes[node], lengths[str(model.padding.tracks[node])].tolist()
    return [sample[(*before, slice(length))].copy() for sample, length in zip(batch, own, strict=True)]


class _Reader:
    """Turns x, and then what goes with it, into checked columns. It changes nothing in the model."""

    def __init__(self, model: Model, x: Any, after: Samples | None, is_any_size: bool = False) -> None:
        self.model, self.columns = model, list[Column]()
        self.classes, self.column_names = dict((after or model).classes), dict((after or model).column_names)
        self._tracks: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # lengths and rooms, if any are unequal
        self._ragged: dict[int, np.ndarray] = {}  # the lengths of each input that is such a list
        self._is_resized = False
        self._given: dict[Role, Any] = {}  # as the user holds them
        for number, (name, values) in enumerate(by_name(X, x, model.inputs).items()):
            with _about(role := Role(X, name)):
                self._add(role, self._input(number, name, values, is_any_size))
            self._given[role] = values
        if self._ragged:
            self._pad()
        elif len(self.columns) > 1:
            columns.same_lengths(self.columns, may_be_empty=True)
        self._wiring = model.wiring if self._is_resized else model.sized(x.shape for x in self.columns)

    def _add(self, role: Role, column: Column) -> None:
        column.role = role
        self.columns.append(column)

    def _note_columns(self, role: Role, values: Any) -> Names:
        """The names of a frame's columns, which should be those that it had in training."""
        if names := arrays.column_names(values):
            arrays.check_columns(names, self.column_names.get(role), role.kind)
            self.column_names[role] = names
        return names

    def _input(self, number: int, name: str, x: Any, is_any_size: bool) -> Column:
        model, shape = self.model, self.model.inputs[name]
        if sparse.is_sparse(x):
            model.wiring.require_sparse_readers(number, model.ends.values())
            return sparse.samples(x, shape, model.dtype)
        if names := self._note_columns(Role(X, name), x):
            readers = (node.layer for node in model.wiring.nodes if node.sources == number)
            for layer in (layer for layer in readers if isinstance(layer, Normalize)):
                warn_of_other_order(layer, names, "the columns of x")
        limits, free = model.wiring.index_limits[number], [k for k, size in enumerate(shape) if size is None]
        limits = limits.min(tuple(free), keepdims=True) if limits.ndim and free else limits
        if free and is_ragged(x):
            if len(free) > 1:
                raise ValueError(
                    "x has samples of unequal sizes, which can share a batch only if one axis is None; "
                    "give it batches that each have one size"
                )
            first = tuple(arrays.as_array(next(iter(x)), "row 0 of x").shape)
            if all(first) and not columns.fits(first, shape):
                raise ValueError(f"x has sequences of shape {first}, but the net takes {shape}; reshape each")
            positions, self._ragged[number] = end_to_end(x, free[0], X)
            if positions.dtype.kind not in "biuf" and np.isinf(limits).all():
                with suppress(ValueError, TypeError):  # a program may rely on digits or durations being cast
                    kind, positions = positions.dtype, positions.astype(float)
                    warn(f"x's sequences hold {kind}, which is cast to floats; make numbers of them first")
            positions = arrays.numbers(positions, X)
            with _by_position(self._ragged[number]):
                return columns.samples(positions, with_length(shape, free[0], 1), model.dtype, limits)
        array = arrays.numbers(x, X)
        if is_any_size and prod(given := array.shape[1:]) != 1 and not columns.fits(given, shape):
            shape, self._is_resized = given, True
        return columns.samples(array, shape, model.dtype, limits)

    def _pad(self) -> None:
        """Ragged inputs were checked with each position as a row. Group those into sequences, and add their lengths."""
        padding, given = self.model.padding, list(self.columns)
        shapes = [column.shape for column in given]
        lengths = {
            k: np.full(len(x), x.shape[padding.axes[k]]) for k, x in enumerate(given) if k in padding.axes
        }
        lengths |= self._ragged
        for number, own in self._ragged.items():
            shapes[number] = with_length(shapes[number], padding.axes[number], int(own.max()))
            self.columns[number] = Column(own, (), own.dtype, role=given[number].role)
        columns.same_lengths(self.columns)
        self._tracks = padding.measure(lengths, shapes)
        for number in self._ragged:
            self.columns[number] = RaggedColumn.of(given[number], padding.axes[number], *self._tracks[number])
            self.columns[number].role = given[number].role
        for track, (own, _) in sorted(self._tracks.items()):
            self._add(Role(LENGTHS, str(track)), Column(own, (), np.dtype(np.int64)))

    def with_targets(self, y: Any, sample_weight: Any) -> Samples:
        heads = self.model.heads
        wanted = [path for path, head in heads.items() if head.loss.takes_targets()]
        if wanted and y is None:
            raise TypeError("this net's loss needs y")
        targets = by_name(Y, y, wanted) if wanted or arrays.is_named(y) else {}
        weights = dict.fromkeys(heads, sample_weight)
        if isinstance(sample_weight, Mapping):
            weights = by_name(WEIGHTS, sample_weight, heads, is_partial=True)
        for path, (_, node, _) in heads.items():
            if path in targets:
                self._add_for(Role(Y, path), node, targets[path], partial(self._targets, path))
            if weights.get(path) is not None:
                self._add_for(Role(WEIGHTS, path), node, weights[path], partial(self._weights, path))
        return self._samples()

    def with_output_grad(self, output_grad: Any) -> Samples:
        def read(values: Any, shape: Shape) -> Column:
            if (array := arrays.numbers(values, OUTPUT_GRAD)).shape[1:] != shape:
                raise ValueError(
                    f"output_grad has shape {array.shape}, but the outputs have {(len(array), *shape)}"
                )
            return Column(array, shape, self.model.dtype)

        for name, values in by_name(OUTPUT_GRAD, output_grad, ends := self.model.ends).items():
            self._add_for(Role(OUTPUT_GRAD, name), ends[name], values, read)
        return self._samples()

    def _samples(self) -> Samples:
        columns.same_lengths(self.columns)
        arrays.check_row_order(self._given)
        return Samples(self.columns, self.classes, self.column_names)

    def _targets(self, path: str, y: Any, output: Shape) -> Column:
        loss = self.model.heads[path].loss
        given = arrays.as_array(y, Y).shape[1:] if self._is_resized else ()
        if 0 < (axes := len(output) - 1) <= len(given):  # a map of targets, which augment will resize too
            first, last = (output[0], *given[-axes:]), (*given[:axes], output[-1])
            output = marked_like(output, last if isinstance(output, FeaturesLast) else first)
        column, classes = loss._targets(y, output, self.model.dtype, self.classes.get(path))
        if classes:
            self.classes[path] = classes
        if names := self._note_columns(Role(Y, path), y):
            warn_of_other_order(loss, names, "the columns of y")
        return column

    def _weights(self, path: str, weights: Any, output: Shape) -> Column:
        array = arrays.numbers(weights, WEIGHTS)
        shape = weight_shape(self.model.heads[path].loss, array.shape[1:], output)
        return columns.sample_weights(array, shape, self.model.dtype)

    def _add_for(self, role: Role, node: int, values: Any, read: Callable[[Any, Shape], Column]) -> None:
        """Add what goes with a node's outputs. read(values, shape) checks it against outputs of that shape."""
        self._given[role] = values
        with _about(role):
            shape = self._wiring.nodes[node].shape
            if not (self._tracks and node in self.model.padding.tracks and np.ndim(next(iter(values), 0))):
                return self._add(role, read(values, shape))
            axis = self.model.padding.axes[node]
            lengths, rooms = self._tracks[self.model.padding.tracks[node]]
            place = axis and axis - len(shape)  # counted from the end, since labels lack the classes' axis
            positions, given = end_to_end(values, place, role.kind)
            if len(given) == len(lengths) and (rows := np.flatnonzero(given != lengths)).size:
                row = rows[0]
                raise ValueError(
                    f"{role.kind} has {given[row]} positions in row {row}, but the outputs there have {lengths[row]}"
                )
            with _by_position(given):
                column = read(positions, one := marked_like(shape, with_length(shape, axis, 1)))
            column.shape = column.shape or (1,) * len(one)
            rooms = np.resize(rooms, len(given))  # a wrong count of sequences is refused later
            return self._add(role, RaggedColumn.of(column, place % len(column.shape), given, rooms))


def _about(role: Role) -> AbstractContextManager[None]:
    return reworded(lambda text: f"{role}: {text}" if role.name else text)


def _by_position(lengths: np.ndarray) -> AbstractContextManager[None]:
    """For checks of sequences that lie end to end, with each position as a row."""

    def placed(text: str) -> str:
        if not (found := re.search(r" in row (\d+)", text)):
            return f"with the sequences end to end, and each position as a row: {text}"
        row = np.searchsorted(lengths.cumsum(), place := int(found[1]), "right")
        return text.replace(found[0], f" at position {place - lengths[:row].sum()} of sequence {row}", 1)

    return reworded(placed)
