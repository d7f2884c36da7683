"""A cache of plans. They share scratch memory, and those that have gone unused the longest are let go."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from solvers.compiler import Backend, Program, Segment
from solvers.compiler.backend import Scratch, sharing
from solvers.compiler.tracer import planning

T = TypeVar("T")

MOST_ENTRIES = 768
MOST_BYTES = 2**27  # in the plans' own arrays, such as their batches
FEWEST_ENTRIES = 8  # are kept, however large


def size_to_plan(count: int, bits: int, multiple: int = 1) -> int:
    """The least size that holds `count` and has at most so many significant bits, so that few plans serve all.

    It is a positive multiple of `multiple`, which must be a power of two.
    """
    unit = max(multiple, 1 << max(0, count.bit_length() - bits))
    return max(1, -(-count // unit)) * unit


class Joined(NamedTuple):
    """Segments that run one after another."""

    program: Program
    is_one_call: bool  # so that nothing can interrupt it
    segments: Sequence[Segment]  # kept, so that their ids stay theirs


class PlanCache:
    """Keeps the plans that were used most recently. They share scratch memory, so no two may run at once."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._scratch = Scratch()
        self.dropped = 0  # how many have been let go to make room

    def get(self, key: Hashable) -> Any:
        """None if it is not there."""
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
        return entry and entry[0]

    def get_or_make(self, key: Hashable, make: Callable[[], T], size: int = 0) -> T:
        """`size` is the bytes that the plan will have to itself."""
        if key not in self._entries:
            while len(self._entries) >= MOST_ENTRIES or (
                len(self._entries) >= FEWEST_ENTRIES
                and size + sum(x for _, x in self._entries.values()) > MOST_BYTES
            ):
                self._entries.popitem(last=False)
                self.dropped += 1
            with sharing(self._scratch), planning():
                self._entries[key] = make(), size
        return self.get(key)

    def clear(self) -> None:
        self._entries.clear()

    def program(self, backend: Backend, segments: Sequence[Segment]) -> Program:
        return self.joined(backend, segments).program

    def joined(self, backend: Backend, segments: Sequence[Segment]) -> Joined:
        key = tuple(map(id, segments))
        return self.get(key) or self.get_or_make(
            key, lambda: Joined(backend.program(*segments), backend.is_one_call(*segments), segments)
        )
