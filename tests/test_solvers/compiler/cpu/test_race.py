"""The choice between sharing a program and running it alone, against a clock that only the programs move."""

import itertools
from collections import Counter

import numpy as np
import pytest

import nettk as nt
import solvers
from solvers.compiler.cpu import pool, race


class Track:
    def __init__(self, monkeypatch, **microseconds):
        self.microseconds, self.now, self.steps = microseconds, 0.0, Counter()
        monkeypatch.setattr(race, "perf_counter", lambda: self.now)
        self.program = race.Race(self.way("shared"), self.way("alone"))

    def way(self, name):
        def run(times):
            self.now += times * self.microseconds[name] * 1e-6
            self.steps[name] += times

        return run

    def pace(self, calls, times):
        start = self.now
        for _ in range(calls):
            self.program(times)
        return (self.now - start) / (calls * times) * 1e6


@pytest.mark.parametrize("calls, times", [(2000, 1000), (200_000, 1)])
@pytest.mark.parametrize("shared, alone", [(15, 9), (10, 11), (20, 80), (100, 30)])
def test_it_keeps_close_to_the_quicker_way(monkeypatch, shared, alone, calls, times):
    track = Track(monkeypatch, shared=shared, alone=alone)
    assert track.pace(calls, times) < 1.025 * min(shared, alone)
    assert track.steps.total() == calls * times


def test_it_follows_a_change_in_either_way(monkeypatch):
    track = Track(monkeypatch, shared=10, alone=15)
    for shared in 10, 40, 10:
        track.microseconds["shared"] = shared
        track.pace(300, 1000)
        assert track.pace(300, 1000) < 1.02 * min(shared, 15)


@pytest.mark.parametrize("shared, calls", [(10, 4), (500, 1000)])
def test_a_brief_run_or_a_long_step_is_always_shared(monkeypatch, shared, calls):
    track = Track(monkeypatch, shared=shared, alone=2 * shared)
    track.pace(calls, 256)
    assert not track.steps["alone"]


def test_changing_ways_changes_no_result(monkeypatch):
    def trained(pick):
        def racing(*ways):
            return lambda times: ways[next(pick)](times)

        monkeypatch.setattr(pool, "Race", racing)
        rng = np.random.default_rng(0)
        net = nt.Net([nt.Dense(200), nt.ReLU(), nt.Dense(3)], 300, nt.SoftmaxCrossEntropy(), device="cpu")
        trainer = nt.Trainer(net, solvers.Adam())
        for _ in range(8):
            trainer.step(rng.normal(size=(4, 300)), rng.integers(3, size=4))
        return net.state_dict()

    calls = itertools.count()
    np.testing.assert_equal(trained(k % 2 for k in calls), trained(itertools.repeat(0)))
    assert next(calls) >= 8
