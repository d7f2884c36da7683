"""What a device must offer, and what all of them share."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from .kernel import Instruction
from .view import Buffer, Shape, View

Array = Any  # of NumPy or CuPy
Segment = Sequence[Any]  # a compiled plan: launches that only their back end understands
Program = Callable[[int], None]  # replays so many times, perhaps without waiting for the device

Scratch = WeakValueDictionary[object, Array]  # memory that lasts for as long as any plan uses it

# By each card's number, the context of any work on it. Its back end puts that here.
CARDS_IN_USE: dict[int, Callable[..., AbstractContextManager[object]]] = {}

_scratch: ContextVar[Scratch] = ContextVar("scratch")


class Upcoming(NamedTuple):
    """Rows that are soon to be gathered from each of some row-major arrays: order[cursor[0]:][:size]."""

    cursor: Array
    order: Array
    size: int
    arrays: Sequence[Array]


@contextmanager
def sharing(scratch: Scratch) -> Iterator[None]:
    """Plans compiled meanwhile take their scratch memory from here. They must never run at the same time."""
    token = _scratch.set(scratch)
    try:
        yield
    finally:
        _scratch.reset(token)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For NumPy's work between kernels. Two pools that spin for the same cores make a step many times slower.

    threadpoolctl's own `limit` first asks each library for its version, which takes as long as a small net's step.
    """
    pools = [(blas, count) for blas in _blas_libraries() if (count := blas.get_num_threads() or 1) > 1]
    try:
        for blas, _ in pools:
            blas.set_num_threads(1)
        yield
    finally:
        for blas, count in pools:
            blas.set_num_threads(count)


@cache
def _blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


class Backend:
    """Memory is the host's unless a subclass says otherwise."""

    name: str
    lanes = 1  # how many float32 neighbours in memory a kernel handles as one
    accumulator: Any = np.dtype(np.float64)  # the least type in which a long sum keeps float32's accuracy

    def compile(self, instructions: Sequence[Instruction | None]) -> Segment:
        """The launches for a plan's instructions, once those are `optimized`."""
        raise NotImplementedError

    def program(self, *segments: Segment) -> Program:
        """The segments one after another. It keeps alive all the memory that they use."""
        raise NotImplementedError

    def is_one_call(self, *segments: Segment) -> bool:
        """Whether their program runs to its end in one native call, on memory that the host can read."""
        return False

    def borrowing(self, segment: Segment, array: Array) -> Callable[[np.ndarray], None] | None:
        """If it pays, a function that runs the segment once on a row-major stand-in for an array that it reads."""
        return None

    def prefetching(self, segment: Segment, upcoming: Upcoming) -> Segment:
        """The same work, during which those rows are brought into the cache if that pays."""
        return segment

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        """A row-major array that starts on a cache line, and has another after its end that a kernel may read."""
        size = prod(shape) * np.dtype(dtype).itemsize
        raw = np.zeros(size + 128, np.uint8)
        return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)

    def write(self, target: Array, values: Array) -> None:
        """target[...] = values, which broadcast to its shape and may lie on any device."""
        target[...] = to_host(values)

    def read(self, array: Array) -> np.ndarray:
        """The array on the host, once all work on it is done. It may or may not be a copy."""
        return array

    def upload(self, values: Array) -> Array:
        """A row-major array on the device, not to be written: it may be `values` itself."""
        return np.require(to_host(values), requirements=["C", "A"])

    def window(self, view: View) -> Array:
        """An array that shows a view of one mode to each axis."""
        assert view.buffer
        array, size = view.buffer.array, view.buffer.dtype.itemsize
        first = np.lib.stride_tricks.as_strided(array, (2,), (view.offset * size,))[1:]
        return np.lib.stride_tricks.as_strided(first, view.shape, [stride * size for stride in view.strides])

    def fits(self, size: int) -> bool:
        """Whether data of so many bytes should be kept on the device whole."""
        return True

    def zeros_in_order(self, shape: Shape, dtype: Any, order: Sequence[int]) -> Array:
        """Zeros whose axes lie in memory in this order, outermost first."""
        return self.zeros(tuple(shape[axis] for axis in order), dtype).transpose(np.argsort(order).tolist())

    def zeros_like(self, array: Array, dtype: Any = None) -> Array:
        return self.zeros_in_order(array.shape, dtype or array.dtype, memory_order(array))

    def copy_of(self, array: Array) -> Array:
        """A copy on this device, laid out the same."""
        copy = self.zeros_like(array)
        self.write(copy, array)
        return copy

    def allocate(self, stages: Sequence[Sequence[Buffer]]) -> None:
        """Give memory to the scratch buffers of stages that run in turn, reusing what is no longer needed."""
        last_use = {buffer: index for index, buffers in enumerate(stages) for buffer in buffers}
        free: dict[object, list[Array]] = defaultdict(list)
        taken: Counter[object] = Counter()
        shared = _scratch.get(None)

        def kind(buffer: Buffer) -> object:
            return buffer.dtype, buffer.padding, buffer.size.bit_length()

        def fresh(buffer: Buffer) -> Array:
            if shared is None:
                return self.zeros((buffer.size,), buffer.dtype)
            taken[kind(buffer)] += 1
            array = shared.get(key := (kind(buffer), taken[kind(buffer)]))
            if array is None or array.size < buffer.size:
                # One that has to grow is rounded up, so that it grows only once.
                size = buffer.size if array is None else 2 ** buffer.size.bit_length()
                array = shared[key] = self.zeros((size,), buffer.dtype)
            return array

        for index, buffers in enumerate(stages):
            for buffer in buffers:
                if buffer.array is None:
                    spare = [k for k, array in enumerate(free[kind(buffer)]) if array.size >= buffer.size]
                    buffer.array = free[kind(buffer)].pop(spare[-1]) if spare else fresh(buffer)
            for buffer in buffers:
                if buffer.scratch and last_use[buffer] == index:
                    free[kind(buffer)].append(buffer.array)


def buffers_of(instructions: Sequence[Instruction]) -> list[Buffer]:
    return list(dict.fromkeys(x.value.buffer for each in instructions for x in each.reads + each.writes))


def memory_order(array: Array) -> list[int]:
    """Its axes as they lie in memory, outermost first."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def is_on_gpu(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def on_card_of(array: object) -> AbstractContextManager[object]:
    """The context in which to compute with an array: its card is selected, and our own work there comes first."""
    if not is_on_gpu(array):
        return nullcontext()
    card = array.device  # type: ignore[attr-defined]
    return CARDS_IN_USE[card.id](array) if card.id in CARDS_IN_USE else card


def to_host(values: Any) -> np.ndarray:
    """A NumPy array of anything like one, from CuPy, PyTorch or JAX too. Floats that NumPy lacks become float32."""
    if type(values) is np.ndarray and values.dtype.isbuiltin == 1:
        return values
    if is_on_gpu(values):
        order = memory_order(values)
        with on_card_of(values):  # read in the order of its memory, which even a full card has room for
            return values.transpose(order).get().transpose(np.argsort(order))
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    elif isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = list(map(to_host, values))
    array = np.asarray(values)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array
