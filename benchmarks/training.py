"""Training speed through Trainer.fit, with shuffling and every check on, beside PyTorch and JAX.

python benchmarks/training.py [tiny mlp lenet convbn transformer gru lstm | sweep | NUMBERS OF THE SWEEP] [--quick]
"""

import argparse
import ctypes
import math
import statistics
from concurrent.futures import ThreadPoolExecutor

from peers import PEERS, nettk_epoch
from sweep import KINDS, sweep
from timing import header, race, restart_fairly, row, seconds
from workloads import SEQUENCES, WORKLOADS

import nettk as nt
from nettk.net import model_of
from solvers.compiler.cpu import host, jit


def products(layer, path, container, input_shape, output_shape, *_):
    """The multiply-adds of each of a layer's products, for one sample."""
    weights = [p.value.size for p in layer.params.values() if p.value.ndim > 1]
    if isinstance(layer, nt.Conv):
        return [weights[0] * math.prod(output_shape[1:])]
    scores = [2 * input_shape[0] * math.prod(input_shape)] if isinstance(layer, nt.Attention) else []
    return [size * math.prod(input_shape[:-1]) for size in weights] + scores


def multiply_adds(workload):
    """In one step: forward, the weight's gradient and, but for the first layer, the input's."""
    net = workload.net("numpy")
    each = [count for place in model_of(net).wiring.places for count in products(*place)]
    return workload.batch * (3 * sum(each) - each[0])


def fma_peak():
    """Multiply-adds a second on all cores, from a loop that does nothing else."""
    vector, chains, rounds = f"<{host.this_host().lanes} x float>", range(12), 20_000_000
    source = "\n".join(
        [
            'define void @main(ptr %p) "min-legal-vector-width"="512" {',
            *(f"%a{k} = load volatile {vector}, ptr %p, align 1" for k in [*chains, "x"]),
            "br label %loop\nloop:\n%n = phi i64 [0, %0], [%next, %loop]",
            *(f"%b{k} = phi {vector} [%a{k}, %0], [%d{k}, %loop]" for k in chains),
            *(
                f"%c{k} = fmul contract {vector} %b{k}, %ax\n%d{k} = fadd contract {vector} %c{k}, %ax"
                for k in chains
            ),
            f"%next = add i64 %n, 1\n%more = icmp ne i64 %next, {rounds}\nbr i1 %more, label %loop, label %end\nend:",
            *(f"store volatile {vector} %d{k}, ptr %p, align 1" for k in chains),
            "ret void }",
        ]
    )
    loop = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(jit.compiled(source, lambda: source, host.this_host()))
    with ThreadPoolExecutor(cores := nt.get_threads()) as pool:
        best = race(
            {0: lambda: list(pool.map(loop, [ctypes.create_string_buffer(64) for _ in range(cores)]))}
        )[0]
    return cores * rounds * len(chains) * host.this_host().lanes / best


def step_times(workload, peers, rounds, turn, peak):
    guess = 3 * multiply_adds(workload) / peak + 20e-6
    steps = max(4, min(round(turn / guess), 60_000 // workload.batch))
    x, y = workload.data(steps)
    contenders = {"nettk": nettk_epoch(workload.trainer(), x, y)}
    # Peers take fewer steps, to save time. But a scan of dense layers is so quick that it needs them all.
    counts = {"nettk": steps} | dict.fromkeys(peers, max(4, min(steps // 4, 100)))
    if len(workload.input_shape) == 1:
        counts["JAX scan"] = steps
    for name in peers:
        data = (array[: counts[name] * workload.batch] for array in (x, y))
        contenders[name] = PEERS[name](workload.net(), workload.solver, workload.batch, *data)
    # A peer that is far behind need not be timed again and again. One bad turn must not rule out a good one.
    times = {}
    for name, epoch in contenders.items():
        epoch()
        took = seconds(epoch)
        times[name] = (min(took, seconds(epoch)) if took < 1 else took) / counts[name]
    fastest = min(times[peer] for peer in peers)
    close = [name for name in times if times[name] < 3 * fastest or name in ("nettk", "PyTorch eager")]
    best = race({name: contenders[name] for name in close}, rounds)
    return times | {name: time / counts[name] for name, time in best.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*WORKLOADS, *SEQUENCES])
    parser.add_argument(
        "--quick", action="store_true", help="leave out torch.compile, which is slow to start"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--turn", type=float, default=0.1, help="nettk's seconds in a round, up to 60,000 samples"
    )
    args = parser.parse_args()
    peers = [name for name in PEERS if not (args.quick and name == "torch.compile")]
    known = WORKLOADS | SEQUENCES | {str(k): workload for k, workload in enumerate(sweep())}
    names = [name for name in known if name.isdigit()] if args.names == ["sweep"] else args.names

    peak, ratios = fma_peak(), []
    print(
        f"{host.this_host().name}, {nt.get_threads()} threads, {2 * peak / 1e9:.0f} GFLOP/s peak; microseconds a step"
    )
    header("Workload", "nettk", *peers, "Fastest peer / nettk", "Share of peak")
    for name in names:
        times = step_times(workload := known[name], peers, args.rounds, args.turn, peak)
        ratios.append(min(times[peer] for peer in peers) / times["nettk"])
        label = f"{name}: {KINDS[int(name) % len(KINDS)]}, batch {workload.batch}" if name.isdigit() else name
        share = multiply_adds(workload) / times["nettk"] / peak
        row(
            label,
            *(f"{time * 1e6:,.{int(time < 1e-4)}f}" for time in times.values()),
            f"{ratios[-1]:.2f}",
            f"{share:.0%}",
        )
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    restart_fairly()
    main()
