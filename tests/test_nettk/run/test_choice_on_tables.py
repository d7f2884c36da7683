"""The trainer's choice on wide tables, rare classes and deep nets, against scikit-learn's linear models."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error

import nettk as nt
from nettk.model.samples import labelled
from nettk.net.net import model_of
from nettk.run.rules.balance import label_balance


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


def test_a_rare_class_stays_rare_if_it_is_weighed_up():
    assert first_decay(RARE, sample_weight=1 + 30 * RARE) == first_decay(RARE)
    assert first_decay(RARE, nt.SoftmaxCrossEntropy([1, 31])) == first_decay(RARE)


def test_labels_that_do_not_count_make_no_class_rare():
    is_labelled = np.arange(320) < 20
    assert first_decay(EVEN * is_labelled, sample_weight=is_labelled) == first_decay(EVEN)
    ignoring = nt.SoftmaxCrossEntropy(ignore_label=-1)
    assert first_decay(np.where(is_labelled, EVEN, -1), ignoring) == first_decay(EVEN)


def test_a_wide_classifier_finds_its_few_telling_inputs():
    y = (rng := np.random.default_rng(0)).integers(2, size=4000)
    x = rng.normal(size=(4000, 400)) + 0.8 * (np.arange(400) < 30) * (y[:, None] - 0.5)
    net = mlp(400, 2, nt.SoftmaxCrossEntropy())
    nt.Trainer(net, batch_size=128).fit(x[:1000], y[:1000], epochs=20, progress=False)
    logistic = LogisticRegression().fit(x[:1000], y[:1000]).score(x[1000:], y[1000:])
    assert net.evaluate(x[1000:], y[1000:])["accuracy"] > 1 - 2 * (1 - logistic)


@pytest.mark.parametrize(("mean", "rank"), [(0, 0), (0.3, 0), (1.2, 1), (100, 8)])
def test_a_wide_regressor_whitens_only_what_its_inputs_need(mean, rank):
    x = np.random.default_rng(0).normal(mean, size=(128, 100))
    trainer = nt.Trainer(mlp(100, 1, nt.MeanSquaredError()), batch_size=32)
    trainer.fit(x, x[:, 0] - mean, epochs=12, progress=False)
    assert [solver.rank for solver in trainer.solvers.values()] == [rank, 8, 8]


def with_shortcuts():
    blocks = (nt.Residual([nt.ReLU(), nt.Dense(48), nt.ReLU(), nt.Dense(48)]) for _ in range(12))
    return [nt.Dense(48), *blocks, nt.ReLU()]


def with_norms():
    return [layer for _ in range(6) for layer in (nt.Dense(48), nt.LayerNorm(), nt.ReLU())]


def with_attention():
    blocks = (x for _ in range(3) for x in (nt.Residual([nt.Attention(4)]), nt.LayerNorm()))
    return [nt.Reshape((8, 8)), nt.Dense(32), nt.Positions(8), *blocks, nt.Flatten()]


@pytest.mark.parametrize("body", [with_shortcuts, with_norms, with_attention])
def test_a_deep_net_learns_from_a_few_large_batches(body):
    x, y = load_digits(return_X_y=True)
    net = nt.Net([*body(), nt.Dense(10)], 64, nt.SoftmaxCrossEntropy())
    nt.Trainer(net, batch_size=128).fit(x[::3] / 16, y[::3], epochs=20, progress=False)
    assert net.evaluate(x[1::3] / 16, y[1::3])["accuracy"] > 0.85


def test_a_few_dozen_full_batches_beat_a_linear_model():
    x = (rng := np.random.default_rng(0)).normal(size=(3000, 12))
    y = np.tanh(x @ rng.normal(size=(12, 8)) / 2.5) @ rng.normal(size=8) / 2
    net = mlp(12, 1, nt.MeanSquaredError())
    nt.Trainer(net, batch_size=2000).fit(x[:2000], y[:2000], epochs=30, progress=False)
    ridge = mean_squared_error(y[2000:], Ridge().fit(x[:2000], y[:2000]).predict(x[2000:]))
    assert net.evaluate(x[2000:], y[2000:])["loss"] < ridge


def test_a_small_table_comes_near_logistic_regression():
    x, y = load_breast_cancer(return_X_y=True)
    x, ours, theirs = (x - x.mean(0)) / x.std(0), 0, 0
    for seed in range(4):
        seen, unseen = np.split(np.random.default_rng(seed).permutation(len(x)), [300])
        net = mlp(30, 2, nt.SoftmaxCrossEntropy(), seed)
        nt.Trainer(net, batch_size=32).fit(x[seen], y[seen], epochs=50, progress=False)
        ours += net.evaluate(x[unseen], y[unseen])["loss"]
        theirs += log_loss(y[unseen], LogisticRegression().fit(x[seen], y[seen]).predict_proba(x[unseen]))
    assert ours < 1.3 * theirs


@pytest.mark.parametrize(("offset", "size", "has_rank"), [(0, 1, False), (1, 0.5, True), (0, 30, True)])
def test_a_small_table_keeps_its_whitening_unless_it_is_standardised(offset, size, has_rank):
    x = np.random.default_rng(0).normal(size=(200, 6))
    trainer = nt.Trainer(mlp(6, 2, nt.SoftmaxCrossEntropy()), batch_size=32)
    trainer.fit(offset + size * x, x[:, 0] > 0, epochs=12, progress=False)
    assert bool(trainer.solvers["dense1"].rank) == has_rank


def test_columns_scaled_from_0_to_1_train_like_standardised_ones():
    x = (rng := np.random.default_rng(0)).normal(size=(3000, 12))
    y = x @ rng.normal(size=12)
    y = y / y.std() + 0.1 * rng.normal(size=3000)

    def loss(x):
        net = nt.Net([nt.Dense(32), nt.ReLU(), nt.Dense(1)], 12, nt.MeanSquaredError())
        nt.Trainer(net, batch_size=32).fit(x[:300], y[:300], epochs=60, progress=False)
        return net.evaluate(x[300:], y[300:])["loss"]

    assert loss((x - x.min(0)) / np.ptp(x, axis=0)) < 1.4 * loss(x)


def test_targets_that_do_not_count_have_no_say_in_the_spread():
    x, weights = np.random.default_rng(0).random((64, 3)), np.arange(64) % 2

    def decay(filler):
        trainer = nt.Trainer(mlp(3, 1, nt.MeanSquaredError()), batch_size=32)
        trainer.fit(
            x, np.where(weights, 2 * x[:, 0], filler), sample_weight=weights, epochs=12, progress=False
        )
        return trainer.solvers["dense1"].weight_decay

    assert decay(np.nan) == decay(50) == decay(0)


UNIT = np.random.default_rng(0).random((96, 6)).astype(np.float32)
SUMS = 3 * UNIT.sum(1) - 9


def chosen(net, x, y, batch_size=32):
    (trainer := nt.Trainer(net, batch_size=batch_size)).fit(x, y, epochs=12, progress=False)
    return [(solver.lr, solver.weight_decay, solver.rank) for solver in trainer.solvers.values()]


def regressor(before=(), after=(), inputs=6, head=None, **options):
    layers = [*before, nt.Dense(8, name="a"), nt.ReLU(), nt.Dense(1, name="b", **options), *after]
    return nt.Net(layers, inputs, {head: nt.MeanSquaredError()} if head else nt.MeanSquaredError())


@pytest.mark.parametrize(("x", "y"), [(UNIT, SUMS), (UNIT / 100, SUMS), (UNIT, 1e4 * SUMS)])
def test_the_same_net_in_another_form_gets_the_same_solvers(x, y):
    joined = regressor([nt.Concat([[nt.From("p")], [nt.From("q")]])], inputs={"p": 3, "q": 3})
    expected = chosen(regressor(), x, y)
    assert chosen(joined, {"p": x[:, :3], "q": x[:, 3:]}, y) == expected
    assert chosen(regressor(after=[nt.Take(0)]), x, y) == expected
    assert chosen(regressor(head="b"), x, {"b": y}) == expected


def test_a_batch_is_no_larger_than_the_data():
    assert chosen(regressor(), UNIT, SUMS, 10_000) == chosen(regressor(), UNIT, SUMS, 96)


def test_a_layer_that_began_at_zero_can_count_as_trained():
    chosen(trained := regressor(), UNIT, SUMS)
    nets = regressor(), regressor(init="zeros")
    for net in nets:
        net.load_state_dict(trained.state_dict())
    assert chosen(nets[0], UNIT, SUMS) == chosen(nets[1], UNIT, SUMS)


def test_soft_labels_can_be_rare_too():
    x, y = np.random.default_rng(0).normal(size=(len(RARE), 3)), RARE
    hard, soft = (mlp(3, 2, nt.SoftmaxCrossEntropy(soft_labels=is_soft)) for is_soft in (False, True))
    assert chosen(soft, x, np.eye(2)[y]) == chosen(hard, x, y)


def test_the_balance_of_many_soft_labels_goes_by_each_samples_own_weight():
    labels = np.arange(50_000) % 100  # more than are read in one piece
    labels[:5000], x = 0, np.ones((50_000, 1), np.float32)
    weights = (np.arange(50_000) < 5500) | (np.arange(50_000) >= 49_500)
    model = model_of(nt.Net([nt.Dense(100)], 1, nt.SoftmaxCrossEntropy(soft_labels=True)))
    share = np.mean(labels[weights] == 0)
    found = label_balance(model, labelled(model, x, labels, weights).columns)
    assert found == pytest.approx(-share * np.log2(share) - (1 - share) * np.log2(1 - share), rel=0.02)
