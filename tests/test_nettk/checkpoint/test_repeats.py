"""A script that changes its run between fits can be stopped anywhere, and simply run again."""

from contextlib import nullcontext

import numpy as np
import pytest
from support import snapshot
from support.runs import Crash, X, Y, crash_at, dropout_run, fit

import nettk as nt
from solvers import SGD, Adam

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:fit took no step")


def script(path, stop=None, head_lr=0.02, stages=3):
    """Each epoch of the first stage has 11 steps."""
    trainer = dropout_run(checkpoint=path, schedule=None)
    trainer.net.freeze("conv1")
    trainer.set_solver("batchnorm1", SGD(0.1, momentum=0.5))
    fit(trainer, epochs=2, callbacks=[crash_at(stop)])
    if stages == 1:
        return trainer

    trainer.net.unfreeze("conv1")
    trainer.net.replace("head", nt.Dense(2))
    trainer.set_solver("head", Adam(head_lr))
    trainer.schedule = nt.schedules.Cosine()
    trainer.save(path)
    head = trainer.solvers["head"]
    slow_down = nt.Callback(lambda _: setattr(head, "lr", head.lr * 0.9), every=3)
    fit(trainer, X[:50], Y[:50] % 2, epochs=4, callbacks=[slow_down, crash_at(stop)])
    if stages == 2:
        return trainer

    trainer.net.params["conv1.weight"].value *= 0.5
    trainer.schedule, trainer.lr_scale = None, 0.3
    return fit(trainer, X, Y % 2, steps=40, callbacks=[crash_at(stop)])


@pytest.mark.parametrize(
    "stops", [[5], [11], [22], [23], [27], [32], [33], [40], [3, 22, 25, 26, 35], [None]]
)
def test_it_ends_as_an_unbroken_run_does(stops, tmp_path):
    for stop in stops:
        if stop is None:
            script(tmp_path / "run.h5")
        else:
            with pytest.raises(Crash):
                script(tmp_path / "run.h5", stop)
    resumed, whole = script(tmp_path / "run.h5"), script(tmp_path / "whole.h5")
    assert snapshot(resumed) == snapshot(whole) and resumed.history == whole.history


BETWEEN = {
    "nothing": lambda trainer: None,
    "solver state": lambda trainer: setattr(trainer.solvers["conv1"], "state", {}),
    "a buffer": lambda trainer: trainer.solvers["conv1"].state["weight"]["m"].fill(0),
    "the epoch": lambda trainer: trainer.end_epoch(),
    "the same value": lambda trainer: setattr(trainer, "lr_scale", 1),
    "a function": lambda trainer: setattr(trainer, "schedule", lambda step: 1 / step),
}


@pytest.mark.parametrize("change", BETWEEN)
def test_each_kind_of_change_is_made_once(change, tmp_path):
    def run(path, stop=None):
        trainer = fit(dropout_run(checkpoint=path), steps=15 if change == "the epoch" else 11)
        BETWEEN[change](trainer)
        slow_down = nt.Callback(lambda _: setattr(trainer, "lr_scale", trainer.lr_scale * 0.9), every=2)
        return fit(trainer, X[:80], Y[:80], steps=30, callbacks=[slow_down, crash_at(stop)])

    with pytest.raises(Crash):
        run(tmp_path / "run.h5", 21)
    resumed, whole = run(tmp_path / "run.h5"), run(None)
    assert snapshot(resumed) == snapshot(whole) and resumed.history == whole.history


def test_a_later_stages_function_is_asked_for_by_name(tmp_path):
    trainer = fit(dropout_run(checkpoint=tmp_path / "run.h5"), steps=2)
    trainer.schedule = abs
    fit(trainer, steps=4)
    with pytest.raises(ValueError, match="the function 'abs'.*set trainer.schedule"):
        fit(dropout_run(checkpoint=tmp_path / "run.h5"), steps=6)


@pytest.mark.parametrize("epochs", [2, 3])
def test_a_change_that_the_run_has_not_seen_stands(epochs, tmp_path):
    (first := dropout_run(checkpoint=tmp_path / "run.h5")).clip_norm = 5
    with pytest.raises(Crash):
        fit(first, epochs=2, callbacks=[crash_at(5)])
    trainer = dropout_run(checkpoint=tmp_path / "run.h5")
    trainer.lr_scale, trainer.net.params["head.bias"].value = 0, 7
    assert (fit(trainer, epochs=epochs).net.params["head.bias"].value == 7).all()


def test_a_stage_may_be_added_to_a_finished_run(tmp_path):
    for stages in (1, 2, 3):
        grown = script(tmp_path / "run.h5", stages=stages)
    assert snapshot(grown) == snapshot(script(tmp_path / "whole.h5"))


def test_an_edit_to_a_stage_is_refused_and_changes_nothing(tmp_path):
    with pytest.raises(Crash):
        script(path := tmp_path / "run.h5", 27)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="(?s)'head': lr was 0.02 and is now 0.05.*Trainer.load"):
        script(path, head_lr=0.05)
    assert path.read_bytes() == before


def test_a_relative_change_is_never_made_twice(tmp_path):
    def decaying(stop=None):
        trainer = dropout_run(checkpoint=tmp_path / "run.h5")
        for epochs in (1, 2, 3):
            fit(trainer, epochs=epochs, callbacks=[crash_at(stop)])
            trainer.lr_scale *= 0.5

    with pytest.raises(Crash):
        decaying(25)
    with pytest.raises(ValueError, match="(?s)lr_scale was 0.25 and is now 0.0625.*outright"):
        decaying()


@pytest.mark.parametrize("change", ["solver at the start", "rate for each epoch"])
def test_raising_the_target_trains_further(change, tmp_path):
    def run(path, epochs):
        trainer = dropout_run(checkpoint=path)
        if change == "solver at the start":
            trainer.set_solver("head", Adam())
            return fit(trainer, epochs=epochs)
        for epoch in range(trainer.epochs, epochs):
            trainer.lr_scale = 0.5 ** (epoch + 1)
            fit(trainer, epochs=epoch + 1)
        return trainer

    for epochs in (1, 2, 3):
        resumed = run(tmp_path / "run.h5", epochs)
    assert snapshot(resumed) == snapshot(run(None, 3))


def test_a_new_change_after_a_fit_that_was_too_short_is_kept(tmp_path):
    fit(dropout_run(checkpoint=tmp_path / "run.h5"), epochs=2)
    trainer = fit(dropout_run(checkpoint=tmp_path / "run.h5"), epochs=1)
    trainer.lr_scale = 0.5
    assert fit(trainer, epochs=3).lr_scale == 0.5


@pytest.mark.parametrize("first", ["a fixed total", "early stopping"])
@pytest.mark.parametrize("opening", ["checkpoint=", "Trainer.load"])
@pytest.mark.parametrize("stop", [70, None])
def test_a_trained_head_is_never_replaced_again(first, opening, stop, tmp_path):
    def run(path, stop=None):
        is_loaded = opening == "Trainer.load" and path.exists()
        trainer = nt.Trainer.load(path) if is_loaded else dropout_run(checkpoint=path, schedule=None)
        if first == "early stopping":
            fit(trainer, epochs=50, validation=(X, (Y + 1) % 3), callbacks=[nt.EarlyStopping(1)])
        else:
            fit(trainer, epochs=2)
        trainer.net.replace("head", nt.Dense(2))
        return fit(trainer, X, Y % 2, epochs=8, callbacks=[crash_at(stop)])

    with pytest.raises(Crash) if stop else nullcontext():
        run(tmp_path / "run.h5", stop)
    assert snapshot(run(tmp_path / "run.h5")) == snapshot(run(tmp_path / "whole.h5"))


def test_fits_that_cannot_be_told_apart_are_refused(tmp_path):
    def run():
        trainer = dropout_run(checkpoint=tmp_path / "run.h5")
        fit(trainer, epochs=trainer.epochs + 1)
        trainer.net.replace("head", nt.Dense(3))
        fit(trainer, X[:50], Y[:50], epochs=trainer.epochs + 1)

    run()
    before = (tmp_path / "run.h5").read_bytes()
    with pytest.raises(ValueError, match=r"trainer\.stage"):
        run()
    assert (tmp_path / "run.h5").read_bytes() == before


@pytest.mark.parametrize("name", ["first.h5", "first.npz", "trainer.h5"])
def test_a_save_between_fits_is_not_repeated_with_a_later_net(name, tmp_path):
    def run():
        trainer = fit(dropout_run(checkpoint=tmp_path / "run.h5"), epochs=1)
        saves = {
            "first.h5": trainer.net.save,
            "first.npz": trainer.net.save_weights,
            "trainer.h5": trainer.save,
        }
        saves[name](tmp_path / name)
        fit(trainer, epochs=2).net.save(tmp_path / "last.h5")

    run()
    before = (tmp_path / name).read_bytes()
    (tmp_path / "last.h5").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"left as it is.*trainer\.stage"):
        run()
    assert (tmp_path / name).read_bytes() == before and nt.load(tmp_path / "last.h5")


class Shuffling:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return ((X[rows], Y[rows]) for rows in self.rng.permutation(100).reshape(5, 20))


@pytest.mark.parametrize("stop", [3, 5, 10])
def test_only_a_loader_that_shuffles_gets_a_warning_on_resuming(stop, tmp_path):
    for batches in (Shuffling(), list(Shuffling())):
        path = tmp_path / type(batches).__name__
        dropout_run(checkpoint=path).fit(batches, steps=stop, progress=False)
        with pytest.warns(UserWarning, match="order") if isinstance(batches, Shuffling) else nullcontext():
            dropout_run(checkpoint=path).fit(batches, steps=20, progress=False)


TRIALS = {
    "the tuner": lambda trainer: trainer.tune_multipliers(X, Y, steps=30, apply=True, progress=False),
    "a range test": lambda trainer: setattr(trainer, "lr_scale", trainer.find_lr(X, Y).losses[:9].mean()),
}


@pytest.mark.parametrize("epochs_before", [0, 1])
@pytest.mark.parametrize("trials", TRIALS)
def test_rates_that_trials_found_are_not_found_again_from_later_weights(trials, epochs_before, tmp_path):
    def run(path, stop=None):
        trainer = dropout_run(lr=1e-5, checkpoint=path, schedule=None)
        if epochs_before:
            fit(trainer, epochs=epochs_before)
        TRIALS[trials](trainer)
        return fit(trainer, epochs=4, callbacks=[crash_at(stop)])

    with pytest.raises(Crash):
        run(tmp_path / "run.h5", 30)
    assert snapshot(run(tmp_path / "run.h5")) == snapshot(run(None))


def test_a_rate_that_is_passed_over_after_trials_is_named(tmp_path, capsys):
    def run(lr_scale, stop=None):
        (trainer := dropout_run(checkpoint=tmp_path / "run.h5", schedule=None)).find_lr(X, Y, steps=30)
        trainer.lr_scale = lr_scale
        return fit(trainer, epochs=4, callbacks=[crash_at(stop)])

    with pytest.raises(Crash):
        run(2, 30)
    assert run(0.1).lr_scale == 2
    assert "lr_scale was 2.0 and is now 0.1" in capsys.readouterr().err


def test_a_save_of_the_average_between_fits_is_not_repeated(tmp_path):
    def run():
        trainer = fit(dropout_run(checkpoint=tmp_path / "run.h5", average=0.5), epochs=1)
        trainer.averaged.save(tmp_path / "early.h5")
        return fit(trainer, epochs=3)

    run()
    early = (tmp_path / "early.h5").read_bytes()
    with pytest.warns(UserWarning, match="is left as it is"):
        trainer = run()
    assert (tmp_path / "early.h5").read_bytes() == early
    with pytest.raises(ValueError, match="is the checkpoint"):
        trainer.averaged.save(tmp_path / "run.h5")


def test_a_period_with_no_file_to_save_to_is_pointed_out(tmp_path):
    dropout_run().save(tmp_path / "run.h5")
    with pytest.warns(UserWarning, match="checkpoint_every does nothing"):
        nt.Trainer.load(tmp_path / "run.h5", checkpoint_every=5)


def test_weights_that_a_script_now_loads_over_its_resumed_run_are_warned_of(tmp_path):
    fit(dropout_run(checkpoint=tmp_path / "run.h5"), epochs=1)
    trainer = dropout_run(checkpoint=tmp_path / "run.h5")
    trainer.net.load_state_dict(dropout_run().net.state_dict())
    with pytest.warns(UserWarning, match="trained for 11 steps when other weights were put") as warned:
        fit(trainer, epochs=1)
    assert len(warned) == 2  # and that the fit took no step


def test_a_step_that_comes_before_the_resumed_fit_is_warned_of(tmp_path):
    def run():
        (trainer := dropout_run(checkpoint=tmp_path / "run.h5")).step(X[:8], Y[:8])
        fit(trainer, epochs=1)

    run()
    with pytest.warns(UserWarning, match="it is now taken twice|fit took no step") as warned:
        run()
    assert "taken twice" in str(warned[0].message)


def test_steps_that_follow_a_guarded_fit_are_not(tmp_path):
    for steps in 13, 15:
        if not (trainer := dropout_run(checkpoint=tmp_path / "run.h5")).steps:
            fit(trainer, epochs=1)
        while trainer.steps < steps:
            trainer.step(X[:8], Y[:8])
        trainer.save(tmp_path / "run.h5")
        del trainer
    assert nt.Trainer.load(tmp_path / "run.h5").steps == 15


@pytest.mark.parametrize("place", ["no stages", "before a stage", "in a stage"])
def test_starting_weights_that_are_loaded_after_the_trainer_is_made_must_stay_the_same(place, tmp_path):
    def run(scale, path="run.h5", stop=None):
        trainer = dropout_run(checkpoint=tmp_path / path)
        if place == "in a stage":
            trainer.stage("only")
        trainer.net.load_state_dict({"conv1.weight": scale * X[:3, :, :3]}, strict=False)
        if place == "before a stage":
            trainer.stage("only")
        return fit(trainer, epochs=2, callbacks=[crash_at(stop)]).net.evaluate(X, Y)

    with pytest.raises(Crash):
        run(1, stop=5)
    with pytest.raises(Crash):
        run(1, stop=8)
    with pytest.warns(UserWarning, match="began with other weights than this script loads"):
        resumed = run(2)
    assert resumed == run(1, "whole.h5")


def test_a_script_may_edit_the_layers_that_it_does_not_load(tmp_path):
    def run(path, stop=None):
        trainer = dropout_run(checkpoint=tmp_path / path)
        trainer.net.load_state_dict({"conv1.weight": X[:3, :, :3]}, strict=False)
        trainer.net.params["head.weight"].value[...] *= 0.1
        trainer.net.params["head.bias"].value[...] = -1
        return fit(trainer, epochs=2, callbacks=[crash_at(stop)]).net.evaluate(X, Y)

    with pytest.raises(Crash):
        run("run.h5", stop=5)
    assert run("run.h5") == run("whole.h5")
