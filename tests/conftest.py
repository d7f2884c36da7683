import os
import re
import signal
import sys

import pytest
from support import ROOT, need

sys.path.append(str(ROOT / "tests" / "cuda"))

import compiler_report  # noqa: E402
import gpu_or_stand_in  # noqa: E402

from solvers.compiler.cuda import backend as cuda_backend  # noqa: E402

os.environ.setdefault("NETTK_DEVICE", "cpu")  # tests that want a GPU ask for one
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # on a GPU it would reserve most of the memory
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore Ctrl-C


def pytest_collection_modifyitems(items):
    """`-k cuda` selects every test that uses a card."""
    for item in items:
        if "cupy" in item.fixturenames:
            item.extra_keyword_matches.add("cuda")


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    for place in {value for report in reports for name, value in report.user_properties if name == "cuda"}:
        terminalreporter.write_line(f"The CUDA tests ran under CuPy on {place}")


def skipped_if_lacking(report, path):
    """A machine with no network, or an emulated one, may lack what tests compare with. CI may not."""
    missing = report.failed and re.search(r"No module named '(?!nettk|solvers)\w+'", report.longreprtext)
    if missing and not os.environ.get("CI"):
        report.outcome, report.longrepr = "skipped", (str(path), 0, missing[0])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_lacking((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_lacking((yield), item.path)


@pytest.fixture
def cupy(monkeypatch, record_property):
    """CuPy on a GPU. With none it is on the stand-in, in this process and those that it starts."""
    if gpu_or_stand_in.has_gpu():
        record_property("cuda", "a GPU")
        yield pytest.importorskip("cupy")
        return
    need(not (lack := gpu_or_stand_in.what_the_stand_in_lacks()), lack)
    record_property("cuda", "the stand-in for its driver, not on a GPU")
    cards = gpu_or_stand_in.install_stand_in()
    monkeypatch.setattr(cards, "is_visible", True)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(gpu_or_stand_in.STAND_IN_PATH), prepend=os.pathsep)
    yield sys.modules["cupy"]
    cards.synchronize()
    faults, cards.faults[:] = list(cards.faults), []
    assert not faults, faults[0]


@pytest.fixture
def stand_in(cupy):
    """The stand-in's cards, for tests that count calls or plant faults."""
    if gpu_or_stand_in.has_gpu():
        pytest.skip("needs the stand-in for the driver; NETTK_TEST_STAND_IN=1 selects it")
    return gpu_or_stand_in.install_stand_in()


@pytest.fixture
def without_spills(cupy, monkeypatch):
    """NVIDIA's own compiler also checks the registers of each kernel, which takes as long again."""
    load = cuda_backend.Cuda.kernel

    def checked(self, source, name):
        compiler_report.check(source, cuda_backend.OPTIONS)
        return load(self, source, name)

    monkeypatch.setattr(cuda_backend.Cuda, "kernel", checked)


@pytest.fixture
def launches(monkeypatch):
    """The bundle of every launch that is compiled."""
    seen, prepare = [], cuda_backend.Launch.__init__

    def noted(self, backend, bundle, tables):
        seen.append(bundle)
        prepare(self, backend, bundle, tables)

    monkeypatch.setattr(cuda_backend.Launch, "__init__", noted)
    return seen


@pytest.fixture
def uncompiled(stand_in, monkeypatch):
    """Our kernels are neither compiled nor run, which is enough for counting launches."""
    cuda_backend.card(0)
    monkeypatch.setattr(cuda_backend.Cuda, "kernel", lambda *_: lambda *_: None)


@pytest.fixture
def two_cards(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two cards")


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def device(request):
    """Each back end in turn."""
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param
