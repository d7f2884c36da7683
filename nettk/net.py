"""A network: its layers, its loss, and the device that they live on."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from solvers import NonFiniteError
from solvers.kernels import Array, backend_for
from solvers.kernels.backend import to_host
from solvers.options import Edits, Whole, checked, nearest

from . import assembly, data, gradients, inference, model_file, sparse, storage, weights
from .batch import Recent
from .data import Column
from .layers import Layer, Sigmoid, Softmax
from .layers.layer import TUNABLE, LayerParameter
from .losses import Loss
from .losses.loss import Classes
from .storage.atomic import AnyPath as AnyPath
from .tables import Table, summary
from .wiring import Selector, Wiring


class Net:
    """Layers for samples of `input_shape` (without the batch; channels first), built and initialised at once.

    A layer's path is its name after its containers' paths; an unnamed one is called like "dense2".
    A *selector* is a path, a glob, a layer class, or a list of those.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shape: int | Sequence[int],
        loss: Loss | None = None,
        *,
        seed: int = 0,
        device: str = "auto",
        dtype: Any = "float32",
    ) -> None:
        self._configure(layers, input_shape, loss, seed, device, dtype)
        assembly.give_arrays(self, partial(assembly.initialize, self))

    def _configure(
        self, layers: Any, input_shape: Any, loss: Any, seed: Any, device: str, dtype: Any
    ) -> None:
        self._layers = checked("layers", Sequence[Layer], layers)
        shape = checked("input_shape", int | tuple[int, ...], input_shape)
        self._input_shape = (shape,) if isinstance(shape, int) else shape
        if dtype not in ("float32", "float64", np.float32, np.float64, float):
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')
        self._seed, self._dtype = checked("seed", Whole, seed), np.dtype(dtype)
        assembly.refuse_owned([layer for top in self._layers for layer in top._inside()])
        self._wiring, self._backend = Wiring(self._layers, self._input_shape), backend_for(device)
        self._classes: Classes = None
        self._features: tuple[str, ...] | None = None  # the columns of the frame that it was trained on
        self._draws = 0  # passes in training mode without a trainer, which seeds their dropout
        self._is_shown = False  # whether the latest of those was only forward, and awaits `backward`
        self._checkpoints: set[str] = set()  # of its trainers
        self._loads = 0  # of weights, or of a new layer
        self._gradients_of: object = None  # the token of the trainer that last wrote them
        self._moves = 0  # between devices; even back on the same one, its arrays are new
        self._lock, self._plans = threading.RLock(), Recent()
        self._direct: dict[object, Callable[[np.ndarray], np.ndarray]] = {}  # by inputs known to be good
        self._edits, self._structure_seen = -1, object()
        self.loss = loss

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Net and not (name.startswith("_") or hasattr(Net, name)):
            raise AttributeError(f"a Net has no {name!r} to set; see its freeze, configure and to")
        super().__setattr__(name, value)

    # What it is

    layers = property(lambda self: self._layers)
    input_shape = property(lambda self: self._input_shape)
    output_shape = property(lambda self: tuple(self._wiring.output_shape))
    dtype = property(lambda self: self._dtype)
    seed = property(lambda self: self._seed)
    device = property(lambda self: self._backend.name.removesuffix(":0"))

    @property
    def params(self) -> dict[str, LayerParameter]:
        """Every parameter, keyed like "body.conv1.weight"."""
        return {
            f"{path}.{name}": p for path, x in self._wiring.layers.items() for name, p in x._params.items()
        }

    @property
    def loss(self) -> Loss | None:
        return self._loss

    @loss.setter
    def loss(self, loss: Loss | None) -> None:
        assembly.check_loss_fits(checked("loss", Loss | None, loss), self.output_shape)
        places = self._wiring.places
        if loss and loss._is_classifier and places and isinstance(places[-1].layer, Sigmoid | Softmax):
            warnings.warn(
                f"{type(loss).__name__} takes raw outputs, so {places[-1].path!r} squashes them twice; "
                "leave it out, and use predict_proba for probabilities",
                stacklevel=2,
            )
        classes, self._loss = self._classes, loss
        if classes and not (
            loss and isinstance(classes[0], str) and len(classes) == loss._class_count(self.output_shape)
        ):
            self._classes = None
        Edits.count += 1

    def _require_loss(self) -> Loss:
        if self._loss is None:
            raise ValueError("this net has no loss; give it one, as in net.loss = nt.SoftmaxCrossEntropy()")
        return self._loss

    @property
    def classes(self) -> list[Any] | None:
        """The labels that `predict` gives, in the outputs' order. Training on strings sets them, sorted."""
        return None if self._classes is None else list(self._classes)

    @classes.setter
    def classes(self, classes: Sequence[str] | None) -> None:
        names = checked("classes", Sequence[str] | None, classes)
        count = self._require_loss()._class_count(self.output_shape) if names is not None else 0
        if names is not None and not len(names) == len(set(names)) == count:
            raise ValueError(
                f"classes must be {count} different names for this net and loss, not {names!r:.200}"
            )
        self._classes = names

    def __getitem__(self, path: str) -> Layer:
        if path not in self._wiring.layers:
            raise self._wiring.no_match(path)
        return self._wiring.layers[path]

    def __iter__(self) -> Iterator[str]:
        """The layers' paths."""
        return iter(self._wiring.layers)

    def __contains__(self, path: object) -> bool:
        return path in self._wiring.layers

    def select(self, selector: Selector) -> dict[str, Layer]:
        """{path: layer} for what the selector matches, and for all inside any container that it matches."""
        return self._wiring.select(selector)

    def summary(self) -> Table:
        """Each layer's output shape, parameter count and multipliers."""
        return summary(self)

    def __repr__(self) -> str:
        count = sum(parameter.value.size for parameter in self.params.values())
        return f"<Net {self.input_shape} -> {self.output_shape}, {count:,} parameters on {self.device}>"

    # Changing it

    def configure(self, selector: Selector, **settings: Any) -> list[str]:
        """Set multipliers or regularizers on the selected layers that have parameters; returns their paths."""
        for name in settings:
            if name not in TUNABLE:
                raise ValueError(f"configure cannot set {name!r}; {nearest(name, TUNABLE)}")
        layers = self._with_params(selector)
        for path, layer in layers.items():
            trial = object.__new__(type(layer))
            vars(trial).update(vars(layer))
            try:
                for name, value in settings.items():
                    setattr(trial, name, value)
            except ValueError as error:
                raise ValueError(f"layer {path!r}: {error}") from None
        for layer in layers.values():
            for name, value in settings.items():
                setattr(layer, name, value)
        return list(layers)

    def _with_params(self, selector: Selector) -> dict[str, Layer]:
        selected = self.select(selector)
        if layers := {path: layer for path, layer in selected.items() if layer._params}:
            return layers
        raise KeyError(
            f"{selector!r} matches only layers without parameters: {', '.join(list(selected)[:10])}"
        )

    def freeze(self, selector: Selector) -> list[str]:
        """Hold the selected layers' parameters, statistics and solver state still; returns their paths."""
        return self._set_frozen(selector, True)

    def unfreeze(self, selector: Selector) -> list[str]:
        return self._set_frozen(selector, False)

    def _set_frozen(self, selector: Selector, frozen: bool) -> list[str]:
        layers = self._with_params(selector)
        for layer in layers.values():
            layer._frozen = frozen
        Edits.count += 1
        return list(layers)

    def replace(self, path: str, layer: Layer) -> None:
        """Put a fresh layer at this path. All the others keep their values and their solvers' state."""
        assembly.replace(self, path, layer)

    def to(self, device: str) -> Net:
        """Move to another device. A trainer's solver state follows."""
        if (backend := backend_for(device)) is not self._backend:
            with self._lock:
                assembly.move(self, backend)
        return self

    def _structure(self) -> object:
        """All that plans depend on. They are dropped when it changes, but not for a new multiplier."""
        if self._edits != Edits.count:
            self._edits = Edits.count
            layers = [
                (layer, layer._frozen, layer._traced_options()) for layer in self._wiring.layers.values()
            ]
            if (structure := (self._backend, self._moves, self._loss, layers)) != self._structure_seen:
                self._structure_seen = structure
                self._plans.clear()
                self._direct.clear()
        return self._structure_seen

    # Using it

    def _samples(self, x: Any) -> Column:
        if sparse.is_sparse(x):
            self._wiring.require_sparse_readers()
            return sparse.samples(x, self._input_shape, self._dtype)
        data.warn_if_reordered(x, self._features)
        return data.samples(x, self._input_shape, self._dtype, self._wiring.index_count)

    def _columns(
        self, x: Any, y: Any, sample_weight: Any = None, classes: Classes = None
    ) -> tuple[list[Column], Classes]:
        """Checked samples, targets and any weights; and the classes as they would be after training on them."""
        loss, columns = self._require_loss(), {"x": self._samples(x)}
        columns["y"], classes = loss._targets(y, self.output_shape, self._dtype, classes or self._classes)
        if sample_weight is not None:
            columns["sample_weight"] = data.sample_weights(sample_weight, self._dtype)
        data.same_lengths(**columns)
        return list(columns.values()), classes

    def __call__(self, x: Any, layer: str | None = None, *, training: bool = False) -> Array:
        """The raw outputs in inference mode, or those of the layer at that path.

        With `training`, they have the dropout and batch statistics that the next `backward` will have.
        """
        with self._lock:
            self._structure()
            if training:
                return gradients.forward(self, self._samples(x), None if layer is None else self[layer])
            if type(x) is np.ndarray and layer is None and (direct := self._direct.get((x.shape, x.dtype))):
                return direct(x)
            return inference.outputs(self, self._samples(x), None if layer is None else self[layer])

    def _finite_outputs(self, x: Any) -> Array:
        outputs = self(x)
        if not np.isfinite(outputs).all():
            row = np.argwhere(~np.isfinite(to_host(outputs)))[0][0]
            raise NonFiniteError(
                f"the output for row {row} is not finite; look for NaN in that row or in the weights"
            )
        return outputs

    def predict(self, x: Any) -> Array:
        """A classifier's labels, or else the outputs."""
        predicted = self._loss.predict(self._finite_outputs(x)) if self._loss else self._finite_outputs(x)
        return predicted if self._classes is None else np.array(self._classes)[to_host(predicted)]

    def predict_proba(self, x: Any) -> Array:
        return self._require_loss().predict_proba(self._finite_outputs(x))

    def evaluate(self, x: Any, y: Any, sample_weight: Any = None) -> dict[str, float]:
        """The "loss" in inference mode, and for a classifier the "accuracy"."""
        scores = self._scores(self._columns(x, y, sample_weight)[0])
        if not np.isfinite(scores["loss"]):
            self._finite_outputs(x)  # which names the row
            raise NonFiniteError("the loss is not finite; look for NaN in y")
        return scores

    def _scores(self, columns: Sequence[Column]) -> dict[str, float]:
        with self._lock:
            self._structure()
            return inference.scores(self, *columns)

    def compute_gradients(self, x: Any, y: Any) -> float:
        """A forward and backward pass in training mode. Overwrites each `.grad`, and returns the loss."""
        columns, classes = self._columns(x, y)
        with self._lock:
            self._structure()
            loss, self._classes = gradients.of_loss(self, columns), classes
        return loss

    def backward(self, x: Any, output_grad: Any) -> Array:
        """The same from your own gradient of the outputs. Returns the gradient of x."""
        with self._lock:
            self._structure()
            return gradients.of_outputs(self, self._samples(x), output_grad)

    # Weights and files

    def _arrays(self) -> dict[tuple[str, str], Array]:
        """Every parameter's and buffer's array on the device, by path and name."""
        return {
            (path, name): array
            for path, layer in self._wiring.layers.items()
            for name, array in ({name: p.value for name, p in layer._params.items()} | layer._buffers).items()
        }

    def state_dict(self) -> dict[str, np.ndarray]:
        """Host copies of all parameters and buffers, keyed like "body.conv1.weight"."""
        return {
            ".".join(key): np.array(self._backend.read(array), order="C")
            for key, array in self._arrays().items()
        }

    def load_state_dict(self, arrays: Mapping[str, Any], strict: bool = True) -> weights.Loaded:
        """Load all or nothing. With `strict=False`, what does not fit is skipped, and the result lists it."""
        return weights.load_state_dict(self, arrays, strict)

    def save_weights(self, path: AnyPath) -> None:
        """Write a .safetensors or .npz file, in PyTorch's names and shapes."""
        weights.save(self, path)

    def load_weights(
        self, path: AnyPath, rename: weights.Rename = None, strict: bool = True
    ) -> weights.Loaded:
        """Read a .safetensors or .npz file. `rename` maps its names, or their beginnings, to ours."""
        return weights.load(self, path, rename, strict)

    def save(self, path: AnyPath) -> None:
        """Write a model file, from which `nt.load` rebuilds the net."""
        if os.path.realpath(path) in self._checkpoints and os.path.exists(path):
            raise ValueError(
                f"{path} is the checkpoint of this net's trainer, whose state a model file would replace; "
                "save to another path, or leave it, as nt.load reads a checkpoint too"
            )
        arrays: dict[str, np.ndarray] = {}
        storage.write(path, {"net": model_file.described(self, arrays)}, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        arrays: dict[str, np.ndarray] = {}
        return _restored, (model_file.described(self, arrays), arrays, self.device)


def _restored(settings: Mapping[str, Any], arrays: Mapping[str, Any], device: str) -> Net:
    return model_file.rebuilt(Net.__new__(Net), settings, arrays, device)


def load(path: AnyPath, device: str = "auto", verify: bool = True) -> Net:
    """The net in a model file or a checkpoint."""
    backend_for(device)
    with storage.read(path, verify) as file, model_file.blaming(path):
        return _restored(file.settings["net"], file.arrays, device)
