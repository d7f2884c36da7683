"""The processes that share a run: here just one. `parallel.replicas` has the same methods for several."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from solvers.checks import warn
from solvers.compiler import Segment

from ..model.model import Model
from ..runtime.step import PlannedStep

T = TypeVar("T")


class SingleProcess:
    """A process on its own, which has nobody to ask. `Replicas` says what each method is for."""

    rank, size = 0, 1
    has_communicator = False

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        """Warn once for all of them."""
        if not self.rank:
            warn(message, category)

    def share(self, samples: int) -> range:
        """This rank's rows of a batch. The lower ranks take any that are left over."""
        each, extra = divmod(samples, self.size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def any(self, flag: bool) -> bool:
        return flag

    def total(self, *numbers: float) -> list[float]:
        return list(numbers)

    def gathered(self, thing: T) -> list[T]:
        return [thing]

    def require_same(self, describe: Callable[[], Mapping[str, object]]) -> None:
        pass

    def on_first(self, action: Callable[[], T]) -> T:
        return action()

    def holding_interrupts(self) -> AbstractContextManager[None]:
        return nullcontext()

    def vote(self, stop: bool, pace: int) -> tuple[bool, int]:
        return stop, pace

    def summing(self, step: PlannedStep) -> list[Segment]:
        return []

    def place(self, model: Model) -> None:
        pass
