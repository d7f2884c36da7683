"""A script that names its stages ends the same, however often and wherever it is stopped."""

import numpy as np
import pytest
from support import snapshot
from support.runs import Crash, X, Y, crash_at, dropout_run, fit

import nettk as nt
from solvers import SGD

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:fit took no step")
HELD_OUT = X[60:], Y[60:]


def script(folder, stop=None, trainer=None):
    """Each epoch has 6 steps."""
    trainer = trainer or dropout_run(checkpoint=folder / "run.h5", schedule=nt.schedules.Cosine())
    net = trainer.net

    def train(y, held_out):
        stopping = nt.EarlyStopping(2, restore_best=True)
        fit(trainer, X[:60], y, epochs=30, validation=held_out, callbacks=[stopping, crash_at(stop)])

    if trainer.stage("pretrain"):
        train(Y[:60], HELD_OUT)
        net.save(folder / "pretrained.h5")
    if trainer.stage("fine-tune"):
        net.replace("head", nt.Dense(2))
        trainer.lr_scale *= 0.5
        train(Y[:60] % 2, (X[60:], Y[60:] % 2))
    return trainer


def result(trainer, folder):
    return snapshot(trainer), trainer.history, trainer.lr_scale, (folder / "pretrained.h5").read_bytes()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    trainer = script(folder := tmp_path_factory.mktemp("whole"))
    return trainer.steps, result(trainer, folder)


@pytest.mark.parametrize("point", range(20))
def test_it_ends_the_same_wherever_it_is_stopped(point, whole, tmp_path):
    steps, expected = whole
    with pytest.raises(Crash):
        script(tmp_path, round(1 + point * (steps - 1) / 19))
    assert result(script(tmp_path), tmp_path) == expected


def test_it_ends_the_same_when_stopped_at_every_epochs_end_and_run_again_afterwards(whole, tmp_path):
    steps, expected = whole
    for stop in range(6, steps + 1, 6):
        with pytest.raises(Crash):
            script(tmp_path, stop)
    assert result(script(tmp_path), tmp_path) == expected
    assert result(script(tmp_path), tmp_path) == expected
    assert result(script(tmp_path, trainer=nt.Trainer.load(tmp_path / "run.h5")), tmp_path) == expected


def test_a_notebooks_cell_may_be_run_again_without_a_checkpoint(whole, tmp_path):
    trainer = script(tmp_path, trainer=dropout_run(schedule=nt.schedules.Cosine()))
    assert result(script(tmp_path, trainer=trainer), tmp_path) == whole[1]


def named_late(path, targets, stop=None):
    """Only what follows the first fits is in stages."""
    trainer = dropout_run(checkpoint=path)
    for epochs in targets:
        trainer.lr_scale = 1 / epochs
        fit(trainer, epochs=epochs, callbacks=[crash_at(stop)])
    for name in "ab":
        if trainer.stage(name):
            trainer.net.replace("head", nt.Dense(3))
            fit(trainer, epochs=2, callbacks=[crash_at(stop)])
    return trainer


@pytest.mark.parametrize("targets", [[1], [2], [3], [1, 3]], ids=str)
def test_fits_from_before_the_first_stage_are_not_done_again_in_a_later_one(targets, tmp_path):
    whole = named_late(tmp_path / "whole.h5", targets)
    for stop in range(4, whole.steps + 1, 5):
        with pytest.raises(Crash):
            named_late(tmp_path / "run.h5", targets, stop)
    resumed = named_late(tmp_path / "run.h5", targets)
    assert (snapshot(resumed), resumed.history) == (snapshot(whole), whole.history)


def test_fits_of_a_finished_stage_that_stand_outside_its_if_do_not_train_a_later_one(tmp_path):
    def unguarded(path, stop=None):
        trainer = dropout_run(checkpoint=path)
        for name, epochs in (("a", 3), ("b", 1)):
            trainer.stage(name)
            fit(trainer, epochs=epochs, callbacks=[crash_at(stop)])
        return trainer

    whole = unguarded(tmp_path / "whole.h5")
    with pytest.raises(Crash):
        unguarded(tmp_path / "run.h5", whole.steps - 2)
    with pytest.warns(UserWarning, match="the run is in the stage 'b'"):
        assert snapshot(unguarded(tmp_path / "run.h5")) == snapshot(whole)


def test_a_fit_with_another_target_carries_the_latest_stage_on_without_naming_it(tmp_path):
    named_late(tmp_path / "run.h5", [1])
    trainer = dropout_run(checkpoint=tmp_path / "run.h5")
    assert fit(trainer, epochs=3).epochs == 1 + 2 + 3


def test_targets_and_schedules_count_from_the_stages_start():
    trainer, factors = dropout_run(schedule=nt.schedules.Linear()), []
    note = nt.Callback(lambda trainer: factors.append(trainer.lr_factor), every=1)
    for name, steps in (("a", 4), ("b", 2)):
        assert trainer.stage(name) and not trainer.finished and trainer.lr_factor == 1
        fit(trainer, steps=steps, callbacks=[note])
        assert trainer.finished
    assert factors == [0.75, 0.5, 0.25, 0, 0.5, 0] and trainer.steps == 6
    assert trainer.stage("c") and fit(trainer, X[:20], Y[:20], epochs=2).steps == 10


def test_each_stage_has_its_own_best_score(tmp_path):
    trainer, scores = dropout_run(), iter([1, 2, 9, 8, 10])
    options = {"metrics": {"m": lambda y, predicted: next(scores)}}
    for name, epochs in (("a", 2), ("b", 3)):
        trainer.stage(name)
        fit(trainer, epochs=epochs, callbacks=[nt.KeepBest(tmp_path / name, "m", mode="min")], **options)
    assert [nt.load(tmp_path / name)["batchnorm1"].buffers["num_batches_tracked"] for name in "ab"] == [
        11,
        44,
    ]


@pytest.mark.parametrize("stop", [3, 8, 13, None])
def test_a_loop_of_steps_is_a_stage_too(stop, tmp_path):
    def run(path, stop=None):
        trainer = dropout_run(checkpoint=path, checkpoint_every=3, schedule=nt.schedules.Cosine(8))
        trainer.net.freeze("conv1")  # outside any stage
        for name in "ab":
            if trainer.stage(name):
                trainer.net.replace("head", nt.Dense(3))
                trainer.set_solver("head", SGD(0.1, momentum=0.5))
                while not trainer.finished:
                    trainer.step(X, Y)
                    crash_at(stop)(trainer)
                trainer.net.unfreeze("conv1")
        return trainer

    if stop:
        with pytest.raises(Crash):
            run(tmp_path / "run.h5", stop)
    else:
        run(tmp_path / "run.h5")
    assert snapshot(run(tmp_path / "run.h5")) == snapshot(run(tmp_path / "whole.h5"))


@pytest.mark.parametrize("stop", [5, 12, 25, 30])
def test_a_stage_may_have_several_fits(stop, tmp_path):
    def run(path, stop=None):
        trainer = dropout_run(checkpoint=path)
        if trainer.stage("a"):
            fit(trainer, epochs=1, callbacks=[crash_at(stop)])
        if trainer.stage("b"):
            trainer.net.replace("head", nt.Dense(3))
            fit(trainer, epochs=1, callbacks=[crash_at(stop)])
            trainer.set_solver("conv1", SGD(0.1, momentum=0.5))
            fit(trainer, epochs=2, callbacks=[crash_at(stop)])
        return trainer

    with pytest.raises(Crash):
        run(tmp_path / "run.h5", stop)
    assert snapshot(run(tmp_path / "run.h5")) == snapshot(run(tmp_path / "whole.h5"))


def test_edits_that_never_trained_may_be_mended(tmp_path):
    def run(size):
        trainer = dropout_run(checkpoint=tmp_path / "run.h5")
        trainer.stage("a")
        trainer.net.replace("head", nt.Dense(size))
        return fit(trainer, np.where(size == 4, np.nan, X), Y, epochs=1)

    for size, error in ((2, ValueError), (4, nt.NonFiniteError)):
        with pytest.raises(error):
            run(size)
    assert run(5).net.output_shape == (5,)


def test_an_edit_that_comes_too_late_is_named(tmp_path, capsys):
    for scale in (0.5, 0.25):
        (trainer := dropout_run(checkpoint=tmp_path / "run.h5")).stage("a")
        trainer.lr_scale = scale
        fit(trainer, epochs=1)
    assert trainer.lr_scale == 0.5 and "not used: lr_scale: 0.25" in capsys.readouterr().err


def test_a_stage_that_comes_before_the_runs_own_is_refused(tmp_path):
    script(tmp_path)
    before, trainer = (
        (tmp_path / "run.h5").read_bytes(),
        dropout_run(checkpoint=tmp_path / "run.h5", schedule=nt.schedules.Cosine()),
    )
    assert not trainer.stage("pretrain")
    with pytest.raises(ValueError, match="in the stage 'fine-tune'.*'prune' cannot begin"):
        trainer.stage("prune")
    assert (tmp_path / "run.h5").read_bytes() == before
    assert trainer.stage("fine-tune") and trainer.stage("prune")


@pytest.mark.parametrize(
    "schedule", [lambda step: 1 / (1 + step), {"head": lambda step: 0.5}], ids=["all", "head"]
)
def test_a_function_that_each_stage_assigns_resumes(tmp_path, schedule):
    def run(name, stop=None, assigning=("first", "second")):
        trainer = dropout_run(checkpoint=tmp_path / name)
        for stage in filter(trainer.stage, ("first", "second")):
            if stage in assigning:
                trainer.schedule = schedule
            fit(trainer, steps=10, callbacks=[crash_at(stop)])
        return trainer.net.state_dict()

    with pytest.raises(Crash):
        run("cut.h5", 15, ["first"])
    with pytest.raises(ValueError, match="set trainer.schedule to it again, in the stage"):
        run("cut.h5", None, ["first"])
    np.testing.assert_equal(run("cut.h5"), run("whole.h5"))


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_notebook_saves_what_it_trains_after_running_an_old_stages_cell(has_checkpoint, tmp_path):
    trainer = dropout_run(checkpoint=tmp_path / "run.h5" if has_checkpoint else None)
    for name in "ab":
        trainer.stage(name)
        fit(trainer, epochs=1).net.save(tmp_path / "net.h5")
    assert not trainer.stage("a")
    fit(trainer, epochs=2).net.save(tmp_path / "net.h5")
    np.testing.assert_array_equal(nt.load(tmp_path / "net.h5", "cpu")(X), trainer.net(X))
