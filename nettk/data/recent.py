"""A cache of plans. Each holds scratch memory, so those that have gone unused the longest are let go."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from solvers.compiler import Backend, Program, Segment

T = TypeVar("T")


class Recent(OrderedDict[Hashable, Any]):
    def get_or_make(self, key: Hashable, make: Callable[[], T], most: int = 12) -> T:
        if key not in self:
            while len(self) >= most:
                self.popitem(last=False)
            self[key] = make()
        self.move_to_end(key)
        return self[key]

    def program(self, backend: Backend, segments: Sequence[Segment]) -> Program:
        """The segments joined. The program is kept with them, so that their ids stay theirs."""
        key = tuple(map(id, segments))
        return self.get_or_make(key, lambda: (backend.program(*segments), segments))[0]
