"""The CUDA back end's memory, streams, cards and errors."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, need, run_python

import solvers
from solvers.compiler import Plan, backend_for, cuda
from solvers.compiler.backend import to_host
from solvers.compiler.cuda import backend as cuda_backend


@pytest.fixture
def backend(cupy):
    return backend_for("cuda")


def counter(backend):
    """An array, and a program that adds one to it."""
    array, plan = backend.zeros((300,), np.float32), Plan(backend, np.float32)
    plan.assign((plan.array(array), plan.array(array) + 1))
    return array, backend.program(plan.compile())


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.transpose(1, 2, 0), lambda x: x[1:, ::-2], lambda x: x[1, 2, 3, ...]]
)
def test_write_takes_any_strides_and_dtype(backend, view, on_device):
    expected, array = np.zeros((3, 4, 5), np.float32), backend.zeros((3, 4, 5), np.float32)
    shape = view(expected).shape
    values = np.arange(1, 2 * np.prod(shape, dtype=int) + 1).reshape(2, *shape[::-1])
    view(expected)[...] = values.T[..., 1]
    backend.write(view(array), (backend.upload(values) if on_device else values).T[..., 1])
    np.testing.assert_array_equal(backend.read(array), expected)


@pytest.mark.parametrize("staged_bytes", [0, 2**20])
def test_upload_gives_a_row_major_array_in_native_byte_order(backend, monkeypatch, staged_bytes):
    monkeypatch.setattr(cuda_backend, "STAGED_BYTES", staged_bytes)
    values = np.arange(12, dtype=">f4").reshape(3, 4)
    array = backend.upload(backend.upload(values.T).T)
    assert array.flags.c_contiguous
    np.testing.assert_array_equal(backend.read(array), values)


def test_device_values_never_visit_the_host(stand_in, backend):
    values = backend.upload(np.ones((3, 4)))
    stand_in.counts.clear()
    backend.write(backend.zeros((4, 3), np.float32), backend.upload(values.T))
    assert set(stand_in.counts) == {"kernels"}


def test_replays_do_not_wait(stand_in, backend):
    array, run = counter(backend)
    stand_in.counts.clear()
    run(5)
    assert stand_in.counts == {"graphs": 5, "kernels": 5}
    assert (backend.read(array) == 5).all()


def test_work_follows_the_callers_stream(cupy, backend):
    array, run = counter(backend)
    run(1)
    with cupy.cuda.Stream(non_blocking=True):
        run(1)
        array *= 10
        run(1)
    assert (backend.read(array) == 21).all()


def test_solvers_work_alone_on_cupy_arrays_of_each_card(cupy):
    for card in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(card):
            weights = cupy.asarray(np.arange(12, dtype=np.float32).reshape(3, 4))
            parameter = solvers.Parameter(weights[::-1, 1:3])
            parameter.grad += 2
        solvers.SGD(lr=0.25).step({"w": parameter})
        np.testing.assert_array_equal(weights.get(), np.arange(12).reshape(3, 4) - np.array([0, 0.5, 0.5, 0]))


def test_arrays_move_between_cards_but_kernels_do_not_mix_them(two_cards, backend):
    other = backend_for("cuda:1")
    moved = other.upload(backend.upload(np.arange(6.0).reshape(2, 3)).T)
    assert moved.device.id == 1
    np.testing.assert_array_equal(other.read(moved), np.arange(6).reshape(2, 3).T)
    plan = Plan(backend, np.float32)
    plan.assign((plan.array(moved), 1))
    with pytest.raises(ValueError, match="runs on cuda:0, but was given an array on cuda:1"):
        plan.compile()


def test_a_card_that_is_not_there_is_named(cupy):
    with pytest.raises(ValueError, match='no "cuda:99".* numbered 0 to'):
        backend_for("cuda:99")


def test_running_out_of_memory_says_how_much_and_what_to_do(backend):
    assert backend.fits(1000) and not backend.fits(2**42)
    with pytest.raises(MemoryError, match=r"4,398,046,511,\d+ bytes.* smaller batch"):
        backend.zeros((2**40,), np.float32)
    array, run = counter(backend)
    run(1)
    assert (backend.read(array) == 1).all()


def test_dropping_a_program_frees_its_memory_once_its_work_is_done(cupy, backend):
    def settled_bytes():
        cupy.cuda.Device().synchronize()
        backend.fits(0)  # any later call lets go of what finished work used
        gc.collect()
        return cupy.get_default_memory_pool().used_bytes()

    before = settled_bytes()
    with cupy.cuda.Stream(non_blocking=True):
        counter(backend)[1](1)
    assert settled_bytes() == before


def test_a_program_that_is_dropped_while_another_stream_runs_it_overwrites_nothing(cupy, backend):
    run = counter(backend)[1]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        run(1)
    del run
    gc.collect()
    later = [cupy.zeros(300, np.float32) for _ in range(20)]
    cupy.cuda.Stream.null.synchronize()
    stream.synchronize()
    assert not any(array.get().any() for array in later)


def test_reading_waits_for_other_streams_and_selects_the_card(cupy, two_cards):
    array, run = counter(backend_for("cuda:1"))
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        run(2)
    with cupy.cuda.Stream(non_blocking=True):
        assert (to_host(array) == 2).all()


def test_a_subclass_of_cupys_array_is_on_the_gpu(cupy):
    class Mine(cupy.ndarray):
        pass

    parameter = solvers.Parameter(cupy.zeros(3, np.float32).view(Mine))
    parameter.grad = 1
    solvers.SGD(lr=0.5).step({"w": parameter})
    assert (parameter.device, to_host(parameter.value).tolist()) == ("cuda:0", [-0.5] * 3)


def test_threads_that_start_together_get_one_back_end(cupy):
    program = """if True:
        from concurrent.futures import ThreadPoolExecutor
        from solvers.compiler import backend_for
        print(len(set(ThreadPoolExecutor(4).map(backend_for, ["cuda"] * 4))))"""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    assert run_python("-c", program, env={"PYTHONPATH": path}) == "1\n"


def test_a_failed_capture_warns_once_and_runs_uncaptured(cupy, monkeypatch):
    def refuse(stream, mode=None):
        raise RuntimeError("cudaErrorStreamCaptureUnsupported")

    monkeypatch.setattr(cupy.cuda.Stream, "begin_capture", refuse)
    backend = cuda.Cuda(0)
    with pytest.warns(UserWarning, match="could not capture.*CaptureUnsupported") as caught:
        counters = [counter(backend), counter(backend)]
    assert len(caught) == 1
    for array, run in counters:
        run(3)
        assert (backend.read(array) == 3).all()


def test_real_cupy_with_no_gpu_in_sight_blames_the_driver():
    need(sys.platform == "linux", "the test extra has CuPy only on Linux")
    program = """if True:
        import sys
        import nettk as nt
        from solvers.compiler import backend_for
        assert nt.Net([nt.Dense(300)], 300).device == "cpu" and "cupy" not in sys.modules
        backend_for("cuda")"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "NETTK_DEVICE": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1].startswith('RuntimeError: "cuda" cannot run')
    assert "NVIDIA driver" in done.stderr.splitlines()[-1]


def test_a_forked_process_is_told_that_the_card_is_not_its_own(cupy, monkeypatch):
    backend = backend_for("cuda")
    with monkeypatch.context() as child, pytest.raises(RuntimeError, match="forked.*spawn"):
        child.setattr(os, "getpid", os.getppid)
        backend.zeros((1,), np.float32)
