"""Damage, kills, full disks, forged files and speed, tried on nettk's storage.

    python benchmarks/storage_trials.py [--share 0.1] [--seed 0] [TRIAL ...]

Each attempt runs in a forked process, under a cap on time and memory, so that a hang or a crash is
counted. The exit status is 1 if any outcome is one that the trial does not allow.
"""

import argparse
import itertools
import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from storage_forgeries import forge_bytes, forge_objects, sealed

from nettk import storage

SECONDS = 10
SPARE_MEMORY = 2**29

Outcomes = Iterator[str]


def state(step: int, width: int = 16) -> tuple[dict, dict[str, np.ndarray]]:
    """A small checkpoint. Ten layers are enough for HDF5 to index their group with a heap and a tree."""
    rng = np.random.default_rng(step)
    arrays = {f"layers/dense{i}/weight": rng.random((width, width), np.float32).T for i in range(10)}
    arrays |= {"solver/step": np.array(step), "solver/empty": np.zeros((0, 3)), "mask": np.ones(5, bool)}
    return {"step": step, "solver": {"class": "Adam", "version": 1, "betas": [0.9, 0.999]}}, arrays


def load(path: Path, verify: bool = True) -> tuple[dict, dict[str, np.ndarray]]:
    with storage.read(path, verify) as contents:
        return contents.settings, {key: array.read() for key, array in contents.arrays.items()}


def outcome(action: Callable[[], object]) -> str:
    """Run an action in a capped process: "done", its exception's class, "hang" or "crash"."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY,) * 2)
            signal.alarm(SECONDS)
            action()
            os.write(writer, b"done")
        except Exception as error:
            os.write(writer, type(error).__name__.encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        said = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: said, -signal.SIGALRM: "hang"}.get(status, "crash")


def flips(path: Path, rng: random.Random, load: Callable[[Path], object] = load) -> Outcomes:
    whole = path.read_bytes()
    while True:
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        yield outcome(partial(load, path))


def truncations(path: Path, rng: random.Random, load: Callable[[Path], object] = load) -> Outcomes:
    whole = path.read_bytes()
    while True:
        path.write_bytes(whole[: rng.randrange(len(whole))])
        yield outcome(partial(load, path))


def full_disk(path: Path, rng: random.Random) -> Outcomes:
    checkpoint = storage.Checkpoint(path)
    checkpoint.write(*state(1))

    def save(room: int) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        checkpoint.write(*state(2))

    def folder() -> dict[Path, bytes]:
        return {file: file.read_bytes() for file in path.parent.iterdir()}

    before = folder()
    while True:
        result = outcome(partial(save, rng.randrange(len(before[path]))))
        yield result if folder() == before else "folder changed"


def kills(path: Path, rng: random.Random) -> Outcomes:
    """Kill a process that does nothing but save, and resume from what it leaves."""
    checkpoint = storage.Checkpoint(path)
    checkpoint.write(*state(0, width=128))
    step = 0
    while True:
        if (child := os.fork()) == 0:
            try:
                checkpoint.claim()
                for later in itertools.count(step + 1):
                    checkpoint.write(*state(later, width=128))
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0.02, 0.15))
        os.kill(child, signal.SIGKILL)
        killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        settings, arrays = load(path)
        expected = state(settings["step"], width=128)[1]
        whole = settings["step"] >= step and all(np.array_equal(arrays[k], expected[k]) for k in expected)
        step = settings["step"]
        checkpoint.write(settings, arrays)
        tidy = sorted(os.listdir(path.parent)) == [path.name, f"{path.name}.previous"]
        yield "resumed" if killed and whole and tidy else f"{killed=} {whole=} {tidy=}"


def forged(forge: Callable[..., Iterator[bytes]], path: Path, rng: random.Random) -> Outcomes:
    """Files with a valid seal over a changed structure, given to both of our readers."""
    for data in forge(path.read_bytes(), rng):
        path.write_bytes(sealed(data))
        yield outcome(partial(load, path))
        yield outcome(partial(storage.reseal, path))


def forged_repacked(path: Path, rng: random.Random) -> Outcomes:
    """The same after h5repack, whose older structures have no checksums, with and without gzip."""
    forgers = []
    for options in [], ["-m", "1", "-f", "GZIP=1"]:
        subprocess.run(["h5repack", *options, path, packed := path.with_name("packed.h5")], check=True)
        forgers.append(forge_bytes(packed.read_bytes(), rng))
    return forged(lambda *_: (next(rng.choice(forgers)) for _ in itertools.count()), path, rng)


def h5dump(path: Path, rng: random.Random) -> Outcomes:
    while True:
        word = f"word{rng.random()}"
        storage.write(path, {"history": [0.125] * rng.randrange(500_000), "last": word}, state(0)[1])
        dumped = subprocess.run(["h5dump", path], capture_output=True, text=True)
        yield "read" if dumped.returncode == 0 and word in dumped.stdout else "unreadable"


REFUSED_OR_DONE = {"FileFormatError", "DamagedFileError", "done"}
TRIALS = {  # name: the trial, how many outcomes, and those allowed
    "flips": (flips, 10_000, {"DamagedFileError"}),
    "truncations": (truncations, 1_000, {"DamagedFileError"}),
    "full-disk": (full_disk, 500, {"OSError"}),
    "kills": (kills, 50, {"resumed"}),
    "forged-objects": (partial(forged, forge_objects), 2_000, REFUSED_OR_DONE),
    "forged-bytes": (partial(forged, forge_bytes), 4_000, REFUSED_OR_DONE),
    "forged-repacked": (forged_repacked, 2_000, REFUSED_OR_DONE),
    "h5dump": (h5dump, 5, {"read"}),
}


def median_seconds(*actions: Callable[[], object]) -> list[float]:
    """Interleaved, because only ratios mean much on a busy machine."""

    def seconds(action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    rounds = [[seconds(action) for action in actions] for _ in range(5)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def write_plainly(path: Path, data: np.ndarray) -> None:
    with open(path.with_name("plain"), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def speed(path: Path) -> None:
    data = np.random.default_rng(0).random(25_000_000, np.float32)
    plain = partial(write_plainly, path, data)

    def load_into(array: np.ndarray) -> None:
        with storage.read(path) as contents:
            contents.arrays["weight"].read_into(array)

    for name, array in {
        "C order": data,
        "dense, transposed": data.reshape(5000, 5000).T,
        "conv, transposed": data.reshape(5, 5, 1000, 1000).transpose(3, 2, 0, 1),
    }.items():
        actions = partial(storage.write, path, {}, {"weight": array}), partial(load_into, array)
        base, saving, loading = median_seconds(plain, *actions)
        tracemalloc.start()
        for action in actions:
            action()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"100 MB, {name}: save {saving / base:.2f}x and load {loading / base:.2f}x "
            f"a plain write with fsync ({base * 1e3:.0f} ms); {peak / 1e6:.1f} MB of buffers"
        )

    actions = []
    for layers in 200, 2000:
        names = ["layers/{}/weight", "layers/{}/bias", "solvers/{}/weight/m", "solvers/{}/weight/v"]
        arrays = {name.format(f"{'long' * 25}{i}"): data[:100] for i in range(layers) for name in names}
        actions += [partial(storage.write, path, {}, arrays), partial(load, path)]
    times = median_seconds(*actions)
    for name, few, many in ("save", *times[::2]), ("load", *times[1::2]):
        print(f"{name}: 200 layers {few:.2f} s, 2,000 layers {many:.2f} s ({many / few:.1f}x)")


def main(
    about: str | None, trials: dict, time_it: Callable[[Path], None], prepare: Callable[[Path], object]
) -> int:
    """Run the trials that the command line names, each on a file that `prepare` has written."""
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", help=f"any of {', '.join(trials)}, speed (default: all)")
    parser.add_argument("--share", type=float, default=1.0, help="the fraction of each trial to run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.trials) - {*trials, "speed"}:
        parser.error(f"no trial is named {min(unknown)}")
    failed = False
    for name in options.trials or [*trials, "speed"]:
        with tempfile.TemporaryDirectory() as folder:
            prepare(path := Path(folder) / "run.h5")
            storage.verify(path)
            if name == "speed":
                time_it(path)
                continue
            trial, count, allowed = trials[name]
            count = max(1, round(count * options.share))
            counts = Counter(itertools.islice(trial(path, random.Random(options.seed)), count))
            faults = {result: counts.pop(result) for result in list(counts) if result not in allowed}
            failed |= bool(faults)
            print(f"{name}: {'FAILED' if faults else 'ok'} {dict(counts)}", flush=True)
            for fault, times in faults.items():
                print(f"  {times} x {fault}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(__doc__, TRIALS, speed, lambda path: storage.write(path, *state(0))))
