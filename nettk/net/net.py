"""A network as its users see it: a front over a model and its plans."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from solvers import NonFiniteError
from solvers.checks import nearest, warn
from solvers.compiler import Array, backend_for
from solvers.compiler.backend import on_card_of, to_host
from solvers.registry import classes_to_pickle, preferring

from .. import storage
from ..data import loaders
from ..data.columns import Column
from ..layers.layer import Layer
from ..layers.parameters import LayerParameter
from ..layers.traceable import TUNABLE
from ..losses import Loss
from ..model import parts, replacing, samples
from ..model.heads import Losses
from ..model.model import Model, as_given, listed
from ..model.placement import backend_of_net
from ..model.selectors import Selector, select, select_with_params
from ..model.summary import summary
from ..runtime.plans import Plans
from ..runtime.sums import evaluated
from ..storage import AnyPath, Record
from ..tables import Table
from . import model_file, weights

InputShape = int | Sequence[int | None]


class Net:
    """Layers for samples of `input_shape` (without the batch; channels first), built and initialised at once.

    A layer's path is its name after its containers' paths; an unnamed one is called like "dense2".
    A *selector* is a path, a glob, a layer class, or a list of those.

    None in `input_shape` is an axis of any size. With {name: shape} there are several inputs, and x is a dict.
    With `loss={path: loss}` there are several heads, and y and the results are dicts.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shape: InputShape | Mapping[str, InputShape],
        loss: Loss | Mapping[str, Loss] | None = None,
        *,
        loss_weights: Mapping[str, float] | None = None,
        seed: int = 0,
        device: str = "auto",
        dtype: Any = "float32",
    ) -> None:
        model = Model(layers, input_shape, loss, seed, device, dtype)
        model.loss_weights.assign(loss_weights)
        model.allocate()
        self._hold(model)

    def _hold(self, model: Model) -> Self:
        self._model, self._plans = model, Plans(model)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Net and not (name.startswith("_") or hasattr(Net, name)):
            raise AttributeError(f"a Net has no {name!r} to set; see its freeze, configure and to")
        super().__setattr__(name, value)

    # What it is

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The top-level layers, in order."""
        return self._model.chain

    @property
    def input_shape(self) -> tuple[int, ...] | Any:
        """One sample's shape, with None for a free size; or {name: shape}."""
        return self._model.input_shape

    @property
    def output_shape(self) -> tuple[int, ...] | Any:
        """The same for its outputs; with several heads, {path: shape}."""
        return self._model.output_shape

    @property
    def dtype(self) -> np.dtype:
        return self._model.dtype

    @property
    def seed(self) -> int:
        return self._model.seed

    @property
    def device(self) -> str:
        return self._model.backend.name.removesuffix(":0")

    @property
    def params(self) -> dict[str, LayerParameter]:
        """Every parameter, keyed like "body.conv1.weight"."""
        return self._model.parameters

    @property
    def loss(self) -> Any:
        """The loss or None; or {path: loss}, which can be assigned but not edited."""
        losses = self._model.losses
        return Losses(losses) if self._model.loss_weights else losses.get("")

    @loss.setter
    def loss(self, loss: Loss | Mapping[str, Loss] | None) -> None:
        self._model.set_loss(loss)

    @property
    def loss_weights(self) -> Any:
        """{path: the factor on that head's loss}, which may be edited or assigned at any time."""
        return self._model.loss_weights if self._model.loss_weights else vars(self).get("loss_weights", {})

    @loss_weights.setter
    def loss_weights(self, weights: Any) -> None:
        if type(self) is Net or (hasattr(self, "_model") and self._model.loss_weights):
            self._model.loss_weights.assign(weights)
        else:  # a subclass's own attribute
            vars(self)["loss_weights"] = weights

    @property
    def classes(self) -> Any:
        """The labels that `predict` gives, in the outputs' order. Training on strings sets them, sorted."""
        return listed(self._model.classes)

    @classes.setter
    def classes(self, classes: Sequence[str] | Mapping[str, Sequence[str]] | None) -> None:
        self._model.name_classes(classes)

    def __getitem__(self, path: str) -> Layer:
        return self._model.layer(path)

    def __iter__(self) -> Iterator[str]:
        """The layers' paths."""
        return iter(self._model.layers)

    def __contains__(self, path: object) -> bool:
        return path in self._model.layers

    def select(self, selector: Selector) -> dict[str, Layer]:
        """{path: layer} for what the selector matches, and for all inside any container that it matches."""
        return select(self._model.layers, selector)

    def summary(self) -> Table:
        """Each layer's output shape, parameter count and multipliers."""
        return summary(self._model)

    def __repr__(self) -> str:
        count = sum(parameter.value.size for parameter in self.params.values())
        return f"<Net {self.input_shape} -> {self.output_shape}, {count:,} parameters on {self.device}>"

    # Changing it

    def configure(self, selector: Selector, **settings: Any) -> list[str]:
        """Set multipliers or regularizers on the selected layers that have parameters; returns their paths."""
        for name in settings:
            if name not in TUNABLE:
                raise ValueError(f"configure cannot set {name!r}; {nearest(name, TUNABLE)}")
        layers = select_with_params(self._model.layers, selector)
        self._model.configure(list(layers), settings)
        return list(layers)

    def freeze(self, selector: Selector) -> list[str]:
        """Hold the selected layers' parameters, statistics and solver state still; returns their paths."""
        self._model.freeze(paths := list(select_with_params(self._model.layers, selector)))
        return paths

    def unfreeze(self, selector: Selector) -> list[str]:
        """Let the selected layers train again; returns their paths."""
        self._model.freeze(paths := list(select_with_params(self._model.layers, selector)), False)
        return paths

    def replace(self, path: str, layer: Layer) -> None:
        """Put a fresh layer at this path. All the others keep their values and their solvers' state."""
        replacing.replace(self._model, path, layer)

    def part(self, first: str, last: str) -> Net:
        """A new net, with no loss, of copies of those top-level layers and all between, with their weights."""
        with self._model.updating:
            return Net.__new__(Net)._hold(parts.part(self._model, first, last))

    def to(self, device: str) -> Self:
        """Move to another device. A trainer's solver state follows."""
        self._model.move_to(backend_of_net(device, self._model.wiring))
        return self

    # Using it

    def _current_plans(self) -> Plans:
        if (plans := self._plans.current()) is not self._plans:
            self._plans = plans
        return plans

    def __call__(self, x: Any, layer: str | None = None, *, training: bool = False) -> Array:
        """The raw outputs in inference mode, or those of the layer at that path.

        With `training`, they have the dropout and batch statistics that the next `backward` will have.
        """
        with (model := self._model).in_use:
            plans = self._current_plans()
            if layer is not None:
                model.layer(layer)
            elif not training:
                return plans.inference(x)
            ends = model.ends if layer is None else {"": model.wiring.node_at(layer)}
            compute = plans.training.forward if training else plans.inference.outputs
            outputs = compute(samples.inputs(model, x), tuple(ends.values()))
            return as_given(dict(zip(ends, outputs, strict=True)))

    def _answers(self, x: Any, answer: Callable[[str, Array], Array], paths: Iterable[str]) -> Any:
        """answer(path, outputs) for each of these heads, once its outputs are found to be finite."""

        def for_batch(x: Any) -> Any:
            outputs = self(x)
            return as_given({k: _answered(answer, k, outputs[k] if k else outputs) for k in paths})

        axes = 1 + len(next(iter(self._model.inputs.values())))
        return loaders.answers(for_batch, x, axes) if loaders.is_stream(x, axes) else for_batch(x)

    def predict(self, x: Any) -> Array:
        """A classifier's labels, or else the outputs. x may be a loader or a generator of batches."""
        losses, classes = self._model.losses, self._model.classes

        def labels(path: str, outputs: Array) -> Array:
            predicted = losses[path].predict(outputs) if losses else outputs
            return np.array(classes[path])[to_host(predicted)] if path in classes else predicted

        return self._answers(x, labels, self._model.ends)

    def predict_proba(self, x: Any) -> Array:
        """A classifier's probabilities, in the outputs' shape. Heads that have none are left out."""
        heads = self._model.require_loss()
        paths = [path for path, head in heads.items() if head.has_probabilities]
        return self._answers(x, lambda path, outputs: heads[path].loss.predict_proba(outputs), paths or heads)

    def evaluate(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, float]:
        """The "loss" in inference mode, and for a classifier the "accuracy". Without y, x is an iterable of batches.

        Named heads each have their "<path>_loss", without its weight, and "<path>_accuracy".
        """
        if samples.is_data(model := self._model, x, y):
            return evaluated(model, self._sums(x, samples.labelled(model, x, y, sample_weight)))
        loaders.require_batches("evaluate", x, sample_weight)
        needs_y, latest = samples.takes_targets(model), None

        def sums(x: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
            nonlocal latest  # so that all batches number their labels alike
            return self._sums(x, latest := samples.labelled(model, x, y, sample_weight, latest))

        return evaluated(model, sum(loaders.read(sums, needs_y, batch, k) for k, batch in enumerate(x)))

    def _sums(self, x: Any, data: samples.Samples) -> np.ndarray:
        sums = sums_of(self, data.columns)
        if not np.isfinite(sums[:, 0]).all():
            self._answers(x, lambda path, outputs: outputs, self._model.ends)  # which names the row
            raise NonFiniteError("the loss is not finite; look for NaN or a label out of range in y")
        return sums

    def compute_gradients(self, x: Any, y: Any = None, sample_weight: Any = None) -> float:
        """A forward and backward pass in training mode. Overwrites each `.grad`, and returns the loss."""
        data = samples.labelled(self._model, x, y, sample_weight)
        with self._model.in_use:
            loss = self._current_plans().training.of_loss(data.columns)
            data.give_names_to(self._model)
        return loss

    def backward(self, x: Any, output_grad: Any) -> Array:
        """The same from your own gradient of the outputs. Returns the gradient of x."""
        with (model := self._model).in_use:
            columns = samples.with_output_grad(model, x, output_grad).columns
            found = self._current_plans().training.of_outputs(columns)
            return as_given(dict(zip(model.inputs, found, strict=True)))

    # Weights and files

    def state_dict(self) -> dict[str, np.ndarray]:
        """Host copies of all parameters and buffers, keyed like "body.conv1.weight"."""
        with (model := self._model).updating:
            return {key: np.array(model.backend.read(x), order="C") for key, x in model.arrays(".").items()}

    def load_state_dict(
        self, arrays: Mapping[str, Any] | Iterable[tuple[str, Any]], strict: bool = True
    ) -> weights.Loaded:
        """Load all or nothing. With `strict=False`, what does not fit is skipped, and the result lists it."""
        with self._model.changing():
            return weights.load_state_dict(self._model, arrays, strict)

    def save_weights(self, path: AnyPath) -> None:
        """Write a .safetensors or .npz file, in PyTorch's names and shapes."""
        if not self._model.save_guard.is_repeated(path):
            weights.save(self.state_dict(), path)

    def load_weights(
        self, path: AnyPath, rename: weights.Rename = None, strict: bool = True
    ) -> weights.Loaded:
        """Read a .safetensors or .npz file. `rename` maps its names, or their beginnings, to ours."""
        with self._model.changing():
            return weights.load(self._model, path, rename, strict)

    def save(self, path: AnyPath) -> None:
        """Write a model file, from which `nt.load` rebuilds the net."""
        self._model.save_guard.refuse_checkpoint(path)
        if Path(path).suffix in (".safetensors", ".npz", ".onnx"):
            warn(f"{path} will be a nettk file, whatever its suffix; see save_weights and nt.export_onnx")
        if self._model.save_guard.is_repeated(path):
            return
        with self._model.updating:
            settings, arrays = model_file.described(self._model)
            storage.write(path, {"net": settings}, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._model.updating:
            record = model_file.described(self._model).copied()
            return restored, (*record, self.device, classes_to_pickle(self._model.parts))


def _answered(answer: Callable[[str, Array], Array], path: str, outputs: Any, first_row: int = 0) -> Any:
    """answer(path, outputs) for one head's batch, or for each of its list of sequences. They must be finite."""
    if isinstance(outputs, list):
        return [_unbatched(_answered(answer, path, x[None], row), x) for row, x in enumerate(outputs)]
    with on_card_of(outputs):
        if np.isfinite(outputs).all():
            return answer(path, outputs)
    row = first_row + np.argwhere(~np.isfinite(to_host(outputs)))[0][0]
    what = f"the output of {path!r}" if path else "the output"
    raise NonFiniteError(f"{what} for row {row} is not finite; look for NaN in that row or in the weights")


def _unbatched(answers: Any, sequence: Array) -> Any:
    """The answers for a batch of one sequence. A lone number is taken for a table's row, and must get its axes back."""
    is_flattened = sequence.size == 1 and getattr(answers, "shape", None) == (1,)
    return answers.reshape(sequence.shape) if is_flattened else answers[0]


def model_of(net: Net) -> Model:
    """The rest of nettk works on a net's model, which users never see."""
    return net._model


def sums_of(net: Net, columns: Sequence[Column]) -> np.ndarray:
    """The sums that `evaluate`'s scores are made from, for data that has been checked already."""
    with net._model.in_use:
        return net._current_plans().inference.sums(columns)


def restored(
    settings: dict[str, Any], arrays: dict[str, Any], device: str, classes: Sequence[type] = ()
) -> Net:
    with preferring(classes):
        return Net.__new__(Net)._hold(model_file.rebuilt(Record(settings, arrays), device))


def load(path: AnyPath, device: str = "auto", verify: bool = True) -> Net:
    """The net in a model file or a checkpoint."""
    backend_for(device)
    with storage.read(path, verify) as file, model_file.as_file_errors(path):
        return restored(file.settings["net"], dict(file.arrays), device)
