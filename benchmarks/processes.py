"""What only a whole process shows: start-up, memory, growth, and sharing the machine.

python benchmarks/processes.py [start_up growth fashion resnet hog big_file long_run]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import FAIR, race, seconds
from workloads import WORKLOADS, dense, torch_model, torch_solver

import nettk as nt
import solvers

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

NAMES = ("start_up", "growth", "fashion", "resnet", "hog", "big_file", "long_run")


def megabytes(kind="VmHWM"):
    """This process's peak memory, or another line of its status."""
    return int(Path("/proc/self/status").read_text().split(f"{kind}:")[1].split()[0]) / 1024


def apart(function, *args, **env):
    """Call one of this file's functions in a new process. Returns its result, and the seconds in all."""
    start = time.perf_counter()
    command = [sys.executable, __file__, "--call", function.__name__, json.dumps(args)]
    printed = subprocess.run(command, env=os.environ | env, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(printed), time.perf_counter() - start


def first_step(start):
    WORKLOADS["lenet"].trainer().fit(*WORKLOADS["lenet"].data(1), steps=1, progress=False)
    return time.time() - start


def convbn_memory():
    x, y = np.ones((60_000, 1, 28, 28), np.float32), np.arange(60_000) % 10
    WORKLOADS["convbn"].trainer().fit(x, y, epochs=1, validation=(x[:10_000], y[:10_000]), progress=False)
    return megabytes() - x.nbytes / 2**20


def start_up():
    with tempfile.TemporaryDirectory() as cache:
        env = {"NETTK_CACHE": cache, "PYTHONDONTWRITEBYTECODE": ""}  # an installed copy has its bytecode
        cold, *warm = (apart(first_step, time.time(), **env)[0] for _ in range(6))
        print(f"to the end of lenet's first step: {cold:.2f} s cold, {min(warm):.2f} s warm")
        print(
            f"an epoch of convbn peaks {apart(convbn_memory, NETTK_CACHE=cache)[0]:.0f} MB beyond its data, cold"
        )


def grown(samples, batch, depth):
    before = megabytes("VmRSS")
    x, y = np.ones((samples, 256), np.float32), np.arange(samples) % 10
    net = nt.Net(dense(*[256] * depth, 10), 256, nt.SoftmaxCrossEntropy())
    trainer = nt.Trainer(net, solvers.Adam(), batch_size=batch)
    best = race({0: lambda: trainer.fit(x, y, epochs=trainer.epochs + 1, progress=False)}, 3)[0]
    return best, megabytes() - before


def growth():
    base = apart(grown, 12_800, 128, 3)[0]
    for what, sizes in {
        "samples": (128_000, 128, 3),
        "batch, for as many steps": (128_000, 1280, 3),
        "depth": (12_800, 128, 30),
    }.items():
        time, memory = np.divide(apart(grown, *sizes)[0], base)
        print(f"ten times the {what}: {time:.1f}x the time, {memory:.1f}x the memory")


def fashion_accuracy(library):
    """Each takes the fewest whole epochs that reach 91%. AdamW's rate is the best of 0.001 to 0.008."""
    from fashion_mnist import FOLDER, load

    (x, y), test = load(FOLDER, "train"), load(FOLDER, "t10k")
    net, solver, epochs = WORKLOADS["convbn"].net(), solvers.AdamW(8e-3), 2
    if library == "nettk":
        nt.Trainer(net).fit(x, y, epochs=1, progress=False)
        return net.evaluate(*test)["accuracy"]
    import torch

    model, x, y = (
        torch_model(net).to(memory_format=torch.channels_last),
        torch.tensor(x),
        torch.tensor(y).long(),
    )
    rule = torch_solver(solver, model.parameters())
    steps = epochs * 469  # the rate rises for a twentieth of them, and then falls to zero
    schedule = torch.optim.lr_scheduler.LambdaLR(
        rule, lambda k: min(20 * (k + 1), (steps - k) / 0.95) / steps
    )
    for rows in (rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(128)):
        rule.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        rule.step()
        schedule.step()
    with torch.no_grad():
        labels = torch.cat([model.eval()(part).argmax(1) for part in torch.tensor(test[0]).split(256)])
    return (labels.numpy() == test[1]).mean()


def fashion():
    for library in ("nettk", "PyTorch"):
        accuracy, took = apart(fashion_accuracy, library, **FAIR)
        print(f"Fashion-MNIST in {library}: {accuracy:.1%} after {took:.1f} s")


def fine_tuning(library):
    """Three steps of ResNet-18 with a frozen stem, on 64x64 pictures."""
    from finetune import STEM, resnet18

    net, solver = resnet18(), solvers.AdamW(1e-4)
    net.replace("fc", nt.Dense(10))
    net.freeze(STEM)
    x, y = np.random.default_rng(0).random((96, 3, 64, 64), np.float32), np.arange(96) % 10
    if library == "nettk":
        trainer = nt.Trainer(net, solver, batch_size=32)
        return lambda: trainer.fit(x, y, epochs=trainer.epochs + 1, progress=False)
    from peers import torch_epoch

    return torch_epoch(net, solver, 32, x, y, channels_last=library == "PyTorch, channels last")


def fine_tuning_memory(library):
    if library != "nettk":
        import torch  # noqa: F401
    import gc

    import huggingface_hub.file_download  # noqa: F401

    before, epoch = megabytes("VmRSS"), fine_tuning(library)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # the peak of loading is not that of training
    epoch()
    return megabytes(), megabytes() - before


def resnet():
    libraries = ("nettk", "PyTorch", "PyTorch, channels last")
    times = apart(resnet_times, libraries, **FAIR)[0]
    for library in libraries:
        peak, grown = apart(fine_tuning_memory, library)[0]
        print(
            f"{library}: {times[library] / 3 * 1e3:.0f} ms a step; peak {peak:.0f} MB, {grown:.0f} beyond its imports"
        )


def resnet_times(libraries):
    return race({library: fine_tuning(library) for library in libraries}, 5)


def hog():
    for name in ("mlp", "lenet", "convbn"):
        trainer, data = WORKLOADS[name].trainer(), WORKLOADS[name].data(15 if name == "convbn" else 150)

        def epoch(trainer=trainer, data=data):
            return seconds(lambda: trainer.fit(*data, epochs=trainer.epochs + 1, progress=False))

        alone = np.median([epoch() for _ in range(5)])
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                beside = np.median([epoch() for _ in range(5)])
            finally:
                other.kill()
        print(f"{name} beside a process that takes a core: {beside / alone:.2f}x the time")


def big_file():
    import h5py

    with tempfile.TemporaryDirectory() as folder, h5py.File(Path(folder, "data.h5"), "w") as file:
        x, piece = file.create_dataset("x", (1_370_000, 784), "f4"), WORKLOADS["mlp"].data(100)[0][:10_000]
        for start in range(0, len(x), len(piece)):
            x[start : start + len(piece)] = piece
        took = seconds(
            lambda: WORKLOADS["mlp"].trainer().fit(x, np.arange(len(x)) % 10, epochs=1, progress=False)
        )
        print(
            f"an epoch of mlp over {x.nbytes / 2**30:.1f} GB in h5py: {took:.0f} s, peaking at {megabytes():.0f} MB"
        )


def long_run():
    trainer, data, sizes = WORKLOADS["tiny"].trainer(), WORKLOADS["tiny"].data(2000), []
    for steps in (100_000, 1_000_000):
        trainer.fit(*data, steps=steps, progress=False)
        sizes.append(megabytes("VmRSS"))
    print(f"tiny holds {sizes[0]:.1f} MB after 100,000 steps, and {sizes[1]:.1f} MB after a million")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(globals()[sys.argv[2]](*json.loads(sys.argv[3]))))
    elif len(sys.argv) == 2:
        globals()[sys.argv[1]]()
    else:  # each in a process of its own, so that none counts another's memory
        for name in sys.argv[1:] or NAMES:
            subprocess.run([sys.executable, __file__, name], check=True)
