"""What the tests' CuPy runs on: a GPU where there is one, and otherwise the stand-in for its driver."""

import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from solvers.compiler.cuda import driver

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
    """Returns the stand-in's state."""
    from stand_in import cards, linking

    linking.install()
    cards.is_visible = False
    return cards
