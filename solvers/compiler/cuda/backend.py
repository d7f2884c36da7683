"""Memory, streams and graphs: every call that is made to CuPy."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from ..backend import CARDS_IN_USE, Array, Program, Segment, buffers_of, is_on_gpu, memory_order, to_host
from ..fusion import optimized
from ..kernel import Call, Instruction, Loop
from ..view import Shape, View
from . import driver
from .graph import Branches, Graph
from .launch import Card, Launch
from .loops import loop_jobs
from .product import product_jobs
from .recurrence import recurrence_job
from .schedule import Level, Repeated, Stage, grouped, levels
from .streams import Streams

# Left alone, the compiler fuses a * b + c in one kernel and not in the next. Then a value that the backward
# pass recomputes could differ from the forward one, and max pooling would not find its maximum again.
OPTIONS = ("--fmad=false",)
STAGED_BYTES = 2**26  # an upload up to this size is copied on the host rather than waited for

_INSTALL = 'in nettk\'s folder, run pip install ".[cuda13]", or ".[cuda12]" if nvidia-smi shows CUDA 12'
_starting = threading.RLock()


def card(index: int) -> "Cuda":
    """The one back end of a card. Threads take turns, because CuPy's first loading of NVRTC is not safe for them."""
    with _starting:
        return _card(index)


@cache
def _card(index: int) -> "Cuda":
    return Cuda(index)


def describe_cards() -> dict[str, str]:
    """Each card's device name, with its model and the software that drives it."""
    cupy = _working_cupy()
    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    software = f"CuPy {cupy.__version__}, driver for CUDA {major}.{minor}"
    return {
        f"cuda:{index}": f"{cupy.cuda.runtime.getDeviceProperties(index)['name'].decode()}, {software}"
        for index in range(cupy.cuda.runtime.getDeviceCount())
    }


class Cuda(Card):
    """Whatever reads or writes a card's memory does so inside `_current`, which knows its streams."""

    accumulator = np.dtype(np.float32)  # its sums are trees, and most cards are very slow in float64

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self._cupy = cupy = _working_cupy()
        if index >= (count := cupy.cuda.runtime.getDeviceCount()):
            raise ValueError(f'there is no "{self.name}": this machine\'s GPUs are numbered 0 to {count - 1}')
        self._current = CARDS_IN_USE.setdefault(index, Streams(cupy.cuda, index).current)
        self._kernels: dict[str, Any] = {}
        self._can_capture = True
        try:
            self.kernel('extern "C" __global__ void nettk_probe() {}', "nettk_probe")
        except Exception as error:  # a missing NVRTC, a card too old for it and a busy one share no class
            raise RuntimeError(
                f"CuPy cannot load a kernel on {self.name} ({error}). If a library is missing: {_INSTALL}"
            ) from error

    # Memory

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        array = self._empty(shape, dtype)
        with self._current(array) as stream:
            array.data.memset_async(0, array.nbytes, stream)
        return array

    def _empty(self, shape: Shape, dtype: Any) -> Array:
        with self._current():
            return self._cupy.empty(shape, np.dtype(dtype).newbyteorder("="))

    def write(self, target: Array, values: Array) -> None:
        is_here = is_on_gpu(values) and values.device.id == self.index
        if not is_here:  # streams of different cards know nothing of each other
            values = to_host(values)
        with self._current(target, is_here and values) as stream:
            if is_here:
                self._cupy.copyto(target, values, casting="unsafe")
            else:
                self._send(target, np.broadcast_to(values, target.shape), stream)

    def _send(self, target: Array, values: np.ndarray, stream: Any) -> None:
        if not target.flags.c_contiguous:
            order = memory_order(target)
            target, values = target.transpose(order), values.transpose(order)
        landing = target if target.flags.c_contiguous else self._empty(target.shape, target.dtype)
        # The caller's array may be pinned, and would then be read only after the caller has moved on.
        is_staged = target.nbytes <= STAGED_BYTES
        if target.size:
            landing.set(values.astype(target.dtype, order="C", copy=is_staged))
        if not is_staged:
            stream.synchronize()
        if landing is not target:
            self._cupy.copyto(target, landing)

    def read(self, array: Array) -> np.ndarray:
        return to_host(array)

    def upload(self, values: Array) -> Array:
        if not is_on_gpu(values):
            values = np.asarray(values)
        elif values.device.id == self.index and values.flags.c_contiguous:
            return values
        array = self._empty(values.shape, values.dtype)
        self.write(array, values)
        return array

    def window(self, view: View) -> Array:
        assert view.buffer
        array = view.buffer.array
        size = array.itemsize
        low, high = View.strided(None, array.shape, array.strides).span
        if view.span[0] * size < low or view.span[1] * size > high:
            raise IndexError(f"elements {view.span} are not all within an array of shape {array.shape}")
        strides = tuple(stride * size for stride in view.strides)
        return self._cupy.ndarray(view.shape, array.dtype, array.data + view.offset * size, strides)

    def fits(self, size: int) -> bool:
        with self._current():
            free, _ = self._cupy.cuda.runtime.memGetInfo()
            return 2 * size <= free + self._cupy.get_default_memory_pool().free_bytes()

    # Compiling

    def kernel(self, source: str, name: str) -> Any:
        """Each source is its own module, so CuPy's cache on disk serves every net that needs it."""
        if source not in self._kernels:
            with self._current():
                self._kernels[source] = self._cupy.RawModule(code=source, options=OPTIONS).get_function(name)
        return self._kernels[source]

    def compile(self, instructions: Sequence[Instruction | None]) -> Segment:
        stages = grouped([work for each in optimized(instructions) for work in self._lowered(each)])
        self.allocate([buffers_of(_instructions_of(stage)) for stage in stages])
        tables: dict[int, Any] = {}
        return [entry for stage in stages for entry in self._entries(stage, tables)]

    def _entries(self, stage: Stage, tables: dict[int, Any]) -> list[Callable[[], None]]:
        if isinstance(stage, Call):
            return [partial(stage.function, *map(self.window, stage.inputs + stage.outputs))]
        if isinstance(stage, Repeated):
            turns = stage.loop.taking_turns(self.window)
            return [self._branches(level, tables) for _ in turns for level in stage.levels]
        return [self._branches(stage, tables)]

    def _branches(self, level: Level, tables: dict[int, Any]) -> Branches:
        return Branches([Launch(self, bundle, tables) for bundle in level])

    def _lowered(self, instruction: Instruction, may_call: bool = True) -> Sequence[Any]:
        if isinstance(instruction, Call):
            return [instruction]
        if isinstance(instruction, Loop) and (job := recurrence_job(instruction.flattened())):
            return [job]
        if isinstance(instruction, Loop):  # a call at each turn would cut the graph into as many pieces
            jobs = [job for kernel in instruction.body for job in self._lowered(kernel, may_call=False)]
            return [Repeated(Loop(tuple(job.kernel for job in jobs), instruction.turns), levels(jobs))]
        if not prod(instruction.shape):
            return []
        kernel = instruction.flattened()
        library = self._library if may_call else lambda: None
        return product_jobs(kernel, library) if kernel.factors else loop_jobs(kernel)

    def _library(self) -> Callable[..., None] | None:
        """cuBLAS's product, where that is installed."""
        return (lambda a, b, out: self._cupy.matmul(a, b, out=out)) if self._has_cublas else None

    @cached_property
    def _has_cublas(self) -> bool:
        with _starting, self._current():
            try:
                return bool(self._cupy.cuda.device.get_cublas_handle())
            except (ImportError, RuntimeError, OSError):
                return False

    # Replaying

    def program(self, *segments: Segment) -> Program:
        pieces: list[Callable[[], None]] = []
        with self._current():
            for kind, run in groupby((entry for segment in segments for entry in segment), type):
                entries = list(run)
                pieces += self._captured(entries) if kind is Branches else entries

        def replay(times: int) -> None:
            with self._current(pieces):
                for _ in range(times):
                    for piece in pieces:
                        piece()

        return replay

    def _captured(self, launches: Sequence[Branches]) -> Sequence[Callable[[], None]]:
        if self._can_capture:
            try:
                return [Graph(self._cupy.cuda, launches)]
            except RuntimeError as error:
                self._can_capture = False
                warnings.warn(
                    f"{self.name} could not capture a CUDA graph ({error}). The same kernels will be "
                    "launched one at a time, which is slower and gives the same results",
                    stacklevel=2,
                )
        return launches


def _instructions_of(stage: Stage) -> list[Instruction]:
    if isinstance(stage, list):
        return [job.kernel for bundle in stage for job in bundle.jobs]
    return [stage.loop if isinstance(stage, Repeated) else stage]


def _working_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        fault = driver.probe()[1]
        also = f". Also, {fault}" if fault else ""
        raise ImportError(f'"cuda" needs CuPy, which did not import ({error}): {_INSTALL}{also}') from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        advice = f"CuPy cannot use this driver ({error}). Update the driver, or {_INSTALL}"
        raise RuntimeError(f'"cuda" cannot run: {driver.probe()[1] or advice}') from error
    return cupy
