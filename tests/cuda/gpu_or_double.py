"""Which CuPy the tests get: the real one where a GPU is usable, and otherwise the double."""

import os
import shutil
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from solvers.compiler import cuda

HERE = Path(__file__).parent
DOUBLE_PATH = [str(HERE / "double"), str(HERE)]


@cache
def has_gpu():
    return not os.environ.get("NETTK_TEST_DOUBLE") and cuda.is_usable()


@cache
def what_the_double_lacks():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "running CUDA kernels with no GPU needs Linux and g++"
    if not (find_spec("cuda") and find_spec("cuda.pathfinder")):
        return 'compiling CUDA kernels needs NVRTC: pip install ".[test]"'
    return None


@cache
def install_double():
    """From here on, `import cupy` gives the double. "auto" asks the driver, so it is not deceived."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "cupy"]:
        del sys.modules[name]
    sys.path[:0] = DOUBLE_PATH
