"""A run that is stopped and carried on ends with the same bits as one that never was."""

import copy
import os
import signal

import numpy as np
import pytest
from support import run_python, snapshot
from support.runs import CLASSES, X, Y, conv_net, dense_net, dropout_run, fit

import nettk as nt
import solvers
from nettk.data import feed
from solvers import SGD, Adam

IMPORTS = "import os, signal; from support.runs import *"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


@pytest.mark.parametrize(
    "solver", [cls() for cls in CLASSES] + [Adam(state_dtype="bfloat16", amsgrad=True)], ids=repr
)
def test_four_steps_and_four_more_are_eight(device, solver, path):
    solver = solver.clone(max_iter=2) if isinstance(solver, solvers.LBFGS) else solver
    whole = fit(nt.Trainer(dense_net(device), solver), steps=4)
    whole.save(path)
    assert snapshot(fit(nt.Trainer.load(path, device), steps=8)) == snapshot(fit(whole, steps=8))


def test_a_run_stopped_inside_an_epoch_carries_on_in_a_new_process(path):
    fit(dropout_run(checkpoint=path), steps=15)
    run_python(
        "-c",
        f"{IMPORTS}; fit(dropout_run(checkpoint={str(path)!r}), epochs=3)",
    )
    resumed, whole = nt.Trainer.load(path, "cpu"), fit(dropout_run(), epochs=3)
    assert snapshot(resumed) == snapshot(whole) and resumed.history == whole.history


def test_a_run_moves_between_devices(device, path):
    trainer = fit(nt.Trainer(dense_net(device), Adam(0.01)), steps=3)
    trainer.save(path)
    there = fit(nt.Trainer.load(path, "numpy"), steps=5).net.state_dict()
    for name, array in fit(trainer, steps=5).net.state_dict().items():
        np.testing.assert_allclose(array, there[name], atol=1e-6)


@pytest.mark.parametrize(
    "edit, words",
    [
        ({"lr": 0.02}, "'conv1': lr was 0.01 and is now 0.02"),
        ({"batch_size": 20}, "batch_size was 10 and is now 20"),
        ({"schedule": None}, "schedule was Cosine and is now None"),
    ],
)
def test_an_edit_to_the_script_is_never_ignored(edit, words, path):
    fit(dropout_run(checkpoint=path), steps=2)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"(?s){words}.*delete the file.*Trainer.load"):
        dropout_run(checkpoint=path, **edit)
    with pytest.raises(ValueError, match="layer 'dropout1' was Dropout and is now absent"):
        nt.Trainer(conv_net(), Adam(), checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("new_head", [False, True])
def test_changes_made_in_mid_run_carry_on(new_head, path, capsys):
    first = fit(dropout_run(checkpoint=path), steps=3)
    first.net.freeze("conv1")
    first.net["dropout1"].rate, first.lr_scale, first.solvers["batchnorm1"].lr = 0.1, 0.5, 0.3
    if new_head:
        first.net.replace("head", nt.Dense(4))
    first.net.configure("head", lr_mult=2, regularizers=[solvers.L1(np.full(12, 1e-3))])
    first.set_solver("head", solvers.RMSprop())
    twin = copy.copy(fit(first, steps=5))
    second = dropout_run(checkpoint=path)
    assert "carrying on" in capsys.readouterr().err
    assert snapshot(fit(second, steps=9)) == snapshot(fit(twin, steps=9))


def test_no_epoch_repeats_and_a_finished_run_takes_no_step(path):
    fit(dropout_run(checkpoint=path), steps=11)
    assert fit(dropout_run(checkpoint=path), epochs=2).history["steps"] == [11, 22]
    with pytest.warns(UserWarning, match="no step"):
        assert fit(dropout_run(checkpoint=path), epochs=2).steps == 22


def jitter(x, y, rng):
    return x + rng.normal(0, 0.1, x.shape), y


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("augment", [None, jitter])
def test_resume_is_exact_with_every_option_on(augment, path):
    x = X.copy()
    x[5] = np.inf
    options = {
        "accumulate": 2,
        "clip_norm": {"head": 0.5, nt.Conv: 1},
        "loss_scale": 64,
        "on_nonfinite": "rollback",
    }
    options |= {"schedule": nt.schedules.Plateau(20, 0.7), "seed": 5}
    how = {
        "validation": (X, Y),
        "sample_weight": 1 + Y,
        "augment": augment,
        "callbacks": [nt.EarlyStopping(99)],
    }
    whole = fit(dropout_run(**options), x, steps=230, **how)
    for steps in (7, 101, 150, 230):
        resumed = fit(dropout_run(checkpoint=path, **options), x, steps=steps, **how)
    assert snapshot(resumed) == snapshot(whole) and resumed.history == whole.history
    np.testing.assert_equal(
        (resumed._run_state.log.series, resumed._run_state.log.points),
        (whole._run_state.log.series, whole._run_state.log.points),
    )
    assert whole.skipped > 30 and whole.history["lr_factor"][-1] < 1
    assert all(
        np.array_equal(x, resumed._run_state.snapshots.good[name])
        for name, x in whole._run_state.snapshots.good.items()
    )


def test_a_half_accumulated_update_is_saved(path):
    trainer = dropout_run(accumulate=3)
    trainer.step(X[:5], Y[:5])
    trainer.save(path)
    both = [trainer, nt.Trainer.load(path, "cpu")]
    for each in both:
        each.step(X[5:9], Y[5:9])
        each.step(X[9:20], Y[9:20])
    assert snapshot(both[0]) == snapshot(both[1]) and trainer.steps == 1


def test_a_function_is_asked_for_by_name(path):
    def halving(step):
        return 0.5**step

    fit(dropout_run(schedule=halving, checkpoint=path), steps=3, augment=jitter)
    with pytest.raises(ValueError, match="'halving'.*schedule="):
        nt.Trainer.load(path)
    trainer = nt.Trainer.load(path, "cpu", schedule=halving)
    with pytest.raises(ValueError, match="augment="):
        fit(trainer, steps=5)
    fit(trainer, steps=5, augment=jitter)
    resumed = fit(dropout_run(schedule=halving, checkpoint=path), steps=6, augment=jitter)
    assert snapshot(resumed) == snapshot(fit(dropout_run(schedule=halving), steps=6, augment=jitter))


def test_the_best_model_and_early_stopping_survive_a_resume(path, tmp_path):
    models = {}

    def run(epochs):
        trainer = dropout_run(checkpoint=path, schedule=None)
        score = {"score": lambda y, predicted: abs(trainer.epochs + 1 - 7)}
        keep = nt.KeepBest(tmp_path / "best.h5", "score", mode="min")
        callbacks = [
            keep,
            nt.EarlyStopping(3, "score", mode="min"),
            lambda t: models.update({t.epochs: t.net.state_dict()}),
        ]
        return fit(trainer, epochs=epochs, metrics=score, callbacks=callbacks)

    run(8)
    assert run(50).epochs == 10
    with pytest.warns(UserWarning, match="stopped early"):
        run(50)
    assert all(
        np.array_equal(x, models[7][name]) for name, x in nt.load(tmp_path / "best.h5").state_dict().items()
    )


def test_ctrl_c_ends_the_step_saves_and_is_raised_again(path):
    press = nt.Callback(lambda trainer: os.kill(os.getpid(), signal.SIGINT), every=14)
    with pytest.raises(KeyboardInterrupt):
        fit(dropout_run(checkpoint=path), epochs=3, callbacks=[press])
    resumed = dropout_run(checkpoint=path)
    assert resumed.steps == 14 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert snapshot(fit(resumed, epochs=3)) == snapshot(fit(dropout_run(), epochs=3))


def test_sigterm_saves_the_run_and_then_kills(path):
    notice = "nt.Callback(lambda _: os.kill(os.getpid(), signal.SIGTERM), every=14)"
    script = f"{IMPORTS}; fit(dropout_run(checkpoint={str(path)!r}), epochs=3, callbacks=[{notice}])"
    run_python("-c", script, returncode=-signal.SIGTERM)
    assert (resumed := dropout_run(checkpoint=path)).steps == 14
    assert snapshot(fit(resumed, epochs=3)) == snapshot(fit(dropout_run(), epochs=3))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_worker_forked_during_a_fit_still_dies_of_sigterm(path):
    script = f"""{IMPORTS}
def fork(trainer):
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
fit(dropout_run(checkpoint={str(path)!r}), epochs=1, callbacks=[fork])"""
    assert int(run_python("-c", script)) == -signal.SIGTERM


@pytest.mark.filterwarnings("error::UserWarning")
def test_other_data_under_the_same_checkpoint_is_pointed_out(path):
    fit(dropout_run(checkpoint=path), X[:50], Y[:50], epochs=1)
    fit(dropout_run(checkpoint=path), X[:50].astype(float).tolist(), Y[:50].astype("u1"), epochs=2)
    with pytest.warns(UserWarning, match="trained on other data"):
        trainer = fit(dropout_run(checkpoint=path), X[50:100], Y[50:100], epochs=3)
    fit(trainer, epochs=4, steps=40)


def test_a_model_file_never_replaces_its_own_trainers_checkpoint(path):
    trainer = fit(dropout_run(checkpoint=path), steps=2)
    for net in (trainer.net, nt.Trainer.load(path).net):
        with pytest.raises(ValueError, match="is the checkpoint"):
            net.save(path)
    assert nt.Trainer.load(path).steps == 2


@pytest.mark.parametrize("rate", [50, 1e38])
def test_a_diverging_run_leaves_a_finite_file(rate, path):
    net = nt.Net([nt.Flatten(), nt.Dense(1)], (1, 6), nt.MeanSquaredError())
    trainer = fit(nt.Trainer(net, SGD(0.1), checkpoint=path, checkpoint_every=1), X, 100 * Y, steps=2)
    trainer.solvers["dense1"].lr = rate
    with pytest.raises(nt.NonFiniteError, match="(?i)lower the rate"):
        fit(trainer, X, 100 * Y, steps=999)
    assert all(np.isfinite(array).all() for array in nt.load(path).state_dict().values())


def test_a_stale_trainer_cannot_overwrite_a_later_run(path):
    stale = dropout_run(checkpoint=path)
    fit(dropout_run(checkpoint=path), steps=5)
    with pytest.raises(RuntimeError, match="another trainer"):
        fit(stale, steps=1)


def test_a_model_file_is_no_checkpoint(path):
    conv_net().save(path)
    for attempt in (lambda: nt.Trainer.load(path), lambda: dropout_run(checkpoint=path)):
        with pytest.raises(nt.FileFormatError, match="nt.load"):
            attempt()


class Fragile(nt.Layer):
    calls = 0

    def forward(self, x):
        Fragile.calls += 1
        return x * (1 / (Fragile.calls != 20)), lambda dy: dy


@pytest.mark.parametrize("culprit", ["callback", "layer"])
def test_an_error_in_a_users_code_loses_nothing(culprit, path):
    def run(**options):
        layers = [nt.Flatten(), nt.Dense(3), *[Fragile()] * (culprit == "layer")]
        return nt.Trainer(nt.Net(layers, (1, 6), nt.SoftmaxCrossEntropy()), Adam(), batch_size=2, **options)

    Fragile.calls = 0
    with pytest.raises(ZeroDivisionError, match="saved in .* at step 19"):
        fit(
            run(checkpoint=path),
            steps=30,
            callbacks=[nt.Callback(lambda t: 1 / (culprit == "layer"), 19 + 9 * (culprit == "layer"))],
        )
    assert snapshot(fit(run(checkpoint=path), steps=30)) == snapshot(fit(run(), steps=30))


def test_ctrl_c_in_a_loop_of_steps_leaves_the_books_right(monkeypatch):
    trainer = dropout_run()
    update = trainer._engine.update
    monkeypatch.setattr(
        trainer._engine, "update", lambda *x, **k: (update(*x, **k), os.kill(os.getpid(), signal.SIGINT))[0]
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.step(X, Y)
    assert trainer.steps == trainer.solvers["head"].state["weight"]["step"] == 1


def test_a_stale_trainer_cannot_save_over_a_later_run_either(path):
    stale = dropout_run(checkpoint=path, checkpoint_every=1)
    stale.step(X, Y)
    fit(dropout_run(checkpoint=path), steps=5)
    for attempt in (lambda: stale.step(X, Y), lambda: stale.save(path)):
        with pytest.raises(RuntimeError, match="another trainer"):
            attempt()
    assert nt.Trainer.load(path).steps == 5


def test_a_scripts_layers_stay_in_use_and_a_repeated_change_is_pointed_out(path):
    first = nt.Trainer(conv_net(), Adam(), checkpoint=path)
    first.net.replace("head", nt.Dense(5))
    fit(first, steps=2)
    conv = (net := conv_net())["conv"]
    again = nt.Trainer(net, Adam(), checkpoint=path)
    assert net["conv"] is conv and net.output_shape == (5,) and snapshot(again) == snapshot(first)
    again.set_solver("head", SGD())
    with pytest.warns(UserWarning, match="just carried on"):
        again.step(X, Y)


def test_moving_a_layer_to_another_branch_is_an_edit(path):
    def run(cut):
        layers = [nt.Dense(6), nt.Tanh(), nt.Dense(6)]
        net = nt.Net(
            [nt.Flatten(), nt.Residual(layers[:cut], layers[cut:])], (1, 6), nt.SoftmaxCrossEntropy()
        )
        return nt.Trainer(net, SGD(), checkpoint=path)

    fit(run(1), steps=1)
    with pytest.raises(ValueError, match="lengths of its chains"):
        run(2)


def test_a_net_and_its_trainer_are_copied_together():
    trainer = fit(dropout_run(), steps=2)
    net, twin = copy.deepcopy((trainer.net, trainer))
    assert twin.net is net is not trainer.net and snapshot(twin) == snapshot(trainer)


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_a_failing_callback_does_not_cost_the_others_their_turn(path, tmp_path, error):
    def fail(trainer):
        if trainer.epochs == 2:
            raise error

    def halve(trainer):
        trainer.lr_scale /= 2

    callbacks = [fail, halve, nt.KeepBest(tmp_path / "best.h5", "loss")]
    with pytest.raises(error):
        fit(dropout_run(checkpoint=path), epochs=3, callbacks=callbacks)
    assert np.array_equal(nt.load(tmp_path / "best.h5")(X), nt.load(path)(X))
    resumed = fit(dropout_run(checkpoint=path), epochs=3, callbacks=callbacks)
    assert snapshot(resumed) == snapshot(fit(dropout_run(), epochs=3, callbacks=[halve]))


@pytest.mark.parametrize("when", [5, 11])
@pytest.mark.parametrize("name, value", [("seed", 5), ("batch_size", 7), ("schedule", nt.schedules.Linear())])
def test_what_a_callback_sets_takes_hold_and_resumes(name, value, when, path, monkeypatch):
    monkeypatch.setattr(feed, "WHOLE", 0)
    monkeypatch.setattr(feed, "WINDOW", 1000)  # so that the order depends on the batch size

    def run(*callbacks, **options):
        trainer = nt.Trainer(dense_net(), Adam(), batch_size=10, **options)
        return fit(trainer, steps=40, callbacks=callbacks)

    edit = nt.Callback(lambda trainer: trainer.steps == when and setattr(trainer, name, value), every=1)
    for stop in (7, 15, 30):
        run(edit, nt.Callback(lambda trainer: trainer.stop(), every=stop), checkpoint=path)
    assert snapshot(run(edit, checkpoint=path)) == snapshot(run(edit)) != snapshot(run())


@pytest.mark.filterwarnings("error::UserWarning")
def test_other_starting_weights_are_pointed_out(path):
    net = fit(nt.Trainer(conv_net(), Adam(), checkpoint=path), steps=2).net
    nt.Trainer(net, Adam(), checkpoint=path)
    (net := conv_net()).params["head.bias"].value = 1
    with pytest.warns(UserWarning, match="began with other weights"):
        nt.Trainer(net, Adam(), checkpoint=path)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("first", "later"), [(None, Y + 1), (Y + 1, None), (Y + 1, Y + 2)])
def test_other_sample_weights_under_the_same_checkpoint_are_pointed_out(first, later, path):
    for epochs in 1, 2:
        fit(dropout_run(checkpoint=path, schedule=None), epochs=epochs, sample_weight=first)
    with pytest.warns(UserWarning, match="sample_weight has been added, removed or changed"):
        trainer = fit(dropout_run(checkpoint=path, schedule=None), epochs=3, sample_weight=later)
    fit(trainer, epochs=4, sample_weight=first)
