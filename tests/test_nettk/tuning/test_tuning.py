import copy
import re
import runpy
import sys

import h5py
import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from support import ROOT

import nettk as nt
import solvers
from nettk.training.trainer import run_of
from nettk.tuning.trials import Trials

X, Y = load_digits(return_X_y=True)
X = (X / 16).astype(np.float32)
TOOLS = pytest.mark.parametrize("tool", ["find_lr", "tune_multipliers"])


def trainer_of(solver=None, scale=1, **options):
    """With a `scale`, layer "a" starts that much too large and "b" too small."""
    layers = [nt.Dense(32, name="a"), nt.ReLU(), nt.Dense(32, name="b"), nt.ReLU(), nt.Dense(10, name="c")]
    net = nt.Net(layers, 64, nt.SoftmaxCrossEntropy(), device="cpu")
    net["a"].params["weight"].value *= scale
    net["b"].params["weight"].value /= scale
    return nt.Trainer(net, solver or solvers.SGD(0.01, momentum=0.9), batch_size=32, **options)


def loss_after(trainer, steps, lr_scale=1.0):
    trainer = copy.copy(trainer)
    trainer.lr_scale = lr_scale
    try:
        trainer.fit(X, Y, steps=steps, progress=False)
    except nt.NonFiniteError:
        return np.inf
    return trainer.net.evaluate(X, Y)["loss"]


def bits(trainer):
    arrays = trainer.net.state_dict()
    for path, solver in trainer.solvers.items():
        arrays |= {(path, name, key): x for name, state in solver.state.items() for key, x in state.items()}
    return (
        {key: np.asarray(x).tobytes() for key, x in arrays.items()},
        repr(trainer.history),
        str(trainer.report()),
    )


@TOOLS
def test_the_run_goes_on_as_if_nothing_had_happened(tool, tmp_path):
    def run(name, interruption):
        layers = [nt.Dense(16), nt.BatchNorm(), nt.ReLU(), nt.Dropout(0.3), nt.Dense(10)]
        net, path = nt.Net(layers, 64, nt.SoftmaxCrossEntropy(), device="numpy"), tmp_path / name
        options = {"accumulate": 2, "schedule": nt.schedules.Cosine(20), "on_nonfinite": "rollback"}
        trainer = nt.Trainer(net, solvers.Adam(0.01), batch_size=20, checkpoint=path, **options)
        trainer.fit(X[:300], Y[:300], steps=5, progress=False)
        trainer.step(X[:20], Y[:20])  # inside an epoch, and half-way through an update
        saved, stream = path.read_bytes(), repr(np.random.get_state())
        interruption(trainer)
        assert (path.read_bytes(), repr(np.random.get_state())) == (saved, stream)
        trainer.fit(X[:300], Y[:300], steps=20, progress=False)
        return bits(trainer)

    assert run("a.h5", lambda trainer: getattr(trainer, tool)(X[:500], Y[:500], steps=10)) == run("b.h5", id)


@pytest.mark.parametrize("solver", [solvers.SGD(1e-4, momentum=0.9), solvers.Adam(1.0)], ids=["SGD", "Adam"])
def test_the_suggested_rate_is_near_the_best_of_a_grid(solver):
    trainer = trainer_of(solver)
    result = trainer.find_lr(X, Y)
    best = min(np.geomspace(1e-4, 1, 13), key=lambda lr: loss_after(trainer, 300, lr / solver.lr))
    assert best / 4 < result.lr < best * 4
    assert result.lr_scale * solver.lr == pytest.approx(result.lr) and f"lr={result.lr:g}" in str(result)
    np.testing.assert_equal(result.plot().axes[0].lines[0].get_ydata(), result.losses)


def test_the_range_test_matches_gradient_descent_by_hand():
    net = nt.Net([nt.Dense(1, bias=False, init="ones")], 1, nt.MeanSquaredError(), device="numpy")
    trainer = nt.Trainer(net, solvers.SGD(0.3), schedule=nt.schedules.Exponential(1))
    trainer.lr_scale = 7
    result = trainer.find_lr([[1.0]], [0.0], low=0.001, high=0.1, steps=10)
    weights = np.cumprod([1, *(1 - 2 * np.geomspace(0.001, 0.1, 10))])
    assert result.losses == pytest.approx(weights[:10] ** 2, rel=1e-5)
    assert "raise high=" in str(result)
    assert 1 < trainer.find_lr([[1.0]], [0.0], low=0.3, high=100).rates[-1] < 10  # it diverges above 1


def test_no_rate_is_suggested_where_none_helps():
    result = trainer_of().find_lr(X, Y, low=1e-9, high=1e-6)
    assert result.lr is None and "never clearly fell" in str(result) and result.plot()


def test_a_badly_scaled_net_beats_every_single_rate_in_half_the_steps():
    trainer = trainer_of(solvers.SGD(1e-3, momentum=0.9), scale=100)
    single = min(loss_after(trainer, 400, 2.0**k) for k in range(-7, 7))
    tuning = trainer.tune_multipliers(X, Y, steps=200)
    assert [trainer.net[path].lr_mult for path in "abc"] == [1, 1, 1]
    assert tuning.helps and tuning.multipliers["a"] > 100 * tuning.multipliers["b"]
    for _ in range(2):
        tuning.apply()
        assert {path: trainer.net[path].lr_mult for path in "abc"} == tuning.multipliers
        assert {path: trainer.net[path].bias_lr_mult for path in "abc"} == tuning.bias_multipliers
    assert loss_after(trainer, 200) < single


def test_a_deep_net_beats_every_single_rate_in_half_the_steps():
    layers = [layer for _ in range(7) for layer in (nt.Dense(32), nt.ReLU())]
    net = nt.Net([*layers, nt.Dense(10)], 64, nt.SoftmaxCrossEntropy(), device="cpu", seed=1)
    schedule = nt.schedules.Cosine(warmup=60)
    trainer = nt.Trainer(net, solvers.SGD(0.04, momentum=0.9), batch_size=32, schedule=schedule)
    single = min(loss_after(trainer, 1200, 2.0**k) for k in range(-2, 4))
    trainer.tune_multipliers(X, Y, steps=600, apply=True)
    assert loss_after(trainer, 600) < single


def test_a_well_tuned_net_is_left_alone():
    trainer, rows = trainer_of(solvers.Adam(0.01)), np.random.default_rng(0).integers(len(X), size=20_000)
    noisy = X[rows] + np.random.default_rng(1).normal(0, 0.5, (len(rows), 64))
    tuning = trainer.tune_multipliers(noisy, Y[rows], steps=400, apply=True)
    assert not tuning.helps and "Keep" in str(tuning) and tuning.plot()
    assert [trainer.net[path].lr_mult for path in "abc"] == [1, 1, 1]


def test_learning_by_heart_is_no_gain():
    labels = np.random.default_rng(0).permutation(Y)
    trainer = trainer_of(solvers.Adam(1e-4))
    tuning = trainer.tune_multipliers(X[:300], labels[:300], steps=400, apply=True)
    trainer.fit(X[:300], labels[:300], steps=400, progress=False)
    assert tuning.loss > 2.1 and trainer.net.evaluate(X[300:], labels[300:])["loss"] < 2.4


@TOOLS
def test_a_loader_that_comes_once_and_reuses_its_buffers_is_as_good_as_a_list(tool):
    batches = [(X[k : k + 32], Y[k : k + 32]) for k in range(0, 640, 32)]

    def stream():
        x, y = (a.copy() for a in batches[0])
        for x[:], y[:] in batches:
            yield x, y

    slow = trainer_of(solvers.Adam(3e-4))
    listed, streamed = (str(getattr(slow, tool)(data, steps=40)) for data in (batches, stream()))
    assert listed == streamed and ("Try" in listed or "as proposed" in listed)


def test_samples_of_every_form_can_be_held_out(tmp_path):
    def loss(x, y=Y[:200]):
        net = nt.Net([nt.Dense(10)], 64, nt.SoftmaxCrossEntropy(), device="numpy")
        return nt.Trainer(net, solvers.SGD(1)).tune_multipliers(x, y, steps=10).previous_loss

    with h5py.File(tmp_path / "x.h5", "w") as file:
        others = sparse.coo_matrix(X[:200]), file.create_dataset("x", data=X[:200]), X[:200].tolist()
        assert [loss(x) for x in others] == pytest.approx([loss(X[:200])] * 3, rel=1e-4)
    layers = [nt.From("words"), nt.Embedding(9, 4), nt.GlobalAvgPool(axis=-1), nt.Dense(10)]
    net = nt.Net(layers, {"words": (None,)}, nt.SoftmaxCrossEntropy(), device="numpy")
    words = [[k % 3] * (1 + k % 4) for k in range(20)]
    assert nt.Trainer(net).tune_multipliers({"words": words}, np.arange(20) % 3, steps=10).loss < 2


def test_no_scale_is_suggested_for_rates_that_a_fit_will_choose_anew():
    result = nt.Trainer(trainer_of().net).find_lr(X, Y, steps=60)
    assert result.lr and result.lr_scale is None and "lr_scale" not in str(result)


def test_the_stated_loss_and_cost_are_true():
    trainer, batches = trainer_of(), []
    trainer.net.freeze("a")
    trainer.net["c"].bias_lr_mult = 0
    trainer.lr_scale = 0.5
    labels = np.array(list("abcdefghij"))[Y]

    def count(x, y, rng):
        batches.append(len(x))
        return x

    validation = X[:3], labels[:3]
    tuning = trainer.tune_multipliers(X, labels, steps=40, validation=validation, augment=count, apply=True)
    assert list(tuning.multipliers) == ["b", "c"] and tuning.helps and trainer.net.classes is None
    assert tuning.cost == len(batches) and trainer.net["c"].bias_lr_mult == 0
    trainer.schedule = nt.schedules.Cosine(warmup=4)
    trainer.fit(X, labels, steps=40, progress=False)
    assert trainer.net.evaluate(*validation)["loss"] == pytest.approx(tuning.loss, rel=1e-4)


def test_trials_run_at_the_highest_rate_that_the_schedule_has_left():
    def proposal(lr, schedule):
        return trainer_of(solvers.SGD(lr), schedule=schedule).tune_multipliers(X, Y, steps=20).loss

    rising = nt.schedules.Table(np.linspace(0, 0.25, 500))
    assert proposal(0.04, rising) == proposal(0.01, nt.schedules.Cosine()) == proposal(0.01, None)


@pytest.mark.parametrize("policy", ["raise", "rollback"])
def test_a_rate_that_overflows_is_brought_down(policy):
    net = nt.Net([nt.Dense(8), nt.Dense(1)], 64, nt.MeanSquaredError(), device="cpu")
    trainer = nt.Trainer(net, solvers.SGD(30), batch_size=32, on_nonfinite=policy)
    tuning = trainer.tune_multipliers(X, Y, steps=60, apply=True)
    assert "overflow" in str(tuning) and tuning.plot()._repr_png_()
    assert tuning.loss < 1.1 * Y.var()


@TOOLS
def test_bad_data_is_not_blamed_on_the_rate(tool):
    x = X[:64].copy()
    x[40, 0] = np.nan
    with pytest.raises(nt.NonFiniteError, match="row 40"):
        getattr(trainer_of(), tool)(x, Y[:64], steps=20)
    assert "overflow" not in str(getattr(trainer_of(on_nonfinite="skip"), tool)(x, Y[:64], steps=20))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: trainer_of().find_lr(X, Y, low=1, high=0.1), ValueError, "below high"),
        (lambda: trainer_of().find_lr(X, Y, steps=3), ValueError, "10 or more"),
        (lambda: trainer_of(solvers.SGD(0)).find_lr(X, Y), ValueError, "lr is 0"),
        (lambda: trainer_of(solvers.LBFGS()).find_lr(X, Y), ValueError, "LBFGS"),
        (lambda: trainer_of().tune_multipliers([(X, Y)]), ValueError, "two batches"),
        (lambda: trainer_of().tune_multipliers(X[:4], Y[:4]), ValueError, "none can be held out"),
        (lambda: trainer_of().find_lr(X), TypeError, "iterable of batches"),
        (lambda: trainer_of().tune_multipliers(X, Y[:5]), ValueError, "5 rows"),
        (lambda: trainer_of().tune_multipliers(X, Y, validation=X), TypeError, "validation must be"),
        (lambda: trainer_of().tune_multipliers(X, Y, validation=(X * np.nan, Y)), ValueError, "not finite"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_stale_proposal_changes_nothing():
    trainer = trainer_of(scale=100)
    tuning = trainer.tune_multipliers(X, Y, steps=200)
    trainer.net.replace("c", nt.Dense(10))
    with pytest.raises(ValueError, match="'c' has been replaced"):
        tuning.apply()
    assert tuning.multipliers["a"] != 1 == trainer.net["a"].lr_mult


def test_the_example_finds_the_fault_and_mends_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tune_layers.py", "--plots", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "tune_layers.py"), run_name="__main__")
    before, after = capsys.readouterr().out.split("3. Tune")
    assert re.search(r"^large .* stalled$", before, re.M) and "stalled" not in after
    first, second = (float(re.search(r"accuracy: (.*)%", text)[1]) for text in (before, after))
    assert second > max(first, 94) and len(list(tmp_path.glob("*.png"))) == 4


def tuned(trainer, y=Y):
    return trainer.tune_multipliers(X[:500], y[:500], steps=40, progress=False)


def test_trials_take_the_schedule_from_the_start_of_the_stage():
    schedule = nt.schedules.Cosine(20, floor=0.01)
    staged = trainer_of(solvers.SGD(0.1), schedule=schedule)
    staged.fit(X, Y, steps=20, progress=False)
    staged.stage("second")
    fresh = nt.Trainer(copy.copy(staged.net), solvers.SGD(0.1), batch_size=32, schedule=schedule)
    assert tuned(staged).previous_loss == pytest.approx(tuned(fresh).previous_loss)


def test_trials_give_each_layer_its_own_schedules_factor():
    scheduled = trainer_of(
        solvers.SGD(0.2), schedule={"a": lambda step: 0.125, "c": nt.schedules.Table([2.0])}
    )
    by_rates = trainer_of(solvers.SGD(0.2), per_layer={"a": solvers.SGD(0.025), "c": solvers.SGD(0.4)})
    assert tuned(scheduled).previous_loss == pytest.approx(tuned(by_rates).previous_loss)


def test_trials_do_not_keep_the_end_of_a_chosen_schedule():
    class Loader:
        def __iter__(self):
            return zip(np.split(X[:64], 2), np.split(Y[:64], 2), strict=True)

    trainer = nt.Trainer(trainer_of().net, batch_size=32)
    trainer.fit(Loader(), epochs=3, progress=False)
    assert trainer.lr_factor == pytest.approx(0.02)
    given = copy.copy(trainer)
    given.schedule = None
    assert tuned(trainer).previous_loss == pytest.approx(tuned(given).previous_loss)


def test_a_first_batch_may_change_the_chosen_whitening():
    net = nt.Net([nt.Dense(16), nt.ReLU(), nt.Dense(2)], 64, nt.SoftmaxCrossEntropy())
    found = nt.Trainer(net, batch_size=64).tune_multipliers(X[:500], Y[:500] % 2, steps=100, progress=False)
    assert found.loss <= found.previous_loss < 0.3


def test_a_trial_whose_periodic_work_fails_has_only_lost():
    class Brittle(solvers.SGD):
        @solvers.periodic(5)
        def look(self, w, g, state):
            if abs(w).max() > 1:
                raise np.linalg.LinAlgError("too large")

    found = tuned(trainer_of(Brittle(0.01)))
    assert found.loss < found.previous_loss


@pytest.mark.parametrize(("count", "batch_size"), [(600, 32), (40, 128)])
def test_the_trials_have_the_solvers_that_a_fit_would(count, batch_size):
    net = nt.Net([nt.Dense(8), nt.ReLU(), nt.Dense(2)], 64, nt.SoftmaxCrossEntropy())
    trainer, data = nt.Trainer(net, batch_size=batch_size), (X[:count], (Y[:count] == 0).astype(int))
    (trials := Trials(net, run_of(trainer), (*data, None), None, 300)).choose_for(300)
    trials.run(np.ones(1))
    trainer.fit(*data, steps=300, callbacks=[nt.Callback(nt.Trainer.stop, every=1)], progress=False)
    decays = [[x.weight_decay for x in run.solvers.all] for run in (trials.twin, run_of(trainer))]
    assert decays[0] == decays[1]


def test_the_range_test_gives_the_rates_that_chosen_solvers_really_had():
    """The rates of a trained net, and of a head with large targets, change at the first batch."""
    prices = 1000 * X[:, 20:24].sum(1)
    net = nt.Net([nt.Dense(32, name="a"), nt.ReLU(), nt.Dense(1, name="head")], 64, nt.MeanSquaredError())
    found = (trainer := nt.Trainer(net, batch_size=32)).find_lr(X, prices)
    assert found.per_layer["head"] > 1000 * found.per_layer["a"] and "per_layer" in repr(found)
    for path, lr in found.per_layer.items():
        trainer.solvers[path].lr = lr
    trainer.fit(X, prices, steps=400, progress=False)
    assert net.evaluate(X, prices)["loss"] < 0.05 * prices.var()

    trainer = nt.Trainer(net, batch_size=32)
    free = trainer.find_lr(X, prices[::-1].copy() - prices)
    for path, solver in trainer.solvers.items():
        solver.lr = free.per_layer[path]
    assert trainer.find_lr(X, prices[::-1].copy() - prices).lr == pytest.approx(free.lr, rel=0.2)


def test_a_schedule_may_be_all_but_endless():
    trainers = (trainer_of(schedule=x) for x in (nt.schedules.Cosine(10**12, warmup=50), None))
    endless, constant = (x.tune_multipliers(X, Y, steps=20, progress=False) for x in trainers)
    assert endless.previous_loss == constant.previous_loss


def test_targets_that_are_missing_with_no_weight_are_held_out_like_any_others():
    weights = np.eye(3)[Y % 3]
    net, y = nt.Net([nt.Dense(3)], 64, nt.MeanSquaredError()), np.where(weights, X[:, 20:23], np.nan)
    trainers = (nt.Trainer(net, solvers.SGD(0.01), on_nonfinite=x) for x in ("skip", "raise"))
    skipping, raising = (x.tune_multipliers(X, y, sample_weight=weights, steps=20) for x in trainers)
    assert skipping.loss == raising.loss
