"""Updates that follow one another skip work that the last one did. Nothing but the speed may show it."""

import numpy as np
import pytest
from support.runs import dense_net

import nettk as nt
from nettk.runtime.step import LONGEST_REPLAY
from nettk.training.trainer import run_of
from solvers import SGD

NET = dense_net()
SIZE, STEPS = 4, 150  # more than the factors that are worked out at first
X = np.float32(np.random.default_rng(0).normal(size=(SIZE * STEPS, *NET.input_shape)))
Y = np.arange(len(X)) % NET.output_shape[0]
BATCHES = list(zip(np.split(X, STEPS), np.split(Y, STEPS), strict=True))
DIAL = {"factor": 1.0}

EDITS = {
    20: lambda trainer: setattr(trainer, "lr_scale", 0.5),
    35: lambda trainer: setattr(trainer.solvers["dense2"], "lr", 0.2),
    50: lambda trainer: trainer.net.compute_gradients(*BATCHES[0]),
    60: lambda trainer: DIAL.update(factor=0.3),
    70: lambda trainer: trainer.net.freeze("dense2"),
    75: lambda trainer: trainer.net.unfreeze("dense2"),
}
SCHEDULES = {
    "cosine": nt.schedules.Cosine(STEPS, warmup=10),
    "plateau": nt.schedules.Plateau(10, 0.9, 1e-9),
    "function": lambda step: DIAL["factor"],
}


def trained(way, schedule, edits):
    DIAL["factor"], losses = 1.0, []
    trainer = nt.Trainer(dense_net(), SGD(0.05, momentum=0.5), batch_size=SIZE, schedule=schedule)

    def after_step(trainer):
        losses.append(trainer.loss)
        edits.get(trainer.steps, id)(trainer)

    if way in ("step", "unhurried"):
        for x, y in BATCHES:
            if way == "unhurried":
                trainer.seed = 0  # an edit, after which everything is looked at again
            trainer.step(x, y)
            after_step(trainer)
    else:
        data = (X, Y) if way == "arrays" else (BATCHES,)
        trainer.fit(
            *data, epochs=1, shuffle=False, progress=False, callbacks=nt.Callback(after_step, every=1)
        )
    return losses, trainer.net.state_dict()


@pytest.mark.parametrize("edits", [{}, EDITS], ids=["left alone", "edited"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_way_gives_the_bits_of_steps_that_check_everything(schedule, edits):
    expected = trained("unhurried", SCHEDULES[schedule], edits)
    for way in ("step", "arrays", "batches"):
        np.testing.assert_equal(trained(way, SCHEDULES[schedule], edits), expected, way)


def test_a_batch_in_a_known_form_still_has_its_values_checked():
    trainer, (x, y) = nt.Trainer(net := dense_net(), SGD(0.05)), BATCHES[0]
    for _ in range(3):
        trainer.step(x, y, np.ones(SIZE))
    before = net.state_dict()
    with pytest.raises(ValueError, match="the label -1 in row 0"):
        trainer.step(x, y - 1, np.ones(SIZE))
    with pytest.raises(ValueError, match="sample weight -1.0 in row 0"):
        trainer.step(x, y, -np.ones(SIZE))
    with pytest.raises(nt.NonFiniteError, match="step 4: .* in row 0 of the batch"):
        trainer.step(x * np.nan, y, np.ones(SIZE))
    np.testing.assert_equal(net.state_dict(), before)
    assert np.isfinite(trainer.step(x, y, np.ones(SIZE))) and trainer.steps == 4


def test_a_hinge_loss_learns_its_labels_from_a_later_batch():
    trainer = nt.Trainer(net := nt.Net([nt.Dense(1)], 1, nt.Hinge()), SGD())
    for labels in ([1, 1], [1, 1], [1, -1]):
        trainer.step(np.ones((2, 1)), np.array(labels))
    assert net.classes == [-1, 1]


def test_a_callback_may_change_its_own_period():
    steps = []

    def note(trainer):
        steps.append(trainer.steps)
        callback.every = 7 if trainer.steps >= 80 else 40

    callback = nt.Callback(note, every=40)
    nt.Trainer(dense_net(), SGD(), batch_size=SIZE).fit(X, Y, steps=100, progress=False, callbacks=callback)
    assert steps == [40, 80, 84, 91, 98]


def test_a_batch_that_a_callback_adds_to_an_update_is_not_lost():
    def run(is_unhurried):
        def callback(trainer):
            if trainer.steps == 26:
                trainer.step(*BATCHES[0])
            if is_unhurried:
                trainer.seed = 0

        trainer = nt.Trainer(dense_net(), SGD(0.05), batch_size=SIZE, accumulate=2)
        trainer.fit(X, Y, steps=30, progress=False, callbacks=nt.Callback(callback, every=1))
        return trainer.net.state_dict()

    np.testing.assert_equal(run(False), run(True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_losses_booked_by_the_thousand_add_up_as_they_do_one_by_one(dtype):
    x = np.random.default_rng(0).normal(size=(2 * LONGEST_REPLAY + 500, 3))
    books = []
    for callbacks in ([], [nt.Callback(lambda trainer: trainer.skipped, every=7)]):
        net = nt.Net([nt.Dense(1)], input_shape=3, loss=nt.MeanSquaredError(), dtype=dtype, seed=0)
        trainer = nt.Trainer(net, SGD(0.01), batch_size=1)
        history = trainer.fit(x, np.sin(x[:, :1]), epochs=2, progress=False, callbacks=callbacks)
        books.append((history, run_of(trainer).log.points))
    assert books[0] == books[1]


def test_a_schedule_is_refused_only_at_the_step_where_it_overflows():
    net = nt.Net([nt.Dense(1)], 1, nt.MeanSquaredError(), dtype="float64")
    trainer = nt.Trainer(net, SGD(1e-306), schedule=nt.schedules.Step(1, 1e10))
    for _ in range(31):
        trainer.step(np.ones((2, 1)), np.ones((2, 1)))
    with pytest.raises(ValueError, match="finite factor.* from 31 on"):
        trainer.step(np.ones((2, 1)), np.ones((2, 1)))
