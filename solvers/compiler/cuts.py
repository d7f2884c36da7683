"""Cuts kernels into slices that do not depend on each other, as the samples of a batch mostly do not.

Nothing here knows what a batch is. Each kernel is cut along one of its loops, such that no slice touches what
another one writes. A CPU's thread, or a GPU's block, can then take its slice through all the kernels alone.
"""

from collections.abc import Sequence

from .kernel import Kernel, Node
from .view import Buffer, View


class Cuts:
    """Flattened kernels, and how each is cut. `add` replaces what it changes, so a shallow copy is safe from it."""

    def __init__(self) -> None:
        self.cuts: dict[Kernel, int] = {}  # the loop along which each is cut
        self.periods: dict[Buffer, int | None] = {}  # the elements that all slices span, if they are apart
        self.written: set[Buffer] = set()

    def add(self, kernel: Kernel, cut: int) -> bool:
        """Whether, with the kernel cut along this loop, the slices still do not depend on each other."""
        if kernel.ordered or kernel.guard != next(iter(self.cuts), kernel).guard:
            return False
        stores = kernel.early if cut in kernel.reduced else kernel.stores  # a sum is stored after all slices
        self.cuts, self.periods = self.cuts | {kernel: cut}, dict(self.periods)
        self.written = self.written | {target.value.buffer.whole for target, _ in stores}
        strides: dict[Buffer, int] = {}
        for x in (node for node in kernel.nodes if node.op == "load"):
            whole, period = x.value.buffer.whole, _period(x, kernel.shape, cut)
            if self.periods.setdefault(whole, period) != period:
                self.periods[whole] = None
            if strides.setdefault(whole, x.value.strides[cut]) != x.value.strides[cut]:
                return False
            if whole in self.written and not self.periods[whole]:
                return False
        return True


def rows_first(kernel: Kernel) -> list[int]:
    """The loops that it does not sum over, in the order in which they lie in its result."""
    return sorted(kernel.kept, key=lambda loop: -abs(kernel.writes[0].value.strides[loop]))


def _period(access: Node, shape: Sequence[int], cut: int) -> int | None:
    """If each index of the cut loop has its own stretch of memory, in each row of that, their total length."""
    view = access.value
    if access.args or (stride := view.strides[cut]) <= 0:
        return None
    period, rows = stride * shape[cut], view.buffer.by_turn or View(None, ((),))
    pitch = view.buffer.whole.pitch or period
    others = [mode for loop, axis in enumerate((*view.axes, rows.axes[0])) if loop != cut for mode in axis]
    within_row = tuple(mode for mode in others if mode[1] % pitch)
    low, high = View(None, (within_row,), (view.offset + rows.offset) % pitch).span
    return period if low >= 0 and high < stride and period <= pitch else None
