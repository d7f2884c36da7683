"""One row of gpu.py's table: `gpu_timings.py WORKLOAD STEPS`. With no arguments it names the card and software.

All is float32, with the data on the card and shuffled batches. Runs are interleaved.
"""

import gc
import statistics
import sys
import time
from importlib.util import find_spec
from math import prod

import numpy as np
from workloads import SEQUENCES, WORKLOADS, Workload, dense, torch_model, torch_solver

import nettk as nt
import solvers
from solvers.compiler import backend_for
from solvers.compiler.cuda import describe_cards
from solvers.rule import Trainee
from solvers.stepper import Stepper

WIDE = Workload((1024,), dense(2048, 1024, 10), 256, solvers.Adam())  # its products go to cuBLAS
NETS = WORKLOADS | SEQUENCES | {"wide": WIDE}
UPDATES = {"large": (1, 2**24), "many": (100, 1000)}  # the Adam update alone: tensors, and their size
NAMES = ["tiny", "mlp", "lenet", "convbn", *UPDATES, "transformer", "gru", "lstm", "wide"]
HEADING = """Microseconds per step, and in brackets how many times as fast nettk is. PyTorch's solvers are fused.

| Workload | nettk | PyTorch eager | With CUDA graphs | With graphs and its default TF32 in cuDNN | nettk with the solvers that Trainer(net) chooses | Share of a copy's bandwidth |
|---|---|---|---|---|---|---|"""  # noqa: E501
DATA_BYTES = 200e6
ROUNDS, FEWEST_ROUNDS, ENOUGH_SECONDS = 7, 3, 6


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
    gc.disable()  # freeing another graph meanwhile would spoil the capture
    try:
        with torch.cuda.graph(graph):
            step()
    finally:
        gc.enable()
    return lambda keep_alive=step: graph.replay()


def torch_training(workload, data, device, use_graph):
    import torch

    x, y = (torch.tensor(array, device=device) for array in data)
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
        for rows in torch.randperm(len(y), device=device).view(-1, workload.batch):
            if replay:
                fixed_rows.copy_(rows)
                replay()
            else:
                step(rows)

    return epoch


def torch_updates(name, steps, device, use_graph):
    """One fused Adam for all the tensors, which is PyTorch at its best."""
    import torch

    count, size = UPDATES[name]
    tensors = [torch.zeros(size, device=device, requires_grad=True) for _ in range(count)]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    step = torch_solver(solvers.Adam(), tensors, capturable=use_graph).step
    step = captured(step) if use_graph else step
    return lambda: [step() for _ in range(steps)]


def cuda_torch():
    """PyTorch, if it can use the card."""
    if not find_spec("torch"):
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def torch_runs(name, steps, data):
    """Each of PyTorch's ways that works, by its column. The reason why one does not is printed."""
    runs, torch = {}, cuda_torch()
    uses_cudnn = name in NETS and len(NETS[name].input_shape) > 1 and name != "transformer"
    for column in ["eager", "graphs", "TF32"][: 2 + uses_cudnn] if torch else ():
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, column == "TF32"
        try:
            if name in UPDATES:
                runs[column] = torch_updates(name, steps, "cuda", column != "eager")
            else:
                runs[column] = torch_training(NETS[name], data, "cuda", column != "eager")
        except RuntimeError as error:
            print(f"PyTorch failed ({column}): {error}")
        torch.backends.cudnn.allow_tf32 = False
    return runs


def nettk_runs(name, steps, data):
    import cupy

    if name in NETS:
        workload, x = NETS[name], backend_for("cuda").upload(data[0])

        def another_epoch(trainer):
            return lambda: trainer.fit(x, data[1], epochs=trainer.epochs + 1, progress=False)

        chosen = nt.Trainer(workload.net("cuda"), batch_size=workload.batch)
        return {"nettk": another_epoch(workload.trainer("cuda")), "chosen": another_epoch(chosen)}
    update = adam_update(name, "cuda")
    runs = {"nettk": lambda: update(steps)}
    if name == "large":  # Adam reads four arrays and writes three, and this copy moves as many bytes
        source = cupy.asarray(np.random.default_rng(0).random(7 * UPDATES[name][1] // 2, np.float32))
        target = cupy.empty_like(source)
        runs["copy"] = lambda: [target.data.copy_from_async(source.data, source.nbytes) for _ in range(steps)]
    return runs


def median_seconds(runs, wait):
    """By each run's name. The first round compiles, and is left out."""

    def timed(run):
        wait()
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    rounds = [list(map(timed, runs.values())) for _ in range(1 + FEWEST_ROUNDS)][1:]
    while len(rounds) < ROUNDS and np.sum(rounds) < ENOUGH_SECONDS:
        rounds.append(list(map(timed, runs.values())))
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def row(name, steps):
    data = None
    if name in NETS:
        steps = min(steps, int(DATA_BYTES / (4 * NETS[name].batch * prod(NETS[name].input_shape))))
        data = NETS[name].data(steps)
    runs = torch_runs(name, steps, data) | nettk_runs(name, steps, data)
    times = median_seconds(runs, sys.modules["cupy"].cuda.Device(0).synchronize)
    ours, scale = times["nettk"], 1e6 / steps
    cells = [
        f"{times[x] * scale:,.1f} ({times[x] / ours:.2f}x)" if x in times else ""
        for x in ("eager", "graphs", "TF32", "chosen")
    ]
    share = f"{times['copy'] / ours:.0%}" if "copy" in times else ""
    return f"| {name} | {ours * scale:,.1f} | {' | '.join(cells)} | {share} |"


def description():
    try:
        backend_for("cuda")
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    peer = f"PyTorch {torch.__version__}" if (torch := cuda_torch()) else "No PyTorch with CUDA is installed"
    return f"# {describe_cards()['cuda:0']}\n\n{peer}."


if __name__ == "__main__":
    print(row(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else description())
