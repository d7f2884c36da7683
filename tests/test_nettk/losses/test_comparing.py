"""Losses that compare a batch's samples are scored on the batches that the user gave."""

import numpy as np
import pytest
from scipy.special import logsumexp

import nettk as nt
from solvers import SGD

RNG = np.random.default_rng(0)
X, TIMES = RNG.normal(size=(600, 3)), RNG.uniform(0, 1, (600, 1))

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Cox(nt.Loss):
    def function(self, outputs, targets):
        return np.log(((targets <= targets.T) * np.exp(outputs.T)).sum(1)) - outputs[:, 0]


class EagerCox(nt.Loss):
    def forward(self, outputs, targets):
        return np.log(((targets <= targets.T) * np.exp(outputs.T)).sum(1)) - outputs[:, 0], 0 * outputs


class Squares(nt.Loss):
    def function(self, outputs, targets):
        return ((outputs - targets) ** 2).mean()


def cox(outputs, times):
    return np.mean([logsumexp(outputs[times >= t]) - z for z, t in zip(outputs, times, strict=True)])


def net_for(loss, outputs=1, device="cpu"):
    return nt.Net([nt.Dense(outputs)], 3, loss, device=device)


@pytest.mark.parametrize("loss", [Cox, EagerCox])
def test_arrays_are_scored_at_once(loss, device):
    net = net_for(loss(), device=device)
    assert net.evaluate(X, TIMES)["loss"] == pytest.approx(cox(net(X)[:, 0], TIMES[:, 0]), 1e-5)


def test_views_stay_paired():
    net, views = net_for(nt.BarlowTwins(), 2), np.vstack([X[:300], X[:300]])
    correlation = np.corrcoef(net(X[:300]).T)[0, 1]
    assert net.evaluate(views)["loss"] == pytest.approx(2 * 0.0051 * correlation**2, abs=1e-5)


def test_sorted_identities_score_as_shuffled_ones():
    net, y, order = net_for(nt.MetricLoss(), 2), np.arange(600) // 300, RNG.permutation(600)
    assert net.evaluate(X, y)["loss"] == pytest.approx(net.evaluate(X[order], y[order])["loss"], 1e-4)


def test_a_loaders_batches_are_neither_joined_nor_cut():
    net, parts = net_for(Cox()), list(zip(np.split(X, [50, 100]), np.split(TIMES, [50, 100]), strict=True))
    history = nt.Trainer(net, SGD(0.01)).fit(parts, epochs=1, validation=parts, progress=False)
    expected = sum(len(x) * cox(net(x)[:, 0], times[:, 0]) for x, times in parts) / len(X)
    assert history["val_loss"] == pytest.approx([expected], 1e-5)
    assert net.evaluate(parts)["loss"] == pytest.approx(expected, 1e-5)


def test_too_many_are_cut_with_a_warning_only_if_that_matters():
    x, y = np.tile(X, (4, 1)), np.tile(TIMES, (4, 1))
    with pytest.warns(UserWarning, match="Cox compares .* these 2,400 are scored 2,048 at a time"):
        net_for(Cox()).evaluate(x, y)
    net = net_for(Squares())
    assert net.evaluate(x, y)["loss"] == pytest.approx(np.mean((net(x) - y) ** 2), 1e-5)


def test_shuffled_views_are_pointed_out():
    def fit(**options):
        nt.Trainer(net_for(nt.BarlowTwins(), 2), SGD(0.01)).fit(X, epochs=1, progress=False, **options)

    with pytest.warns(UserWarning, match="shuffling parts those views"):
        fit()
    fit(shuffle=False)
    fit(augment=lambda x, y, rng: np.vstack([x, x + 0.1 * rng.normal(size=x.shape)]))


@pytest.mark.parametrize(
    "shape, error", [((1,), lambda z, y: z[:, 0] - 2 * y), ((), lambda z, y: np.exp(z) - y)], ids=["y", "z"]
)
def test_a_row_against_a_column_is_pointed_out(shape, error):
    class Crossed(nt.Loss):
        def target_shape(self, _):
            return shape

        def function(self, outputs, targets):
            return (error(outputs, targets) ** 2).mean()

    with pytest.warns(UserWarning, match=r"every output against every target.*\(8,\) and \(8, 1\)"):
        net_for(Crossed()).compute_gradients(X[:8], TIMES[:8, 0])


def test_accumulated_batches_are_pointed_out():
    trainer = nt.Trainer(net_for(nt.BarlowTwins(), 2), SGD(0.01), accumulate=2)
    with pytest.warns(UserWarning, match="not those of different batches"):
        trainer.step(X[:8])
    trainer.step(X[8:16])
