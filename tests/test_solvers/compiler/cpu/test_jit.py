import gc
import os
import weakref

import numpy as np

from solvers.compiler import Plan, backend_for
from solvers.compiler.cpu import disk, jit


def test_the_cache_drops_what_has_gone_unused_the_longest(monkeypatch, tmp_path):
    monkeypatch.setenv("NETTK_CACHE", str(tmp_path))
    monkeypatch.setattr(disk, "MOST_ENTRIES", disk.PRUNING_PERIOD + 3)
    names = [f"k{number:032x}" for number in range(8)]
    for age, name in enumerate(["notes.txt", *names]):
        (tmp_path / name).write_bytes(disk._seal(name, b"code") + b"code")
        os.utime(tmp_path / name, (age, age))
    assert disk.read(names[1]) == b"code"
    monkeypatch.setattr(disk, "_writes", iter([0]))
    disk.write(new := "k" + "f" * 32, b"code")
    assert sorted(os.listdir(tmp_path)) == [names[1], *names[6:], new, "notes.txt"]


def test_code_stays_in_memory_while_a_plan_uses_it_and_no_longer(monkeypatch):
    backend, x = backend_for("cpu"), np.zeros(3)

    def adder(number):
        plan = Plan(backend, float)
        plan.assign((plan.array(x), plan.array(x) + number))
        return backend.program(plan.compile())

    adder(0.5)  # loads the code that replays, which is kept for good
    monkeypatch.setattr(jit, "MOST_LOADED", 1)
    first = adder(1.0625)
    (engine,) = (weakref.ref(address.engine) for address in jit._addresses.values())
    adder(2.0625)(1)
    gc.collect()
    first(1)
    assert engine() and x.tolist() == [3.125] * 3
    del first
    gc.collect()
    assert not engine()
