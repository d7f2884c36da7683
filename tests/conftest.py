import os
import re
import sys

import pytest
from support import ROOT, need

sys.path.append(str(ROOT / "tests" / "cuda"))

import gpu_or_double  # noqa: E402

os.environ.setdefault("NETTK_DEVICE", "cpu")  # tests that want a GPU ask for one


def pytest_terminal_summary(terminalreporter):
    if "cupy" in sys.modules:
        terminalreporter.write_line(
            f"CUDA tests ran on {'a GPU' if gpu_or_double.has_gpu() else 'the double of CuPy'}"
        )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine with a GPU and no network may lack what other files compare with. CI may not."""
    report = yield
    missing = report.failed and re.search(r"No module named '(?!nettk|solvers)\w+'", report.longreprtext)
    if missing and not os.environ.get("CI"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


@pytest.fixture
def cupy(monkeypatch):
    """Real CuPy where a GPU is usable. Elsewhere the double, for this process and those that it starts."""
    if not gpu_or_double.has_gpu():
        lack = gpu_or_double.what_the_double_lacks()
        need(not lack, lack)
        gpu_or_double.install_double()
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(gpu_or_double.DOUBLE_PATH), prepend=os.pathsep)
    import cupy

    return cupy


@pytest.fixture
def double(cupy):
    """For tests that count calls or plant faults, which only the double can see."""
    if gpu_or_double.has_gpu():
        pytest.skip("needs the double of CuPy; NETTK_TEST_DOUBLE=1 selects it")
    return cupy


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def device(request):
    """Each back end in turn."""
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param
