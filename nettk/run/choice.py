"""What `Trainer(net)` chooses when it is given no solver. docs/tuning.md has the rules and their evidence."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from solvers import AdamW, Solver, WhitenedAdam
from solvers.checks import Count, Positive, Whole, checked
from solvers.compiler.backend import to_host

from ..layers import Embedding, Layer, Positions
from ..layers.initializers import initial_values
from ..layers.layer import is_bias, lazy_axis
from ..model.model import Model
from ..storage import Record
from .plateau import Plateau
from .schedules import Linear, Schedule

RATE = 0.08
FINE_TUNING = 0.25  # of the rate, for weights that have been trained before
STRUCTURED = 1.1  # times the largest singular value of noise, which training soon leaves behind

Target = tuple[int | None, int | None]  # a fit's `epochs` and `steps`


class Outlook(NamedTuple):
    """What is known of the training to come."""

    target: Target = (None, None)
    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 128


class Choice:
    """Each layer's solver follows from its shapes, from what its weights were like, and from the outlook."""

    def __init__(self, model: Model) -> None:
        self._model, self.outlook = model, Outlook()
        self._factors: dict[str, float] = {}  # on each layer's rate, from its weights
        self.made_at: int | None = None  # the run's step, once it has been made for a fit or a loop

    def schedule(self) -> Schedule:
        if steps := self.outlook.steps:
            return Linear(steps, warmup=steps // 20)
        return Plateau(1000, 0.3, 0.02, warmup=50)

    def solver_for(self, path: str) -> Solver:
        layer, outlook = self._model.layers[path], self.outlook
        rate = _rounded(RATE * self._factors[path] * (1 if outlook.steps else 0.5))
        if not _matrices(layer) or isinstance(layer, Embedding | Positions):
            return AdamW(rate, betas=(0.9, 0.99), eps=1e-12, weight_decay=0)
        is_lazy = any(lazy_axis(parameter) is not None for parameter in layer.params.values())
        decay = 0.01 if outlook.epochs is None else _rounded(np.clip(0.007 * (outlook.epochs - 2), 0, 0.02))
        return WhitenedAdam(rate, rank=0 if is_lazy else 8, every=40, weight_decay=decay)

    def look_at_weights(self, paths: Collection[str] | None = None) -> None:
        """Judge from the weights as they are now which layers have been trained, and how large their steps may be."""
        layers = {path: layer for path, layer in self._model.layers.items() if layer.params}
        loaded = {path for path in layers if not self._is_as_drawn(path)}
        is_trained = any(_is_structured(w) for path in loaded for w in _matrices(layers[path]))
        self._factors |= {
            path: _own_factor(layer) * (FINE_TUNING if is_trained and path in loaded else 1)
            for path, layer in layers.items()
            if paths is None or path in paths
        }

    def _is_as_drawn(self, path: str) -> bool:
        """Whether its first weight is still the one that it started with, or a multiple of that."""
        layer = self._model.layers[path]
        name = min(layer.params, key=is_bias)
        w = to_host(layer.params[name].value)
        if isinstance(layer.init, np.ndarray):
            return not any(map(_is_structured, _matrices(layer)))
        if isinstance(layer.init, str) and layer.init == "given":
            return False
        init = (
            layer.init if layer.init and not is_bias(name) else self._model.wiring.declared[path][name].init
        )
        drawn = initial_values(init, w.shape, self._model.seed, f"{path}.{name}")
        return np.allclose(w * np.linalg.norm(drawn), drawn * np.linalg.norm(w), rtol=1e-3, atol=0)

    def save(self, record: Record) -> None:
        if self._factors:
            record.settings["choice"] = [list(self.outlook), self._factors, self.made_at]

    def restore(self, record: Record) -> None:
        kinds = tuple[tuple[Whole | None, Whole | None], Count | None, Positive | None, Count]
        outlook, factors, self.made_at = checked(
            "choice",
            tuple[kinds, Mapping[str, Positive], Whole | None],
            record.settings.get("choice", (Outlook(), {}, None)),
        )
        self.outlook, self._factors = Outlook(*outlook), dict(factors)


def _matrices(layer: Layer) -> list[np.ndarray]:
    return [to_host(p.value) for p in layer.params.values() if p.value.ndim > 1]


def _own_factor(layer: Layer) -> float:
    """WhitenedAdam scales its steps to the weights itself. AdamW, which tables and vectors get, does not."""
    if isinstance(layer, Embedding):
        return 0.25 * (_rounded(np.sqrt(np.mean(_matrices(layer)[0] ** 2))) or 1)
    return 1 if _matrices(layer) and not isinstance(layer, Positions) else 0.1


def _is_structured(w: np.ndarray) -> bool:
    """Whether it has a stronger direction than independent numbers would: rms·(√rows + √columns)."""
    w = w.reshape(len(w), -1)
    w = w / (np.linalg.norm(w) / sqrt(prod(w.shape)) or 1)
    direction = np.random.default_rng(0).standard_normal(len(w), np.float32)
    for _ in range(10):
        direction = w @ (direction / (np.linalg.norm(direction) or 1) @ w)
    return sqrt(np.linalg.norm(direction)) > STRUCTURED * sum(map(sqrt, w.shape))


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
