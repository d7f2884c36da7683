"""A running average of the weights, which the planned step keeps."""

import numpy as np

from solvers.compiler import Array, Plan
from solvers.compiler.backend import to_host

from ..model.model import Model
from ..storage import Record


class Average:
    """a ← a + (1 − decay)·(w − a) after each update, but a ← w after the first, as in PyTorch's AveragedModel.

    It covers the parameters and statistics of the layers that are not frozen.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        """Start again with the next update."""
        self.arrays: dict[str, Array] = {}  # keyed like "head/weight"; "share" is the next update's 1 − decay
        self._sources: dict[str, Array] = {}
        self._loads, self._layout = self._model.loads, object()

    @property
    def _current(self) -> dict[str, Array]:
        """The averages, unless weights have since been loaded or a layer replaced."""
        return self.arrays if self._loads == self._model.loads else {}

    def follow(self, decay: float | None) -> object:
        """Lay the averages out like the model's arrays, keeping their values. Returns all that a plan builds in."""
        if decay is None or not self._current:
            self.clear()
        if decay is None:
            return None
        backend, held = self._model.backend, self.arrays
        sources = {key: x for key, x in self._model.arrays(frozen=False).items() if x.dtype.kind == "f"}
        if list(map(id, sources.values())) != list(map(id, self._sources.values())):
            self.arrays = {name: backend.copy_of(x) for name, x in sources.items()}
            self.arrays["share"], self._sources = backend.copy_of(np.ones(())), sources
            self._layout = object()
            for name in self.arrays.keys() & held.keys():
                backend.write(self.arrays[name], held[name])
        if backend.read(self.arrays["share"]) != 1:
            backend.write(self.arrays["share"], np.array(1 - decay))
        self._decay = decay
        return decay, self._layout

    def trace(self, plan: Plan) -> None:
        if self.arrays:
            share = plan.array(self.arrays["share"])
            for name, source in self._sources.items():
                plan.fence()
                a, w = plan.array(self.arrays[name]), plan.array(source)
                plan.assign((a, np.where(share == 1, w, a + share.astype(a.dtype) * (w - a))))
            plan.fence()
            plan.assign((share, 1 - self._decay))

    def write_to(self, twin: Model) -> None:
        """Give a copy of the model the averages, if an update has been taken."""
        if self._current and to_host(self.arrays["share"]) != 1:
            twin.write(self.arrays)

    def save(self, record: Record) -> None:
        record.arrays.update({f"average/{name}": to_host(x) for name, x in self._current.items()})

    def restore(self, record: Record) -> None:
        self.clear()
        saved, shapes = record.folder("average/"), {k: x.shape for k, x in self._model.arrays().items()}
        for name, array in saved.items():
            if array.shape != (shapes | {"share": ()}).get(name):
                raise ValueError(f"its average of {name!r} fits no array of its net")
        self.arrays = saved
