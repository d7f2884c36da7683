"""A net's layers, their arrays, its loss and its device. Each change to them is all or nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import numpy as np

from solvers.checks import Whole, checked, warn
from solvers.compiler import Array, Backend, backend_for
from solvers.options import Edits, attributes_of, is_alike, with_attributes

from ..interrupts import new_lock, uninterrupted
from ..layers import Layer, Sigmoid, Softmax
from ..layers.containers import swap_inside
from ..layers.initializers import initial_values
from ..layers.layer import Declaration, LayerParameter, Shape, arrays_of, inside, is_bias, move, path_of
from ..losses.loss import Classes, Loss
from .selectors import no_match
from .wiring import Wiring, shapes_of

# How `import_dlib` names them; nets that 0.1.0 imported have no other mark.
DLIB_STAND_IN = re.compile(r"affine_(con|fc)\d+|add_prev\d+_(convtranspose|dense)\d+")

Fill = Callable[[str, str, Declaration, Array], None]  # gives an array its values, by layer path and name


class Model:
    """It has no arrays until `allocate`, so that a file's shapes can be checked before memory is taken."""

    def __init__(self, layers: Any, input_shape: Any, loss: Any, seed: Any, device: str, dtype: Any) -> None:
        self.chain: tuple[Layer, ...] = checked("layers", Sequence[Layer], layers)  # the top-level layers
        shape = checked("input_shape", int | tuple[int, ...], input_shape)
        self.input_shape: Shape = (shape,) if isinstance(shape, int) else shape
        if dtype not in ("float32", "float64", np.float32, np.float64, float):
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')
        self.seed: int = checked("seed", Whole, seed)
        self.dtype = np.dtype(dtype)
        _refuse_owned(self.chain)
        self.wiring, self.backend = Wiring(self.chain, self.input_shape), backend_for(device)
        self.classes: Classes = None
        self.features: tuple[str, ...] | None = None  # the columns of the frame that it was trained on
        self.draws = 0  # passes in training mode without a trainer, which seeds their dropout
        self.awaits_backward = False  # whether the latest of those went only forward
        self.loads = 0  # of weights, or of a new layer
        self.checkpoints: set[str] = set()  # the real paths that its trainers save to
        self.is_ahead_of_script = False  # resumed at a later point than its script has come to
        self.in_use = new_lock()  # held while a plan of the net's own runs, or the structure changes
        self.updating = new_lock()  # held while a trainer moves the weights
        self._gradients_of: object = None
        self._moves = 0  # between devices; even back on the same one, its arrays are new
        self._edits, self._structure = -1, object()
        self.set_loss(loss)

    # What it is

    @property
    def layers(self) -> dict[str, Layer]:
        """Every layer by its path, with a container before what it holds."""
        return self.wiring.layers

    @property
    def parts(self) -> list[Layer | Loss]:
        """Its layers and its loss."""
        return [*self.layers.values(), *filter(None, [self.loss])]

    def layer(self, path: str) -> Layer:
        if path not in self.layers:
            raise no_match(self.layers, path)
        return self.layers[path]

    @property
    def output_shape(self) -> Shape:
        return self.wiring.output_shape  # whose class tells a loss where the features are

    @property
    def parameters(self) -> dict[str, LayerParameter]:
        """Every parameter, keyed like "body.conv1.weight"."""
        return {f"{path}.{name}": p for path, x in self.layers.items() for name, p in x.params.items()}

    def arrays(self) -> dict[tuple[str, str], Array]:
        """Every parameter's and statistic's array on the device, by path and name."""
        return {(path, name): a for path, x in self.layers.items() for name, a in arrays_of(x).items()}

    @property
    def structure(self) -> object:
        """All that plans have built in. A plan is stale when this is no longer what it was made for.

        A new multiplier or rate is no part of it, because plans read those from memory.
        """
        if self._edits != (edits := Edits.count):
            layers = [(x, bool(x.params) and x.frozen, x._traced_options()) for x in self.layers.values()]
            loss = self.loss and (self.loss, self.loss._traced_options())
            if (structure := (self.backend, self._moves, loss, layers)) != self._structure:
                self._structure = structure
            self._edits = edits
        return self._structure

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The context of an edit, during which no thread or signal handler can use or save the model."""
        with uninterrupted(), self.in_use, self.updating:
            yield

    def claim_gradients(self, owner: object) -> bool:
        """Say who writes each `.grad` from now on. False if another has written them since its last claim."""
        was_owner, self._gradients_of = self._gradients_of is owner, owner
        return was_owner

    # Its loss and its classes

    def set_loss(self, loss: Loss | None) -> None:
        _check_loss_fits(checked("loss", Loss | None, loss), self.output_shape)
        self.loss, places = loss, self.wiring.places
        if self.class_count and places and isinstance(places[-1].layer, Sigmoid | Softmax):
            warn(
                f"{type(loss).__name__} takes raw outputs, so {places[-1].path!r} squashes them twice; "
                "leave it out, and use predict_proba for probabilities"
            )
        if self.classes and not (isinstance(self.classes[0], str) and len(self.classes) == self.class_count):
            self.classes = None
        Edits.count += 1

    def require_loss(self) -> Loss:
        if self.loss is None:
            raise ValueError("this net has no loss; give it one, as in net.loss = nt.SoftmaxCrossEntropy()")
        return self.loss

    @property
    def class_count(self) -> int:
        """How many classes its outputs tell apart: 0 unless it is a classifier."""
        return self.loss._class_count(self.output_shape) if self.loss else 0

    def name_classes(self, classes: Sequence[str] | None) -> None:
        names = checked("classes", Sequence[str] | None, classes)
        if (
            names is not None
            and self.require_loss()
            and not len(names) == len(set(names)) == self.class_count
        ):
            raise ValueError(
                f"classes must be {self.class_count} different names for this net and loss, not {names!r:.200}"
            )
        self.classes = names

    # Its layers

    def allocate(self, fill: Fill | None = None) -> None:
        """Give the new layers their paths and arrays. Without `fill`, those get their starting values."""
        fresh: dict[str, dict[str, Array]] = {path: {} for path, x in self.layers.items() if not path_of(x)}
        for path, arrays in fresh.items():
            for name, declared in self.wiring.declared.get(path, {}).items():
                dtype = np.int64 if declared.statistic and not declared.shape else self.dtype
                order = declared.order or range(len(declared.shape))
                arrays[name] = self.backend.zeros_in_order(declared.shape, dtype, order)
                (fill or self._initialize)(path, name, declared, arrays[name])
        for path, arrays in fresh.items():
            self.layers[path]._attach(path, self.wiring.declared.get(path, {}), arrays, self.backend)

    def _initialize(self, path: str, name: str, declared: Declaration, array: Array) -> None:
        chosen, is_weight = self.layers[path].init, not (declared.statistic or is_bias(name))
        init = chosen if is_weight and chosen is not None else declared.init
        try:
            self.backend.write(array, initial_values(init, declared.shape, self.seed, f"{path}.{name}"))
        except ValueError as error:
            raise ValueError(f"layer {path!r}: {error}") from error

    def configure(self, paths: Sequence[str], settings: Mapping[str, Any]) -> None:
        """Set options on all these layers, or on none."""
        with self.changing(), ExitStack() as undo:
            for path, (name, value) in product(paths, settings.items()):
                undo.callback(setattr, layer := self.layers[path], name, getattr(layer, name))
                try:
                    setattr(layer, name, value)
                except ValueError as error:
                    raise ValueError(f"layer {path!r}: {error}") from None
            undo.pop_all()

    def freeze(self, paths: Sequence[str], frozen: bool = True) -> None:
        for path in () if frozen else paths:
            layer = self.layers[path]
            if (
                layer.frozen
                and DLIB_STAND_IN.fullmatch(layer.name or "")
                and not getattr(layer, "fixed_statistics", False)
            ):
                warn(
                    f"layer {path!r} stands for a fixed part of a net from dlib's XML, so training it will spoil that "
                    "net; keep such layers frozen, or import the .dat file, whose layers may all be unfrozen"
                )
                break
        with self.changing():
            for path in paths:
                self.layers[path]._freeze(frozen)

    def replace(self, path: str, layer: Layer) -> None:
        old, before = self.layer(path), self.wiring
        _refuse_owned([checked("layer", Layer, layer)])
        if (given_name := layer.name) not in (None, old.name):
            raise ValueError(f"the new layer takes the path {path!r}, so it cannot be named {layer.name!r}")
        with self.changing():
            try:
                layer.name = old.name
                self._swap({old: layer})
                self._check_others_fit(before)
                self.allocate()
            except BaseException:
                self._swap({layer: old}, before)
                layer.name = given_name
                raise
            last = [place.layer for place in self.wiring.places if place.layer.params][-1:]
            if self.wiring.output_shape != before.output_shape or set(last) & set(inside(layer)):
                self.classes = None  # a new head answers a new question
            self.loads += 1
            Edits.count += 1

    def _swap(self, swaps: dict[Layer, Layer], wiring: Wiring | None = None) -> None:
        """Put layers in the place of others, wherever those are used."""
        self.chain = tuple(swaps.get(layer, layer) for layer in self.chain)
        for layer in self.layers.values():
            swap_inside(layer, swaps)
        self.wiring = wiring or Wiring(self.chain, self.input_shape)

    def _check_others_fit(self, before: Wiring) -> None:
        _check_loss_fits(self.loss, self.output_shape)
        for path, layer in self.layers.items():
            if path_of(layer) not in ("", path):
                raise ValueError(f"layer {path_of(layer)!r} is also used at {path!r}; replace it first")
            if path_of(layer) and path in before.declared:
                has, needs = shapes_of(before.declared[path]), shapes_of(self.wiring.declared[path])
                if has != needs:
                    raise ValueError(
                        f"layer {path!r} has {has} but would need {needs}; keep the output's shape"
                    )

    def move_to(self, backend: Backend) -> None:
        if backend is not self.backend:
            with self.changing():
                move(list(self.layers.values()), backend)
                self.backend, self._moves = backend, self._moves + 1
                Edits.count += 1

    def take_over(self, saved: Model) -> None:
        """Become like a saved model, which is used up.

        The script's own layers, arrays and loss stay in use, but for any that were replaced in mid-run.
        """
        pairs = [(layer, self.layers.get(path)) for path, layer in saved.layers.items()]
        kept = {layer: own for layer, own in pairs if own and own._can_stand_for(layer)}
        for layer, own in kept.items():
            own._follow(layer, self.backend)
        for layer in saved.layers.values():
            swap_inside(kept.get(layer, layer), kept)
        self.chain = tuple(kept.get(layer, layer) for layer in saved.chain)
        self.wiring = Wiring(self.chain, self.input_shape)
        if self.loss and saved.loss and is_alike(self.loss, saved.loss):
            with_attributes(self.loss, attributes_of(saved.loss))
        else:
            self.loss = saved.loss
        self.classes, self.features, self.draws = saved.classes, saved.features, saved.draws
        Edits.count += 1


def _refuse_owned(layers: Sequence[Layer]) -> None:
    for path in filter(None, map(path_of, inside(*layers))):
        raise ValueError(f"layer {path!r} already belongs to a net; use layer.clone() for a fresh one")


def _check_loss_fits(loss: Loss | None, shape: Shape) -> None:
    try:
        if loss:
            loss.target_shape(shape)
    except ValueError as error:
        raise ValueError(f"{type(loss).__name__} cannot take outputs of shape {shape}: {error}") from None
