"""Where device="auto" puts a net."""

import multiprocessing
import sys
import warnings

import pytest
from gpu_or_stand_in import STAND_IN_PATH, has_gpu
from support import posix_only

import nettk as nt
from nettk.model import placement
from solvers.compiler.cuda import backend, driver

BROKEN = "from solvers.compiler.cuda import source; source._RENAMED['sqrt'] = 'fabs'; "


@pytest.fixture(autouse=True)
def fresh_machine(monkeypatch, tmp_path):
    monkeypatch.delenv("NETTK_DEVICE")
    monkeypatch.setattr("solvers.compiler.cpu.disk.cache_folder", lambda: tmp_path)
    if not has_gpu():
        monkeypatch.syspath_prepend(STAND_IN_PATH[0])  # for the trial's process
    placement._is_gpu_sound.cache_clear()
    yield
    placement._is_gpu_sound.cache_clear()


def in_a_new_process():
    """The device of a net that is large enough for a GPU, with only the disk to tell of earlier ones."""
    placement._is_gpu_sound.cache_clear()
    return nt.Net([nt.Dense(256)], 256).device


def test_a_small_net_stays_on_the_cpu_without_asking_for_a_gpu(monkeypatch):
    monkeypatch.delattr(driver, "probe")
    net = nt.Net([nt.Dense(64), nt.ReLU(), nt.Dense(10)], 64)
    assert net.device == net.to("auto").device == "cpu"


def test_a_few_weights_at_many_positions_are_worth_a_gpu(cupy, monkeypatch, tmp_path):
    monkeypatch.setattr(placement, "_trial", lambda: placement.PASSED)
    small, large = (nt.Net([nt.Conv(8, 3)], (1, size, size)) for size in (8, 64))
    assert (small.device, large.device) == ("cpu", "cuda")
    large.to("cpu").save(tmp_path / "net.h5")
    assert nt.load(tmp_path / "net.h5").device == large.to("auto").device == "cuda"


def test_a_named_device_is_taken_whatever_the_size(cupy, monkeypatch):
    monkeypatch.delattr(placement, "_trial")
    monkeypatch.setenv("NETTK_DEVICE", "cuda")
    assert nt.Net([nt.Dense(1)], 1).device == "cuda"


def test_a_gpu_is_tried_once_on_each_machine(cupy, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert in_a_new_process() == "cuda"
        monkeypatch.delattr(placement, "_trial")
        assert in_a_new_process() == "cuda"


def test_a_gpu_that_computes_wrongly_is_left_alone(cupy, monkeypatch, tmp_path):
    for trial in BROKEN + placement.TRIAL, "print('passed')":
        monkeypatch.setattr(placement, "TRIAL", trial)
        with pytest.warns(UserWarning, match="did not pass.*NumPy.*delete.*Using the CPU") as caught:
            assert in_a_new_process() == "cpu"
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "owner, name, value, words",
    [
        (placement, "TRIAL", "raise MemoryError('the card is full')", "the card is full"),
        (placement, "TRIAL", "import os; os._exit(9)", "status 9"),
        (placement, "TRIAL_SECONDS", 0.01, "timed out"),
        (sys, "frozen", True, "cannot start Python"),
    ],
)
def test_a_trial_that_gives_no_verdict_is_not_remembered(
    cupy, monkeypatch, tmp_path, owner, name, value, words
):
    monkeypatch.setattr(owner, name, value, raising=False)
    with pytest.warns(UserWarning, match=f"{words}.*Using the CPU"):
        assert in_a_new_process() == "cpu"
    assert not list(tmp_path.glob("gpu-*"))


def test_a_gpu_without_cupy_is_told_of(monkeypatch):
    monkeypatch.setattr(driver, "probe", lambda: (True, None))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(UserWarning, match="needs CuPy.*pip install.*Using the CPU"):
        assert in_a_new_process() == "cpu"


def test_a_gpu_whose_kernels_no_longer_compile_is_told_of(cupy, monkeypatch):
    def refuse(**_):
        raise OSError("libnvrtc.so.13 was not found")

    monkeypatch.setattr(placement, "_trial", lambda: placement.PASSED)
    monkeypatch.setattr(cupy, "RawModule", refuse)
    monkeypatch.setattr(backend, "_card", backend.Cuda)
    with pytest.warns(UserWarning, match="libnvrtc.*pip install.*Using the CPU"):
        assert in_a_new_process() == "cpu"


def test_with_no_gpu_nothing_is_said(monkeypatch):
    monkeypatch.setattr(driver, "probe", lambda: (False, "no driver"))
    with warnings.catch_warnings(action="error"):
        assert in_a_new_process() == "cpu"


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_stays_on_the_cpu(cupy, monkeypatch):
    monkeypatch.setattr(placement, "_trial", lambda: placement.PASSED)
    assert in_a_new_process() == "cuda"
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(in_a_new_process).get(60) == "cpu"
