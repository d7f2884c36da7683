"""What the tests' CuPy runs on: a GPU where there is one, and otherwise the stand-in for its driver."""

import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import compiler_report

from solvers.compiler.cuda import Cuda, backend, driver

HERE = Path(__file__).parent
STAND_IN_PATH = [str(HERE / "startup"), str(HERE)]  # as PYTHONPATH, it gives other processes the stand-in


@cache
def has_gpu():
    """Another process asks, since one that has loaded NVIDIA's driver can no longer have the stand-in."""
    if os.environ.get("NETTK_TEST_STAND_IN"):
        return False
    program = "import runpy, sys; sys.exit(runpy.run_path(sys.argv[1])['probe']() != (True, None))"
    return subprocess.run([sys.executable, "-I", "-c", program, driver.__file__]).returncode == 0


@cache
def what_the_stand_in_lacks():
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        return "running CUDA kernels with no GPU needs Linux on x86-64, and g++"
    if not find_spec("cupy"):
        return 'the CUDA tests need CuPy and NVRTC: pip install ".[test]"'
    return None


@cache
def install_stand_in():
    """Returns the stand-in's state. From here on, NVIDIA's own compiler also checks each of our kernels."""
    from stand_in import cards, linking

    linking.install()
    load = Cuda.kernel

    def checked(self, source, name):
        compiler_report.check(source, backend.OPTIONS)
        return load(self, source, name)

    Cuda.kernel, cards.is_visible = checked, False
    return cards
