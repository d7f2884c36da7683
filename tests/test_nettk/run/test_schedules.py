import numpy as np
import pytest
import torch
from support import reference
from support.runs import X, Y, conv_net, dense_net, fit

import nettk as nt
import solvers
from nettk.run import plateau
from nettk.schedules import Cosine, Exponential, Linear, OneCycle, Plateau, Step, Table

theirs = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    "schedule, make",
    [
        (Cosine(30, floor=0.1), lambda rule: theirs.CosineAnnealingLR(rule, 30, 0.1)),
        (Linear(30, floor=0.2), lambda rule: theirs.LinearLR(rule, 1, 0.2, 30)),
        (OneCycle(30), lambda rule: theirs.OneCycleLR(rule, 1, 30)),
        (Step(7, 0.3), lambda rule: theirs.StepLR(rule, 7, 0.3)),
        (Exponential(4), lambda rule: theirs.ExponentialLR(rule, 0.5**0.25)),
    ],
)
def test_against_pytorch(schedule, make):
    rule = torch.optim.SGD([torch.zeros(1)], 1)
    peer = make(rule)
    for step in range(30):
        assert schedule(step) == pytest.approx(peer.get_last_lr()[0])
        rule.step()
        peer.step()


def test_a_plateau_that_tapers():
    plateau = Plateau(warmup=10, taper=True)
    assert [plateau(step) for step in (0, 9, 39, 159, 999)] == [0.1, 1, 0.5, 0.25, 0.25]


def test_warm_up_and_holding_the_last_factor():
    assert [Linear(6, warmup=2, floor=0.5)(step) for step in (0, 1, 2, 4, 6, 99)] == [
        0.5,
        1,
        1,
        0.75,
        0.5,
        0.5,
    ]
    assert [Table([3, 2])(step) for step in (0, 1, 9)] == [3, 2, 2]
    assert all(0 < OneCycle(steps)(step) <= 1 for steps in (1, 2, 3, 4) for step in range(6))


@pytest.mark.parametrize("case", reference("dlib_plateau"), ids=lambda case: case["name"])
def test_the_plateau_test_is_dlibs(case):
    from statistics import NormalDist

    losses = np.array(case["losses"])
    for robust, suffix in ((False, ""), (True, "_robust")):
        assert plateau.steps_without_decrease(losses, robust) == case[f"steps_without_decrease{suffix}"]
        kept = losses[plateau.ordinary(losses)] if robust else losses
        rising = NormalDist().cdf(-plateau.descents(kept)[-1])
        assert rising == pytest.approx(case[f"probability_increasing{suffix}"], abs=1e-5)


@pytest.mark.parametrize("monitor", ["loss", "val_loss"])
def test_plateau_lowers_the_rate_and_ends_the_fit(monitor):
    schedule = Plateau(50, floor=0.01, monitor=monitor)
    trainer = nt.Trainer(dense_net(), solvers.SGD(0.3), batch_size=10, schedule=schedule)
    fit(trainer, validation=(X[::-1], Y))
    assert sorted(set(trainer.history["lr_factor"])) == pytest.approx([0.01, 0.1, 1])
    with pytest.warns(UserWarning, match="floor"):
        fit(trainer, validation=(X, Y))


def test_each_layer_follows_the_last_schedule_that_matches_it(device, tmp_path):
    own = {"*": Cosine(12), "head": Linear(12, warmup=4), "norm": Plateau(3)}
    trainer = nt.Trainer(conv_net(device), solvers.SGD(0.1), schedule=own, batch_size=len(X))
    fit(trainer, steps=5, shuffle=False).save(tmp_path / "run.h5")
    trainer = fit(nt.Trainer.load(tmp_path / "run.h5", device), steps=10, shuffle=False)
    by_hand = nt.Trainer(conv_net(device), solvers.SGD(0.1))
    for step in range(10):
        by_hand.solvers["conv"].lr, by_hand.solvers["head"].lr = (0.1 * own[x](step) for x in ("*", "head"))
        by_hand.step(X, Y)
    np.testing.assert_allclose(trainer.net(X).tolist(), by_hand.net(X).tolist(), atol=1e-5)
    assert trainer.report()["head"]["lr"] == pytest.approx(0.1 * own["head"](9))


def scheduled(schedule, **options):
    return nt.Trainer(conv_net(), solvers.SGD(0.1), batch_size=16, schedule=schedule, **options)


def test_a_frozen_layers_schedule_has_no_say():
    alone, beside = scheduled(Plateau(5)), scheduled({"*": Plateau(5), "conv": Cosine(10_000)})
    for trainer in alone, beside:
        trainer.net.freeze("conv")
        fit(trainer, epochs=50)
    assert beside.finished and (beside.steps, beside.lr_factor) == (alone.steps, alone.lr_factor)
    beside.net.unfreeze("conv")
    assert not beside.finished


def test_but_it_ends_a_run_that_has_no_other_end():
    (trainer := scheduled({"conv": Cosine(5)})).net.freeze("conv")
    assert fit(trainer, steps=5).finished


def test_a_plateau_beside_a_function_is_loaded_whole(tmp_path):
    schedule = {"head": lambda step: 0.5, "conv": Plateau(4)}
    saving = nt.Callback(lambda trainer: trainer.steps == 14 and trainer.save(tmp_path / "run.h5"), every=1)
    whole = fit(scheduled(schedule), steps=60, callbacks=[saving])
    resumed = fit(nt.Trainer.load(tmp_path / "run.h5", "cpu", schedule=schedule), steps=60)
    np.testing.assert_equal(resumed.net.state_dict(), whole.net.state_dict())


def test_a_fitted_length_beside_a_function_is_fitted_again_in_the_next_stage(tmp_path):
    whole = fit(scheduled({"head": lambda step: 0.5, "conv": Cosine()}), steps=5)
    whole.save(tmp_path / "run.h5")
    loaded = nt.Trainer.load(tmp_path / "run.h5", "cpu", schedule=whole.schedule)  # as its error would advise
    for trainer in whole, loaded:
        trainer.stage("longer")
        assert fit(trainer, steps=12).schedule["conv"] == Cosine(12)


def test_a_dict_keeps_the_order_of_its_entries_beside_a_chosen_schedule():
    trainer = nt.Trainer(conv_net(), schedule={"head": Table([1]), "*": Table([0.5])})
    assert trainer.lr_factor == 0.5  # as the last entry wins
    trainer.schedule = trainer.schedule
    assert trainer.lr_factor == 0.5


def test_a_schedule_may_give_its_factors_as_a_list():
    class Listed(nt.schedules.Schedule):
        def at(self, steps):
            return [0.5**step for step in steps]

    listed, built_in = (fit(scheduled(x), steps=5) for x in (Listed(), Exponential(1)))
    np.testing.assert_equal(listed.net.state_dict(), built_in.net.state_dict())


def test_the_solvers_have_no_one_rate():
    with pytest.raises(AttributeError, match=r"trainer.solvers\[path\].lr"):
        scheduled(None).solvers.lr = 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_layers_schedule_that_was_fitted_to_a_shorter_fit_is_pointed_out():
    fit(scheduled({"head": Cosine(5)}), steps=10)  # which is meant to end early
    trainer = fit(scheduled({"head": Cosine()}), steps=5)
    with pytest.warns(UserWarning, match="the schedule of some layers is 0 from step 5 on"):
        fit(trainer, steps=10)


def shown(schedule, losses):
    """Its factor after each of these losses."""
    factors = []
    for step, loss in enumerate(losses, 1):
        schedule._observe_steps([loss], step)
        factors.append(schedule(step))
    return factors


@pytest.mark.parametrize("restarts", [False, True])
def test_a_plateau_restarts_only_if_it_is_asked_to_and_the_loss_rises(restarts):
    noise = np.random.default_rng(0).normal(0, 0.1, 9000)
    factors = shown(schedule := Plateau(1000, 0.3, 0.02, restarts=restarts), noise + (np.arange(9000) > 6000))
    assert np.all(np.diff(factors[:6000]) <= 0) and factors[6000] == pytest.approx(0.027)
    assert max(factors[6000:]) == pytest.approx(1 if restarts else 0.027)
    assert schedule._finished


def test_sorted_data_is_no_rise():
    losses = np.arange(6000) % 130 / 130
    assert shown(Plateau(1000, restarts=True), losses) == shown(Plateau(1000), losses)


def test_a_loss_that_rises_for_ever_still_finishes():
    factors = shown(schedule := Plateau(50, 0.3, 0.02, restarts=True), np.arange(3000.0))
    assert schedule._finished and min(factors) > 0.027


def test_a_chosen_schedule_follows_a_stream_that_changes_and_resumes(tmp_path):
    rng = np.random.default_rng(0)
    x, noise, slopes = rng.normal(size=(6500, 16, 4)), rng.normal(0, 0.3, (6500, 16)), rng.normal(size=(2, 4))

    def carry_on(trainer, end):
        return [trainer.step(x[k], x[k] @ slopes[k // 5000] + noise[k]) for k in range(trainer.steps, end)]

    trainer = nt.Trainer(nt.Net([nt.Dense(16), nt.ReLU(), nt.Dense(1)], 4, nt.MeanSquaredError()))
    carry_on(trainer, 5000)
    assert trainer.lr_factor < 0.01
    trainer.save(tmp_path / "run.h5")
    losses = carry_on(trainer, 6500)
    assert np.mean(losses[600:900]) < 1.3 * 0.3**2
    assert carry_on(nt.Trainer.load(tmp_path / "run.h5"), 6500) == losses
