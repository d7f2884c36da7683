"""Launches, recorded once as a CUDA graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .launch import Launch


@dataclass
class Branches:
    """Launches that may run at the same time. Outside a graph they take turns."""

    launches: Sequence[Launch]

    def __call__(self) -> None:
        for launch in self.launches:
            launch()


class Graph:
    def __init__(self, cuda: Any, levels: Sequence[Branches]) -> None:
        self._levels = levels  # CuPy's graph does not keep their arrays alive
        # Nothing runs on these streams, but the default one cannot capture.
        main, *sides = (cuda.Stream(non_blocking=True) for _ in range(max(len(x.launches) for x in levels)))
        with main:
            main.begin_capture()
            try:
                for level in levels:
                    _capture(cuda, level.launches, main, sides)
            finally:
                self._graph = main.end_capture()

    def __call__(self) -> None:
        self._graph.launch()


def _capture(cuda: Any, launches: Sequence[Launch], main: Any, sides: Sequence[Any]) -> None:
    """During a capture, waiting for an event makes an edge of the graph."""
    (first, *others), events = launches, []
    for side, launch in zip(sides, others, strict=False):
        side.wait_event(fork := main.record(cuda.Event(disable_timing=True)))
        with side:
            launch()
        events.append((fork, side.record(cuda.Event(disable_timing=True))))
    first()
    for _, join in events:
        main.wait_event(join)
