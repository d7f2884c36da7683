"""What a trainer with no solver does with weights that are too small or too large for their data."""

import copy

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_friedman2
from support import snapshot
from support.runs import fit

import nettk as nt
import solvers
from nettk.run.rules import decay
from nettk.training.trainer import run_of

PIXELS, DIGITS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(DIGITS))
PIXELS, DIGITS = np.float32(PIXELS[ORDER] / 16), DIGITS[ORDER]


def normal(deviation):
    return lambda shape, rng: rng.normal(0, deviation, shape)


def mlp(inputs=64, outputs=10, loss=None, init=None, between=(nt.ReLU,), seed=0, width=32):
    blocks = ([nt.Dense(width, init=init), *(kind() for kind in between)] for _ in range(2))
    layers = [*(layer for block in blocks for layer in block), nt.Dense(outputs, init=init, name="head")]
    return nt.Net(layers, inputs, loss or nt.SoftmaxCrossEntropy(), seed=seed, device="cpu")


def held_out_loss(make, x, y, steps, seeds=3):
    nets = (
        fit(nt.Trainer(make(seed), batch_size=32), x[:1200], y[:1200], steps=steps).net
        for seed in range(seeds)
    )
    return np.mean([net.evaluate(x[1200:], y[1200:])["loss"] for net in nets])


def begun(net, x, y, steps=1000):
    return fit(nt.Trainer(net, batch_size=32), x, y, steps=steps, callbacks=[nt.Trainer.stop])


@pytest.mark.parametrize("deviation", [0.02, 0.01])
def test_a_small_start_ends_near_a_usual_one(deviation):
    small = held_out_loss(lambda seed: mlp(init=normal(deviation), seed=seed), PIXELS, DIGITS, 400, 48)
    assert small < 1.5 * held_out_loss(lambda seed: mlp(seed=seed), PIXELS, DIGITS, 400, 48)


class Sine(nt.Layer):
    def function(self, x):
        return np.sin(30 * x)


@pytest.mark.parametrize(
    ("between", "growth"), [((nt.ReLU,), 4), ((nt.LayerNorm, nt.ReLU), 1), ((nt.BatchNorm,), 1), ((Sine,), 1)]
)
def test_it_need_not_grow_where_something_scales_its_outputs(between, growth):
    small, usual = (begun(mlp(init=x, between=between), PIXELS, DIGITS) for x in (normal(0.02), None))
    assert small.solvers["dense2"].lr == pytest.approx(growth * usual.solvers["dense2"].lr, rel=0.05)


def test_raw_pixels_end_near_scaled_ones():
    raw, scaled = (
        held_out_loss(lambda seed: mlp(seed=seed), x, DIGITS, 1500) for x in (255 * PIXELS, PIXELS)
    )
    assert raw < 1.3 * scaled


def test_large_inputs_are_left_to_carry_large_targets():
    x, y = make_friedman2(3000, noise=50, random_state=0)
    loss = held_out_loss(lambda seed: mlp(4, 1, nt.MeanSquaredError(), seed=seed), x, y[:, None], 500)
    assert loss < 0.05 * y.var()  # the noise is 0.02 of it, and a shrunken first layer leaves over 0.3


@pytest.mark.parametrize(("init", "size"), [(normal(0.01), 1), (None, 255)])
def test_a_loaded_trainer_recalls_the_sizes(init, size, tmp_path):
    (trainer := begun(mlp(init=init), size * PIXELS, DIGITS, 300)).save(tmp_path / "run.h5")
    first, second = (
        fit(x, size * PIXELS, DIGITS, steps=300) for x in (nt.Trainer.load(tmp_path / "run.h5"), trainer)
    )
    assert snapshot(first) == snapshot(second)


def test_smoothed_labels_are_not_taken_for_noise():
    def misfit(smoothing):
        net = mlp(loss=nt.SoftmaxCrossEntropy(label_smoothing=smoothing))
        return run_of(fit(nt.Trainer(net, batch_size=32), PIXELS, DIGITS, epochs=30)).choice.misfit

    assert misfit(0.2) < 1.6 * misfit(0)


@pytest.mark.parametrize(("count", "size", "share"), [(100, 1, 1), (1500, 1, 0.1), (1500, 100, 1)])
def test_a_regressors_last_layer_decays_less_the_more_targets_it_has(count, size, share):
    x = np.random.default_rng(0).normal(size=(count, 8))
    solvers = begun(mlp(8, 1, nt.MeanSquaredError()), x, size * np.sin(x[:, :1])).solvers
    head, hidden = (solvers[path].lr * solvers[path].weight_decay for path in ("head", "dense2"))
    assert head == pytest.approx(share * hidden, rel=0.1)


@pytest.mark.parametrize("layers", [lambda: [nt.Dense(1)], lambda: [nt.Dense(6), nt.ReLU(), nt.Dense(1)]])
def test_rounds_of_training_keep_a_narrow_net_near_its_best(layers):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 5))
    y = np.float32(x @ rng.normal(0, 2, (5, 1)) + rng.logistic(size=(1000, 1)) > 0)
    net = fit(
        nt.Trainer(nt.Net(layers(), 5, nt.BinaryCrossEntropy(), seed=0), batch_size=32), x, y, epochs=20
    ).net
    best = net.evaluate(x, y)["loss"]
    for rows in 2 * np.split(np.arange(1000), 10):
        fit(nt.Trainer(net, batch_size=32), x[rows], y[rows], epochs=1)
    assert net.evaluate(x, y)["loss"] < 1.05 * best


@pytest.mark.parametrize(("paths", "is_trained"), [(["head"], False), (["dense1", "dense2", "head"], True)])
def test_a_large_last_layer_shows_training_only_if_no_layer_is_new(paths, is_trained):
    net, other = mlp(), mlp(seed=1)
    for path in paths:
        net[path].params["weight"].value = other[path].params["weight"].value * (10 if path == "head" else 1)
    assert (run_of(nt.Trainer(net)).choice.novelty is not None) == is_trained


@pytest.mark.parametrize("is_stage", [False, True])
@pytest.mark.parametrize(("factor", "offset"), [(1, 200), (15, 0), (-1, 0)])
def test_a_trained_linear_regressor_follows_targets_that_have_moved(factor, offset, is_stage):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(1200, 8)), rng.normal(size=1200)
    net = nt.Net([nt.Dense(1)], 8, nt.MeanSquaredError(), seed=0)
    fit(trainer := nt.Trainer(net, batch_size=32), x, 20 * x[:, 0] + noise, epochs=10)
    if is_stage:
        trainer.stage("moved")
    moved = factor * 20 * x[:, 0] + offset + noise
    fit(trainer if is_stage else nt.Trainer(net, batch_size=32), x, moved, epochs=10)
    assert net.evaluate(x, moved)["loss"] < 1.2 * noise.var()


def test_a_high_decay_multiplier_does_not_wipe_out_a_layer_of_raw_pixels():
    def loss(wd_mult):
        (net := mlp())["dense1"].wd_mult = wd_mult
        fit(nt.Trainer(net, batch_size=32), 255 * PIXELS, DIGITS, epochs=2)
        return net.evaluate(255 * PIXELS, DIGITS)["loss"]

    assert loss(30) < 1.2 * loss(1)


def test_a_first_layer_keeps_its_rate_if_many_columns_are_of_a_usual_size():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(1000, 4)), rng.normal(50, 10, (1000, 6))]
    solvers = begun(mlp(10, 1, nt.MeanSquaredError()), x, np.sin(x[:, :1])).solvers
    assert solvers["dense1"].lr == solvers["dense2"].lr


@pytest.mark.parametrize("deviation", [0.01, 1])
def test_a_copy_of_a_net_that_a_function_drew_is_still_new(deviation):
    net = mlp(8, 1, nt.MeanSquaredError(), normal(deviation), width=8)
    first, second = (begun(x, PIXELS[:, 18:26], 50.0 * DIGITS) for x in (copy.copy(net), net))
    assert snapshot(first) == snapshot(second)


def test_so_is_such_a_head_in_a_loaded_trainer(tmp_path):
    trainer = fit(nt.Trainer(mlp(), batch_size=32), PIXELS, DIGITS, epochs=4)
    trainer.stage("next")
    trainer.net.replace("head", nt.Dense(10, init=normal(0.02)))
    trainer.save(tmp_path / "run.h5")
    first, second = (
        fit(x, PIXELS, DIGITS, epochs=1) for x in (nt.Trainer.load(tmp_path / "run.h5"), trainer)
    )
    assert snapshot(first) == snapshot(second)


TABLE = np.random.default_rng(0).normal(size=(1500, 6)).astype(np.float32)
SIGNAL = np.sin(TABLE[:, 0]) + TABLE[:, 1] * TABLE[:, 2] / 2 + TABLE[:, 3]


def regressor(seed=0):
    return mlp(6, 1, nt.MeanSquaredError(), seed=seed)


def unexplained(net, x, y):
    return net.evaluate(x, y)["loss"] / y.var()


@pytest.mark.parametrize("seed", range(4))
def test_a_few_columns_such_as_incomes_do_not_kill_the_first_layer(seed):
    x, y = 5e4 + 1e4 * TABLE, (SIGNAL > 0).astype(int)
    net = nt.Net([nt.Dense(32), nt.ReLU(), nt.Dense(2)], 6, nt.SoftmaxCrossEntropy(), seed=seed, device="cpu")
    assert fit(nt.Trainer(net, batch_size=32), x, y, epochs=10).net.evaluate(x, y)["accuracy"] > 0.8


@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize("has_stages", [False, True])
def test_rounds_of_a_few_steps_do_not_blow_a_regressor_up(has_stages, is_linear):
    net = nt.Net([nt.Dense(1)], 6, nt.MeanSquaredError(), device="cpu") if is_linear else regressor()
    trainer, y = nt.Trainer(net), 20 + 5 * SIGNAL
    for day, rows in enumerate(np.random.default_rng(0).integers(1500, size=(20, 500))):
        trainer = trainer if has_stages else nt.Trainer(net)
        trainer.stage(str(day))
        fit(trainer, TABLE[rows], y[rows], epochs=1)
    assert unexplained(net, TABLE, y) < 0.5


def test_a_trial_of_two_steps_does_not_spoil_the_real_run():
    net, x, y = regressor(), 1000 * TABLE, 2e5 + 5e4 * SIGNAL
    fit(nt.Trainer(net, batch_size=32), x, y, steps=2)
    assert unexplained(fit(nt.Trainer(net, batch_size=32), x, y, epochs=20).net, x, y) < 0.02


def test_a_trained_regressor_follows_far_larger_targets_and_resumes(tmp_path):
    net, y = fit(nt.Trainer(regressor(), batch_size=32), TABLE, SIGNAL, epochs=5).net, 1000 * SIGNAL
    whole = fit(nt.Trainer(copy.copy(net), batch_size=32), TABLE, y, steps=300)
    assert unexplained(whole.net, TABLE, y) < 0.05
    begun(net, TABLE, y, steps=300).save(tmp_path / "run.h5")
    resumed = fit(nt.Trainer.load(tmp_path / "run.h5", device="cpu"), TABLE, y, steps=300)
    np.testing.assert_array_equal(resumed.net(TABLE), whole.net(TABLE))


def test_a_decay_that_is_chosen_later_allows_for_an_assigned_rate():
    trainer, y = nt.Trainer(regressor(), batch_size=32), 400 + 100 * SIGNAL
    fit(trainer, TABLE, y, epochs=10).solvers["head"].lr /= 2
    trainer.stage("again")
    assert unexplained(fit(trainer, TABLE, y, epochs=10).net, TABLE, y) < 0.02


def own(function):
    return type("Own", (nt.Layer,), {"function": lambda self, x: function(x)})()


class Linear(nt.Layer):
    def build(self, shape):
        self.add_param("weight", (1, *shape))
        self.add_param("bias", 1, 0.0)

    def function(self, x, weight, bias):
        return x @ weight.T + bias


def ending_in(*last, seed=0):
    return nt.Net([nt.Dense(32), nt.ReLU(), *last], 64, nt.Huber(), seed=seed, device="cpu")


PRICES = np.float32(1000 + 300 * DIGITS[:, None])
OWN_ENDS = {
    "slice": lambda: [nt.Dense(3), own(lambda x: x[:, -1:])],
    "sum": lambda: [nt.Dense(16), own(lambda x: x.sum(1, keepdims=True))],
    "softplus": lambda: [nt.Dense(1), own(lambda x: np.logaddexp(x, 0))],
    "factor": lambda: [nt.Dense(1), own(lambda x: 50 * x)],
    "matrix": lambda: [Linear()],
}


@pytest.mark.parametrize("name", OWN_ENDS)
def test_large_targets_are_reached_through_a_layer_of_ones_own(name):
    usual, found = (
        held_out_loss(lambda seed, last=last: ending_in(*last(), seed=seed), PIXELS, PRICES, 400)
        for last in (lambda: [nt.Dense(1)], OWN_ENDS[name])
    )
    assert found < 1.25 * usual


@pytest.mark.parametrize(
    "function",
    [lambda x: 900 * x + 2000, lambda x: 2000 * nt.ops.sigmoid(x), lambda x: x + 2000, np.exp, np.square],
)
def test_one_that_supplies_their_size_itself_brings_no_factor(function):
    trainer = begun(ending_in(nt.Dense(1), own(function)), PIXELS, PRICES)
    assert trainer.solvers["dense2"].lr == trainer.solvers["dense1"].lr


def test_the_factor_allows_for_such_a_layers_gain():
    plain, scaled = (
        begun(ending_in(nt.Dense(1), own(function)), PIXELS, PRICES).solvers["dense2"].lr
        for function in (lambda x: x, lambda x: 64 * x)
    )
    assert plain / scaled == pytest.approx(64, 0.05)


def test_a_net_with_many_samples_for_each_weight_is_not_held_back_by_its_decay(monkeypatch):
    x = np.random.default_rng(0).normal(size=(8192, 8)).astype(np.float32)
    y = (x[:, :3] + np.sin(2 * x[:, :3]) * x[:, 3:6]).argmax(1)

    def loss(seed):
        net = nt.Net([nt.Dense(32), nt.GELU(), nt.Dense(3)], 8, nt.SoftmaxCrossEntropy(), seed=seed)
        return fit(nt.Trainer(net), x[:6144], y[:6144], epochs=30).net.evaluate(x[6144:], y[6144:])["loss"]

    found = loss(0) + loss(1)
    monkeypatch.setattr(decay, "AMPLE_SAMPLES", np.inf)
    assert found < 0.9 * (loss(0) + loss(1))


def in_rounds(net, x, y, steps, rounds):
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        rows = rng.choice(len(x), 32 * steps)
        fit(nt.Trainer(net, batch_size=32), x[rows], y[rows], epochs=1)
    return net.evaluate(x, y)["loss"]


@pytest.mark.parametrize("steps", [16, 32])
def test_rounds_do_not_blow_up_a_linear_regressor_whose_rare_inputs_have_large_weights(steps):
    y = np.float32(DIGITS[:, None] / 3 - 1.5)
    net = nt.Net([nt.Dense(1)], 64, nt.MeanSquaredError(), seed=0, device="cpu")
    fit(nt.Trainer(net, batch_size=32), PIXELS, y, epochs=20)
    least_squares = np.var(y - PIXELS @ np.linalg.lstsq(PIXELS - PIXELS.mean(0), y)[0])
    assert in_rounds(net, PIXELS, y, steps, 12) < 2 * least_squares


@pytest.mark.parametrize("seed", range(3))
def test_nor_a_narrow_classifier_whose_task_has_changed(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1024, 12)).astype(np.float32)
    old, new = ((x @ rng.normal(0, 1.5, (12, 3)) + rng.gumbel(size=(1024, 3))).argmax(1) for _ in range(2))
    net = nt.Net([nt.Dense(12), nt.ReLU(), nt.Dense(3)], 12, nt.SoftmaxCrossEntropy(), seed=seed)
    fit(nt.Trainer(net, solvers.AdamW(0.03), batch_size=32), x, old, epochs=20)
    assert in_rounds(net, x, new, 4, 16) < np.log(3)


def test_nor_a_head_on_features_that_were_frozen_as_they_were_drawn():
    net = nt.Net([nt.Dense(32), nt.ReLU(), nt.Dense(10)], 64, nt.SoftmaxCrossEntropy(), seed=0)
    net.freeze("dense1")
    first = in_rounds(net, PIXELS, DIGITS, 60, 1)
    assert in_rounds(net, PIXELS, DIGITS, 60, 12) < first
