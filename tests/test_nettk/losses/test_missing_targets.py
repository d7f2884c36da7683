"""A target of weight 0 may be NaN, and its classes may all be ruled out."""

import numpy as np
import pytest
from support import host

import nettk as nt
from solvers import SGD

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)), RNG.normal(size=(40, 2))


class Cubes(nt.Loss):
    def function(self, outputs, targets):
        return (abs(outputs - targets) ** 3).sum(1)


def trained(loss, y, weights, lr=0.05, **options):
    net = nt.Net([nt.Dense(4), nt.Tanh(), nt.Dense(2)], 3, loss(), **options)
    nt.Trainer(net, SGD(lr), batch_size=8).fit(X, y, sample_weight=weights, epochs=3, progress=False)
    return net.state_dict(), net.evaluate(X, y, sample_weight=weights)


@pytest.mark.parametrize("shape", [(40,), (40, 2)])
@pytest.mark.parametrize("loss", [nt.MeanSquaredError, nt.Huber, Cubes])
def test_it_trains_as_with_any_number_in_its_place(loss, shape, device):
    weights = np.random.default_rng(1).integers(3, size=shape)
    missing = np.where(weights.reshape(40, -1), Y, np.nan)
    np.testing.assert_equal(*(trained(loss, y, weights, device=device) for y in (missing, Y)))


@pytest.mark.parametrize("weight", [1, 1e-3])
def test_one_that_counts_is_still_refused(weight):
    y, weights = Y.copy(), np.ones(40)
    y[:20], weights[:20], weights[7] = np.nan, 0, weight
    with pytest.raises(nt.NonFiniteError, match="the target is not finite"):
        trained(nt.MeanSquaredError, y, weights)


def test_it_is_not_blamed_for_a_divergence():
    weights = np.arange(40) % 2
    with pytest.raises(nt.NonFiniteError) as caught:
        trained(nt.MeanSquaredError, np.where(weights[:, None], Y, np.nan), weights, lr=1e12)
    assert "target" not in str(caught.value)


class Allowed(nt.Layer):
    def function(self, x):
        return np.where(x[1] > 0, x[0], -np.inf)


@pytest.mark.parametrize("labels, weights", [([2, 0, 1, -1], None), ([2, 0, 1, 0], [1, 1, 1, 0])])
def test_a_sample_that_does_not_count_may_have_no_class_left(labels, weights, device):
    layers = [nt.From("x"), nt.Dense(3, name="scores"), nt.From("scores", "allowed"), Allowed()]
    loss = nt.SoftmaxCrossEntropy(ignore_label=None if weights else -1)
    net = nt.Net(layers, {"x": 3, "allowed": 3}, loss, device=device, dtype="float64")
    batch = {"x": X[:4], "allowed": np.array([[1, 0, 1], [1, 1, 1], [0, 1, 1], [0, 0, 0]])}
    expected = net.compute_gradients({name: x[:3] for name, x in batch.items()}, labels[:3])
    gradient = host(net.params["scores.weight"].grad).copy()
    with pytest.raises(nt.NonFiniteError):
        net.compute_gradients(batch, [2, 0, 1, 0])
    assert net.compute_gradients(batch, labels, weights) == pytest.approx(expected)
    np.testing.assert_allclose(host(net.params["scores.weight"].grad), gradient)
