"""Whole nets on CUDA: one graph a step, few waits, and moving between devices."""

import gc
import pickle
from functools import partial

import numpy as np
import pytest
from support.graphs import CASES, Case, normal

import nettk as nt
import solvers
from nettk.run import loop
from nettk.tools import device_check as check
from solvers.compiler.backend import to_host
from solvers.compiler.cuda import Cuda, driver, launch
from solvers.rule import Trainee
from solvers.stepper import Stepper

pytestmark = pytest.mark.usefixtures("without_spills")

X = np.random.default_rng(0).normal(size=(64, 12)).astype(np.float32)
Y = X[:, :3].argmax(1)


def small_trainer(device="cuda", batch_size=16, **options):
    net = nt.Net([nt.Dense(20), nt.Tanh(), nt.Dense(3)], (12,), nt.SoftmaxCrossEntropy(), device=device)
    return nt.Trainer(net, solvers.Adam(lr=0.01), batch_size=batch_size, **options)


def fitted(trainer, epochs, x=X, y=Y):
    trainer.fit(x, y, epochs=epochs, progress=False)
    return trainer


def assert_same_weights(a, b, tolerance=0.0):
    for name, expected in b.net.state_dict().items():
        np.testing.assert_allclose(a.net.state_dict()[name], expected, rtol=0, atol=tolerance, err_msg=name)


def test_a_step_is_one_graph_and_edits_need_no_new_capture(stand_in):
    trainers = [small_trainer(device, schedule=nt.schedules.Cosine(6)) for device in ("numpy", "cuda")]
    for trainer in trainers:
        trainer.step(X[:16], Y[:16])
        stand_in.counts.clear()
        trainer.solvers["dense1"].lr = 0.03
        trainer.step(X[16:32], Y[16:32])
        trainer.net.configure("dense2", lr_mult=3, bias_lr_mult=0.5)
        trainer.lr_scale = 0.7
        trainer.step(X[32:48], Y[32:48])
    assert (stand_in.counts["graphs"], stand_in.counts["captures"]) == (2, 0)
    assert_same_weights(*trainers, tolerance=1e-5)


def sequences(device):
    layers = [nt.Embedding(6, 4), nt.Positions(8), nt.GRU(4), nt.LSTM(4), nt.Attention(2), nt.Dense(6)]
    words = [[1, 2], [3, 4, 5, 0, 1], [2]]
    return Case(nt.Net(layers, (None,), nt.SoftmaxCrossEntropy(), device=device), words, words, None, None)


def chain(device):
    net = nt.Net([nt.Dense(40), nt.Mish(), nt.Dense(3)], 40, nt.SoftmaxCrossEntropy(), device=device)
    return Case(net, x := normal(40), x[:, :3].argmax(1), None, None)


@pytest.mark.parametrize(
    "make, solver",
    [
        *((make, solvers.SGD()) for make in [*CASES, sequences]),
        *((chain, solver) for solver in (solvers.Muon(), solvers.WhitenedAdam(rank=2, every=50))),
    ],
)
def test_nothing_runs_outside_the_steps_graph(stand_in, uncompiled, make, solver):
    net, x, y, weights, _ = make("cuda")
    trainer = nt.Trainer(net, solver, average=0.9)
    for _ in range(2):
        stand_in.counts.clear()
        trainer.step(x, y, sample_weight=weights)
    assert [stand_in.counts[x] for x in ("graphs", "captures", "kernels", "products")] == [1, 0, 0, 0]


def test_fit_keeps_the_data_on_the_device_and_seldom_waits(stand_in, monkeypatch):
    monkeypatch.setattr(loop, "ATTENTION", 1e9)  # the stand-in is slow, which would make `fit` look in
    trainer, waited_at, finish = small_trainer(batch_size=1), set(), stand_in.Work.finish

    def noted(work):
        waited_at.add(stand_in.counts["graphs"])
        finish(work)

    monkeypatch.setattr(stand_in.Work, "finish", noted)
    stand_in.counts.clear()
    fitted(trainer, 1)
    assert trainer.steps == 64 == stand_in.counts["graphs"] - len(trainer._run_state.log.points)
    assert len(waited_at) <= 64 / 4


def test_launches_do_not_grow_with_the_number_of_solvers(stand_in, cupy):
    def launches(count):
        trainees = [
            Trainee(solvers.Adam(lr=1 + k), "w", solvers.Parameter(cupy.zeros(10 + k, np.float32)))
            for k in range(count)
        ]
        for trainee in trainees:
            trainee.parameter.grad = 1
        stepper = Stepper(trainees)
        stand_in.counts.clear()
        stepper.run(1)
        counts = stand_in.counts.copy()
        for solver, _, parameter, _ in trainees:
            np.testing.assert_allclose(parameter.value.get(), -solver.lr, rtol=1e-6)
        return counts

    assert launches(40) == launches(8) == {"graphs": 1, "kernels": 2}


def test_only_scalar_kernels_of_a_float32_net_use_float64(monkeypatch):
    jobs, call = [], launch.Launch.__call__
    monkeypatch.setattr(launch.Launch, "__call__", lambda self: jobs.extend(self.bundle.jobs) or call(self))
    check._trained("cuda")
    assert {job.function.kind for job in jobs if "double" in job.function.body} == {"scalar"}


def test_replay_equals_uncaptured_launches_bit_for_bit(monkeypatch):
    replayed = fitted(small_trainer(), 2)
    monkeypatch.setattr(Cuda, "_captured", lambda self, launches: launches)
    assert_same_weights(fitted(small_trainer(), 2), replayed)


def test_cupy_arrays_go_in_and_come_out(cupy):
    trainer = fitted(small_trainer(), 1, cupy.asarray(X), cupy.asarray(Y))
    assert_same_weights(trainer, fitted(small_trainer(), 1))
    for method in trainer.net, trainer.net.predict, trainer.net.predict_proba:
        result = method(cupy.asarray(X[:21]))
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_allclose(result.get(), method(X[:21]), atol=1e-6)


@pytest.mark.parametrize("device, card", [("cuda:1", 1), ("cuda:1", 0), ("cuda:0", 1), ("numpy", 1)])
def test_data_may_lie_on_any_card_whichever_is_current(cupy, two_cards, device, card):
    with cupy.cuda.Device(card):
        x, y = cupy.asarray(X.astype(np.float64).T.copy()).T, cupy.asarray(Y)
    ours, expected = small_trainer(device), small_trainer(device)
    with cupy.cuda.Stream():
        for trainer, inputs, labels in (ours, x, y), (expected, X, Y):
            trainer.fit(
                inputs, labels, epochs=1, validation=(inputs, labels), sample_weight=labels, progress=False
            )
            trainer.step(inputs[:16], labels[:16])
        assert_same_weights(ours, expected)
        for method in ours.net, ours.net.predict, ours.net.predict_proba:
            np.testing.assert_allclose(to_host(method(x[:21])), method(X[:21]), atol=1e-6)
        assert ours.net.evaluate(x[:21], y[:21]) == ours.net.evaluate(X[:21], Y[:21])
        gradients = [ours.net.backward(inputs[:16], inputs[:16, :3]) for inputs in (x, X)]
        np.testing.assert_array_equal(*map(to_host, gradients))


@pytest.mark.parametrize("way_out", ["to", "pickle", "file", "other card"])
def test_work_on_a_non_blocking_stream_is_in_whatever_leaves_the_card(cupy, two_cards, tmp_path, way_out):
    trainer, expected = fitted(small_trainer("cuda:1"), 1), fitted(small_trainer("cuda:1"), 1)
    weights = {name: array / 2 for name, array in trainer.net.state_dict().items()}
    expected.net.load_state_dict(weights)
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        trainer.net.load_state_dict(weights)
    with cupy.cuda.Stream(non_blocking=True):
        if way_out == "pickle":
            trainer = pickle.loads(pickle.dumps(trainer))
        elif way_out == "file":
            trainer.save(tmp_path / "run.h5")
            trainer = nt.Trainer.load(tmp_path / "run.h5", "cuda:1")
        else:
            trainer.net.to("numpy" if way_out == "to" else "cuda:0")
    assert_same_weights(trainer, expected)
    assert_same_weights(fitted(trainer, 2), fitted(expected, 2), tolerance=1e-5)


def test_a_pickled_solver_has_the_step_that_a_non_blocking_stream_took(cupy):
    parameter, solver = solvers.Parameter(cupy.zeros(40, np.float32)), solvers.Adam()
    solver.step({"w": parameter})
    with cupy.cuda.Stream(non_blocking=True):
        solver.step({"w": parameter})
    assert pickle.loads(pickle.dumps(solver)).state["w"]["step"] == 2


def test_outputs_for_cupy_arrays_never_visit_the_host(stand_in, cupy):
    net, x = small_trainer().net, cupy.asarray(X[:21])
    net(x)
    stand_in.counts.clear()
    net(x)
    assert set(stand_in.counts) == {"graphs", "kernels"}


def test_training_is_ordered_on_the_callers_stream(cupy):
    trainer = fitted(small_trainer(), 1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        fitted(trainer, 2, cupy.asarray(X / 2) * 2)
    assert_same_weights(trainer, fitted(small_trainer(), 2))


@pytest.mark.parametrize("route", [("numpy", "cuda", "numpy"), ("cuda", "cuda:1", "cuda")])
def test_solver_state_follows_the_net_and_its_checkpoints(cupy, tmp_path, route):
    if "cuda:1" in route and cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two cards")
    moved = loaded = fitted(small_trainer(route[0]), 1)
    for epoch, device in enumerate(route[1:], 2):
        loaded.save(tmp_path / "run.h5")
        loaded = fitted(nt.Trainer.load(tmp_path / "run.h5", device), epoch)
        moved.net.to(device)
        fitted(moved, epoch)
        assert moved.net.device == loaded.net.device and moved.net.device.startswith(device)
    assert_same_weights(moved, loaded)
    assert_same_weights(moved, fitted(small_trainer("numpy"), 3), tolerance=1e-5)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_trainer_survives_running_out_of_memory_at_any_point(stand_in, cupy, monkeypatch, steps_before):
    pool = cupy.cuda.MemoryPool()  # in the usual one, other tests can leave room for the whole step
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    trainer, unbroken, refusals = small_trainer(), small_trainer(), 0
    for each in [trainer, unbroken] * steps_before:
        each.step(X[:16], Y[:16])
    unbroken.step(X, Y)
    gc.collect()
    monkeypatch.setattr(gc, "collect", partial(gc.collect, 1))  # CuPy's, at each refusal, would take seconds
    pool.free_all_blocks()
    room = stand_in.used(0)
    while trainer.steps == steps_before:
        monkeypatch.setattr(stand_in, "capacity", room := room + 3000)
        try:
            trainer.step(X, Y)
        except MemoryError as error:
            assert "bytes" in str(error) and "smaller batch" in str(error)
            refusals += 1
    assert refusals > 5
    assert_same_weights(trainer, unbroken)


def test_check_passes_every_card(stand_in, monkeypatch, capsys):
    assert check.check()
    assert capsys.readouterr().out.endswith("All passed: cpu, cuda:0, cuda:1.\n")


def test_check_fails_a_card_that_computes_wrongly(stand_in, monkeypatch, capsys):
    write_source = launch.source_of
    monkeypatch.setattr(launch, "source_of", lambda *args: write_source(*args).replace("sqrtf(", "fabsf("))
    assert not check.check()
    assert capsys.readouterr().out.endswith("Failed: cuda:0, cuda:1.\n")


def test_check_says_why_cuda_was_left_out(monkeypatch, capsys):
    monkeypatch.setattr(driver, "probe", lambda: (False, "no NVIDIA driver was found"))
    assert check.check()
    assert "cuda: not checked: no NVIDIA driver was found" in capsys.readouterr().out
