"""The rules that older checkpoints keep give the rates, decays and momenta that their releases gave."""

import numpy as np
import pytest

import nettk as nt
from nettk.run import choice

X = np.sin(np.arange(192 * 40) ** 2.0).reshape(192, 40)
LABELS, SQUARES = (X[:, :2].sum(1) > 0).astype(int), nt.MeanSquaredError


def table():
    layers = [nt.Dense(16), nt.Tanh(), nt.Dense(1)]
    return nt.Net(layers, 40, SQUARES(), device="numpy"), X, X[:, :1] * X[:, 1:2], 30


def tokens():
    layers = [nt.Embedding(9, 4), nt.LayerNorm(), nt.Flatten(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), (4 * X + 4).astype(int), LABELS, 6


def signals():
    layers = [nt.Conv(2, 3), nt.ReLU(), nt.Flatten(), nt.Dense(2)]
    return nt.Net(layers, (1, 40), nt.SoftmaxCrossEntropy(), device="numpy"), X[:, None], LABELS, 2


def pretrained():
    layers = [nt.Dense(16, init=np.outer(X[0, :16], X[1]) / 4), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), X, LABELS, 15


def trained_table():
    layers = [nt.Embedding(9, 40, init=np.outer(X[0, :9], X[1])), nt.Flatten(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), (4 * X + 4).astype(int), LABELS, 3


def autoencoder():
    return nt.Net([nt.Dense(4), nt.Dense(40)], 40, SQUARES(), device="numpy"), X, X, 15


def linear():
    return nt.Net([nt.Dense(1)], 40, SQUARES(), device="numpy"), X, 100 * X[:, :1], 15


def sequences():
    layers = [nt.Embedding(9, 4), nt.Positions(4), nt.GRU(3, False), nt.Dense(2)]
    tokens = np.tile((4 * X[:, :4] + 4).astype(int), (8, 1))
    return nt.Net(layers, 4, nt.SoftmaxCrossEntropy(), device="numpy"), tokens, np.tile(LABELS, 8), 1


def wide():
    layers = [nt.Dense(8), nt.ReLU(), nt.Dense(1)]
    return nt.Net(layers, 40, SQUARES(), device="numpy"), X, X[:, :1] * X[:, 1:2], 12


def rare():
    layers = [nt.Dense(8), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), X, (X[:, 0] > 0.99).astype(int), 12


def long_with_tanh():
    layers = [nt.Dense(4), nt.Tanh(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy()), X[:80], np.arange(80) % 2, 150


def small_table():
    layers = [nt.Dense(8), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, 6, nt.SoftmaxCrossEntropy(), device="numpy"), X[:, :6], LABELS, 12


def little_spread():
    layers = [nt.Dense(8), nt.ReLU(), nt.Dense(1)]
    return nt.Net(layers, 6, SQUARES(), device="numpy"), X[:, :6] / 4 + 0.5, X[:, :1] + X[:, 1:2], 12


def staged():
    return *pretrained(), "again"


class Logistic(nt.Loss):
    def function(self, outputs, targets):
        return (np.logaddexp(0, outputs) - targets * outputs).sum(1)


def own_loss():
    return nt.Net([nt.Dense(8), nt.ReLU(), nt.Dense(1)], 40, Logistic(), device="numpy"), X, LABELS, 12


def loaded():
    net, x, y, _ = pretrained()
    net["dense2"].params["weight"].value = np.outer([1, -1], X[2, :16])
    return net, x, y, 2


def loaded_for_long():
    net, x, _, _ = loaded()
    return net, x, net(x).argmax(1), 40


def in_other_units():
    layers = [nt.Dense(16, init=np.outer(X[0, :16], X[1]) / 4), nt.ReLU(), nt.Dense(1)]
    net = nt.Net(layers, 40, SQUARES(), device="numpy")
    net["dense2"].params["weight"].value = X[2:3, :16]
    return net, X, 500 + 100 * X[:, :1], 10


def brief():
    net, x, y, _ = in_other_units()
    return net, x[:32], y[:32], 1


def slow_statistics():
    layers = [nt.Dense(8), nt.BatchNorm(window=100), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), X, LABELS, 10


def small_throughout():
    layers = [nt.Dense(8, init=X[:8] / 200), nt.ReLU(), nt.Dense(2, init=X[8:10, :8] / 200)]
    return nt.Net(layers, 40, nt.SoftmaxCrossEntropy(), device="numpy"), X, LABELS, 10


def saturating():
    return nt.Net([nt.Dense(1), nt.Tanh()], 40, SQUARES(), device="numpy"), X, X[:, :1], 10


class Line(nt.Layer):
    def build(self, shape):
        self.add_param("slope", 1, 0.0)

    def function(self, x, slope):
        return slope * x


def curve():
    return nt.Net([Line()], 40, SQUARES(), device="numpy"), X, 2 * X, 10


class Doubled(nt.Layer):
    def function(self, x):
        return 2 * x


def own_end():
    layers = [nt.Dense(8), nt.ReLU(), nt.Dense(1), Doubled()]
    return nt.Net(layers, 6, SQUARES(), device="numpy"), X[:, :6], X[:, :1] * X[:, 1:2], 12


def own_end_with_large_targets():
    net, x, y, epochs = own_end()
    return net, x, 500 + 100 * y, epochs


def own_start_with_large_targets():
    _, x, y, epochs = own_end_with_large_targets()
    layers = [Doubled(), nt.Dense(8), nt.ReLU(), nt.Dense(1)]
    return nt.Net(layers, 6, SQUARES(), device="numpy"), 4 * x, y, epochs


def small_net():
    layers = [nt.Dense(3), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, 2, nt.SoftmaxCrossEntropy(), device="numpy"), X[:, :2], LABELS, 12


def grown(loss=None, y=X[:, :1]):
    net = nt.Net([nt.Dense(1)], 6, loss or SQUARES(), device="numpy")
    net["dense1"].params["weight"].value = 9 * X[3:4, :6]
    return net, X[:, :6], y, 1


def grown_classifier():
    return grown(nt.BinaryCrossEntropy(), LABELS)


def random_features():
    net = nt.Net([nt.Dense(8), nt.ReLU(), nt.Dense(2)], 6, nt.SoftmaxCrossEntropy(), device="numpy")
    net.freeze("dense1")
    net["dense2"].params["weight"].value = 9 * X[3:5, :8]
    return net, X[:, :6], LABELS, 1


def chosen(task):
    net, x, y, epochs, *stages = task()
    (trainer := nt.Trainer(net, batch_size=16)).fit(x, y, epochs=epochs, progress=False)
    for name in stages:
        trainer.stage(name)
        trainer.fit(x, y, epochs=1, progress=False)
    return [(solver.lr, solver.weight_decay, solver.betas[0]) for solver in trainer.solvers.values()]


EXPECTED = {  # by edition and task, from running releases 0.3.4 to 0.3.16
    (1, table): [(0.48, 0.11, 0.9), (0.48, 0.11, 0.9)],
    (1, tokens): [(0.14, 0.0, 0.9), (0.024, 0.0, 0.9), (0.24, 0.045, 0.9)],
    (1, signals): [(0.16, 0.0, 0.8), (0.16, 0.0, 0.9)],
    (1, pretrained): [(0.072, 0.28, 0.9), (0.08, 0.28, 0.9)],
    (1, trained_table): [(0.018, 0.0, 0.9), (0.08, 0.028, 0.9)],
    (1, autoencoder): [(0.48, 0.11, 0.9), (0.48, 0.11, 0.9)],
    (1, sequences): [(0.14, 0.0, 0.9), (0.024, 0.0, 0.9), (0.24, 0.0, 0.9), (0.24, 0.0, 0.9)],
    (1, staged): [(0.072, 0.01, 0.9), (0.072, 0.01, 0.9)],
    (1, linear): [(490.0, 0.00011, 0.9)],
    (2, table): [(0.47, 0.19, 0.875), (0.47, 0.19, 0.875)],
    (2, tokens): [(0.37, 0.14, 0.875), (0.057, 0.0, 0.875), (0.76, 0.15, 0.875)],
    (2, signals): [(0.43, 0.0, 0.8), (0.66, 0.0, 0.875)],
    (2, pretrained): [(0.2, 0.11, 0.875), (0.4, 0.11, 0.875)],
    (2, trained_table): [(0.031, 0.0, 0.875), (0.3, 0.038, 0.875)],
    (2, autoencoder): [(0.62, 0.53, 0.875), (0.62, 0.53, 0.875)],
    (2, sequences): [(0.18, 0.0, 0.875), (0.029, 0.0, 0.875), (0.19, 0.0, 0.875), (0.38, 0.0, 0.875)],
    (2, staged): [(0.034, 0.01, 0.875), (0.067, 0.01, 0.875)],
    (2, linear): [(1300.0, 0.00011, 0.875)],
    (3, table): [(0.47, 0.19, 0.875), (0.47, 0.19, 0.875)],
    (3, tokens): [(0.35, 0.14, 0.875), (0.055, 0.0, 0.875), (0.73, 0.15, 0.875)],
    (3, signals): [(0.4, 0.0, 0.8), (0.62, 0.0, 0.875)],
    (3, pretrained): [(0.28, 0.33, 0.7), (0.4, 0.17, 0.7)],
    (3, trained_table): [(0.0045, 0.0, 0.7), (0.3, 0.038, 0.7)],
    (3, autoencoder): [(0.62, 0.082, 0.875), (0.62, 0.082, 0.875)],
    (3, sequences): [(0.17, 0.0, 0.875), (0.09, 0.0, 0.875), (0.18, 0.0, 0.875), (0.72, 0.0, 0.875)],
    (3, staged): [(0.1, 0.02, 0.7), (0.21, 0.02, 0.7)],
    (3, linear): [(1300.0, 0.00011, 0.875)],
    (4, table): [(0.47, 0.19, 0.875), (0.47, 0.19, 0.875)],
    (4, tokens): [(0.35, 0.14, 0.875), (0.055, 0.0, 0.875), (0.73, 0.15, 0.875)],
    (4, signals): [(0.4, 0.0, 0.8), (0.62, 0.0, 0.7)],
    (4, pretrained): [(0.28, 0.33, 0.7), (0.4, 0.17, 0.7)],
    (4, trained_table): [(0.0045, 0.0, 0.7), (0.3, 0.038, 0.7)],
    (4, autoencoder): [(0.62, 0.082, 0.875), (0.62, 0.082, 0.875)],
    (4, sequences): [(0.17, 0.0, 0.875), (0.09, 0.0, 0.875), (0.18, 0.0, 0.875), (0.72, 0.0, 0.875)],
    (4, staged): [(0.1, 0.02, 0.7), (0.21, 0.02, 0.7)],
    (4, linear): [(1300.0, 0.00011, 0.875)],
    (5, wide): [(0.68, 0.37, 0.875), (0.68, 0.37, 0.875)],
    (5, rare): [(0.68, 0.048, 0.875), (1.4, 0.048, 0.875)],
    (5, long_with_tanh): [(0.35, 0.081, 0.875), (0.7, 0.081, 0.875)],
    (5, table): [(0.47, 0.13, 0.875), (0.47, 0.13, 0.875)],
    (6, small_table): [(0.66, 0.069, 0.875), (1.3, 0.069, 0.875)],
    (6, little_spread): [(0.66, 0.22, 0.875), (0.66, 0.22, 0.875)],
    (7, own_loss): [(0.47, 0.2, 0.875), (0.47, 0.2, 0.875)],
    (7, loaded): [(0.086, 0.01, 0.7), (0.17, 0.01, 0.7)],
    (7, staged): [(0.1, 0.02, 0.7), (0.21, 0.02, 0.7)],
    (7, pretrained): [(0.28, 0.33, 0.7), (0.4, 0.17, 0.7)],
    (8, in_other_units): [(0.29, 0.2, 0.875), (0.29, 0.2, 0.875)],
    (8, brief): [(0.37, 0.01, 0.875), (0.37, 0.01, 0.875)],
    (9, slow_statistics): [(0.54, 0.37, 0.875), (0.081, 0.0, 0.875), (1.1, 0.37, 0.875)],
    (10, curve): [(0.061, 0.0, 0.875)],
    (10, linear): [(880.0, 9.8e-05, 0.875)],
    (11, own_end): [(0.66, 0.069, 0.875), (0.66, 0.069, 0.875)],
    (11, small_net): [(0.66, 0.031, 0.875), (1.3, 0.031, 0.875)],
    (11, grown): [(1.4, 0.00063, 0.875)],
    (11, grown_classifier): [(0.24, 0.0025, 0.875)],
    (11, random_features): [(0.1, 0.01, 0.875), (1.2, 0.0, 0.875)],
    (11, own_end_with_large_targets): [(0.66, 0.22, 0.875), (0.66, 0.22, 0.875)],
    (11, own_start_with_large_targets): [(0.66, 0.093, 0.875), (340.0, 0.00018, 0.875)],
    (12, loaded_for_long): [(0.084, 0.095, 0.7), (0.08, 0.095, 0.7)],
    (10, saturating): [(2.8, 0.011, 0.875)],
    (9, small_throughout): [(17.0, 0.005, 0.875), (69.0, 0.0025, 0.875)],
}


@pytest.mark.parametrize(("edition", "task"), EXPECTED)
def test_they_are_as_they_were(edition, task, monkeypatch):
    monkeypatch.setattr(choice, "EDITIONS", {edition: choice.EDITIONS[edition]})
    assert chosen(task) == EXPECTED[edition, task]


def in_a_loop(trainer, x, y):
    for rows in np.arange(600).reshape(-1, 4) % 32:
        trainer.step(x[rows], y[rows])


def from_a_loader(trainer, x, y):
    trainer.fit([(x[k : k + 4], y[k : k + 4]) for k in range(0, 32, 4)], epochs=3, progress=False)


def in_small_batches(trainer, x, y):
    trainer.batch_size = 4
    trainer.fit(x[:32], y[:32], epochs=12, progress=False)


def chosen_for_large_inputs(train):
    trainer = nt.Trainer(nt.Net([nt.Dense(2)], 2, nt.SoftmaxCrossEntropy(), device="numpy"))
    train(trainer, 100 * X[:, :2], LABELS)
    (solver,) = trainer.solvers.values()
    assert not getattr(trainer.schedule, "restarts", False)
    return solver.lr, solver.weight_decay, solver.vector_scale, trainer.schedule.warmup, trainer.lr_factor


def extended(trainer, x, y):
    for epochs in (10, 11):
        trainer.fit(x, y, epochs=epochs, progress=False)


def from_a_stream(trainer, x, y):
    class Stream:
        def __iter__(self):
            return ((x[k : k + 4], y[k : k + 4]) for k in range(0, 32, 4))

    trainer.fit(Stream(), epochs=3, progress=False)


def stopping_early(trainer, x, y):
    trainer.fit(x, y, epochs=500, callbacks=[nt.EarlyStopping(3, "loss", min_delta=1e9)], progress=False)
    assert np.all(np.diff(trainer.history["lr_factor"]) > 0)  # still warming up, and never cut


def with_a_high_rate(trainer, x, y):
    trainer.solvers["dense1"].lr = 5
    trainer.fit(x, y, epochs=12, progress=False)


def with_loaded_weights(trainer, x, y):
    trainer.net.load_state_dict(nt.Net([nt.Dense(2)], 2, seed=5).state_dict())
    trainer.fit(x, y, epochs=1, progress=False)


FOR_LARGE_INPUTS = {  # by edition and way of training, from running releases 0.3.7, 0.3.8, 0.3.10 and 0.3.11
    (4, in_a_loop): (0.16, 0.0025, 0.1, 50, 1.0),
    (4, from_a_loader): (1.6, 0.0012, 0.23, 1, 0.0),
    (4, in_small_batches): (6.4, 0.0054, 0.1, 4, 0.0),
    (5, extended): (0.067, 0.097, 8.0, 0, 0.0),
    (5, from_a_stream): (0.013, 0.08, 8.0, 50, 0.5),
    (5, with_loaded_weights): (1.3, 0.0, 0.25, 0, 0.0),
    (7, stopping_early): (0.078, 0.17, 8.0, 20, 0.45),
    (8, with_a_high_rate): (5.0, 0.1, 8.0, 4, 0.0),
}


@pytest.mark.parametrize(("edition", "train"), FOR_LARGE_INPUTS)
def test_they_take_no_notice_of_what_only_later_rules_go_by(edition, train, monkeypatch):
    monkeypatch.setattr(choice, "EDITIONS", {edition: choice.EDITIONS[edition]})
    assert chosen_for_large_inputs(train) == FOR_LARGE_INPUTS[edition, train]


def test_a_bias_beside_a_shrinking_weight_has_the_scale_that_release_0_3_11_gave(monkeypatch):
    monkeypatch.setattr(choice, "EDITIONS", {8: choice.EDITIONS[8]})
    net = nt.Net([nt.Dense(8), nt.ReLU(), nt.Dense(2)], 6, nt.SoftmaxCrossEntropy(), device="numpy")
    (trainer := nt.Trainer(net)).fit(1000 * X[:, :6], LABELS, epochs=2, progress=False)
    assert trainer.solvers["dense1"].vector_scale == pytest.approx(475.1757569)
