"""The weights of a run's best epoch, which `EarlyStopping(restore_best=True)` ends a fit with."""

from math import inf

import numpy as np

from solvers.checks import Whole, checked

from ..model.model import Model
from ..storage import Record


class BestWeights:
    """A host copy of the model's arrays at the lowest score so far."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        self._contest, self._score = "", inf
        self._restored_at: int | None = None  # the step at which the net got them; None until it has

    def offer(self, contest: str, score: float) -> bool:
        """Keep the present weights if their score is the lowest, and say so. `contest` names what is measured."""
        if is_best := score < (self._score if contest == self._contest else inf):
            self._arrays = {
                key: np.array(self._model.backend.read(x)) for key, x in self._model.arrays().items()
            }
            self._contest, self._score, self._restored_at = contest, score, None
        return is_best

    def reopen(self) -> None:
        """A fit begins that is to end with the best weights. Training of any other kind is not undone."""
        self._restored_at = None

    def put_back(self, contest: str, step: int) -> bool:
        """Give the net those weights. False if there are none, or it has had them."""
        own, best = (
            {key: x.shape for key, x in each.items()} for each in (self._model.arrays(), self._arrays)
        )
        if contest != self._contest or self._restored_at is not None or own != best:
            return False
        self._model.write(self._arrays)
        self._restored_at = step
        return True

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
