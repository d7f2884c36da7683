"""The trainer's choice on wide tables and rare classes, against scikit-learn's linear models."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error

import nettk as nt


def mlp(inputs, outputs, loss, seed=0, norm=False):
    hidden = [nt.Dense(48), *[nt.BatchNorm()] * norm, nt.ReLU(), nt.Dense(48), nt.ReLU()]
    return nt.Net([*hidden, nt.Dense(outputs)], inputs, loss, seed=seed)


def one_hot(rng):
    return np.c_[rng.normal(size=(4000, 20)), np.eye(200)[rng.integers(200, size=4000)]]


def mostly_zero(rng):
    return np.c_[rng.normal(size=(4000, 20)), np.zeros((4000, 200))]


def words(rng):
    return rng.multinomial(30, (odds := 1 / np.arange(3, 223)) / odds.sum(), 4000).clip(0, 1)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("inputs", [one_hot, mostly_zero, words])
def test_a_wide_regressor_comes_near_ridge_regression(inputs, norm):
    x = inputs(rng := np.random.default_rng(0))
    y = x @ rng.normal(size=220)
    y = (y - y.mean()) / y.std() + 0.2 * rng.normal(size=4000)
    net = mlp(220, 1, nt.MeanSquaredError(), norm=norm)
    nt.Trainer(net, batch_size=64).fit(x[:2500], y[:2500], epochs=20, progress=False)
    ridge = mean_squared_error(y[2500:], Ridge().fit(x[:2500], y[:2500]).predict(x[2500:]))
    assert net.evaluate(x[2500:], y[2500:])["loss"] < 1.6 * ridge


def test_untrained_weights_that_are_loaded_still_reach_large_targets():
    x = (rng := np.random.default_rng(0)).normal(size=(2000, 8))
    y, net = 5e4 + 1e4 * (x @ rng.normal(size=8)), mlp(8, 1, nt.MeanSquaredError())
    net.load_state_dict(mlp(8, 1, nt.MeanSquaredError(), seed=7).state_dict())
    nt.Trainer(net, batch_size=64).fit(x, y, epochs=10, progress=False)
    assert net.evaluate(x, y)["loss"] < 0.01 * y.var()


@pytest.mark.parametrize(("outputs", "loss"), [(1, nt.BinaryCrossEntropy), (2, nt.SoftmaxCrossEntropy)])
def test_a_rare_class_is_not_learnt_by_heart(outputs, loss):
    x = (rng := np.random.default_rng(0)).normal(size=(24_000, 20))
    y = (x @ rng.normal(size=20) / 3 + rng.logistic(size=24_000) > 5.5).astype(int)
    nt.Trainer(net := mlp(20, outputs, loss()), batch_size=64).fit(
        x[:6000], y[:6000], epochs=20, progress=False
    )
    logistic = log_loss(y[6000:], LogisticRegression().fit(x[:6000], y[:6000]).predict_proba(x[6000:]))
    assert net.evaluate(x[6000:], y[6000:])["loss"] < 1.3 * logistic


RARE = (np.arange(320) % 32 == 0).astype(int)
EVEN = np.arange(320) % 2


def first_decay(y, loss=None, **options):
    trainer, decays = nt.Trainer(mlp(6, 2, loss or nt.SoftmaxCrossEntropy()), batch_size=32), []

    def note(trainer):
        decays.append(next(iter(trainer.solvers.values())).weight_decay)
        trainer.stop()

    trainer.fit(
        np.ones((320, 6)), y, epochs=12, callbacks=[nt.Callback(note, every=1)], progress=False, **options
    )
    return decays[0]


@pytest.mark.parametrize("y", [RARE, 1 - RARE, np.array(["no", "yes"])[RARE]])
def test_the_decay_goes_by_the_labels_entropy(y):
    bits = -(np.log2(1 / 32) + 31 * np.log2(31 / 32)) / 32
    assert first_decay(y) / first_decay(EVEN) == pytest.approx(bits ** (-2 / 3), rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"sample_weight": 1 + 30 * RARE},
        {"loss": nt.SoftmaxCrossEntropy([1, 31])},
        {"loss": nt.SoftmaxCrossEntropy(ignore_label=0)},
    ],
)
def test_labels_that_are_weighed_up_are_not_rare(options):
    assert first_decay(RARE, **options) == first_decay(EVEN)
