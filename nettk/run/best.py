"""The weights of a run's best epoch, which `EarlyStopping(restore_best=True)` ends a fit with."""

from math import inf

import numpy as np

from solvers.checks import Whole, checked

from ..model.model import Model
from ..storage import Record


class BestWeights:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self._contest, self._score = "", inf
        self._restored_at: int | None = None  # the step at which the net last got them

    def offer(self, contest: str, score: float) -> None:
        """Keep the present weights if their score is the lowest. `contest` says what the scores measure."""
        if score < (self._score if contest == self._contest else inf):
            arrays, read = self._model.arrays(), self._model.backend.read
            self._arrays = {"/".join(key): np.array(read(array)) for key, array in arrays.items()}
            self._contest, self._score, self._restored_at = contest, score, None

    def put_back(self, contest: str, step: int) -> bool:
        """Give the net those weights. False if there are none, or it has had them and not trained since."""
        if contest != self._contest or step == self._restored_at or not self._fit():
            return False
        for key, array in self._model.arrays().items():
            self._model.backend.write(array, self._arrays["/".join(key)])
        self._restored_at = step
        return True

    def _fit(self) -> bool:
        shapes = {"/".join(key): array.shape for key, array in self._model.arrays().items()}
        return shapes == {name: array.shape for name, array in self._arrays.items()}

    def save(self, record: Record) -> None:
        if self._arrays:
            record.settings["best"] = [self._contest, self._score, self._restored_at]
            record.arrays.update({f"best/{name}": array for name, array in self._arrays.items()})

    def restore(self, record: Record) -> None:
        self.clear()
        if saved := record.settings.get("best"):
            self._contest, self._score, self._restored_at = checked(
                "best", tuple[str, float, Whole | None], saved
            )
            self._arrays = record.folder("best/")
