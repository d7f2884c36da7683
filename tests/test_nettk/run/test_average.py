"""The running average of the weights."""

import numpy as np
import pytest
from support.runs import X, Y, conv_net, dense_net, fit

import nettk as nt
from solvers import Adam


def test_it_follows_the_recurrence_however_the_steps_are_taken(device):
    trainer, seen = nt.Trainer(conv_net(device), Adam(0.05), batch_size=10), []
    note = nt.Callback(lambda trainer: seen.append(trainer.net.state_dict()), every=1)
    fit(trainer, steps=15, callbacks=[note])
    averaging = fit(nt.Trainer(conv_net(device), Adam(0.05), batch_size=10, average=0.8), steps=15)
    averages = averaging.averaged.state_dict()
    del averages["norm.num_batches_tracked"]
    for name, found in averages.items():
        expected = seen[0][name]
        for later in seen[1:]:
            expected = 0.8 * expected + 0.2 * later[name]
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=name)


def test_a_skipped_update_leaves_it_alone():
    trainer = nt.Trainer(conv_net(), Adam(0.05), average=0.5, on_nonfinite="skip")
    trainer.step(X, Y), trainer.step(X, Y)
    before = trainer.averaged(X)
    with pytest.warns(RuntimeWarning, match="skipped"):
        trainer.step(np.full_like(X, 3e38), Y)
    assert trainer.skipped == 1
    np.testing.assert_array_equal(trainer.averaged(X), before)


def test_it_must_be_asked_for_with_a_decay_below_one():
    with pytest.raises(AttributeError, match="give it average="):
        _ = nt.Trainer(conv_net(), Adam()).averaged
    with pytest.raises(ValueError, match="average"):
        nt.Trainer(conv_net(), Adam(), average=1)


def normed_net(device="cpu"):
    blocks = [
        x for k in range(5) for x in (nt.Dense(32, name=f"d{k}"), nt.BatchNorm(name=f"n{k}"), nt.ReLU())
    ]
    return nt.Net([*blocks, nt.Dropout(0.1), nt.Dense(1)], 6, nt.MeanSquaredError(), device=device)


INPUTS = np.random.default_rng(0).normal(size=(700, 6)).astype(np.float32)
TARGETS = np.sin(2 * INPUTS[:, :1]) + INPUTS[:, 1:2] * INPUTS[:, 2:3]


def test_statistics_are_measured_anew_on_what_each_norm_is_given(device):
    trainer = fit(nt.Trainer(normed_net(device), Adam(0.01), average=0.9), INPUTS, TARGETS, steps=10)
    trainer.net.freeze("n1")
    before, net = trainer.net.state_dict(), trainer.averaged_on(INPUTS)
    found = net.state_dict()
    for k in (0, 2, 3, 4):
        given = net(INPUTS, layer=f"d{k}").astype(float)
        np.testing.assert_allclose(found[f"n{k}.running_mean"], given.mean(0), atol=1e-5)
        np.testing.assert_allclose(found[f"n{k}.running_var"], given.var(0, ddof=1), rtol=1e-4)
    np.testing.assert_array_equal(found["n1.running_mean"], trainer.averaged.state_dict()["n1.running_mean"])
    np.testing.assert_equal(trainer.net.state_dict(), before)


def test_a_convolutions_channels_are_measured_over_all_positions():
    net = fit(nt.Trainer(conv_net(), Adam(0.05), average=0.5), steps=3).averaged_on(X)
    np.testing.assert_allclose(net["norm"].running_var, net(X, layer="conv").var((0, 2), ddof=1), rtol=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_statistics_that_do_not_suit_the_average_are_pointed_out():
    def trained(average):
        return fit(nt.Trainer(normed_net(), batch_size=32, average=average), INPUTS, TARGETS, steps=2000)

    def loss(net):
        return net.evaluate(INPUTS, TARGETS)["loss"]

    brief, long = trained(0.9), trained(0.998)
    assert loss(brief.averaged) < 1.5 * loss(brief.net)
    with pytest.warns(UserWarning, match="averaged_on"):
        assert loss(long.averaged_on(INPUTS)) < loss(long.averaged) / 2


@pytest.mark.parametrize("x", [INPUTS[:1], np.where(INPUTS > 3, np.nan, INPUTS)])
def test_inputs_that_cannot_be_measured_are_refused(x):
    with pytest.raises(ValueError, match="layer 'n0' needs two or more samples to measure, and no NaN"):
        nt.Trainer(normed_net(), average=0.9).averaged_on(x)


def test_restoring_the_best_weights_leaves_it_at_the_last_step():
    def trained(restore_best):
        stopping = nt.EarlyStopping(2, restore_best=restore_best)
        trainer = nt.Trainer(dense_net(), Adam(0.05), average=0.5)
        return fit(trainer, epochs=50, validation=(X, (Y + 1) % 3), callbacks=[stopping])

    restored, last = trained(True), trained(False)
    assert not np.array_equal(restored.net(X), last.net(X))
    np.testing.assert_array_equal(restored.averaged(X), last.averaged(X))
