"""One sample's gradient is kept as two vectors. Nothing that a user can see may tell."""

import numpy as np
import pytest
from support import snapshot
from support.runs import fit

import nettk as nt
from solvers import SGD, Adam, Lamb, NonFiniteError, WhitenedAdam

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 70)).astype(np.float32), RNG.integers(3, size=23)


def trainer_for(solver, device="cpu", **options):
    """Its middle layer is used twice, so that layer's gradient is no single product."""
    shared = nt.Dense(67, name="shared")
    layers = [nt.Dense(67, name="first"), nt.Tanh(), shared, nt.Tanh(), shared, nt.Dense(3)]
    net = nt.Net(layers, 70, nt.SoftmaxCrossEntropy(), device=device)
    return nt.Trainer(net, solver, **{"batch_size": 1} | options)


def gradients(trainer):
    return {name: p.grad.copy() for name, p in trainer.net.params.items()}


def assert_close(found, wanted):
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-3, atol=2e-5, err_msg=name)


def test_only_a_single_sample_through_a_large_weight_used_once_is_factored():
    trainer = trainer_for(SGD())
    for size, wanted in [(1, ["first.weight"]), (2, []), (1, ["first.weight"])]:
        trainer.step(X[:size], Y[:size])
        kept = trainer._engine.step._products
        assert [name for name, p in trainer.net.params.items() if p in kept] == wanted


@pytest.mark.parametrize("solver", [SGD(0.01, momentum=0.9), Adam(eps=1e-4), Lamb(eps=1e-4)], ids=repr)
@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 0.5}, {"batch_size": 11}, {"loss_scale": 64}, {"accumulate": 2}], ids=repr
)
def test_weights_and_gradients_are_numpys(solver, options):
    ours, theirs = (fit(trainer_for(solver, x, **options), X, Y, epochs=2) for x in ("cpu", "numpy"))
    assert_close(ours.net.state_dict(), theirs.net.state_dict())
    assert_close(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("solver", [Adam(), WhitenedAdam()], ids=repr)
def test_every_way_of_training_has_the_same_bits_and_shows_each_gradient(solver):
    stepped, by_step, by_callback = trainer_for(solver), [], []
    for k in range(len(X)):
        stepped.step(X[k : k + 1], Y[k : k + 1])
        by_step.append(gradients(stepped))
    watch = nt.Callback(lambda trainer: by_callback.append(gradients(trainer)), every=1)
    watched = fit(trainer_for(solver), X, Y, epochs=1, shuffle=False, callbacks=[watch])
    plain = fit(trainer_for(solver), X, Y, epochs=1, shuffle=False)
    assert snapshot(stepped) == snapshot(watched) == snapshot(plain)
    np.testing.assert_equal(by_callback, by_step)
    np.testing.assert_equal(gradients(plain), by_step[-1])


def test_a_gradient_that_overflows_changes_nothing():
    net = nt.Net([nt.Dense(67, bias=False, init=np.zeros((67, 70)))], 70, nt.MeanSquaredError(), device="cpu")
    trainer, y = nt.Trainer(net, SGD(1e-30)), np.ones((1, 67), np.float32)
    before = net.state_dict()
    with pytest.raises(NonFiniteError, match="overflowed"):
        trainer.step(X[:1] * 1e25, y)
    np.testing.assert_equal(net.state_dict(), before)
    trainer.step(X[:1] * 1e25, y * 1e-15)  # the square of one factor overflows, but not the gradient's
    (weight,) = net.params.values()
    np.testing.assert_allclose(weight.grad, -2e10 / 67 * y.T * X[:1], rtol=1e-5)


def test_the_largest_float64_input_does_no_harm_where_the_gradient_is_finite():
    x, trained = np.r_[np.finfo(float).max, X[0, 1:]][None], []
    for device in ("cpu", "numpy"):
        layers = [nt.Dense(67), nt.Tanh(), nt.Dense(3)]
        net = nt.Net(layers, 70, nt.SoftmaxCrossEntropy(), dtype="float64", device=device)
        nt.Trainer(net, SGD(0.01)).step(x, Y[:1])
        trained.append(net.state_dict())
    assert_close(*trained)


class Failing(nt.Layer):
    calls_left = -1

    def forward(self, x):
        Failing.calls_left -= 1
        if not Failing.calls_left:
            raise OSError("the sensor is gone")
        return x, lambda dy: dy


def test_after_an_error_in_a_users_layer_the_gradient_is_that_of_the_last_step(monkeypatch):
    def trainer():
        net = nt.Net([nt.Dense(67), Failing(), nt.Dense(3)], 70, nt.SoftmaxCrossEntropy(), device="cpu")
        return nt.Trainer(net, SGD(0.01), batch_size=1)

    failed = trainer()
    monkeypatch.setattr(Failing, "calls_left", 14)
    with pytest.raises(OSError, match="the sensor is gone"):
        fit(failed, X, Y, epochs=1)
    assert failed.steps > 8
    np.testing.assert_equal(gradients(failed), gradients(fit(trainer(), X, Y, steps=failed.steps)))
