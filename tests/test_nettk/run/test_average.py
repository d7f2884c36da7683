"""The running average of the weights."""

import numpy as np
import pytest
from support.runs import X, Y, conv_net, fit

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
