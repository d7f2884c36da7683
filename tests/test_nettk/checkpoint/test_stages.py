"""A script that changes its run between fits can be stopped anywhere, and simply run again."""

import pytest
from support import snapshot
from support.runs import X, Y, dropout_run, fit

import nettk as nt
from solvers import SGD, Adam

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:fit took no step")


class Crash(Exception):
    pass


def crash_at(step):
    def crash(trainer):
        if trainer.steps == step:
            raise Crash

    return nt.Callback(crash, every=1)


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
