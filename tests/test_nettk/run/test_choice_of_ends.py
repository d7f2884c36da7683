"""How the trainer's choice finds where a fit ends, and carries on after one has."""

import numpy as np
import pytest
from support.runs import Crash, X, Y, crash_at, dense_net

import nettk as nt


class Stream:
    """A loader with no length. Its epochs have so many batches in turn, and then as many as the last."""

    def __init__(self, *counts):
        self.counts, self.trainer = counts, None

    def __iter__(self):
        count = self.counts[min(self.trainer.epochs, len(self.counts) - 1)]
        return ((X[k % 90 :][:10], Y[k % 90 :][:10]) for k in range(count))


def factors_of(loader, trainer=None, callbacks=(), **target):
    loader.trainer, factors = trainer or nt.Trainer(dense_net()), []
    note = nt.Callback(lambda trainer: factors.append(trainer.lr_factor), every=1)
    loader.trainer.fit(loader, callbacks=[note, *callbacks], progress=False, **target)
    return np.array(factors)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_loader_with_no_length_has_its_decay_from_the_second_epoch(accumulate):
    trainer = nt.Trainer(dense_net(), accumulate=accumulate)
    factors = factors_of(Stream(20 * accumulate - 1), trainer, epochs=6)
    assert trainer.finished and factors[-1] == pytest.approx(0.02)
    np.testing.assert_allclose(np.diff(factors[30:], 2), 0, atol=1e-12)
    assert factors[30] > 0.9


@pytest.mark.parametrize("counts", [(10, 20, 30), (30, 20, 10), (20, 21, 19, 22)])
def test_the_decay_follows_epochs_that_change_in_length(counts):
    factors = factors_of(Stream(*counts), epochs=7)
    assert factors[-1] < 0.04 < factors[-6]


def test_a_last_epoch_that_is_longer_than_the_others_is_still_learnt_from():
    assert factors_of(Stream(10, 10, 40), epochs=3)[-30:] == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("target", "end"), [({"epochs": 4, "steps": 500}, 80), ({"epochs": 9, "steps": 50}, 50)]
)
def test_the_decay_ends_with_the_nearer_of_two_targets(target, end):
    factors = factors_of(Stream(20), **target)
    assert len(factors) == end and factors[-1] < 0.04 < factors[-6]


def test_a_length_that_counts_samples_is_warned_of_and_corrected():
    class Miscounted(Stream):
        def __len__(self):
            return 200

    with pytest.warns(UserWarning, match="len.. of the batches is 200, but there were only 20"):
        factors = factors_of(Miscounted(20), epochs=5)
    assert factors.max() > 0.7 and factors[-1] < 0.04


@pytest.mark.filterwarnings("ignore:.*skip")
def test_the_decay_ends_with_a_fit_that_skips_updates():
    x = X.copy()
    x[::25] = np.nan
    trainer = nt.Trainer(dense_net(), batch_size=10, on_nonfinite="skip")
    trainer.fit(x, Y, epochs=30, progress=False)
    assert trainer.skipped > 90 and trainer.lr_factor < 0.04


@pytest.mark.parametrize("step", [7, 10, 11, 30, 31, 85, 100])
def test_such_a_fit_resumes_alike(step, tmp_path):
    whole, counts = nt.Trainer(dense_net()), (10, 20, 30, 20, 35)
    factors_of(Stream(*counts), whole, epochs=5)
    with pytest.raises(Crash):
        cut = nt.Trainer(dense_net(), checkpoint=tmp_path / "run.h5")
        factors_of(Stream(*counts), cut, [crash_at(step)], epochs=5)
    factors_of(Stream(*counts), resumed := nt.Trainer.load(tmp_path / "run.h5", device="cpu"), epochs=5)
    np.testing.assert_equal(resumed.net.state_dict(), whole.net.state_dict())


@pytest.mark.parametrize("unit", [1, 1e4])
def test_one_more_epoch_keeps_what_a_finished_fit_has_learnt(unit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 8))
    y = unit * (5 + np.tanh(x @ rng.normal(size=(8, 4)) / 2).sum(1) + 0.2 * rng.normal(size=3000))
    net = nt.Net([nt.Dense(32), nt.ReLU(), nt.Dense(32), nt.ReLU(), nt.Dense(1)], 8, nt.MeanSquaredError())
    trainer, losses = nt.Trainer(net, batch_size=64), []
    for epochs in (20, 21):
        trainer.fit(x[:2000], y[:2000], epochs=epochs, progress=False)
        losses.append(net.evaluate(x[2000:], y[2000:])["loss"])
    assert losses[1] < 1.15 * losses[0]


def test_a_last_layer_that_has_reached_large_targets_slows_in_a_later_fit():
    net = nt.Net([nt.Flatten(), nt.Dense(4), nt.ReLU(), nt.Dense(1)], (1, 6), nt.MeanSquaredError())
    trainer, ratios = nt.Trainer(net, batch_size=20), []
    for epochs in (8, 10):
        trainer.fit(X, 1000.0 + Y, epochs=epochs, progress=False)
        first, last = trainer.solvers.values()
        ratios.append(last.lr / first.lr)
    assert ratios[1] / ratios[0] == pytest.approx(2 / 10, rel=0.1)
