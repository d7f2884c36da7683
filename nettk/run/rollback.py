"""Copies of a run's state to go back to when it diverges."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from solvers.compiler import Array, Backend

from ..storage import Record

INTERVAL = 100  # steps between copies
SLOWING = 0.5  # of the rate, at each rollback


class Snapshots:
    """A run is ruined some steps before it shows, so a copy is trusted only once a later one has been made."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.good: dict[str, np.ndarray] = {}
        self.recent: dict[str, np.ndarray] = {}

    def match(self, arrays: Mapping[str, Array]) -> bool:
        """Whether both copies are of arrays like these."""
        kinds = [
            {name: (array.shape, array.dtype) for name, array in x.items()}
            for x in (arrays, self.good, self.recent)
        ]
        return kinds[0] == kinds[1] == kinds[2]

    def take(self, arrays: Mapping[str, Array], backend: Backend) -> None:
        copies = {name: np.array(backend.read(array)) for name, array in arrays.items()}
        if all(np.isfinite(copy).all() for copy in copies.values()):
            self.good, self.recent = self.recent if self.match(arrays) else copies, copies

    def roll_back(self, arrays: Mapping[str, Array], backend: Backend) -> None:
        self.recent = self.good
        for name, copy in self.good.items():
            backend.write(arrays[name], copy)

    def save(self, record: Record) -> None:
        for age, copies in (("good", self.good), ("recent", self.recent)):
            if record.settings["on_nonfinite"] == "rollback":
                record.arrays.update({f"rollback/{age}/{name}": copy for name, copy in copies.items()})

    def restore(self, record: Record) -> None:
        self.good, self.recent = record.folder("rollback/good/"), record.folder("rollback/recent/")
