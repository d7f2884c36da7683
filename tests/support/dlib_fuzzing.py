"""Imports damaged copies of dlib's files, under caps on memory and time. Any error but a clear refusal ends it.

    PYTHONPATH=tests python -m support.dlib_fuzzing 100000 [SEED]

The latest copy is left in the current folder.
"""

import resource
import signal
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import nettk as nt
from nettk.tools import info

from .dlib_files import FOLDER, SHAPE

SPARE_BYTES, SECONDS = 2**28, 2
NEED_WIRING = "branches", "crossing", "heads", "version20"
NUMBERS = [b"\1\0", b"\1\1", b"\1\2", b"\x81\1", b"\2\x10\x27", b"\4\xff\xff\xff\x7f", b"\x08" + b"\xff" * 8]


def damaged(data, rng):
    data, kind = bytearray(data), rng.integers(5)
    numbers = np.flatnonzero(np.frombuffer(data, np.uint8) == 1)  # where most small integers begin
    at, other, number = rng.integers(len(data)), rng.integers(len(data)), rng.choice(numbers)
    if kind == 0:
        del data[at:]
    elif kind == 1:
        data[at] = rng.integers(256)
    elif kind == 2:
        data[at:at] = data[other : other + rng.integers(200)]
    else:
        data[number : number + 2] = NUMBERS[rng.integers(len(NUMBERS))]
    return data


def fuzz(count, seed=0):
    rng, copy, outcomes, longest = np.random.default_rng(seed), Path("damaged.dat"), Counter(), 0
    files = sorted([*FOLDER.glob("*.dat"), *FOLDER.glob("*.sync")])
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    warnings.simplefilter("ignore")
    for number in range(count):
        file = files[number % len(files)]
        copy.write_bytes(damaged(file.read_bytes(), rng))
        wiring = file.with_suffix(".xml") if file.stem in NEED_WIRING else None
        importer = nt.import_dlib if file.suffix == ".dat" else nt.import_dlib_trainer
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # whose signal ends the process
        began = time.process_time()
        try:
            info.text(info.facts(copy))
            importer(copy, 8 if file.stem == "tokens" else SHAPE, wiring=wiring, device="numpy")
            outcomes["read"] += 1
        except nt.FileFormatError:
            outcomes["refused"] += 1
        longest = max(longest, time.process_time() - began)
    print(dict(outcomes), f"the longest took {longest:.2f} s")


if __name__ == "__main__":
    fuzz(*map(int, sys.argv[1:]))
