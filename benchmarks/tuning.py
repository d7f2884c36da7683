"""Tuned multipliers against the best single rate and a trainer's own choice; and what the per-layer figures cost.

    python benchmarks/tuning.py [TASK ...] [--seeds 3 4 5]    counts steps, so other work does not disturb it
    python benchmarks/tuning.py --overhead                    is timed, so it needs a quiet machine

Every run has a schedule of its own length. The single rate is the best of a grid, for each seed, by the very
loss that is reported. The tuner starts from that rate, and sees neither the validation data nor the order of
the batches on which its proposal is judged. The figures are means over the seeds.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from timing import header, row
from workloads import WORKLOADS

import nettk as nt
import solvers
from nettk.run import engine
from nettk.run.log import Log
from solvers.update import Update

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import fashion_mnist  # noqa: E402


@cache
def vectors(part):
    """Fashion-MNIST at 14x14, standardised."""
    x, y = fashion_mnist.load(fashion_mnist.FOLDER, part)
    return (x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196) - 0.286) / 0.32, y


def mlp(depth, activation, seed):
    hidden = [layer for _ in range(depth - 1) for layer in (nt.Dense(32), activation())]
    return nt.Net([*hidden, nt.Dense(10)], 196, nt.SoftmaxCrossEntropy(), seed=seed)


def misscaled(number, seed):
    """A planted fault: one layer starts 100 times too large, and the next 100 times too small."""
    net = mlp(4, nt.ReLU, seed)
    net[f"dense{number}"].params["weight"].value *= 100
    net[f"dense{number + 1}"].params["weight"].value /= 100
    return net


class Task(NamedTuple):
    net: Callable
    solver: Callable
    guess: float  # where the grid of rates starts
    steps: int = 4000

    def trainer(self, seed, lr, order, **options):
        return nt.Trainer(self.net(seed), self.solver(lr), batch_size=32, seed=order, **options)

    def loss(self, seed, lr, steps, multipliers=()):
        trainer = self.trainer(seed, lr, seed, schedule=nt.schedules.Cosine(warmup=steps // 10))
        for path, name, multiplier in multipliers:
            setattr(trainer.net[path], name, multiplier)
        try:
            trainer.fit(*vectors("train"), steps=steps, progress=False)
        except nt.NonFiniteError:
            return np.inf
        return trainer.net.evaluate(*vectors("t10k"))["loss"]


SGD = partial(solvers.SGD, momentum=0.9)
TASKS = {
    "relu10": Task(partial(mlp, 10, nt.ReLU), SGD, 0.02),
    "tanh12": Task(partial(mlp, 12, nt.Tanh), SGD, 0.02),
    "sigmoid6": Task(partial(mlp, 6, nt.Sigmoid), SGD, 1.0),
    "relu10-adam": Task(partial(mlp, 10, nt.ReLU), solvers.Adam, 0.004),
    "misscaled1": Task(partial(misscaled, 1), SGD, 0.004),
    "misscaled2": Task(partial(misscaled, 2), SGD, 0.004),
    "healthy": Task(partial(mlp, 3, nt.ReLU), solvers.Adam, 0.004),
}


def best_rate(loss, guess):
    """On a grid of doublings, widened until the best has a worse rate on each side."""
    rates = [guess * 2.0**k for k in range(-2, 3)]
    while (best := min(rates, key=loss)) in (rates[0], rates[-1]) and len(rates) < 12:
        rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])
    return min(rates, key=loss)


def chosen(task, seed, steps):
    net = task.net(seed)
    nt.Trainer(net, batch_size=32, seed=seed).fit(*vectors("train"), steps=steps, progress=False)
    return net.evaluate(*vectors("t10k"))["loss"]


def compare(task, seed):
    """The losses at N/2 and N with one rate, with tuned multipliers and with no solver; and the tuner's trials."""
    loss, lengths = cache(partial(task.loss, seed)), (task.steps // 2, task.steps)
    lr = best_rate(lambda lr: loss(lr, task.steps), task.guess)
    trainer = task.trainer(seed, lr, order=seed + 100)
    tuning = trainer.tune_multipliers(*vectors("train"), steps=lengths[0], progress=False)
    proposed = {"lr_mult": tuning.multipliers, "bias_lr_mult": tuning.bias_multipliers}
    proposal = tuple((path, name, x) for name, values in proposed.items() for path, x in values.items())
    return [
        *(loss(lr, steps, *given) for given in ([], [proposal] * tuning.helps) for steps in lengths),
        *(chosen(task, seed, steps) for steps in lengths),
        tuning.cost / lengths[0],
    ]


def without_figures():
    """No sums of weights and changes in the kernels, no log, and no stopping to keep it."""
    trace, patches = Update.trace, ExitStack()

    def unwatched(self, plan, lr_scales, gradients, grad_scales, watch, failed):
        trace(self, plan, lr_scales, gradients, grad_scales, None, failed)

    patches.enter_context(patch.object(Update, "trace", unwatched))
    patches.enter_context(patch.object(Log, "note", lambda *args: None))
    patches.enter_context(patch.object(engine, "next_point", lambda step: sys.maxsize))
    return patches


def overhead(rounds=8, piece=32):
    """Over the first 512 steps, where the log is densest."""
    workload, seconds = WORKLOADS["lenet"], {ExitStack: [], without_figures: []}
    data = workload.data(piece)
    for _ in range(rounds):
        trainers = {mode: workload.trainer() for mode in seconds}
        for number, steps in enumerate(range(piece, 513, piece)):
            for mode in list(seconds)[:: (-1) ** number]:
                with mode():
                    start = time.perf_counter()
                    trainers[mode].fit(*data, steps=steps, progress=False)
                    seconds[mode] += [time.perf_counter() - start] * bool(number)  # the first piece plans
        kept, bare = (trainer.net.state_dict() for trainer in trainers.values())
        if any(kept[name].tobytes() != bare[name].tobytes() for name in kept):
            sys.exit("keeping the figures changed the weights")
        if trainers[without_figures]._engine.step.figures[1:].any():
            sys.exit("the figures were not patched out")
    shares = np.divide(*seconds.values()) - 1
    resampled = np.random.default_rng(0).choice(shares, (2000, len(shares)))
    low, middle, high = np.quantile(np.median(resampled, 1), [0.025, 0.5, 0.975])
    step = np.median(seconds[without_figures]) / piece
    print(
        f"The figures cost {middle:.1%} (95% interval {low:.1%} to {high:.1%}) of a {step * 1e6:,.0f} us lenet step."
    )
    print("The weights are bit-identical.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[3, 4, 5])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--overhead", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"there is no task {min(unknown)!r}; choose from {', '.join(TASKS)}")
    if args.threads:
        nt.set_threads(args.threads)
    if args.overhead:
        return overhead()
    header("Net", *(f"{way}, {n}" for way in ("One rate", "Tuned", "Chosen") for n in ("N/2", "N")), "Trials")
    for name in args.tasks or TASKS:
        *losses, trials = np.mean([compare(TASKS[name], seed) for seed in args.seeds], 0)
        row(name, *(f"{x:.3f}" for x in losses), f"{trials:.0f}")


if __name__ == "__main__":
    main()
