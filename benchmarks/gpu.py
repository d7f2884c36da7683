"""The one command for a machine with a GPU: the CUDA tests, then nettk beside PyTorch. It needs no network.

    python benchmarks/gpu.py [--no-tests] [--out gpu-results.md] [WORKLOAD ...]

Everything is float32 without TF32, with the data on the card and shuffled batches. Runs are interleaved.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from workloads import WORKLOADS, torch_model, torch_solver

import solvers
from solvers.compiler import backend_for
from solvers.compiler.cuda import describe_cards
from solvers.rule import Trainee
from solvers.update import Stepper

ROOT = Path(__file__).parents[1]
UPDATES = {"many": (100, 1000), "large": (1, 2**24)}  # the Adam update alone: tensors, and their size
STEPS = 469  # in one timed run: an epoch of MNIST at a batch of 128
ROUNDS = 7


def adam_update(name, device):
    """Returns run(times). Each tensor has its own solver, and they are planned together as in a trainer."""
    (count, size), backend = UPDATES[name], backend_for(device)
    parameters = [solvers.Parameter(backend.zeros((size,), np.float32)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = np.random.default_rng(0).standard_normal(size, np.float32)
    return Stepper([Trainee(solvers.Adam(), "w", parameter) for parameter in parameters]).run


def captured(step):
    """`step` as a CUDA graph, after the warm-up on a side stream that PyTorch asks for."""
    import torch

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return lambda keep_alive=step: graph.replay()


def torch_training(workload, device, use_graph):
    import torch

    x, y = (torch.tensor(array, device=device) for array in workload.data(STEPS))
    model = torch_model(workload.net("numpy")).to(device, memory_format=torch.channels_last)
    options = {"capturable": use_graph} if isinstance(workload.solver, solvers.Adam | solvers.AdamW) else {}
    solver = torch_solver(workload.solver, model.parameters(), **options)
    fixed_rows = torch.arange(workload.batch, device=device)

    def step(rows=fixed_rows):
        solver.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        solver.step()

    replay = captured(step) if use_graph else None

    def epoch():
        for rows in torch.randperm(len(y), device=device).view(STEPS, -1):
            if replay:
                fixed_rows.copy_(rows)
                replay()
            else:
                step(rows)

    return epoch


def torch_updates(name, device, use_graph):
    """One fused Adam for all the tensors, which is PyTorch at its best."""
    import torch

    count, size = UPDATES[name]
    tensors = [torch.zeros(size, device=device, requires_grad=True) for _ in range(count)]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    step = torch_solver(solvers.Adam(), tensors, capturable=use_graph).step
    step = captured(step) if use_graph else step
    return lambda: [step() for _ in range(STEPS)]


def nettk_run(name, device):
    if name in UPDATES:
        update = adam_update(name, device)
        return lambda: update(STEPS)
    trainer, (x, y) = WORKLOADS[name].trainer(device), WORKLOADS[name].data(STEPS)
    x = backend_for(device).upload(x)
    return lambda: trainer.fit(x, y, epochs=trainer.epochs + 1, progress=False)


def torch_run(name, device, use_graph):
    if name in UPDATES:
        return torch_updates(name, device, use_graph)
    return torch_training(WORKLOADS[name], device, use_graph)


def microseconds(runs, wait):
    """Each run's median time per step. The first round compiles, and is left out."""

    def timed(run):
        wait()
        start = time.perf_counter()
        run()
        wait()
        return (time.perf_counter() - start) / STEPS * 1e6

    rounds = [[timed(run) for run in runs] for _ in range(1 + ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def table(names):
    import cupy

    try:
        import torch
    except ImportError:
        torch = None
    wait, graphs = (
        cupy.cuda.Device(0).synchronize,
        [False, True] if torch and torch.cuda.is_available() else [],
    )
    if graphs:
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        yield f"PyTorch {torch.__version__}, with fused solvers."
    else:
        yield "No PyTorch with CUDA is installed, so there is nothing to compare with."
    yield "\nMicroseconds per step, and in brackets how many times as fast nettk is.\n"
    yield "| Workload | nettk | PyTorch eager | PyTorch with CUDA graphs |\n|---|---|---|---|"
    for name in names:
        ours, *theirs = microseconds(
            [nettk_run(name, "cuda"), *(torch_run(name, "cuda", x) for x in graphs)], wait
        )
        cells = [f"{x:,.1f} ({x / ours:.2f}x)" for x in theirs] or ["", ""]
        yield f"| {name} | {ours:,.1f} | {' | '.join(cells)} |"
        if name == "large":
            update = 7 * 4 * UPDATES[name][1] / ours  # reads four float32 arrays, and writes three
    if "large" in names:
        source, target = (cupy.zeros(4 * UPDATES["large"][1], np.float32) for _ in range(2))
        (copying,) = microseconds([lambda: [cupy.copyto(target, source) for _ in range(STEPS)]], wait)
        copy = 2 * source.nbytes / copying
        yield f"\nThe large update moves {update / 1e3:,.0f} GB/s, which is {update / copy:.0%} of a copy's."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", help=f"any of {', '.join([*WORKLOADS, *UPDATES])} (default: all)"
    )
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.md"))
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*WORKLOADS, *UPDATES}:
        parser.error(f"no workload is named {min(unknown)}")
    try:
        backend_for("cuda")
    except (ImportError, RuntimeError) as error:
        return str(error)

    status = 0
    if not options.no_tests:
        status = subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda"], cwd=ROOT).returncode
    verdict = "were not run" if options.no_tests else "FAILED" if status else "passed"
    with options.out.open("w") as file:

        def say(line):  # line by line, so that a crash loses nothing
            print(line, flush=True)
            print(line, file=file, flush=True)

        say(f"# {describe_cards()['cuda:0']}\n\nThe CUDA tests {verdict}.")
        for line in table(options.workloads or [*WORKLOADS, *UPDATES]):
            say(line)
    return status


if __name__ == "__main__":
    sys.exit(main())
