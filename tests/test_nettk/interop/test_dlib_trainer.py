"""Runs that dlib began, against the steps that it took next."""

import copy
import os
import shutil

import numpy as np
import pytest
from support import snapshot
from support.dlib_files import FOLDER, SHAPE, noise, numbers

import nettk as nt
from nettk.interop.dlib_files import read
from solvers import SGD

BATCHES, K = noise(72).reshape(9, 8, *SHAPE), np.arange(8)
# name: (the targets, and dlib's loss over ours)
RUNS = dict.fromkeys(
    ["residual_sgd", "residual_adam", "metric_sgd", "metric_adam", "scheduled"], (K % 3, 1)
) | {
    "squares": (np.ones((8, 3)) * K[:, None] % 3, 3),
    "pixel_squares": (np.ones((8, *SHAPE)) * K.reshape(8, 1, 1, 1) % 3, 1),
    "pixel_logs": (np.ones((8, *SHAPE)) * K.reshape(8, 1, 1, 1) % 2, 1),
    "multibinary": (np.ones((8, 3)) * K[:, None] % 2, 3),
}


def imported(path, device="numpy"):
    return nt.import_dlib_trainer(path, SHAPE, pixels="float", device=device)


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "numpy") for name in RUNS), ("residual_sgd", "cpu"), ("metric_adam", "cpu")]
)
def test_the_next_five_steps_are_dlibs_even_after_a_save(name, device, tmp_path):
    (y, scale), (losses, outputs) = RUNS[name], numbers(name)
    trainer = imported(FOLDER / f"{name}.sync", device)
    found = [trainer.step(x, y) for x in BATCHES[4:6]]
    trainer.save(tmp_path / "run.h5")
    trainer = nt.Trainer.load(tmp_path / "run.h5", device=device)
    found += [trainer.step(x, y) for x in BATCHES[6:]]
    np.testing.assert_allclose(np.multiply(found, scale), losses, rtol=0, atol=1e-5)
    np.testing.assert_allclose(trainer.net(BATCHES[0, :1]).ravel(), outputs, rtol=0, atol=1e-5)


def test_a_gradient_of_ones_own_has_no_factor_from_dlibs_loss():
    trainer, slope = imported(FOLDER / "squares.sync"), np.ones((8, 3))
    plain = nt.Trainer(copy.copy(trainer.net), SGD(0.1))
    trainer.schedule = plain.schedule
    trainer.set_solver("*", SGD(0.1))
    for each in trainer, plain:
        each.step(BATCHES[0], output_grad=slope)
    np.testing.assert_equal(trainer.net.state_dict(), plain.net.state_dict())


def test_the_settings_carry_over():
    trainer = imported(FOLDER / "residual_adam.sync")
    assert (trainer.steps, trainer.batch_size, trainer.net["fc1"].lr_mult) == (4, 8, 0.5)
    assert (trainer.schedule.patience, trainer.schedule.factor) == (50, 0.5)
    assert trainer.schedule.floor == pytest.approx(1e-5 / 0.003)
    for solver in trainer.solvers.values():
        assert (solver.lr, solver.weight_decay, *solver.betas) == pytest.approx((0.003, 0.01, 0.8, 0.99))


def test_the_plateau_counts_the_losses_that_dlib_had_seen():
    trainer = imported(FOLDER / "squares.sync")
    trainer.net.configure("*", lr_mult=1e-9)
    while trainer.lr_factor == 1:
        trainer.step(BATCHES[0], np.full((8, 3), 10.0 * trainer.steps))  # so that the loss only rises
    assert (trainer.steps, trainer.lr_factor) == (50, 0.5)


@pytest.mark.parametrize("name", ["squares", "multibinary", "pixel_squares"])
def test_the_plateau_sees_no_fall_where_dlib_sums_what_we_average(name, monkeypatch):
    (y, scale), contents = RUNS[name], read(FOLDER / f"{name}.sync")
    loss = imported(FOLDER / f"{name}.sync").step(BATCHES[0], y)
    contents.run.losses = list(np.linspace(0.9, 0.99, 45) * scale * loss)
    monkeypatch.setattr("nettk.interop.dlib_trainer.read", lambda path: contents)
    (trainer := imported("sync")).lr_scale = 1e-9
    for _ in range(5):  # which fill its patience of 50
        trainer.step(BATCHES[0], y)
    assert trainer.lr_factor == 0.5e-9


def test_a_schedule_of_rates_ends_where_dlibs_does():
    trainer, rates = imported(FOLDER / "scheduled.sync"), []
    while not trainer.finished:
        rates.append(trainer.lr_factor * trainer.solvers["fc1"].lr)
        trainer.step(BATCHES[0], K % 3)
    assert rates == pytest.approx([0.0092, 0.0056, 0.002, 0.99 * 0.002])  # dlib uses its first rate twice


def test_the_newer_of_dlibs_two_files_is_taken_unless_it_is_cut_short(tmp_path):
    older, newer = tmp_path / "sync", tmp_path / "sync_"
    shutil.copy(FOLDER / "residual_sgd.sync", older)
    shutil.copy(FOLDER / "residual_adam.sync", newer)
    os.utime(older, (1, 1))
    assert snapshot(imported(older)) == snapshot(imported(FOLDER / "residual_adam.sync"))
    newer.write_bytes(newer.read_bytes()[:-3])
    with pytest.warns(UserWarning, match="cut short.*which is older"):
        assert snapshot(imported(older)) == snapshot(imported(FOLDER / "residual_sgd.sync"))


def test_dlibs_slip_with_a_disabled_bias_is_told():
    with pytest.warns(UserWarning, match="the last few weights of layer 'fc1'"):
        imported(FOLDER / "no_bias.sync")


def test_the_state_of_an_rms_norm_carries_over(monkeypatch):
    """No run of dlib 20's is at hand, so one of its nets is given solvers."""
    records, saved = read(FOLDER / "version20.dat").records, read(FOLDER / "squares.sync").run
    saved.solvers = [("sgd2", [np.ones_like(x.numbers), 0.0, 0.9]) for x in records[1:-1]]
    monkeypatch.setattr("nettk.interop.dlib_trainer.read", lambda path: (records, saved))
    trainer = nt.import_dlib_trainer("sync", SHAPE, pixels="float", wiring=FOLDER / "version20.xml")
    (path,) = trainer.net.select("rms_norm?")
    np.testing.assert_array_equal(trainer.solvers[path].state["weight"]["momentum"], [-1, -1, -1])
    trainer.step(BATCHES[0], output_grad=np.ones((8, *trainer.net.output_shape)))
    assert not trainer.net.state_dict()[f"{path}.bias"].any()


def test_a_net_alone_is_no_run_but_a_run_has_a_net():
    with pytest.raises(nt.FileFormatError, match="no trainer; open it with nt.import_dlib"):
        imported(FOLDER / "repeats.dat")
    net = nt.import_dlib(FOLDER / "metric_sgd.sync", SHAPE, pixels="float", device="numpy")
    np.testing.assert_array_equal(net(BATCHES[0]), imported(FOLDER / "metric_sgd.sync").net(BATCHES[0]))
