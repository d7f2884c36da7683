"""Nets as scikit-learn estimators, for pipelines, searches and cross-validation."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from math import prod, sqrt
from threading import get_ident
from typing import Any, NamedTuple, Self

import numpy as np

from solvers import LBFGS, Solver
from solvers.checks import Count, checked, warn

from .data import columns
from .data.order import permutation
from .data.sparse import is_sparse
from .extras import require
from .layers import Dense, Dropout, Embedding, Flatten, Layer, Normalize, ReLU, Sequential
from .layers.layer import inside
from .losses import BinaryCrossEntropy, Loss, MeanSquaredError, SoftmaxCrossEntropy
from .model import samples
from .model.model import Model
from .net.net import Net, model_of
from .training.trainer import Trainer, run_of

require("sklearn", "sklearn", "scikit-learn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_array, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets, type_of_target  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

FLOATS = (np.float64, np.float32)
HIDDEN = (Dense(128), ReLU(), Dropout(0.3))
FEWEST_EPOCHS, FEWEST_STEPS = 5, 150
LBFGS_EPOCHS = 10
MOST_COPIES = 8  # of each row on average, up to which whole-number weights are taken as repeats


class _Setup(NamedTuple):
    """All that an estimator's net and trainer depend on, but for the hidden layers and the solver."""

    features: int
    outputs: int
    loss: type[Loss]
    dtype: np.dtype
    seed: int
    device: str
    batch_size: int

    def net(self, hidden: Sequence[Layer]) -> Net:
        layers = [*_copies(hidden), Dense(self.outputs, name="head")]
        net = Net(layers, self.features, self.loss(), seed=self.seed, device=self.device, dtype=self.dtype)
        if prod(shape := net.output_shape) != self.outputs:
            raise ValueError(
                f"the layers end in a sequence, so each row would get outputs of shape {shape}; "
                "end them with Flatten(), GlobalAvgPool() or Take(-1)"
            )
        return net


def _copies(layers: Sequence[Layer]) -> Sequence[Layer]:
    """Fresh ones, in which a layer that is used twice still is."""
    return Sequential(layers).clone().layers


@lru_cache(4)
def _planned(setup: _Setup, thread: int) -> tuple[Trainer, Callable[[], None]]:
    """A trainer of the default layers, and a way back to its start. On a small table, planning is most of a fit."""
    trainer = Trainer(setup.net(HIDDEN), batch_size=setup.batch_size, seed=setup.seed)
    model = model_of(trainer.net)
    start = {name: model.backend.copy_of(x) for name, x in model.arrays().items()}
    return trainer, partial(run_of(trainer).rewind, start)


class _Estimator(BaseEstimator):
    def __init__(
        self,
        layers: Sequence[Layer] | None = None,
        solver: Solver | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        standardize: bool = True,
        random_state: Any = 0,
        device: str = "auto",
    ) -> None:
        self.layers, self.solver, self.epochs, self.batch_size = layers, solver, epochs, batch_size
        self.standardize, self.random_state, self.device = standardize, random_state, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """scikit-learn would copy each layer alone, and so untie any that is used twice."""
        twin = super().__sklearn_clone__()
        twin.layers = deepcopy(self.layers)
        return twin

    def set_params(self, **params: Any) -> Self:
        """It also takes the solver's options, such as `solver__lr`, and sets them on a copy."""
        own = {k.removeprefix("solver__"): params.pop(k) for k in list(params) if k.startswith("solver__")}
        super().set_params(**params)
        if own:
            if not isinstance(self.solver, Solver):
                raise TypeError(
                    f"the solver, to be given {min(own)}, must be a Solver, not {self.solver!r:.80}; "
                    "give the estimator one, as in solver=solvers.AdamW()"
                )
            self.solver = self.solver.clone(**own)
        return self

    def _checked(self, x: Any, y: Any, **options: Any) -> tuple[Any, np.ndarray]:
        y = y.toarray() if is_sparse(y) else y
        return validate_data(self, x, y, accept_sparse="csr", dtype=FLOATS, multi_output=True, **options)

    def _ordered(self, x: Any, y: np.ndarray, weights: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """The data in the order of training. Any indices are checked first, so that an error names the user's row."""
        ordered, hidden = _in_order(x, y, weights), self._hidden()
        if any(isinstance(layer, Embedding) for layer in inside(*hidden)) and not is_sparse(x):
            counted = x if weights is None else x * (np.asarray(weights, float) > 0).reshape(-1, 1)
            samples.inputs(Model(_copies(hidden), x.shape[1], None, 0, "numpy", float), counted)
        return ordered

    def _hidden(self) -> Sequence[Layer]:
        return HIDDEN if self.layers is None else checked("layers", Sequence[Layer], self.layers)

    def _train(self, x: Any, y: np.ndarray, weights: Any, loss: type[Loss], outputs: int, dtype: Any) -> Net:
        hidden, scaling, given_type = self._hidden(), [], x.dtype
        if any(layer.params for layer in inside(*hidden)):
            warn(
                f"{type(self).__name__} trains new layers with these options, so their weights and any freezing are "
                "not used; to fine-tune a net, use nt.Trainer"
            )
        if any(isinstance(layer, Embedding) or getattr(layer, "lazy", False) for layer in inside(*hidden)):
            hidden = [*hidden, Flatten()]
        elif checked("standardize", bool, self.standardize) and not is_sparse(x):
            mean, std = _moments(x, weights)
            x, dtype = (x - mean) / std, max(dtype, _type_for(mean, std))
            scaling = [Normalize(mean, std, name="input")]  # so From("input") gives what it did in training
        if taken := {layer.name for layer in hidden} & {"head", *(layer.name for layer in scaling)}:
            raise ValueError(
                f"the estimator has its own layer called {taken.pop()!r}; give yours another name"
            )
        epochs = checked("epochs", Count | None, self.epochs)
        batch_size = checked("batch_size", Count | None, self.batch_size)
        if isinstance(self.solver, LBFGS) and not batch_size:
            epochs, batch_size = epochs or LBFGS_EPOCHS, len(y)
        batch_size = batch_size or (64 if len(y) < 4096 else 256)
        count = len(y)
        if epochs is None:
            epochs, rows = _passes(count, batch_size)
            x, y, weights = x[rows], y[rows], None if weights is None else weights[rows]

        seed = int(check_random_state(self.random_state).randint(2**31))
        setup = _Setup(x.shape[1], outputs, loss, dtype, seed, self.device, batch_size)
        if self.layers is None and self.solver is None:
            trainer, rewind = _planned(setup, get_ident())  # type: ignore[arg-type]
            rewind()
        else:
            trainer = Trainer(setup.net(hidden), self.solver, batch_size=batch_size, seed=seed)
        run_of(trainer).choice.copies = len(y) / count  # an epoch is so many passes over the data
        history = trainer.fit(x, y, sample_weight=weights, epochs=epochs, progress=False)
        self.loss_curve_ = history["loss"]
        named = trainer.net.layers[:-1]  # their names are now fixed, so that `scaling` renumbers none
        net = setup._replace(dtype=max(dtype, given_type)).net([*scaling, *named])
        net.load_state_dict(trainer.net.state_dict())
        if hasattr(self, "feature_names_in_"):
            model_of(net).column_names[columns.Role(columns.X)] = tuple(self.feature_names_in_)
        return net

    def _inputs(self, x: Any) -> Any:
        check_is_fitted(self, "net_")
        x = validate_data(self, x, accept_sparse="csr", dtype=FLOATS, reset=False)
        return x.toarray() if is_sparse(x) and "input" in self.net_ else x


class Classifier(ClassifierMixin, _Estimator):
    """Copies of `layers`, and then a Dense layer with an output for each class, or for each column of a 0/1 matrix.

    With no `solver` it is trained as by `Trainer(net)`. `epochs` and `batch_size` follow the size of the data
    unless given. `standardize` puts a `Normalize` first, unless x is sparse or there is an `Embedding` or a lazy layer.
    After `fit`, `net_` takes x as it is, and `loss_curve_` has each epoch's loss.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = self._checked(X, y)
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        check_classification_targets(y)
        if y.ndim == 1:
            classes, labels = np.unique(y, return_inverse=True)
            loss: type[Loss] = SoftmaxCrossEntropy
        elif type_of_target(y) == "multilabel-indicator":
            classes, labels, loss = np.arange(y.shape[1]), y, BinaryCrossEntropy
        else:
            raise ValueError("y must have one label for each sample, or be a matrix of 0 and 1")
        x, labels, weights = self._ordered(x, labels, sample_weight)
        self.net_ = self._train(x, labels, weights, loss, max(2, len(classes)), np.dtype(np.float32))
        self.classes_ = classes
        if classes.dtype.kind in "UO" and len(classes) > 1:
            self.net_.classes = list(map(str, classes))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        x = self._inputs(X)
        return self.net_.predict_proba(x) if len(self.classes_) > 1 else np.ones((x.shape[0], 1))

    def predict(self, X: Any) -> np.ndarray:
        chances = self.predict_proba(X)
        is_multilabel = isinstance(self.net_.loss, BinaryCrossEntropy)
        return (chances > 0.5).astype(int) if is_multilabel else self.classes_[chances.argmax(1)]


class Regressor(RegressorMixin, _Estimator):
    """As `Classifier`, with an output for each column of y, and their mean squared error.

    It trains on standardised targets, and then scales its last layer, so that `net_` answers in y's units.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        x, y = self._checked(X, y, y_numeric=True)
        x, targets, weights = self._ordered(x, y.reshape(len(y), -1).astype(float), sample_weight)
        mean, std = _moments(targets, weights)
        standardized = (targets - mean) / std
        net = self._train(x, standardized, weights, MeanSquaredError, len(mean), _type_for(mean, std))
        state, std = net.state_dict(), std * (np.ptp(targets, 0) > 0)  # a constant target is given exactly
        state["head.weight"] = state["head.weight"] * std[:, None]
        state["head.bias"] = state["head.bias"] * std + mean
        net.load_state_dict(state)
        self.net_, self._target_shape = net, y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        x = self._inputs(X)
        return self.net_.predict(x).astype(float).reshape(-1, *self._target_shape)


def _in_order(x: Any, y: np.ndarray, weights: Any) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """The rows sorted, with whole-number weights as repeats, so that the same data in any form gives the same net."""
    keys = np.random.default_rng(0).standard_normal(x.shape[1])
    order = [*y.reshape(len(y), -1).T, (x * keys).sum(1) if isinstance(x, np.ndarray) else x @ keys]
    if weights is None:
        return x[rows := np.lexsort(order)], y[rows], None
    weights = check_array(
        np.full(len(y), weights) if np.isscalar(weights) else weights,
        ensure_2d=False,
        dtype=float,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (len(y),) or not weights.any():
        raise ValueError(f"sample_weight must be {len(y)} numbers, one for each sample, and not all zero")
    rows = np.lexsort([weights, *order])
    if not (weights % 1).any() and weights.mean() <= MOST_COPIES:
        return x[rows := rows.repeat(weights[rows].astype(int))], y[rows], None
    return x[rows := rows[weights[rows] > 0]], y[rows], weights[rows] / weights.max()


def _passes(count: int, batch_size: int) -> tuple[int, np.ndarray]:
    """The default epochs, and the rows of one. Those of a small table are repeated, as each epoch has its cost."""
    steps, least = max(FEWEST_STEPS, int(12 * sqrt(count))), -(-count // batch_size)
    length = max(least, steps // FEWEST_EPOCHS)
    return max(FEWEST_EPOCHS, steps // length), np.resize(permutation(count, 0), length * batch_size)


def _moments(table: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, which for a constant one is 1."""
    mean = np.average(table.astype(float, copy=False), 0, weights)
    std = np.sqrt(np.average((table - mean) ** 2, 0, weights))
    return mean, np.where(std > 1e-12 * abs(mean), std, 1)


def _type_for(mean: np.ndarray, std: np.ndarray) -> np.dtype:
    """float32 would lose the differences in a column that is far from 0, such as one of dates, or is vast or tiny."""
    return np.dtype(np.float64 if ((abs(mean) > 1e4 * std) | (abs(np.log10(std)) > 30)).any() else np.float32)
