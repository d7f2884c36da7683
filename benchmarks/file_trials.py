"""Damage, kills, forged files and speed, tried on whole nets and training runs.

    python benchmarks/file_trials.py [--share 0.1] [--seed 0] [TRIAL ...]

As in storage_trials.py, each attempt is capped in time and memory, and a fault gives an exit status of 1.
"""

import contextlib
import copy
import io
import itertools
import os
import random
import resource
import signal
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import storage_trials
from file_forgeries import BLOW_UPS, change_array, change_settings, changed_idx, changed_xml
from storage_trials import Outcomes, flips, median_seconds, outcome, truncations, write_plainly

import nettk as nt
import solvers
from nettk import storage
from nettk.tools import info

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]

from fashion_mnist import read_idx  # noqa: E402
from support.released_files import BATCH, RUNS, begun  # noqa: E402


def kills(path: Path, rng: random.Random) -> Outcomes:
    """Kill a script that saves at every step, run it again, and hold each result against an unbroken run."""
    data = np.random.default_rng(0)
    x, y = data.normal(size=(103, 8)), data.integers(3, size=103)

    def script(steps: int, trainer: nt.Trainer | None = None, callbacks: tuple = (), **options) -> nt.Trainer:
        layers = [nt.Dense(64), nt.BatchNorm(), nt.ReLU(), nt.Dropout(0.2), nt.Dense(3)]
        net, schedule = (
            nt.Net(layers, 8, nt.SoftmaxCrossEntropy(), device="cpu"),
            nt.schedules.Exponential(500),
        )
        trainer = trainer or nt.Trainer(net, solvers.AdamW(), batch_size=10, schedule=schedule, **options)
        trainer.fit(x, y, steps=steps, validation=(x, y), progress=False, callbacks=callbacks)
        return trainer

    def state(trainer: nt.Trainer) -> list:
        arrays = trainer.net.state_dict()
        for layer, solver in trainer.solvers.items():
            arrays |= {f"{layer}.{p}.{key}": x for p, held in solver.state.items() for key, x in held.items()}
        return [{name: array.tobytes() for name, array in arrays.items()}, trainer.history]

    path.unlink()
    script(12)  # compiles the kernels, once
    steps = 0
    while True:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                # By then, it has saved.
                started = nt.Callback(lambda _, pipe=writer: os.write(pipe, b"."), every=2)
                with contextlib.redirect_stderr(io.StringIO()):
                    script(10**6, callbacks=(started,), checkpoint=path, checkpoint_every=1)
            finally:
                os._exit(1)
        os.close(writer)
        os.read(reader, 1), os.read(reader, 1)
        time.sleep(rng.uniform(0, 0.2))
        os.kill(child, signal.SIGKILL)
        killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        os.close(reader)
        saved = nt.Trainer.load(path, "cpu", checkpoint=None)
        further, steps = saved.steps > steps, saved.steps
        same = state(script(steps + 15, saved)) == state(script(steps + 15))
        yield "identical" if killed and further and same else f"{killed=} {further=} {same=}"


def full_disk(path: Path, rng: random.Random) -> Outcomes:
    """Each way of writing a net or a run, with too little room."""
    trainer, (_, x, y) = (
        RUNS["images"](batch_size=BATCH, checkpoint=path.with_name("fit.h5")),
        begun("images"),
    )
    writers = {
        "fit.h5": lambda _: trainer.fit(x, y, steps=trainer.steps + 1, progress=False),
        "net.h5": trainer.net.save,
        "net.npz": trainer.net.save_weights,
        "net.safetensors": trainer.net.save_weights,
        "net.onnx": partial(nt.export_onnx, trainer.net),
    }

    def write(name: str, room: int) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        writers[name](path.with_name(name))

    def folder() -> dict[str, bytes]:
        return {file.name: file.read_bytes() for file in path.parent.iterdir()}

    for name, writer in writers.items():
        writer(path.with_name(name))
    before = folder()
    for name in itertools.cycle(writers):
        result = outcome(partial(write, name, rng.randrange(len(before[name]) - 100)))
        yield result if folder() == before else f"{name}: the folder changed"


def _open_in_every_way(name: str, path: Path, data: tuple) -> None:
    """Each way gives FileFormatError or something that works. Anything else is raised."""
    warnings.simplefilter("ignore")
    with contextlib.suppress(nt.FileFormatError):
        info.text(info.facts(path))
    for way in (
        partial(nt.load, path, "numpy"),
        partial(nt.Trainer.load, path, "numpy"),
        partial(RUNS[name], batch_size=BATCH, checkpoint=path),
    ):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                loaded = way()
        except ValueError as error:
            is_about_script = "began with other settings" in str(error) or "pass schedule=" in str(error)
            if not (isinstance(error, nt.FileFormatError) or is_about_script):
                raise
            refusal = error
        else:
            refusal = None
            if way.func != RUNS[name]:
                _use(loaded, data)
    if refusal:
        raise nt.FileFormatError


def _use(loaded: nt.Net | nt.Trainer, data: tuple) -> None:
    """What has loaded can be written and read back. Like anything that a user may build, it can still
    be unfit for the data, too large to run, or of an abstract class.
    """
    twin = copy.deepcopy(loaded)
    with contextlib.suppress(ValueError, nt.NonFiniteError, MemoryError, NotImplementedError):
        if isinstance(twin, nt.Trainer) and data:
            twin.fit(*data, steps=twin.steps + 1, progress=False)


def _reported(result: str, change: str) -> str:
    return result if result in ("done", "FileFormatError") else f"{result}: {change}"


def forged(change: Callable[..., str], path: Path, rng: random.Random) -> Outcomes:
    """Well-formed, sealed files in which one setting or array has been changed."""
    runs = {}
    for name in RUNS:
        trainer, *data = begun(name)
        trainer.save(path)
        runs[name] = storage_trials.load(path), data
    while True:
        name = rng.choice(["images", "sequences", *RUNS])
        (settings, arrays), data = copy.deepcopy(runs[name])
        what = change(settings, arrays, rng)
        storage.write(path, settings, arrays)
        yield _reported(outcome(partial(_open_in_every_way, name, path, data)), f"{name}, {what}")


def blow_ups(path: Path, rng: random.Random) -> Outcomes:
    original = storage_trials.load(path)
    for what, change in itertools.cycle(BLOW_UPS.items()):
        settings, arrays = copy.deepcopy(original)
        change(settings)
        storage.write(path, settings, arrays)
        yield _reported(outcome(partial(_open_in_every_way, "images", path, ())), what)


def xml(path: Path, rng: random.Random) -> Outcomes:
    def read(shape: tuple[int, ...]) -> None:
        warnings.simplefilter("ignore")
        nt.import_dlib(path, shape, device="numpy")

    while True:
        name, shape = rng.choice([("dlib_net_affine", (1, 8, 8)), *[("dlib_layers", (3, 8, 10))] * 3])
        path.write_bytes(changed_xml((ROOT / "tests" / "data" / f"{name}.xml").read_text(), rng))
        yield outcome(partial(read, shape))


def idx(path: Path, rng: random.Random) -> Outcomes:
    while True:
        path.write_bytes(changed_idx(rng))
        yield outcome(partial(read_idx, path, 3))


def speed(path: Path) -> None:
    def trainer_of(layers: list[nt.Layer], shape: tuple[int, ...]) -> nt.Trainer:
        """With the state that a step would leave, but without compiling one."""
        trainer = nt.Trainer(nt.Net(layers, shape, nt.Huber(), device="numpy"), solvers.Adam())
        for name, solver in trainer.solvers.items():
            params = trainer.net[name].params.items()
            solver.state = {key: {"m": p.value, "v": p.value**2, "step": np.array(1)} for key, p in params}
        return trainer

    def actions_on(saved: nt.Net | nt.Trainer) -> list[Callable[[], object]]:
        load = nt.load if isinstance(saved, nt.Net) else nt.Trainer.load
        return [partial(saved.save, path), partial(load, path, "numpy")]

    def extra_memory(action: Callable[[], object]) -> float:
        """The peak above what is held at the end, in MB."""
        tracemalloc.start()
        _ = action()
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return (peak - held) / 1e6

    plain = partial(write_plainly, path, np.random.default_rng(0).random(25_000_000, np.float32))
    for name, make in {
        "dense net": lambda: nt.Net([nt.Dense(2500) for _ in range(4)], 2500, device="numpy"),
        "conv net": lambda: nt.Net([nt.Conv(527, 3) for _ in range(10)], (527, 21, 21), device="numpy"),
        "checkpoint": lambda: trainer_of([nt.Dense(1444) for _ in range(4)], (1444,)),
    }.items():
        base, *times = median_seconds(plain, *(actions := actions_on(make())))
        for verb, action, seconds in zip(("save", "load"), actions, times, strict=True):
            print(
                f"{path.stat().st_size / 1e6:.0f} MB {name}: {verb} {seconds / base:.2f}x a plain write with "
                f"fsync ({base * 1e3:.0f} ms), {extra_memory(action):.1f} MB of buffers"
            )

    def dense(k: int) -> nt.Dense:
        return nt.Dense(4, name=f"{'long' * 25}{k}", regularizers=solvers.L2(np.ones(4)))

    trainers = [trainer_of(list(map(dense, range(count))), (4,)) for count in (100, 1000)]
    for name, pair in ("net", [trainer.net for trainer in trainers]), ("checkpoint", trainers):
        times = median_seconds(*actions_on(pair[0]), *actions_on(pair[1]))
        for verb, few, many in ("save", *times[::2]), ("load", *times[1::2]):
            print(f"{name}: {verb} 100 layers {few:.2f} s, 1,000 layers {many:.2f} s ({many / few:.1f}x)")


LOAD = partial(nt.Trainer.load, device="numpy")
REFUSED_OR_DONE = {"FileFormatError", "done"}
TRIALS = {  # name: the trial, how many outcomes, and those allowed
    "flips": (partial(flips, load=LOAD), 10_000, {"DamagedFileError"}),
    "truncations": (partial(truncations, load=LOAD), 1_000, {"DamagedFileError"}),
    "full-disk": (full_disk, 500, {"OSError"}),
    "kills": (kills, 50, {"identical"}),
    "settings": (partial(forged, change_settings), 1_500, REFUSED_OR_DONE),
    "arrays": (partial(forged, change_array), 500, REFUSED_OR_DONE),
    "blow-ups": (blow_ups, len(BLOW_UPS), REFUSED_OR_DONE),
    "xml": (xml, 2_000, REFUSED_OR_DONE),
    "idx": (idx, 2_000, {"ValueError", "done"}),
}

if __name__ == "__main__":
    sys.exit(storage_trials.main(__doc__, TRIALS, speed, lambda path: begun("images")[0].save(path)))
