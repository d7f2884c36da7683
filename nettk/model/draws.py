"""Which random numbers a net's passes get when a user runs them directly, with no trainer."""

from collections.abc import Sequence

from ..data.columns import Column, X
from ..data.feed import fingerprint

RECALLED = 16  # a forward pass forgets the dropout of those that came this many passes before it


class Draws:
    """Numbers the passes in training mode. A pass's number, its *draw*, seeds its dropout.

    A backward pass must repeat the draw of the forward pass that it belongs to, and finds that by its inputs.
    """

    def __init__(self) -> None:
        self.count = 0  # the passes so far, which is also the next new draw
        self._awaits_backward = False  # whether the latest went only forward
        self._forward: dict[str, int] = {}  # the latest few such draws, by their inputs' fingerprint

    def note(self, draw: int) -> None:
        """Count a pass. One that repeats an earlier draw does not set the count back."""
        self.count, self._awaits_backward = max(draw, self.for_backward) + 1, False

    def note_forward_only(self, draw: int, columns: Sequence[Column], is_random: bool) -> None:
        """The pass that has just been counted may yet be followed by a backward one."""
        self._awaits_backward = True
        if is_random:
            draws = self._forward | {fingerprint(columns, [X]): draw}
            self._forward = {inputs: n for inputs, n in draws.items() if n > draw - RECALLED}

    def of_forward_pass(self, columns: Sequence[Column], is_last_use: bool = False) -> int | None:
        """The draw of a recent forward pass on these inputs, if there was one and it drew anything."""
        find = self._forward.pop if is_last_use else self._forward.get
        return find(fingerprint(columns, [X]), None) if self._forward else None

    @property
    def for_backward(self) -> int:
        """The draw where `of_forward_pass` finds none: the latest if that went only forward, and else a new one."""
        return self.count - self._awaits_backward
