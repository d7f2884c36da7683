"""Single-threaded ranks against one single-threaded process, in turns within one job.

mpiexec -n 2 python benchmarks/replicas.py [WORKLOAD ...]
"""

import sys
import time

import numpy as np
from mpi4py import MPI
from timing import header, row, seconds
from workloads import WORKLOADS

import nettk as nt

ROUNDS = 7
STEPS = {"tiny": 2000, "mlp": 200, "lenet": 100, "convbn": 24}


def rest(comm):
    """A barrier that leaves the core to the rank that is being timed."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


def measure(name, comm):
    workload, steps = WORKLOADS[name], STEPS[name]
    x, y = workload.data(steps)
    alone, together = workload.trainer(), workload.trainer(comm=comm)
    buffer = np.zeros(sum(p.value.size for p in alone.net.params.values()), np.float32)
    sums = np.empty_like(buffer)

    def epoch(trainer):
        trainer.fit(x, y, epochs=trainer.epochs + 1, progress=False)

    turns = [
        lambda: comm.rank or epoch(alone),
        lambda: epoch(together),
        lambda: [comm.Iallreduce(buffer, sums).Wait() for _ in range(steps)],
    ]
    times = np.zeros((1 + ROUNDS, len(turns)))
    for place in np.ndindex(times.shape):
        rest(comm)
        comm.Barrier()
        times[place] = seconds(turns[place[1]])
    return buffer.size, *times[1:].min(0) / steps * 1000


def main(names):
    nt.set_threads(1)
    comm = MPI.COMM_WORLD
    if not comm.rank:
        header(
            "Workload",
            "Parameters",
            "One process, ms",
            f"{comm.size} ranks, ms",
            "Speed-up",
            "The sum alone, ms",
        )
    for name in names:
        count, one, many, summing = measure(name, comm)
        if not comm.rank:
            row(name, f"{count:,}", f"{one:.3g}", f"{many:.3g}", f"{one / many:.2f}", f"{summing:.2g}")


if __name__ == "__main__":
    main(sys.argv[1:] or list(STEPS))
