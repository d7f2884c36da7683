"""What a file holds, in memory: JSON settings and named arrays."""

from typing import Any, NamedTuple

import numpy as np

from .reader import StoredArray


class Record(NamedTuple):
    """Settings and named arrays. The arrays may be someone's live ones, or still be lying in an open file."""

    settings: dict[str, Any]
    arrays: dict[str, Any]

    def array(self, name: str) -> np.ndarray:
        """A copy of one array."""
        array = self.arrays[name]
        return array.read() if isinstance(array, StoredArray) else np.array(array)

    def folder(self, prefix: str) -> dict[str, np.ndarray]:
        """Copies of the arrays whose names have this prefix, by the rest of their names."""
        names = (name for name in self.arrays if name.startswith(prefix))
        return {name.removeprefix(prefix): self.array(name) for name in names}

    def copied(self) -> "Record":
        return Record(self.settings, self.folder(""))
