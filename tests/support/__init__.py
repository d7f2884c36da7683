"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from solvers.compiler import devices
from solvers.compiler.cpu import Cpu
from solvers.compiler.cpu.host import Host, this_host

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"

_VECTORS = {  # features and lanes
    "x86-64": ("", 4),
    "haswell": ("+avx,+avx2,+fma", 8),
    "skylake-avx512": ("+avx,+avx2,+fma,+avx512f", 16),
    "generic": ("", 4),
}
PROCESSORS = list(_VECTORS)

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows has no such thing")


class _Imitation(Host):
    """The widest tiles on a processor without such registers, where LLVM splits each vector."""

    lanes, registers, masks_stores = 16, 32, True


def use_processor(name, monkeypatch):
    """Make "cpu" build its kernels for this one."""
    here, (features, lanes) = this_host(), _VECTORS[name]
    if name == "generic" or (here.is_x86 and all(here.has(x[1:]) for x in features.split(",") if x)):
        fitted = Host(here.triple, name, features)
    elif lanes == 16:
        fitted = _Imitation(*here)
    else:
        pytest.skip(f"this processor cannot run code for {name}")
    assert fitted.lanes == lanes
    use_host(fitted, monkeypatch)


def use_host(fitted, monkeypatch):
    backend, real = Cpu(fitted), devices._backend
    monkeypatch.setattr(devices, "_backend", lambda device: backend if device == "cpu" else real(device))


def plan_afresh(monkeypatch):
    """Neither read nor keep the CPU's plans, for a test that watches the planner or changes its constants."""
    monkeypatch.setattr("solvers.compiler.cpu.recalled", lambda instructions, settings, draft: draft())


def need(condition, why):
    """Skip where something outside Python is missing, except in CI, which must have it all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())


def host(array):
    if not hasattr(array, "get"):
        return array
    with array.device:  # or CuPy would use the stream of whichever card is current
        return array.get()


def run_python(*args, returncode=0, **options):
    """Run Python in a new process, and return what it printed."""
    env = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
        | options.pop("env", {})
    )
    result = subprocess.run(
        [sys.executable, *map(str, args)], env=env, capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == returncode, result.stderr
    return result.stdout


def snapshot(trainer):
    """All that training changes, as bytes by name."""
    arrays = trainer.net.state_dict()
    for path, solver in trainer.solvers.items():
        for name, buffers in solver.state.items():
            arrays |= {f"{path} {name} {key}": host(array) for key, array in buffers.items()}
    return {name: array.tobytes() for name, array in arrays.items()}
