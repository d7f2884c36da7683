"""A dense layer written as a function beside the built-in one, and a GRU on long sequences.

python benchmarks/functions.py
"""

import tracemalloc
from functools import partial

from peers import nettk_epoch
from timing import header, race, restart_fairly, row, seconds
from workloads import SEQUENCES, WORKLOADS

import nettk as nt


class InputsFirst(nt.Layer):
    outputs: int

    def build(self, shape):
        self.add_param("weight", (shape[-1], self.outputs))
        self.add_param("bias", self.outputs, 0.0)

    def function(self, x, weight, bias):
        return x @ weight + bias


class OutputsFirst(InputsFirst):
    def build(self, shape):
        self.add_param("weight", (self.outputs, shape[-1]))
        self.add_param("bias", self.outputs, 0.0)

    def function(self, x, weight, bias):
        return x @ weight.T + bias


def dense_layers():
    header("Workload", "Dense, µs a step", "x @ weight, over that", "x @ weight.T, over that")
    for name, steps in (("tiny", 2000), ("mlp", 100)):
        workload, epochs = WORKLOADS[name], {}
        for kind in (nt.Dense, InputsFirst, OutputsFirst):
            layers = [kind(x.outputs) if isinstance(x, nt.Dense) else x for x in workload.layers]
            epochs[kind] = nettk_epoch(workload._replace(layers=layers).trainer(), *workload.data(steps))
        built_in, *others = race(epochs, rounds=15).values()
        row(name, f"{built_in / steps * 1e6:.1f}", *(f"{time / built_in:.2f}" for time in others))


def long_sequences():
    header("Positions", "First step, s", "Later steps, ms", "Memory, MB")
    for length in (200, 2000, 20000):
        workload = SEQUENCES["gru"]._replace(input_shape=(length, 8))
        x, y = workload.data(1)
        step = partial(workload.trainer().step, x, y)
        first, later = seconds(step), race({0: step}, rounds=3)[0]
        del step
        tracemalloc.start()
        workload.trainer().step(x, y)
        row(
            f"{length:,}",
            f"{first:.2f}",
            f"{later * 1e3:,.1f}",
            f"{tracemalloc.get_traced_memory()[1] / 1e6:,.0f}",
        )
        tracemalloc.stop()


if __name__ == "__main__":
    restart_fairly()
    dense_layers()
    long_sequences()
