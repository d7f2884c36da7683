"""Where a net lives. "auto" takes a GPU only if the net will gain, and the GPU has been seen to compute rightly."""

import hashlib
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.resources import files
from math import prod

from solvers.checks import warn
from solvers.compiler import Backend, backend_for
from solvers.compiler.devices import is_left_open

from .wiring import Wiring

# With fewer multiplications for each sample, a CPU's whole step takes about as long as a GPU's launches.
LEAST_WORK = 2**16
TRIAL = "from nettk.tools.device_check import try_card; try_card()"
TRIAL_SECONDS = 300
PASSED, WRONG = "passed", "wrong: "  # what it prints

_choosing, _may_use_gpu = threading.Lock(), True


def backend_of_net(device: str, wiring: Wiring) -> Backend:
    if is_left_open(device) and _may_use_gpu and _work(wiring) >= LEAST_WORK:
        with _choosing:
            device = "cuda" if _is_gpu_sound() else "cpu"
    return backend_for(device)


def _work(wiring: Wiring) -> int:
    """Roughly the multiplications for one sample: each array is used once at each position of its layer."""
    return sum(
        prod(x.shape) * max(1, prod(place.output_shape) // x.shape[0])
        for place in wiring.places
        for x in wiring.declared.get(place.path, {}).values()
        if x.shape
    )


@cache
def _is_gpu_sound() -> bool:
    """If there is a GPU and it is not, a warning says why."""
    from solvers.compiler.cuda import card, driver

    if not driver.probe()[0]:
        return False
    try:
        _require_passed_trial()
        card(0)  # only now, since a card may be set to serve one process at a time
    except (ImportError, RuntimeError, MemoryError) as error:
        warn(f'{error}. Using the CPU instead; device="cpu" says so without a warning')
        return False
    return True


def _require_passed_trial() -> None:
    """The verdict is kept on disk, for this card and this software."""
    from solvers.compiler import cuda
    from solvers.compiler.cpu.disk import cache_folder

    sources = sorted(x.read_bytes() for x in files(cuda).iterdir() if x.is_file())
    key = hashlib.sha256(b"".join([cuda.describe_cards()["cuda:0"].encode(), *sources])).hexdigest()
    record, verdict = cache_folder() / f"gpu-{key[:32]}", ""
    with suppress(OSError, ValueError):
        verdict = record.read_text("utf-8")
    if not _is_final(verdict) and _is_final(verdict := _trial()):
        with suppress(OSError):  # without a cache, the next process tries again
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.write_text(verdict, "utf-8")
    if verdict != PASSED:
        again = f". To try it again, delete {record}" if _is_final(verdict) else ""
        raise RuntimeError(
            f"the GPU did not pass its trial ({verdict}); `python -m nettk check` says more{again}"
        )


def _is_final(verdict: str) -> bool:
    """An error, such as that of a busy card, may pass."""
    return verdict == PASSED or verdict.startswith(WRONG)


def _trial() -> str:
    """It has a process of its own, since a faulty kernel would leave the card useless to this whole one."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return 'this program cannot start Python to run it, so the GPU must be asked for by device="cuda"'
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONUTF8": "1"}
    try:
        command = [sys.executable, "-P", "-c", TRIAL]
        done = subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=TRIAL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    lines = (done.stderr if done.returncode else done.stdout).decode(errors="replace").splitlines()
    return lines[-1] if lines else f"it ended with status {done.returncode}"


def _keep_to_cpu() -> None:
    global _may_use_gpu
    _may_use_gpu = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_to_cpu)  # CUDA does not survive a fork, whoever started it
