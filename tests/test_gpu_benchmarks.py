"""The benchmarks for a GPU, as far as they go without one."""

import sys

import pytest
from support import ROOT, run_python

from solvers.compiler.cuda import Cuda

sys.path.append(str(ROOT / "benchmarks"))

import gpu  # noqa: E402
import gpu_timings  # noqa: E402


def test_with_no_gpu_the_results_say_why(tmp_path):
    nothing = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    run_python(ROOT / "benchmarks" / "gpu.py", returncode=1, cwd=tmp_path, env=nothing)
    assert "NVIDIA driver" in (tmp_path / "gpu-results.md").read_text()


def test_a_part_that_hangs_or_crashes_keeps_what_it_printed():
    assert gpu.run([sys.executable, "-Sc", "print(1); raise SystemExit(3)"], 60) == ("FAILED", ["1"])
    assert gpu.run([sys.executable, "-Sc", "print(1); import time; time.sleep(99)"], 3) == (
        "STOPPED after 3 s",
        ["1"],
    )


@pytest.mark.parametrize(
    "name, most", [("tiny", 8), ("mlp", 12), ("lenet", 21), ("convbn", 25), ("gru", 16), ("lstm", 16)]
)
def test_a_step_has_few_launches(uncompiled, monkeypatch, name, most):
    sizes, capture = [], Cuda._captured

    def noted(self, levels):
        sizes.append(sum(len(level.launches) for level in levels))
        return capture(self, levels)

    monkeypatch.setattr(Cuda, "_captured", noted)
    workload = gpu_timings.NETS[name]
    workload.trainer("cuda").fit(*workload.data(1), epochs=1, progress=False)
    assert most / 2 < max(sizes) <= most
