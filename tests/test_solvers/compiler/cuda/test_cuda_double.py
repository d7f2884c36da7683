"""The checks that stand in for a GPU: they catch planted faults, and the double resembles CuPy."""

import gc
import inspect
import json
import os
import re
import subprocess
import sys
from functools import reduce

import numpy as np
import pytest
from compiler_report import CUPY_FLAGS
from host_runner import KernelFault
from support import ROOT
from support.traced import traced

import solvers
from solvers.compiler import backend_for
from solvers.compiler.cuda import Cuda, launch
from solvers.compiler.cuda import backend as cuda_backend
from solvers.compiler.cuda.product import TILES
from solvers.compiler.kernel import Node

pytestmark = pytest.mark.usefixtures("double")

WORK = {
    "map": (lambda x: x * 3, (300,)),
    "reduce": (lambda x: x.sum(1), (5, 70)),
    "product": (lambda x: x @ x.T, (20, 70)),
}


@pytest.mark.parametrize(
    "kind, right, wrong, found",
    [
        ("reduce", "__syncthreads();", "", "shared memory"),
        ("product", "break;\n      __syncthreads();", "break;", "race in shared memory"),
        ("product", "}\n    __syncthreads();", "}", "shared memory"),
        ("reduce", "__syncthreads();", "if (lane < half) __syncthreads();", "the same barrier"),
        ("map", "result >= results", "result > results", "past the end"),
        ("reduce", "term < terms", "term <= terms", "past the end"),
        ("product", "row < rows", "row <= rows", "past the end|race in global"),
        ("product", "d < DEPTH", "d <= DEPTH", "outside a shared or local array"),
        ("map", "block * THREADS + thread", "thread", "race in global memory"),
        ("map", " * v2;", " * (v2 + 0.1);", "stray float64"),
        ("map", "float v2_value", "double v2_value", "passed for a float64"),
        ("map", " * v2;", " * INFINITY;", "NVRTC refused"),
        ("product", "(THREADS)", "(1024, 2)", "spill|not in registers"),
    ],
)
def test_a_fault_in_a_kernel_is_caught(monkeypatch, kind, right, wrong, found):
    function, shape = WORK[kind]
    x, write_source = np.ones(shape, np.float32), launch._source
    if "spill" in found:
        monkeypatch.setattr("solvers.compiler.cuda.product._Product.quickest", lambda _: (TILES[3], 1))
    np.testing.assert_array_equal(traced("cuda", function, x), function(x))
    monkeypatch.setattr(launch, "_source", lambda *args: write_source(*args).replace(right, wrong))
    with pytest.raises(AssertionError, match=found):
        traced("cuda", function, x)


def two_steps_at_two_rates(cupy):
    parameter, solver = solvers.Parameter(cupy.zeros(40, np.float32)), solvers.SGD(lr=1.0)
    parameter.grad = 1
    solver.step({"w": parameter})
    gc.collect()
    solver.lr = 0.5
    solver.step({"w": parameter})
    np.testing.assert_array_equal(parameter.value.get(), -1.5)


def test_a_new_rate_needs_no_new_capture(double):
    double.cuda.counts.clear()
    two_steps_at_two_rates(double)
    assert double.cuda.counts["captures"] == 1


def test_a_rate_frozen_into_the_graph_is_caught(double, monkeypatch):
    compile_steps = Cuda.compile

    def by_value(backend, kernel):
        settings = [x for x in kernel.reads if x.dtype == np.float64 and not x.value.buffer.scratch]
        values = {x: Node("const", x.dtype, (), backend.window(x.value).item()) for x in settings}
        return kernel.rewritten(swaps=values)

    monkeypatch.setattr(
        Cuda, "compile", lambda self, steps: compile_steps(self, [by_value(self, x) for x in steps])
    )
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        two_steps_at_two_rates(double)


def test_a_float64_passed_for_a_float_is_caught(monkeypatch):
    on_device = launch._on_device

    def widened(backend, x):
        return np.float64(x) if isinstance(x, np.float32) else on_device(backend, x)

    monkeypatch.setattr(launch, "_on_device", widened)
    with pytest.raises(TypeError, match="takes `float .* not a numpy.float64"):
        traced("cuda", lambda x: x * 3, np.ones(5, np.float32))
    monkeypatch.setattr(launch, "check_arguments", lambda *_: None)
    with pytest.raises(KernelFault, match="was passed for a float32"):
        traced("cuda", lambda x: x * 3, np.ones(5, np.float32))


def test_a_buffer_freed_under_a_graph_is_caught(double, monkeypatch):
    monkeypatch.setattr(cuda_backend._Graph, "_launches", property(fset=lambda *_: None), raising=False)
    with pytest.raises(KernelFault, match="freed"):
        two_steps_at_two_rates(double)


def test_work_on_two_streams_with_no_event_is_caught(double):
    x = double.zeros(3)
    with double.cuda.Stream(non_blocking=True), pytest.raises(KernelFault, match="not ordered"):
        x + 1


@pytest.mark.parametrize("action", [lambda x: x @ x, lambda x: x.get(), lambda x: x.set(np.ones((2, 2)))])
def test_capture_refuses_cublas_and_the_host(double, action):
    x = backend_for("cuda").zeros((2, 2), float)
    with double.cuda.Stream() as stream, pytest.raises(RuntimeError, match="capturing"):
        stream.begin_capture()
        action(x)


@pytest.mark.parametrize(
    "action",
    [
        np.asarray,
        lambda x: x + np.ones(4),
        lambda x: np.ones(4) @ x,
        lambda x: np.where(np.ones(4, bool), x, 0),
        lambda x: x.set(np.ones(4, np.float32)),
        lambda x: np.busday_count(x, x),
    ],
)
def test_host_and_device_arrays_do_not_mix(cupy, action):
    with pytest.raises(TypeError):
        action(cupy.zeros(4))


# Compiled functions have no signature for `inspect`, but begin their docstrings with one.
DESCRIBE = r"""
import functools, inspect, json, re, sys
import cupy

def parameters(path):
    thing = functools.reduce(getattr, path.split("."), cupy)
    heading = r"^\s*(?:[\w.]+\.)?(?:%s|__init__)\((.*)\)" % path.split(".")[-1]
    written = re.search(heading, thing.__doc__ or "", re.MULTILINE)
    if written and not inspect.isfunction(thing):
        parts = re.sub(r"\(.*?\)", "", written[1]).split(",")
        return [part.split("=")[0].split()[-1] for part in parts if part.strip(" \\*")]
    try:
        return list(inspect.signature(thing).parameters)
    except (TypeError, ValueError):
        return None

compiler = inspect.getsource(cupy.cuda.compiler)
print(json.dumps([{path: parameters(path) for path in sys.argv[1:]}, compiler]))
"""


def public_paths(thing, prefix=""):
    for name, member in vars(thing).items():
        is_ours = getattr(member, "__module__", "cupy").startswith("cupy") and not inspect.ismodule(member)
        if is_ours and (name == "__call__" or not name.startswith("_")):
            yield prefix + name
            if inspect.isclass(member) or type(member).__name__ == "SimpleNamespace":
                yield from public_paths(member, f"{prefix}{name}.")


def test_the_double_has_the_names_and_signatures_of_the_installed_cupy(double):
    own = {"computed", "from_host", "real_names", "cuda.CARDS", "cuda.capacity", "cuda.used", "cuda.counts"}
    paths = {*public_paths(double), *public_paths(double.cuda, "cuda.")} - own
    paths |= {f"ndarray.{name}" for name in double._array._METHODS}
    used = re.findall(r"\b_?cupy\.([\w.]+)\(", inspect.getsource(cuda_backend))
    assert len(used) > 8
    done = subprocess.run(
        [sys.executable, "-c", DESCRIBE, *paths, *used],
        env=os.environ | {"PYTHONPATH": ""},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    real, compiler = json.loads(done.stdout)
    assert all(f"'{flag}'" in compiler for flag in CUPY_FLAGS if not flag.startswith("--std"))

    compared = 0
    for path in paths:
        thing = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), double)
        if real[path] is None or not (
            inspect.isfunction(thing) or "__init__" in getattr(thing, "__dict__", ())
        ):
            continue
        ours = [x for x in inspect.signature(thing).parameters.values() if x.name != "self"]
        theirs = [name for name in real[path] if name != "self"]
        in_order = [x.name for x in ours if x.kind is x.POSITIONAL_OR_KEYWORD]
        assert in_order == theirs[: len(in_order)], path
        assert {x.name for x in ours} <= set(theirs), path
        compared += 1
    assert compared > 25
