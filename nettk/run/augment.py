"""Takes a batch through the `augment` function that was given to a fit."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from solvers.checks import prefixing
from solvers.compiler.backend import to_host

from ..data.batch import Batch, Source
from ..data.columns import LENGTHS, WEIGHTS, Role, X, Y
from ..model.model import as_given
from ..model.samples import labelled
from .engine import Engine


def augmented(engine: Engine, augment: Callable[..., Any], source: Source, number: int) -> Source:
    """The changed batch. Its `number` in the run seeds the generator that `augment` is given."""
    arrays, run = _on_host(engine, source), engine.run
    x, y, weights = (
        as_given({role.name: np.array(x) for role, x in arrays.items() if role.kind == kind})
        if source.shape.has(kind)
        else None
        for kind in (X, Y, WEIGHTS)
    )
    result = augment(x, y, np.random.default_rng([run.options.seed, number]))
    if result is None:
        raise TypeError("augment(x, y, rng) must return x, or (x, y)")
    parts = result if isinstance(result, tuple) else (result, y)
    x, y, weights = [*parts, weights][:3]
    if len(parts) == 2 and _moves_targets(arrays, y):
        engine.processes.warn(
            "augment has changed y, but a sample_weight for each position stays where it is; "
            "use the loss's ignore_label, or change all three in a loader"
        )
    with prefixing("the result of augment"):
        return Source.of(labelled(run.model, x, y, weights).columns)


def _on_host(engine: Engine, source: Source) -> dict[Role, np.ndarray]:
    shape, step = source.shape, engine.step
    if any(field.capacity for field in shape.fields) or shape.has(LENGTHS):
        raise ValueError("augment takes dense batches; change sparse or ragged ones in the iterable itself")
    batch = step.plans.get_or_make(("augment", shape), lambda: Batch(step.backend, shape), shape.bytes)
    source.fill(batch, 0)
    return {role: step.backend.read(array) for role, array in batch.by_role.items()}


def _moves_targets(before: Mapping[Role, np.ndarray], y: Any) -> bool:
    """Whether any head that has a weight for each position now has other targets."""
    heads = (role.name for role, weights in before.items() if role.kind == WEIGHTS and weights.ndim > 2)
    after = y if isinstance(y, Mapping) else {"": y}
    kept = (name for name in heads if Role(Y, name) in before and after.get(name) is not None)
    return not all(np.array_equal(before[Role(Y, x)], to_host(after[x]), equal_nan=True) for x in kept)
