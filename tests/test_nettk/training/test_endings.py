"""How a fit, or a loop of one's own, knows when to end and what to end with."""

from contextlib import nullcontext
from itertools import repeat
from math import isnan, nan

import numpy as np
import pytest
from support import snapshot
from support.runs import Crash, X, Y, crash_at, dense_net, dropout_run, fit

import nettk as nt
from solvers import SGD, Solver


def test_a_loop_of_steps_ends_under_plateau_and_is_saved(tmp_path):
    trainer = nt.Trainer(
        dense_net(), SGD(0.1), schedule=nt.schedules.Plateau(20), checkpoint=tmp_path / "run.h5"
    )
    trainer.lr_scale, factors, rng = 0.5, set(), np.random.default_rng(0)
    assert isnan(trainer.loss)
    while not trainer.finished:
        rows = rng.integers(len(X), size=8)
        assert trainer.step(X[rows], Y[rows]) == trainer.loss and trainer.steps < 10_000
        factors.add(trainer.lr_factor)
    assert sorted(factors) == pytest.approx([5e-4, 5e-3, 5e-2, 0.5])
    loaded = nt.Trainer.load(tmp_path / "run.h5")
    assert loaded.finished and (loaded.steps, loaded.loss) == (trainer.steps, trainer.loss)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_after_fit_the_loss_is_the_last_batchs(accumulate):
    trainer = nt.Trainer(dense_net(), SGD(0), batch_size=10, accumulate=accumulate)
    fit(trainer, X[:40], Y[:40], epochs=1, shuffle=False)
    assert trainer.loss == pytest.approx(trainer.net.evaluate(X[30:40], Y[30:40])["loss"])


def test_a_subclass_keeps_its_own_attributes_of_the_new_names():
    class Mine(nt.Trainer):
        pass

    class Stopping(nt.EarlyStopping):
        restore_best = True

    trainer = Mine(dense_net(), SGD(0.5))
    trainer.loss = trainer.stage = trainer.finished = trainer.lr_factor = "mine"
    fit(trainer, validation=(X, (Y + 1) % 3), callbacks=[Stopping(3)])
    assert (
        trainer.loss == "mine"
        and trainer.net.evaluate(X, (Y + 1) % 3)["loss"] == trainer.history["val_loss"][-1]
    )
    with pytest.raises(AttributeError, match="only be read"):
        dropout_run().loss = 1


@pytest.mark.parametrize("ending", ["patience", "epochs", "stop", "error"])
def test_fit_ends_with_the_best_weights(ending, tmp_path):
    trainer, scores, seen = dropout_run(checkpoint=tmp_path / "run.h5"), iter([3, 1, 2, nan, 2]), []
    callbacks = [
        nt.EarlyStopping(3, "m", mode="min", restore_best=True),
        lambda trainer: seen.append(trainer.net.state_dict()),
        lambda trainer: ending == "stop" and trainer.epochs == 3 and trainer.stop(),
        crash_at(40 if ending == "error" else None),
    ]
    with pytest.raises(Crash) if ending == "error" else nullcontext():
        epochs = 4 if ending == "epochs" else None
        fit(trainer, epochs=epochs, metrics={"m": lambda y, predicted: next(scores)}, callbacks=callbacks)
    np.testing.assert_equal(trainer.net.state_dict(), seen[1])
    is_cut_short = ending in ("stop", "error")  # so its file must be able to carry on exactly
    assert (snapshot(nt.Trainer.load(trainer.checkpoint)) != snapshot(trainer)) == is_cut_short


def test_a_monitor_that_is_never_finite_stops_the_fit_and_says_why(tmp_path):
    callbacks = [nt.EarlyStopping(3, "m", mode="max"), nt.KeepBest(tmp_path / "best.h5", "m", mode="max")]
    trainer = fit(dropout_run(), epochs=2)
    with pytest.warns(UserWarning) as warnings:
        fit(trainer, metrics={"m": lambda y, predicted: nan}, callbacks=callbacks)
    assert trainer.epochs == 5 and [str(x.message)[:8] for x in warnings] == ["KeepBest", "EarlySto"]
    assert all("'m' was not finite" in str(x.message) for x in warnings)


def test_a_solver_that_makes_nan_is_named():
    class Sign(Solver):
        def direction(self, w, g, state):
            return g / abs(g)

    x = np.random.default_rng(0).normal(size=(8, 4)) * [0, 1, 1, 1]
    for steps in (1, 2):
        with pytest.raises(nt.NonFiniteError, match="Sign.*'dense1.weight'"):
            fit(nt.Trainer(nt.Net([nt.Dense(1)], 4, nt.MeanSquaredError()), Sign()), x, x[:, 1], steps=steps)


def test_advice_is_never_to_do_what_is_done():
    net = nt.Net([nt.Dense(1, init="zeros")], 4, nt.MeanSquaredError())
    with pytest.raises(nt.NonFiniteError, match="overflowed.*Scale the inputs") as error:
        nt.Trainer(net, SGD(1), clip_norm=1).step(np.full((2, 4), 1e10), np.full(2, 1e10))
    assert "clip_norm" not in str(error.value)


def test_overrides_that_training_never_calls_are_pointed_out():
    class Logging(nt.Trainer):
        def step(self, x, y): ...

    class Doubled(nt.Net):
        def forward(self, x): ...

    class Halved(nt.schedules.Cosine):
        def __call__(self, step): ...

    with pytest.warns(UserWarning) as warnings:
        net = Doubled([nt.Flatten(), nt.Dense(3)], (1, 6), nt.SoftmaxCrossEntropy())
        fit(Logging(net, SGD(), schedule=Halved()), steps=1)
    said = " ".join(str(x.message) for x in warnings)
    assert all(name in said for name in ("Logging.step", "Doubled.forward", "Halved.__call__"))


def test_a_fit_that_restore_best_undoes_says_so():
    trainer, ones = nt.Trainer(dense_net("numpy"), SGD(0.1, momentum=0)), np.ones_like(Y)
    options = {"progress": False, "callbacks": nt.EarlyStopping(restore_best=True), "validation": (X, ones)}
    trainer.fit(X, ones, epochs=2, **options)
    before = trainer.net.state_dict()
    with pytest.warns(UserWarning, match="undone this whole fit.*trainer.stage"):
        trainer.fit(X, 0 * ones, epochs=4, **options)
    np.testing.assert_equal(trainer.net.state_dict(), before)


def test_a_plateau_without_a_loss_says_that_it_will_never_finish():
    trainer = nt.Trainer(net := dense_net(), SGD(0.1), schedule=nt.schedules.Plateau())
    with pytest.warns(UserWarning, match="never moves without a loss"):
        trainer.step(X, output_grad=net(X))


def test_a_monitor_reads_each_epoch_once_or_twice_however_long_the_fit(monkeypatch, tmp_path):
    read, scores = [], nt.EarlyStopping.__base__._scores
    monkeypatch.setattr(
        nt.EarlyStopping.__base__, "_scores", lambda *args: read.extend(x := scores(*args)) or x
    )
    callbacks = [
        nt.EarlyStopping(1000, "loss", restore_best=True),
        nt.KeepBest(tmp_path / "best.h5", "loss", mode="max"),
    ]
    fit(nt.Trainer(dense_net(), SGD(0.01)), epochs=200, callbacks=callbacks)
    assert 200 <= len(read) <= 4 * 200


def test_one_monitor_judges_each_trainer_and_stage_afresh():
    stopping, trainers = (
        nt.EarlyStopping(3, "loss", mode="max"),
        [nt.Trainer(dense_net(), SGD(0.01)) for _ in range(2)],
    )
    assert [fit(trainer, callbacks=[stopping]).epochs for trainer in trainers] == [4, 4]
    trainers[1].stage("again")
    assert fit(trainers[1], callbacks=[stopping]).epochs == 8


def test_an_option_of_early_stopping_is_checked_when_it_is_assigned():
    stopping = nt.EarlyStopping(1)
    with pytest.raises(ValueError, match="mode"):
        stopping.mode = "maximize"
    with pytest.raises(TypeError, match="patience"):
        stopping.patience = "3"
    with pytest.warns(UserWarning, match="no option 'restore_best_weights'.*restore_best"):
        stopping.restore_best_weights = True
    stopping.monitor, stopping.patience = "auc", float("inf")
    with pytest.warns(UserWarning, match="whether a good 'auc' is low or high"):
        trainer = fit(nt.Trainer(dense_net()), epochs=3, metrics={"auc": lambda *_: 1}, callbacks=[stopping])
    assert trainer.epochs == 3


def test_a_loop_that_could_never_finish_under_its_plateau_is_told():
    trainer = nt.Trainer(dense_net(), SGD(0.1), schedule=nt.schedules.Plateau(monitor="val_loss"))
    with pytest.warns(UserWarning, match="which only fit measures"):
        trainer.step(X, Y)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("options", [{"validation": (X, Y)}, {"callbacks": [print]}])
def test_a_fit_that_ends_no_epoch_says_what_it_never_used(options):
    with pytest.warns(UserWarning, match="no epoch ended in these 5 steps"):
        fit(nt.Trainer(dense_net(), SGD()), repeat((X, Y)), None, steps=5, **options)
    trainer = fit(
        nt.Trainer(dense_net(), SGD(), batch_size=10), steps=5, callbacks=[nt.Callback(id, every=2)]
    )
    for steps in 11, 15:  # an epoch has 11
        fit(trainer, steps=steps, **options)
