"""The one command for a machine with a GPU: nettk beside PyTorch, then the CUDA tests and compute-sanitizer.

    python benchmarks/gpu.py [--no-tests] [--minutes 7.5] [--out gpu-results.md] [WORKLOAD ...]

It needs no network, and nettk need not be installed. Each part runs in a process of its own with a time limit,
and its result is written at once, so a hang or a crash loses nothing else.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))

from gpu_timings import HEADING, NAMES  # noqa: E402

TIMINGS = [sys.executable, str(ROOT / "benchmarks" / "gpu_timings.py")]
TIMING_SHARE = 0.65  # of all the time, where there are tests to run too
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
    "JAX_PLATFORMS": "cpu",  # or it would reserve most of the card
    "HF_HUB_OFFLINE": "1",
}


def run(command, seconds):
    """What went wrong, if anything, and the lines that it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            fault = "FAILED" if process.wait(max(seconds, 0)) else ""
        except subprocess.TimeoutExpired:
            fault = f"STOPPED after {max(seconds, 0):.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
                process.wait()
        output.seek(0)
        return fault, output.read().splitlines()


def checks():
    """Each check's title and command, or None where its program is missing."""
    workers = ["-n", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--continue-on-collection-errors", *workers]
    check, sanitizer = [sys.executable, "-m", "nettk", "check"], shutil.which("compute-sanitizer")
    yield "nettk check", check
    for tool in "memcheck", "racecheck":
        yield (
            f"compute-sanitizer {tool}",
            sanitizer and [sanitizer, "--tool", tool, "--error-exitcode=1", *check],
        )
    yield "The CUDA tests", find_spec("pytest") and [*pytest, "-k", "cuda"]


def measure(options, say):
    """True if every part passed."""
    start, seconds = time.monotonic(), 60 * options.minutes
    fault, lines = run(TIMINGS, min(seconds, 60))
    say(*lines, "", fault or HEADING)
    if fault:
        return False
    names, notes, faults = options.workloads or NAMES, [], []
    end = start + seconds * (1 if options.no_tests else TIMING_SHARE)
    for number, name in enumerate(names):
        left = end - time.monotonic()  # a part may take twice its share, since most need less
        fault, lines = run([*TIMINGS, name, str(options.steps)], min(left, 2 * left / (len(names) - number)))
        say(*[line for line in lines if line.startswith("|")] or [f"| {name} | {fault} | | | | | |"])
        notes += [f"{name}: {line}" for line in lines if not line.startswith("|")][-12:]
        faults.append(fault)
    say(*["", "```", *notes, "```"] if notes else [])
    for title, command in () if options.no_tests else checks():
        left = start + seconds - time.monotonic()
        fault, lines = run(command, left if "tests" in title else left / 5) if command else ("", [])
        say("", f"## {title}: {fault or 'passed' if command else 'not run, as its program is not installed'}")
        say(*["", "```", *lines[-30:], "```"] if lines else [])
        faults.append(fault)
    return not any(faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--minutes", type=float, default=7.5, help="for everything")
    parser.add_argument("--steps", type=int, default=2000, help="in one timed run, at most")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.md"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(NAMES):
        parser.error(f"no workload is named {min(unknown)}; choose among {', '.join(NAMES)}")
    with options.out.open("w", encoding="utf-8") as file:

        def say(*lines):
            for line in lines:
                print(line, flush=True)
                print(line, file=file, flush=True)

        return 0 if measure(options, say) else 1


if __name__ == "__main__":
    sys.exit(main())
