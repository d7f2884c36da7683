"""net(x) beside onnxruntime, on the same net and threads."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from timing import header, race, restart_fairly, row, seconds
from workloads import COUNTS, WORKLOADS, table_net

import nettk as nt


def session(path, rests):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = nt.get_threads()
    options.add_session_config_entry("session.force_spinning_stop", str(int(rests)))
    return onnxruntime.InferenceSession(path, options)


def compare(net, x):
    """onnxruntime's time is the better of two, with its threads spinning between calls or not."""
    with tempfile.TemporaryDirectory() as folder:
        nt.export_onnx(net, path := Path(folder, "net.onnx"))
        resting, spinning = session(path, rests=True), session(path, rests=False)
    inputs = {resting.get_inputs()[0].name: x}
    np.testing.assert_allclose(net(x), resting.run(None, inputs)[0], atol=1e-4)
    calls = range(max(3, round(0.02 / min(seconds(lambda: net(x)) for _ in range(5)))))
    times = race(
        {
            "nettk": lambda: [net(x) for _ in calls],
            "spinning": lambda: [spinning.run(None, inputs) for _ in calls],
            "resting": lambda: [resting.run(None, inputs) for _ in calls],
        },
        rounds=31,  # as turns are short
    )
    return times.pop("nettk") / len(calls), min(times.values()) / len(calls)


def main():
    header("Workload", "Batch", "nettk (µs)", "onnxruntime (µs)", "Ratio")
    rng = np.random.default_rng(0)
    for name, make in ({name: each.net for name, each in WORKLOADS.items()} | {"table": table_net}).items():
        for batch in (1, 256):
            x = rng.standard_normal((batch, *(net := make()).input_shape), np.float32)
            if name == "table":
                x[:, : len(COUNTS)] = rng.integers(COUNTS, size=(batch, len(COUNTS)))
            ours, theirs = compare(net, x)
            row(name, batch, f"{ours * 1e6:,.1f}", f"{theirs * 1e6:,.1f}", f"{theirs / ours:.2f}")


if __name__ == "__main__":
    restart_fairly()
    main()
