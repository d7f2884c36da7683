"""Scripts that go on after a fit has ended early, or edit their run on the way, end the same when they are stopped."""

import numpy as np
import pytest
from support import snapshot
from support.runs import Crash, X, Y, crash_at, dense_net, fit

import nettk as nt

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:fit took no step",
    "ignore:the schedule is 0",
    "ignore:restore_best has undone",
)
TRAINING, HELD_OUT = (X[:60], Y[:60]), (X[60:], Y[60:])


def trainer_for(path):
    """Each epoch has 6 steps."""
    return nt.Trainer(dense_net(), batch_size=10, checkpoint=path, checkpoint_every=5)


def fit_until_no_better(trainer, stop, epochs=30, restore_best=True, patience=1, **options):
    callbacks = [nt.EarlyStopping(patience, restore_best=restore_best, **options), crash_at(stop)]
    fit(trainer, *TRAINING, epochs=epochs, validation=HELD_OUT, callbacks=callbacks)


def loop(trainer, stop):
    while trainer.steps < 90:
        trainer.step(*TRAINING)
        crash_at(stop)(trainer)


def best_then_loop(trainer, stop):
    fit_until_no_better(trainer, stop, epochs=3, patience=9)
    loop(trainer, stop)


def early_end_then_loop(trainer, stop):
    fit_until_no_better(trainer, stop, restore_best=False)
    loop(trainer, stop)


def early_ends_then_fit(trainer, stop):
    fit_until_no_better(trainer, stop)
    fit_until_no_better(trainer, stop, epochs=40, patience=3)
    fit(trainer, *TRAINING, epochs=15, callbacks=[crash_at(stop)])


def stop_then_fit(trainer, stop):
    fit(trainer, *TRAINING, epochs=30, callbacks=[lambda t: t.epochs == 3 and t.stop()])
    fit(trainer, *TRAINING, epochs=15, callbacks=[crash_at(stop)])


def steps_in_a_callback(trainer, stop):
    extra = nt.Callback(lambda t: t.step(X[:10], Y[:10]), every=3)
    fit(trainer, *TRAINING, epochs=10, callbacks=[extra, crash_at(stop)])


def frozen_for_a_while(trainer, stop):
    def freeze(trainer):
        (trainer.net.freeze if 11 <= trainer.epochs < 13 else trainer.net.unfreeze)("dense1")

    trainer.checkpoint_every = 1000
    fit(trainer, *TRAINING, epochs=15, callbacks=[freeze, crash_at(stop)])


def replaced_after_the_best_epoch(trainer, stop):
    def replace(trainer):
        if trainer.steps == 73:
            trainer.net.replace("dense2", nt.Dense(3))

    callbacks = [nt.EarlyStopping(99, restore_best=True), nt.Callback(replace, every=1), crash_at(stop)]
    fit(trainer, *TRAINING, epochs=13, validation=HELD_OUT, callbacks=callbacks)


@pytest.mark.parametrize(
    "script",
    [
        best_then_loop,
        early_end_then_loop,
        early_ends_then_fit,
        stop_then_fit,
        steps_in_a_callback,
        frozen_for_a_while,
        replaced_after_the_best_epoch,
    ],
)
def test_it_ends_as_if_unbroken_and_running_it_again_changes_nothing(script, tmp_path):
    def result(path, stop=None):
        script(trainer := trainer_for(path), stop)
        return snapshot(trainer), repr(trainer.history)

    expected = result(tmp_path / "whole.h5")
    with pytest.raises(Crash):
        result(tmp_path / "run.h5", 73)
    assert result(tmp_path / "run.h5") == expected
    assert result(tmp_path / "run.h5") == expected


def test_two_fits_with_one_target_cannot_be_told_apart(tmp_path):
    fit_until_no_better(trainer := trainer_for(tmp_path / "run.h5"), None)
    with pytest.raises(Crash):
        fit(trainer, *TRAINING, epochs=30, callbacks=[crash_at(73)])
    with pytest.warns(UserWarning, match="two fits with this target"):
        fit_until_no_better(trainer_for(tmp_path / "run.h5"), None)


def test_an_edit_before_a_loop_that_undoes_a_later_one_is_told(tmp_path):
    def script(stop):
        (trainer := trainer_for(tmp_path / "run.h5")).lr_scale = 0.5
        while trainer.steps < 20:
            trainer.step(*TRAINING)
            trainer.lr_scale = 0.5 if trainer.steps < 8 else 0.1
            crash_at(stop)(trainer)

    for stop in 6, 12:  # until the later edit, making the first one again does no harm
        with pytest.raises(Crash):
            script(stop)
    with pytest.warns(UserWarning, match="that is now done twice"):
        script(None)


def test_a_loop_that_sets_its_rate_at_each_step_resumes_in_silence(tmp_path):
    def script(path, stop=None):
        trainer = trainer_for(path)
        while trainer.steps < 20:
            trainer.lr_scale = np.exp(-1 - trainer.steps / 10)
            trainer.step(*TRAINING)
            crash_at(stop)(trainer)
        return snapshot(trainer)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", 12)
    assert script(tmp_path / "run.h5") == script(tmp_path / "whole.h5")


def test_a_finished_loop_keeps_its_files_when_the_edit_before_it_is_made_again(tmp_path):
    def script():
        fit(trainer := trainer_for(tmp_path / "run.h5"), epochs=1).net.replace("dense2", nt.Dense(3))
        loop(trainer, None)
        trainer.net.save(tmp_path / "final.h5")
        trainer.save(tmp_path / "run.h5")
        return [(tmp_path / name).read_bytes() for name in ("final.h5", "run.h5")]

    files = script()
    with pytest.warns(UserWarning, match="done twice|is left as it is"):
        assert script() == files


def test_a_target_may_be_raised_to_that_of_a_fit_that_ended_early(tmp_path):
    for epochs in 12, 30:
        fit_until_no_better(trainer := trainer_for(tmp_path / "run.h5"), None)
        assert fit(trainer, *TRAINING, epochs=epochs).epochs == epochs


def test_a_loop_whose_stage_was_saved_before_its_edits_makes_them_in_silence(tmp_path):
    def script(path, stop=None):
        if (trainer := trainer_for(path)).stage("loop"):
            trainer.net.replace("dense2", nt.Dense(3))
            loop(trainer, stop)
        return snapshot(trainer)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", 2)
    assert script(tmp_path / "run.h5") == script(tmp_path / "whole.h5")
