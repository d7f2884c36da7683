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
