"""The checks that stand in for a GPU catch planted faults."""

import gc
import inspect
from contextlib import contextmanager

import numpy as np
import pytest
from compiler_report import CUPY_FLAGS
from support.traced import traced

import solvers
from solvers.compiler.backend import to_host
from solvers.compiler.cuda import Cuda, graph, launch, schedule
from solvers.compiler.cuda.product import TILES
from solvers.compiler.fusion import optimized
from solvers.compiler.kernel import Node

pytestmark = pytest.mark.usefixtures("stand_in", "without_spills")


@pytest.fixture
def caught(stand_in):
    @contextmanager
    def raises(words):
        with pytest.raises((AssertionError, RuntimeError), match=words):
            yield
        stand_in.synchronize()
        stand_in.faults.clear()

    return raises


WORK = {
    "map": (lambda x: x * 3, (300,)),
    "reduce": (lambda x: x.sum(1), (3, 170)),
    "tail": (lambda x: x / x.sum(), (1000,)),
    "two stages": (lambda x: x.sum(), (9000,)),
    "product": (lambda x: x @ x.T, (20, 70)),
}


@pytest.mark.parametrize(
    "kind, right, wrong, found",
    [
        ("reduce", "__syncthreads();", "", "shared memory"),
        ("product", "break;\n      __syncthreads();", "break;", "race in shared memory"),
        ("product", "}\n    __syncthreads();", "}", "shared memory"),
        ("reduce", "__syncthreads();", "if (threadIdx.x != 3) __syncthreads();", "the same barrier"),
        ("map", "result >= results", "result > results", "past the end"),
        ("reduce", "turn < turns", "turn <= turns", "past the end"),
        ("product", "row < rows", "row <= rows", "past the end|race in global"),
        ("product", "d < DEPTH", "d <= DEPTH", "outside a shared array"),
        ("map", "block * THREADS + thread", "thread", "race in global memory"),
        ("reduce", "smaller(span, 32)", "smaller(span, 32 - thread)", "the same barrier or shuffle"),
        ("tail", "__syncthreads();\n  if (gridDim.x == 1)", "if (gridDim.x == 1)", "race in global memory"),
        ("two stages", "__threadfence();\n    is_last", "is_last", "race in global memory"),
        ("two stages", "1;\n    __threadfence();", "1;", "race in global memory"),
        ("two stages", "is_last;\n  __syncthreads();", "is_last;", "race in global memory"),
        ("two stages", "== gridDim.x - 1", "== 0", "not equal|race"),
        ("two stages", "turn * 4", "turn * 2", "misaligned"),
        ("map", " * v2;", " * (v2 + 0.1);", "stray float64"),
        ("map", "float f0_v2_value", "double f0_v2_value", "not equal"),
        ("map", " * v2;", " * INFINITY;", "NVRTC refused"),
        ("product", "bounds__(256)", "bounds__(1024, 2)", "spill|not in registers"),
    ],
)
def test_a_fault_in_a_kernel_is_caught(monkeypatch, caught, kind, right, wrong, found):
    function, shape = WORK[kind]
    x, write_source = np.ones(shape, np.float32), launch.source_of
    if "spill" in found:
        monkeypatch.setattr("solvers.compiler.cuda.product._Product.quickest", lambda _: (TILES[3], 1))
    np.testing.assert_array_equal(traced("cuda", function, x), function(x))
    monkeypatch.setattr(launch, "source_of", lambda *args: write_source(*args).replace(right, wrong))
    with caught(found):
        np.testing.assert_array_equal(traced("cuda", function, x), function(x))


def two_steps_at_two_rates(cupy):
    parameter, solver = solvers.Parameter(cupy.zeros(40, np.float32)), solvers.SGD(lr=1.0)
    parameter.grad = 1
    solver.step({"w": parameter})
    for _ in range(2):  # the first read waits, and the second lets go of what the finished work used
        to_host(parameter.value)
    gc.collect()
    solver.lr = 0.5
    solver.step({"w": parameter})
    np.testing.assert_array_equal(parameter.value.get(), -1.5)


def test_a_new_rate_needs_no_new_capture(stand_in, cupy):
    stand_in.counts.clear()
    two_steps_at_two_rates(cupy)
    assert stand_in.counts["captures"] == 1


def test_a_rate_frozen_into_the_graph_is_caught(cupy, monkeypatch):
    compile_steps = Cuda.compile

    def by_value(backend, kernel):
        settings = [x for x in kernel.reads if x.dtype == np.float64 and not x.value.buffer.scratch]
        values = {x: Node("const", x.dtype, (), backend.window(x.value).item()) for x in settings}
        return kernel.rewritten(swaps=values)

    monkeypatch.setattr(
        Cuda,
        "compile",
        lambda self, steps: compile_steps(self, [by_value(self, x) for x in optimized(steps)]),
    )
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        two_steps_at_two_rates(cupy)


def test_a_float64_passed_for_a_float_is_caught(monkeypatch):
    on_device = launch.Launch._on_device

    def widened(self, x):
        return np.float64(x) if isinstance(x, np.float32) else on_device(self, x)

    monkeypatch.setattr(launch.Launch, "_on_device", widened)
    with pytest.raises(TypeError, match="takes `float .* not a numpy.float64"):
        traced("cuda", lambda x: x * 3, np.ones(5, np.float32))
    monkeypatch.setattr(launch, "check_arguments", lambda *_: None)
    assert not (traced("cuda", lambda x: x * 3, np.ones(5, np.float32)) == 3).any()


def test_a_buffer_freed_under_a_graph_is_caught(cupy, monkeypatch, caught):
    monkeypatch.setattr(graph.Graph, "_levels", property(fset=lambda *_: None), raising=False)
    with caught("freed"):
        two_steps_at_two_rates(cupy)


def test_dependent_launches_on_two_branches_are_caught(monkeypatch):
    function, x = lambda x: (x @ x) @ x, np.ones((20, 20), np.float32)
    np.testing.assert_array_equal(traced("cuda", function, x), function(x))
    levels = schedule.levels
    monkeypatch.setattr(schedule, "levels", lambda jobs: [sum(levels(jobs), [])[::-1]])
    assert (traced("cuda", function, x) != function(x)).all()


def test_work_on_two_streams_with_no_event_is_caught(cupy):
    x = cupy.zeros(3, np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x.set(np.ones(3, np.float32))
    assert not x.get().any()
    cupy.cuda.Stream.null.wait_event(stream.record())
    assert x.get().all()


def test_a_kernel_on_another_cards_memory_is_caught(cupy, caught):
    with cupy.cuda.Device(1):
        x = cupy.zeros(3, np.float32)
    clear = cupy.RawKernel('extern "C" __global__ void clear(float* x) { *x = 0; }', "clear")
    with caught("another card"):
        clear((1,), (1,), (np.uint64(x.data.ptr),))
        cupy.cuda.Device().synchronize()


@pytest.mark.parametrize(
    "action",
    [
        lambda x, stream: x @ x,
        lambda x, stream: x.get(),
        lambda x, stream: x.set(np.ones((2, 2), np.float32)),
        lambda x, stream: stream.synchronize(),
    ],
)
def test_capture_refuses_cublas_and_the_host(cupy, action):
    x = cupy.zeros((2, 2), np.float32)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="[Cc]aptur"):
            action(x, stream)
        stream.end_capture()


def test_nvrtc_is_checked_with_the_flags_that_cupy_adds(cupy):
    compiler = inspect.getsource(cupy.cuda.compiler)
    assert all(f"'{flag}'" in compiler for flag in CUPY_FLAGS if not flag.startswith("--std"))
