"""Interleaved timing. Identical runs drift, so only ratios within one run mean anything."""

import os
import sys
import time

# Without these, BLAS may run at half speed, and PyTorch's conv nets spend a third of their time in malloc.
FAIR = {"MALLOC_MMAP_THRESHOLD_": "1000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
UNFAIR = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def restart_fairly():
    if any(os.environ.get(name) != value for name, value in FAIR.items()) or set(UNFAIR) & set(os.environ):
        env = {name: value for name, value in os.environ.items() if name not in UNFAIR} | FAIR
        os.execve(sys.executable, [sys.executable, *sys.argv], env)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(contenders, rounds=7):
    """Each one's best time over rounds in which all take a turn, after a round to compile and warm up."""
    times = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, function in contenders.items():
            time.sleep(0.05)  # lets the last one's threads stop spinning
            times[name].append(seconds(function))
    return {name: min(each[1:]) for name, each in times.items()}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|" + "---|" * len(cells))
