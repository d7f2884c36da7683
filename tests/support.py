"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"


def need(condition, why):
    """Skip where something outside Python is missing, except in CI, which must have it all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())


def host(array):
    return array.get() if hasattr(array, "get") else array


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
