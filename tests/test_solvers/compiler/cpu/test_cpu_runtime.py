"""The "cpu" device inside real programs: other processors, threads, forks, and its cache of kernels."""

import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import PROCESSORS, ROOT, plan_afresh, posix_only, run_python, snapshot, use_host, use_processor

import nettk as nt
import solvers
from nettk.data.batch import BatchShape
from nettk.model.samples import labelled
from nettk.net import model_of
from solvers.compiler import Plan, backend_for
from solvers.compiler.cpu import blueprint, cores, disk, jit, pool
from solvers.compiler.cpu.host import Host, this_host

HERE = Path(__file__).parent

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(150, 2, 18, 18)).astype(np.float32), RNG.integers(3, size=150)


def trainer(device="cpu"):
    """Large enough that most kernels are shared among threads, with both layouts and ragged tiles."""
    layers = [
        *(
            nt.Conv(5, 3, bias=False),
            nt.BatchNorm(),
            nt.GELU(),
            nt.MaxPool(2),
            nt.Conv(32, 3, 2, 1),
            nt.Tanh(),
        ),
        *(nt.Flatten(), nt.Dropout(0.1), nt.Dense(75), nt.Dense(3)),
    ]
    net = nt.Net(layers, (2, 18, 18), nt.SoftmaxCrossEntropy(), device=device)
    return nt.Trainer(net, solvers.Adam(eps=1e-3), batch_size=64)


def trained(device="cpu", steps=6):
    (run := trainer(device)).fit(X, Y, steps=steps, progress=False)
    return run


def bits(_=None):
    return snapshot(trained())


@pytest.mark.parametrize("name", PROCESSORS)
def test_kernels_built_for_other_processors(name, monkeypatch):
    use_processor(name, monkeypatch)
    expected = trained("numpy", 2).net.state_dict()
    for key, array in trained("cpu", 2).net.state_dict().items():
        np.testing.assert_allclose(array, expected[key], atol=2e-6, err_msg=key)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is the native target there")
def test_every_kernel_and_the_pool_compile_for_arm(monkeypatch):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm, sources = Host("aarch64-unknown-linux-gnu", "generic", "+neon"), []
    monkeypatch.setattr(
        "solvers.compiler.cpu.blueprint.compiled",
        lambda signature, source, host: sources.append(source()) or 0,
    )
    monkeypatch.setattr(pool, "replayer", lambda entries, keep: lambda times: None)  # none of them can run
    use_host(arm, monkeypatch)
    plan_afresh(monkeypatch)
    trainer().step(X[:64], Y[:64])
    assert len(sources) > 20
    machine = llvm.Target.from_triple(arm.triple).create_target_machine(opt=0)
    public = pool.source(arm).replace("define internal", "define")  # or the optimiser would drop them all
    sources += [pool.source(arm), jit.inlined(public, arm)]
    assert "@replay(" in sources[-1] and "@work(" in sources[-1]
    assert all(machine.emit_object(llvm.parse_assembly(source)) for source in sources)


def test_results_do_not_depend_on_the_number_of_threads():
    results = []
    for count in (1, 2, 3, 7, None):
        nt.set_threads(count)
        results.append(bits())
    assert all(result == results[0] for result in results)
    assert max(launch.entry.chunks for launch in trained()._engine.step.commit) > 1


def test_several_python_threads_train_and_predict_at_once():
    net = trained().net
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(bits, range(3))) == [bits()] * 3
        outputs = list(threads.map(lambda k: net(X[k : k + 8]), range(60)))
    assert all(np.array_equal(y, net(X[k : k + 8])) for k, y in enumerate(outputs))


def forks_and_neighbours():
    import sklearn.linear_model
    import torch

    expected = bits()
    with multiprocessing.get_context("fork").Pool(2) as children:
        assert children.map(bits, range(2)) == [expected] * 2
    torch.ones(300, 300) @ torch.ones(300, 300)
    sklearn.linear_model.Ridge().fit(X.reshape(150, -1), Y)
    print(bits() == expected)


@posix_only
def test_it_works_after_fork_and_beside_other_thread_pools():
    assert (
        run_python("-c", "from test_cpu_runtime import *; forks_and_neighbours()", cwd=HERE).strip() == "True"
    )


def test_the_callers_floating_point_mode_is_left_alone():
    trained()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


V1 = {"cpu.cfs_quota_us": "200000\n", "cpu.cfs_period_us": "100000\n"}
# the process's groups, the group at which the mount starts, its kind, the files under it, and the cores
GROUPS = [
    ("0::/", "/", "cgroup2", {"cpu.max": "max 100000"}, 6),
    ("0::/", "/", "cgroup2", {"cpu.max": "250000 100000"}, 3),
    ("0::/a/b", "/", "cgroup2", {"a/b/cpu.max": "200000 100000", "a/c/cpu.max": "1000 100000"}, 2),
    ("0::/a/b:c", "/", "cgroup2", {"a/b:c/cpu.max": "400000 100000", "a/cpu.max": "50000 100000"}, 1),
    ("0::/docker/1/a", "/docker/1", "cgroup2", {"a/cpu.max": "200000 100000"}, 2),
    ("4:cpu,cpuacct:/a/b\n3:cpuset:/c\n0::/", "/", "cgroup", {f"a/{x}": V1[x] for x in V1}, 2),
    ("4:cpu:/docker/1", "/docker/1", "cgroup", V1, 2),
    ("4:cpu:/", "/", "cgroup", V1 | {"cpu.cfs_quota_us": "-1"}, 6),
    ("unknown", "/", "cgroup2", {}, 6),
]


@posix_only
@pytest.mark.parametrize(("groups", "root", "kind", "files", "count"), GROUPS)
def test_affinity_and_quotas_are_respected(groups, root, kind, files, count, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(cores, "PROCESS", tmp_path)
    mounts = f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 {root} {tmp_path} rw shared:4 - {kind} none rw"
    for name, text in (files | {"cgroup": groups, "mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert nt.get_threads() == count


STEP = """
import numpy as np, solvers
w = solvers.Parameter(np.ones(100, np.float32))
w.grad = 2
solvers.SGD(0.25).step({"w": w})
print(w.value.sum())
"""


def test_the_cache_survives_a_crowd_damage_and_a_home_that_cannot_be_written(tmp_path):
    env = {"NETTK_CACHE": str(tmp_path / "cache")}
    crowd = [
        subprocess.Popen([sys.executable, "-c", STEP], env=os.environ | env, cwd=ROOT, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    assert [process.communicate()[0].strip() for process in crowd] == [b"50.0"] * 4
    entries = {path: path.read_bytes() for path in (tmp_path / "cache").iterdir()}
    for number, (path, code) in enumerate(entries.items()):
        path.write_bytes(code[:200] if number % 2 else code[:150] + bytes([code[150] ^ 1]) + code[151:])
    assert run_python("-c", STEP, env=env) == "50.0\n"
    assert entries and all(path.read_bytes() == code for path, code in entries.items())
    (tmp_path / "home").write_text("a file, so that nothing can be made under it")
    assert (
        run_python("-c", STEP, env={"NETTK_CACHE": "", "XDG_CACHE_HOME": "", "HOME": str(tmp_path / "home")})
        == "50.0\n"
    )


def test_a_cached_kernel_is_keyed_by_the_generator_and_the_processor(monkeypatch, tmp_path):
    monkeypatch.setenv("NETTK_CACHE", str(tmp_path))
    source = "define void @main() { ret void }"
    for generator, host in (
        ("a", this_host()),
        ("b", this_host()),
        ("b", Host(this_host().triple, "generic", "")),
    ):
        monkeypatch.setattr(disk, "_generator", generator.strip)
        monkeypatch.setattr(jit, "_name_for", disk.name_for)
        monkeypatch.setattr(jit, "_addresses", {})
        jit.compiled("empty", lambda: source, host)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("seed", range(3))
def test_no_kernel_reaches_outside_its_buffers(seed, monkeypatch):
    from support.layer_cases import random_net

    views, signature = [], blueprint.signature
    plan_afresh(monkeypatch)
    monkeypatch.setattr(
        blueprint, "signature", lambda k, tiling: views.extend(k.views) or signature(k, tiling)
    )
    net = random_net(np.random.default_rng(seed)).to("cpu") if seed else trainer().net
    run = nt.Trainer(net, solvers.Adam())
    run._engine.refresh()
    columns = labelled(model_of(net), np.zeros((37, *net.input_shape)), [0] * 37).columns
    assert run._engine.step.gradients(BatchShape.of(columns, 0, 37)) and run._engine.step.commit and views
    assert all(view.buffer is None or 0 <= view.span[0] <= view.span[1] < view.buffer.size for view in views)


def test_a_cold_start_says_once_that_it_is_compiling_and_a_warm_one_says_nothing(tmp_path):
    program = "from test_cpu_runtime import trained; trained(steps=1)"
    env = os.environ | {
        "NETTK_CACHE": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"])),
    }
    runs = [
        subprocess.run([sys.executable, "-c", program], env=env, cwd=HERE, capture_output=True, check=True)
        for _ in range(2)
    ]
    assert [run.stderr.count(b"compiling") for run in runs] == [1, 0]


class Doubling(nt.Layer):
    def forward(self, x):
        return 2 * x, lambda dy: 2 * dy


@pytest.mark.parametrize(
    "first", [nt.Flatten(), nt.Tanh(), nt.Residual([nt.Dense(200)]), Doubling()], ids=repr
)
def test_a_large_batch_gives_its_own_outputs_whether_it_is_copied_or_read_in_place(first):
    net = nt.Net([first.clone(), nt.Dense(9)], 200, device="cpu")
    reference = nt.Net([first.clone(), nt.Dense(9)], 200, device="numpy")
    rng = np.random.default_rng(0)

    def shifted(x, by):
        return np.frombuffer(bytes(by) + x.tobytes(), x.dtype, offset=by).reshape(x.shape)

    forms = [np.copy, np.copy, np.asfortranarray, np.float64, np.float64, lambda x: x.astype(">f4")]
    forms += [lambda x: shifted(x, 4), lambda x: shifted(x, 1), lambda x: x[:255], np.copy]
    for form in forms:
        x = form(rng.standard_normal((256, 200), np.float32))
        before = x.copy()
        np.testing.assert_allclose(net(x), reference(x), atol=1e-5)
        np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("size", [7, 84, 1001])
def test_an_expression_rounds_the_same_whatever_shares_its_kernel(name, size, monkeypatch):
    """Or else keeping the report's figures would change the weights."""
    use_processor(name, monkeypatch)
    backend, arrays = backend_for("cpu"), RNG.standard_normal((4, size), np.float32)

    def result(has_company):
        plan, y, other = Plan(backend, np.float32), *np.zeros((2, size), np.float32)
        a, b, c, d = (plan.array(x.copy()) for x in arrays)
        plan.assign((plan.array(y), a * b - c * d), *[(plan.array(other), a * b)] * has_company)
        backend.program(plan.compile())(1)
        return y

    np.testing.assert_array_equal(result(False), result(True))


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("stride", [-3, -1, 2, 3, 5, 6])
def test_a_short_stride_reads_and_writes_its_own_elements_alone(name, dtype, stride, monkeypatch):
    use_processor(name, monkeypatch)
    backend, (x, y) = backend_for("cpu"), RNG.standard_normal((2, 1 + 70 * abs(stride))).astype(dtype)
    x[np.setdiff1d(range(len(x)), range(len(x))[::stride])] = np.nan
    expected, plan, total = y.copy(), Plan(backend, dtype), np.zeros((), dtype)
    expected[::stride] += x[::stride]
    source, target = plan.array(x)[::stride], plan.array(y)[::stride]
    plan.assign((target, target + source))
    plan.assign((plan.array(total), source.sum()))
    backend.program(plan.compile())(1)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_allclose(total, x[::stride].sum(), atol=1e-4)
