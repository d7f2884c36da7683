"""Whether `Trainer(net)`, with no trials, matches a tuned AdamW in half the steps.

    python benchmarks/choice.py [TASK ...] [--seeds 3 4 5] [--grid FILE] [--set variety | transfer | held-out] [--loop]

AdamW has a warm-up over 5% of its N steps, and then a cosine. Its rate and decay are the best of a grid on seed 0,
by the validation loss. Losses are means over the seeds. Times are the processor's, on one thread, for making the
trainer and its whole fit, with kernels already in the cache; they are the median of the seeds' ratios.
That includes a fixed cost of planning, which is much of so short a run. "Steps alone" is by each run's median tenth.
With --loop the choice is trained by a loop of `step`, and so is told neither the run's length nor the data's.
"""

import argparse
import json
import time
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from choice_held_out import HELD_OUT
from choice_tasks import TASKS, UNTOUCHED
from choice_transfer import TRANSFER
from choice_variety import VARIETY
from threadpoolctl import threadpool_limits
from timing import header, row

import nettk as nt
import solvers

SETS = {"main": TASKS, "variety": VARIETY, "transfer": TRANSFER, "held-out": HELD_OUT}
DECAYS = 0.01, 0.1, 1, 10  # the last is tried only if the one before it is the best


def run(task, data, seed, steps, setting=None):
    """The validation loss, and the seconds in all and for the steps alone. `setting` is AdamW's rate and decay."""
    net, start, options = task.net(seed), time.process_time(), {}
    times, tenth = [start], max(1, steps // 10)
    clock = nt.Callback(lambda trainer: times.append(time.process_time()), every=tenth)
    if setting:
        options["solver"] = solvers.AdamW(setting[0], weight_decay=setting[1])
        options["schedule"] = nt.schedules.Cosine(steps, warmup=steps // 20)
    try:
        trainer = nt.Trainer(net, batch_size=task.batch_size, seed=seed, **options)
        trainer.fit(*data[0], steps=steps, progress=False, callbacks=[clock])
        seconds = time.process_time() - start
        return net.evaluate(*data[1])["loss"], seconds, np.median(np.diff(times)) * steps / tenth
    except nt.NonFiniteError:
        return np.inf, np.nan, np.nan


def run_in_a_loop(task, data, seed, steps, setting=None):
    """Like `run`, over shuffled epochs of one's own. AdamW keeps its `fit` and its schedule."""
    if setting:
        return run(task, data, seed, steps, setting)
    (x, y), net, rng, start = data[0], task.net(seed), np.random.default_rng(seed), time.process_time()
    trainer, cuts = nt.Trainer(net, seed=seed), range(task.batch_size, sample_count(x), task.batch_size)
    batches = (rows for _ in range(steps) for rows in np.split(rng.permutation(sample_count(x)), cuts))
    for rows in islice(batches, steps):
        trainer.step(taken(x, rows), taken(y, rows))
    seconds = time.process_time() - start
    return net.evaluate(*data[1])["loss"], seconds, np.nan


def taken(x, rows):
    return {name: part[rows] for name, part in x.items()} if isinstance(x, dict) else x[rows]


def best_setting(task, data):
    """For each decay, the rate moves by doublings until it has a worse one on each side."""
    loss = cache(lambda setting: run(task, data, 0, task.steps, setting)[0])
    lr, found = task.guess, []
    for decay in DECAYS:
        if decay == DECAYS[-1] and min(found, key=loss) != found[-1]:
            break
        while (best := min([(lr * x, decay) for x in (1, 0.5, 2)], key=loss))[0] != lr:
            lr = best[0]
        found.append(best)
    return min(found, key=loss)


def sample_count(x):
    return np.shape(next(iter(x.values())) if isinstance(x, dict) else x)[0]


def compare(task, data, setting, seeds, run):
    """AdamW's loss at N, the choice's at N/2 and at N, and the shares of AdamW's time that N/2 takes."""
    runs = [(task.steps, setting), (task.steps // 2, None), (task.steps, None)]
    for _, each in runs[:2]:  # past the end of an epoch, whose last batch has kernels of its own
        run(task, data, 0, min(task.steps, sample_count(data[0][0]) // task.batch_size + 2), each)
    losses, *seconds = np.transpose([[run(task, data, seed, *each) for each in runs] for seed in seeds])
    return *losses.mean(1), *(np.median(x[1] / x[0]) for x in seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument(
        "--seeds", nargs="*", type=int, default=[3, 4, 5], help="with none, only the grid runs"
    )
    parser.add_argument("--grid", type=Path, help="a JSON file that keeps AdamW's settings between runs")
    parser.add_argument("--set", choices=SETS, default="main", help="which tasks there are to choose from")
    parser.add_argument("--loop", action="store_true", help="train the choice by a loop of step")
    args = parser.parse_args()
    tasks, shares, runner = SETS[args.set], [], run_in_a_loop if args.loop else run
    if unknown := set(args.tasks) - set(tasks):
        parser.error(f"there is no task {min(unknown)!r}; choose from {', '.join(tasks)}")
    nt.set_threads(1)
    threadpool_limits(1)
    settings = json.loads(args.grid.read_text()) if args.grid and args.grid.exists() else {}
    header("Task", "N", "AdamW's rate, decay", "Its loss", "Chosen, N/2", "Time", "Steps alone", "Chosen, N")
    for name in args.tasks or tasks:
        task, data = tasks[name], tasks[name].data()
        if name not in settings:
            settings[name] = best_setting(task, data)
            if args.grid:
                args.grid.write_text(json.dumps(settings))
        if args.seeds:
            theirs, half, whole, share, stepping = compare(task, data, settings[name], args.seeds, runner)
            shares.append((half / theirs, whole / theirs))
            mark = "**" if half <= 1.01 * theirs and share <= 0.8 else ""
            row(
                name + (" †" if name in UNTOUCHED else ""),
                f"{task.steps:,}",
                "{:g}, {:g}".format(*settings[name]),
                f"{theirs:.4g}",
                f"{mark}{half / theirs - 1:+.1%}{mark}",
                f"{share:.2f}",
                f"{stepping:.2f}",
                f"{whole / theirs - 1:+.1%}",
            )
    for steps, losses in zip(("N/2", "N"), np.transpose(shares), strict=False):
        counts = ", ".join(f"{np.sum(losses <= 1 + x)} within {x:.0%}" for x in (0.01, 0.05, 0.15, 0.5))
        print(f"\nAt {steps} the median is {np.median(losses) - 1:+.1%}; of {len(losses)} tasks, {counts}.")


if __name__ == "__main__":
    main()
