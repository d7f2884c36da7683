"""What other ways of training cost, as multiples of a step of `fit` on arrays.

python benchmarks/loops.py [tiny mlp ...]
"""

import sys

import numpy as np
from peers import nettk_epoch
from timing import header, race, restart_fairly, row
from workloads import WORKLOADS

import nettk as nt

SAMPLES = 64_000


def stepping(trainer, batches):
    def epoch():
        for batch in batches:
            trainer.step(*batch)

    return epoch


def fitting(trainer, *data, **options):
    return lambda: trainer.fit(*data, epochs=trainer.epochs + 1, progress=False, **options)


def ways(workload):
    x, y = workload.data(SAMPLES // workload.batch)

    def cut(sizes):
        ends = np.cumsum(sizes)[:-1]
        return list(zip(np.split(x[: sum(sizes)], ends), np.split(y[: sum(sizes)], ends), strict=True))

    batches = cut([workload.batch] * (SAMPLES // workload.batch))
    sizes = np.random.default_rng(0).permutation(np.tile(np.arange(1, 101), 12))
    return {
        "fit": nettk_epoch(workload.trainer(), x, y),
        "step": stepping(workload.trainer(), batches),
        "a list of batches": fitting(workload.trainer(), batches),
        "a callback on each step": fitting(workload.trainer(), x, y, callbacks=[nt.Callback(id, every=1)]),
        "100 sizes": stepping(workload.trainer(), cut(sizes)),
        "one size": stepping(workload.trainer(), cut([50] * (sum(sizes) // 50))),
    }


def main():
    header(
        "Workload",
        "µs a step of fit",
        "step",
        "A list of batches",
        "A callback on each step",
        "100 sizes / one",
    )
    for name in sys.argv[1:] or ["tiny", "mlp"]:
        fit, *others, many, one = race(ways(workload := WORKLOADS[name]), 25).values()
        each = 1e6 * fit * workload.batch / SAMPLES
        row(name, f"{each:.1f}", *(f"{time / fit:.2f}" for time in others), f"{many / one:.2f}")


if __name__ == "__main__":
    restart_fairly()
    main()
