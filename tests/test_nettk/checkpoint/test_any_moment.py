"""Whoever saves, from wherever and whenever, writes a state that the run had; and no end of `fit` loses it."""

import os
import pickle
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support import snapshot
from support.runs import X, Y, dense_net, dropout_run, fit

import nettk as nt
from nettk import interrupts, storage
from solvers import SGD

pytestmark = pytest.mark.filterwarnings("ignore:fit took no step", "ignore:the schedule is 0")
EPOCHS = 6


def train(trainer):
    """Its callback changes the run, so a save between a step and the callback would show."""
    slow_down = nt.Callback(lambda _: setattr(trainer, "lr_scale", trainer.lr_scale * 0.99), every=4)
    return fit(trainer, epochs=EPOCHS, validation=(X, Y), callbacks=[slow_down])


@pytest.fixture(scope="module")
def whole():
    return snapshot(train(dropout_run()))


@pytest.fixture
def alarm():
    """alarm(handler) has SIGALRM call it within two milliseconds."""
    before, rng = signal.getsignal(signal.SIGALRM), random.Random(0)

    def set_alarm(handler=None):
        if handler:
            signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3))

    yield set_alarm
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def check_all_resume(trainers, whole):
    """Of those that hold the very same state, one stands for all."""
    assert len({trainer.steps for trainer in trainers}) > 10
    distinct = {(x.steps, x.epochs, x.lr_scale, *snapshot(x).values()): x for x in trainers}
    for trainer in distinct.values():
        assert snapshot(train(trainer)) == whole, trainer


def test_saves_from_a_signal_handler_at_100_random_moments(whole, alarm, tmp_path):
    paths = []

    def save(number, frame):
        if len(paths) < 100:
            paths.append(tmp_path / f"{len(paths)}.h5")
            trainer.save(paths[-1])
            if trainer.epochs < EPOCHS:
                alarm()

    while len(paths) < 100:
        trainer = fit(dropout_run(), steps=3)
        alarm(save)
        assert snapshot(train(trainer)) == whole
        signal.setitimer(signal.ITIMER_REAL, 0)
    check_all_resume([nt.Trainer.load(path) for path in paths], whole)


def test_saves_and_pickles_from_another_thread_at_100_random_moments(whole, tmp_path):
    saved, rng = [], random.Random(0)
    while len(saved) < 100:
        trainer = fit(dropout_run(), steps=3)
        (training := threading.Thread(target=train, args=[trainer])).start()
        while training.is_alive() and len(saved) < 100:
            time.sleep(rng.uniform(0, 2e-3))
            trainer.save(path := tmp_path / f"{len(saved)}.h5")
            saved.append(path if len(saved) % 4 else pickle.dumps(trainer))
        training.join()
        assert snapshot(trainer) == whole
    check_all_resume([pickle.loads(x) if isinstance(x, bytes) else nt.Trainer.load(x) for x in saved], whole)


@pytest.mark.parametrize("error", [TimeoutError, SystemExit, KeyboardInterrupt])
def test_a_handler_that_raises_leaves_the_run_saved(error, whole, alarm, tmp_path):
    def handler(number, frame):
        raise error

    trainer = dropout_run(checkpoint=tmp_path / "run.h5")
    slow_down = nt.Callback(lambda _: setattr(trainer, "lr_scale", trainer.lr_scale * 0.99), every=4)
    with pytest.raises(error):
        fit(
            trainer,
            epochs=10**6,
            validation=(X, Y),
            callbacks=[slow_down, lambda _: trainer.epochs == 1 and alarm(handler)],
        )
    assert signal.getsignal(signal.SIGALRM) is handler
    again = dropout_run(checkpoint=tmp_path / "run.h5")
    assert again.steps == trainer.steps >= 11 and snapshot(again) == snapshot(trainer)
    assert again.steps > 11 * EPOCHS or snapshot(train(again)) == whole


def test_a_handler_that_raises_while_the_handlers_are_put_back_loses_none_and_no_signal(alarm, monkeypatch):
    heard, before = [], signal.signal(signal.SIGUSR1, lambda *_: heard.append("waited"))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    handlers = list(map(signal.getsignal, numbers := (signal.SIGINT, signal.SIGUSR1, signal.SIGALRM)))

    def getsignal_with_alarm(number):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGALRM)

    with pytest.raises(SystemExit), interrupts.Uninterrupted():
        signal.raise_signal(signal.SIGUSR1)
        monkeypatch.setattr("_signal.getsignal", getsignal_with_alarm)
    found = list(map(signal.getsignal, numbers))
    signal.signal(signal.SIGUSR1, before)
    assert found == handlers and heard == ["waited"]


def test_a_callback_that_waits_for_a_signal_or_a_saving_thread_is_not_stuck(alarm, monkeypatch, tmp_path):
    monkeypatch.setattr(interrupts, "PATIENCE", 0.05)

    def wait(trainer):
        (saving := threading.Thread(target=trainer.save, args=[tmp_path / "copy.h5"])).start()
        saving.join()
        alarm()
        time.sleep(60)

    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        fit(dropout_run(), epochs=1, callbacks=[wait])
    assert nt.Trainer.load(tmp_path / "copy.h5").epochs == 1


def test_exit_in_a_callback_saves(tmp_path):
    with pytest.raises(SystemExit):
        fit(dropout_run(checkpoint=tmp_path / "run.h5"), epochs=9, callbacks=[lambda _: sys.exit()])
    assert nt.Trainer.load(tmp_path / "run.h5").epochs == 1


def test_a_failed_save_is_reported_and_made_up_for(monkeypatch, tmp_path, capsys):
    def full_disk(*args, **options):
        raise OSError(28, "No space left on device")

    trainer = fit(dropout_run(checkpoint=tmp_path / "run.h5"), epochs=1)
    with monkeypatch.context() as patch:
        patch.setattr(storage.Checkpoint, "write", full_disk)
        with pytest.raises(SystemExit):
            fit(trainer, epochs=3, callbacks=[lambda _: sys.exit()])
        assert "not saved" in capsys.readouterr().err
        with pytest.raises(OSError, match="not saved.*step 11"):
            fit(trainer, epochs=3)
    assert nt.Trainer.load(fit(trainer, epochs=3).checkpoint).epochs == 3


def test_a_slow_divergence_leaves_a_good_generation(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 64, 4))
    net = nt.Net([nt.Dense(4)], 4, nt.MeanSquaredError())
    trainer = nt.Trainer(
        net,
        SGD(0.05),
        schedule=lambda step: 1 + step / 4,
        checkpoint=tmp_path / "run.h5",
        checkpoint_every=10,
    )
    first = net.evaluate(x, x)["loss"]
    with pytest.raises(nt.NonFiniteError, match="previous"):
        fit(trainer, x, x + noise / 10, steps=500)
    losses = [nt.load(tmp_path / name).evaluate(x, x)["loss"] for name in ("run.h5.previous", "run.h5")]
    assert losses[0] < first / 3 and losses[1] > 1000 * first


@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_lock_survives_a_fork():
    trainer, inside, leave = nt.Trainer(net := dense_net(), SGD()), threading.Event(), threading.Event()
    net(X), trainer.step(X, Y)

    def hold():
        with trainer._run_state.operation(), net._model.changing():
            inside.set(), leave.wait()

    threading.Thread(target=hold).start()
    inside.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
        net(X), net.state_dict(), trainer.step(X, Y)
        os._exit(0)
    leave.set()
    assert os.waitpid(child, 0)[1] == 0
