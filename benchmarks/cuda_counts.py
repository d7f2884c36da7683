"""What the CUDA back end asks of a GPU, counted with none.

    python benchmarks/cuda_counts.py [--kernels] [WORKLOAD ...]

Launches and waits are counted by the tests' stand-in for CUDA's driver, and registers and spills come from NVRTC.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "cuda"))

import compiler_report  # noqa: E402
from gpu_timings import NAMES, NETS, UPDATES, adam_update  # noqa: E402
from stand_in import cards, linking, runner  # noqa: E402

from nettk.run import loop  # noqa: E402
from solvers.compiler.cuda import backend, launch  # noqa: E402
from solvers.compiler.cuda.schedule import Bundle  # noqa: E402

STEPS = 100  # in an epoch


def pretend_to_be_fast(launches):
    """Only scalar jobs, which keep the counters, really run, and `fit` pays no heed to the clock.

    `launches` gains each real launch that is captured, by its source.
    """
    linking.install()
    bound, loop.ATTENTION = runner.bound, 1e9

    def scalars_alone(card, bundle, tables):
        real = launch.Launch(card, bundle, tables)
        scalars = [group for group in bundle.head + bundle.tail if group[0].function.kind == "scalar"]
        run = launch.Launch(card, Bundle(scalars[:1], scalars[1:]), tables) if scalars else real
        return lambda: (launches.setdefault(real.source, real), run())

    def bound_if_scalar(text, name, *rest):
        is_skipped = name.startswith("nettk") and name != "nettk_scalar"
        return (lambda: None) if is_skipped else bound(text, name, *rest)

    backend.Launch, runner.bound = scalars_alone, bound_if_scalar


def counted(action):
    cards.counts.clear()
    action()
    return cards.counts.copy()


def per_step(counts, steps):
    """Rounded down, which leaves out the few small graphs that read the layers' figures."""
    return {"Graphs per step": counts["graphs"] // steps, "Kernels per step": counts["kernels"] // steps}


def measure(name):
    if name in UPDATES:
        return per_step(counted(partial(adam_update(name, "cuda"), 1)), 1)
    workload = NETS[name]
    fit = partial(workload.trainer("cuda").fit, *workload.data(STEPS), progress=False)
    first, *_, tenth = [counted(partial(fit, epochs=epoch)) for epoch in range(1, 11)]
    waits = {"Waits in epoch 1": first["waits"], "Waits in epoch 10": tenth["waits"]}
    return per_step(tenth, STEPS) | waits


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kernels", action="store_true", help="also list every kernel")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    options = parser.parse_args()
    pretend_to_be_fast(launches := {})
    summary, details = [], []
    for name in options.workloads or NAMES:
        launches.clear()
        counts = measure(name)
        reports = {
            source: [
                compiler_report.report(source, backend.OPTIONS, x) for x in compiler_report.ARCHITECTURES
            ]
            for source in launches
        }
        every = [found for report in reports.values() for found in report]
        counts["Most registers"] = max(found["registers"] for found in every)
        counts["Bytes spilled"] = sum(found["spilled"] for found in every)
        summary.append({"Workload": name} | counts)
        for source, report in reports.items():
            head, tail = (", ".join(group[0].function.kind for group in x) for x in launches[source].bundle)
            details.append({"Workload": name, "Side by side": head, "Tail": tail})
            for key in "registers", "spilled":
                heading = f"{key.title()} on {'/'.join(compiler_report.ARCHITECTURES)}"
                details[-1][heading] = "/".join(str(found[key]) for found in report)
    print_table(summary)
    if options.kernels:
        print()
        print_table(details)


def print_table(rows):
    headings = list(rows[0])
    for cells in [headings, ["---"] * len(headings), *([row.get(x, "") for x in headings] for row in rows)]:
        print("| " + " | ".join(f"{x:g}" if isinstance(x, float) else str(x) for x in cells) + " |")


if __name__ == "__main__":
    main()
