"""Adam alone, through plain calls of solver.step, beside PyTorch's fused Adam and the memory's bandwidth."""

import numpy as np
import torch
from timing import header, race, restart_fairly, row

import solvers
from solvers.compiler import Plan, backend_for


def contenders(count, size, repeats):
    rng, pairs, tensors = np.random.default_rng(0), [], []
    for _ in range(count):
        w = solvers.Parameter(rng.standard_normal(size, np.float32))
        w.grad = rng.standard_normal(size, np.float32)
        pairs.append((solvers.Adam(), {"w": w}))
        tensors.append(torch.tensor(w.value, requires_grad=True))
        tensors[-1].grad = torch.tensor(w.grad)
    fused = torch.optim.Adam(tensors, fused=True)

    def ours():
        for solver, params in pairs * repeats:
            solver.step(params)

    return {"nettk": ours, "PyTorch": lambda: [fused.step() for _ in range(repeats)]}


def streams(size):
    """x ← x + 1 in place on all cores, over as many bytes as Adam's four arrays hold; ours and PyTorch's."""
    backend = backend_for("cpu")
    plan, theirs = Plan(backend, np.float32), torch.zeros(4 * size)
    x = plan.array(backend.zeros((4 * size,), np.float32))
    plan.assign((x, x + 1))
    program = backend.program(plan.compile())
    return {"our stream": lambda: program(1), "their stream": lambda: theirs.add_(1)}


def main():
    header("Workload", "nettk (µs)", "PyTorch's fused Adam (µs)", "Ratio", "Share of streaming bandwidth")
    times = race(contenders(100, 1000, 50), 15)
    row(
        "many",
        *(f"{time / 50 * 1e6:,.0f}" for time in times.values()),
        f"{times['PyTorch'] / times['nettk']:.2f}",
        "",
    )
    times = race(contenders(1, 2**24, 1) | streams(2**24), 15)
    # Adam reads four arrays and writes three; the stream reads and writes four arrays' worth.
    share = (7 / times["nettk"]) / (8 / min(times["our stream"], times["their stream"]))
    cells = [f"{times[name] * 1e6:,.0f}" for name in ("nettk", "PyTorch")]
    row("large", *cells, f"{times['PyTorch'] / times['nettk']:.2f}", f"{share:.0%}")


if __name__ == "__main__":
    restart_fairly()
    main()
