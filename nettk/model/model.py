"""A net's layers, their arrays, its loss and its device. Each change to them is all or nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, TypeVar

import numpy as np

from solvers.checks import Whole, checked, prefixing, warn
from solvers.compiler import Array, Backend
from solvers.options import Edits

from ..data.arrays import Names, is_named
from ..data.columns import Role
from ..interrupts import Uninterrupted, new_lock
from ..layers import Layer
from ..layers.axes import marked_like
from ..layers.initializers import initial_values
from ..layers.layer import Shape, arrays_of, inside, move, path_of
from ..layers.parameters import Declaration, LayerParameter, is_bias
from ..losses.loss import Classes, Loss
from ..losses.trials import classes_told_apart, compares_samples, levels_off
from .draws import Draws
from .heads import Head, LossWeights, checked_losses, heads_of
from .mistakes import warn_of_mistakes, warn_of_mixed_up_axes
from .padding import Padding
from .placement import backend_of_net
from .save_guard import SaveGuard
from .selectors import no_match
from .sizes import checked_inputs, require_same_parameters, wired
from .wiring import Wiring

MOST_SIZES = 128  # of input, whose wirings are kept

T = TypeVar("T")
Fill = Callable[[str, str, Declaration, Array], None]  # gives an array its values, by layer path and name


class Model:
    """A net's layers, their wiring, its losses and its arrays: all the state behind a `Net`.

    It has no arrays until `allocate`, so that a file's shapes can be checked before memory is taken.
    Inputs and heads are kept by name. A net's one unnamed input, and its one loss, have the name "".
    """

    def __init__(self, layers: Any, input_shape: Any, loss: Any, seed: Any, device: str, dtype: Any) -> None:
        self.chain: tuple[Layer, ...] = checked("layers", Sequence[Layer], layers)  # the top-level layers
        self.inputs = checked_inputs(input_shape)
        if dtype not in ("float32", "float64", np.float32, np.float64, float):
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')
        self.seed: int = checked("seed", Whole, seed)
        self.dtype = np.dtype(dtype)
        refuse_owned(self.chain)
        self.wiring = wired(self.chain, self.inputs)
        warn_of_mixed_up_axes(self.wiring)
        self.backend = backend_of_net(device, self.wiring)
        self.heads: dict[str, Head] = {}
        self.loss_weights = LossWeights({})
        self.classes: dict[str, Classes] = {}  # by head
        self.column_names: dict[Role, Names] = {}  # of each frame of inputs or targets that it was trained on
        self.draws, self.save_guard = Draws(), SaveGuard()
        self.loads = 0  # of weights, or of a new layer
        self.loaded: set[str] = set()  # the names of the arrays that those loads of weights have set
        self.in_use = new_lock()  # held while a plan of the net's own runs, or the structure changes
        self.updating = new_lock()  # held while a trainer moves the weights
        self.gradients_of: object = None  # who last wrote each `.grad`
        self._moves = 0  # between devices; even back on the same one, its arrays are new
        self._edits, self._structure = -1, object()
        self._sized: dict[tuple[Any, ...], Wiring] = {}
        self._padding: Padding | None = None
        self._findings: dict[tuple[object, str, Shape], Any] = {}  # by trial, loss's repr and outputs' shape
        self.set_loss(loss)

    # What it is

    @property
    def layers(self) -> dict[str, Layer]:
        """Every layer by its path, with a container before what it holds."""
        return self.wiring.layers

    @property
    def layers_with_params(self) -> dict[str, Layer]:
        return {path: layer for path, layer in self.layers.items() if layer.params}

    @property
    def parts(self) -> list[Layer | Loss]:
        """Its layers and its losses."""
        return [*self.layers.values(), *self.losses.values()]

    def layer(self, path: str) -> Layer:
        if path not in self.layers:
            raise no_match(self.layers, path)
        return self.layers[path]

    @property
    def losses(self) -> dict[str, Loss]:
        return {path: head.loss for path, head in self.heads.items()}

    @property
    def ends(self) -> dict[str, int]:
        """The nodes that are its outputs, by name."""
        return {path: head.node for path, head in self.heads.items()} or {"": self.wiring.output}

    @property
    def input_shape(self) -> Any:
        return as_given(self.inputs)

    @property
    def output_shape(self) -> Any:
        return as_given({name: self.wiring.free_shape(node) for name, node in self.ends.items()})

    def sized(self, shapes: Iterable[Shape]) -> Wiring:
        """Its wiring for inputs of these shapes, of which spare ones are ignored. It raises if a layer does not fit."""
        if not self.wiring.twin:
            return self.wiring
        pairs = zip(self.inputs.items(), shapes, strict=False)
        inputs = {name: marked_like(declared, shape) for (name, declared), shape in pairs}
        if (key := (self.wiring, *inputs.values())) not in self._sized:
            require_same_parameters(self.wiring, wiring := Wiring(self.chain, inputs))
            self._sized = {**dict(list(self._sized.items())[-MOST_SIZES:]), key: wiring}
        return self._sized[key]

    @property
    def padding(self) -> Padding:
        if not self._padding or self._padding.wiring is not self.wiring:
            self._padding = Padding(self.chain, self.inputs, self.wiring)
        return self._padding

    @property
    def parameters(self) -> dict[str, LayerParameter]:
        """Every parameter, keyed like "body.conv1.weight"."""
        return {f"{path}.{name}": p for path, x in self.layers.items() for name, p in x.params.items()}

    def arrays(self, joint: str = "/", frozen: bool = True) -> dict[str, Array]:
        """Each parameter's and statistic's array, keyed like "head/weight". `frozen` layers' may be left out."""
        layers = ((path, layer) for path, layer in self.layers.items() if frozen or not layer.frozen)
        return {path + joint + name: x for path, layer in layers for name, x in arrays_of(layer).items()}

    def write(self, values: Mapping[str, Array]) -> None:
        """Give new values to those of its `arrays` that are named here."""
        for key, array in self.arrays().items():
            if key in values:
                self.backend.write(array, values[key])

    @property
    def structure(self) -> object:
        """All that plans have built in. A plan is stale when this is no longer what it was made for.

        A new multiplier or rate is no part of it, because plans read those from memory.
        """
        if self._edits != (edits := Edits.count):
            layers = [(x, bool(x.params) and x.frozen, x._traced_options()) for x in self.layers.values()]
            loss = [(path, x, x._traced_options()) for path, x in self.losses.items()]
            if (structure := (self.backend, self._moves, loss, layers)) != self._structure:
                self._structure = structure
            self._edits = edits
        return self._structure

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The context of an edit, during which no thread or signal handler can use or save the model."""
        with Uninterrupted(), self.in_use, self.updating:
            yield

    def claim_gradients(self, owner: object) -> bool:
        """Say who writes each `.grad` from now on. False if another has written them since its last claim."""
        was_owner, self.gradients_of = self.gradients_of is owner, owner
        return was_owner

    # Its losses and their classes

    def set_loss(self, loss: Any) -> None:
        """A head that stays keeps its class names if they still fit."""
        heads = heads_of(self.wiring, checked_losses(loss))
        if heads:
            warn_of_mistakes(self.wiring, heads)
        self.take_heads(heads)
        self.classes = {
            path: names
            for path, names in self.classes.items()
            if names and path in heads and isinstance(names[0], str) and len(names) == heads[path].class_count
        }

    def take_heads(self, heads: dict[str, Head]) -> None:
        """Use these heads, which have been checked. Those that it had already keep their weights."""
        if (named := [path for path in heads if path]) != list(self.loss_weights):
            before, self.loss_weights = self.loss_weights, LossWeights(dict.fromkeys(named))
            self.loss_weights.assign({path: weight for path, weight in before.items() if path in heads})
        self.heads = heads
        Edits.count += 1

    @property
    def comparing_loss(self) -> str | None:
        """The name of any loss that compares a batch's samples, and so changes if the batch is cut or joined."""
        comparing = (head.loss for head in self.heads.values() if self._tried(compares_samples, head))
        return next((type(loss).__name__ for loss in comparing), None)

    @property
    def has_bounded_loss(self) -> bool:
        """Whether any of its losses levels off, and so has next to no gradient for outputs that are far wrong."""
        return any(self._tried(levels_off, head) for head in self.heads.values())

    def classes_of(self, head: Head) -> int:
        """Like the head's `class_count`, but a user's own loss counts too if it behaves as a classifier's does."""
        return head.class_count or self._tried(classes_told_apart, head)

    def _tried(self, trial: Callable[[Loss, Shape, Backend], T], head: Head) -> T:
        """What the trial finds out about the head's loss. It is run only once."""
        if (key := (trial, repr(head.loss), self.wiring.shape_of(head.node))) not in self._findings:
            self._findings[key] = trial(head.loss, key[-1], self.backend)
        return self._findings[key]

    def require_loss(self) -> dict[str, Head]:
        if not self.heads:
            raise ValueError("this net has no loss; give it one, as in net.loss = nt.SoftmaxCrossEntropy()")
        return self.heads

    def name_classes(self, classes: Any) -> None:
        """`classes` is a list of names, or with several heads {path: names}; or None."""
        given = {} if classes is None else by_name("classes", classes, self.require_loss(), is_partial=True)
        named = {path: checked("classes", Sequence[str] | None, names) for path, names in given.items()}
        for path, names in named.items():
            if names is not None and not len(names) == len(set(names)) == self.heads[path].class_count:
                what = f"the head {path!r}" if path else "this net and loss"
                raise ValueError(
                    f"classes must be {self.heads[path].class_count} different names for {what}, not {names!r:.200}"
                )
        self.classes = {path: names for path, names in named.items() if names}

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
                with prefixing(f"layer {path!r}"):
                    setattr(layer, name, value)
            undo.pop_all()

    def freeze(self, paths: Sequence[str], frozen: bool = True) -> None:
        thawed = [path for path in paths if self.layers[path].frozen and not frozen]
        if stand_in := next((path for path in thawed if _is_dlib_stand_in(self.layers[path])), None):
            warn(
                f"layer {stand_in!r} stands for a fixed part of a net from dlib's XML, so training it will spoil that "
                "net; keep such layers frozen, or import the .dat file, whose layers may all be unfrozen"
            )
        with self.changing():
            for path in paths:
                self.layers[path]._freeze(frozen)

    def move_to(self, backend: Backend) -> None:
        if backend is not self.backend:
            with self.changing():
                move(list(self.layers.values()), backend)
                self.backend, self._moves = backend, self._moves + 1
                Edits.count += 1


def _is_dlib_stand_in(layer: Layer) -> bool:
    """It goes by the names that `import_dlib` gives, as nets that 0.1.0 imported have no other mark."""
    names = r"affine_(con|fc)\d+|add_prev\d+_(convtranspose|dense)\d+"
    return bool(re.fullmatch(names, layer.name or "")) and not getattr(layer, "fixed_statistics", False)


def refuse_owned(layers: Sequence[Layer]) -> None:
    for path in filter(None, map(path_of, inside(*layers))):
        raise ValueError(
            f"layer {path!r} already belongs to a net; use layer.clone() for one with new random weights. To keep "
            "trained ones, edit that net with replace, or call load_state_dict(that_net.state_dict(), strict=False)"
        )


def as_given(named: Mapping[str, Any]) -> Any:
    """Things by the name of their input or head, as users see them: a dict, or the one unnamed thing."""
    return named[""] if "" in named else dict(named)


def listed(names: Mapping[str, Any]) -> Any:
    """The names of classes or columns as users and files see them, or None if there are none."""
    return as_given({key: list(x) for key, x in names.items()}) if names else None


def by_name(what: str, given: Any, names: Collection[str], is_partial: bool = False) -> dict[str, Any]:
    """The inverse of `as_given`, for what a user gives. It must have these names, or if `is_partial` some of them."""
    if "" in names:
        if is_named(given):
            raise TypeError(
                f"{what} is a dict, but this net takes one array; for several, give the net dicts as its "
                "input_shape and loss"
            )
        return {"": given}
    if not is_named(given):
        raise TypeError(f"{what} must be a dict with the keys {list(names)}, not a {type(given).__name__}")
    missing = [] if is_partial else [f"lacks {name!r}" for name in names if name not in given]
    if faults := missing + [f"has the spare key {key!r}" for key in given if key not in names]:
        raise ValueError(f"{what} {' and '.join(faults[:8])}; its keys must be {list(names)}")
    return {name: given[name] for name in names if name in given}
