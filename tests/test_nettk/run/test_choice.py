"""What a trainer with no solver chooses."""

import copy

import numpy as np
import pytest
from support.runs import Crash, X, Y, conv_net, crash_at, dense_net, fit

import nettk as nt
from solvers import SGD, AdamW, WhitenedAdam


def weights(net):
    return np.concatenate([p.value.ravel() for p in net.params.values()])


def test_the_choices_are_ordinary_solvers_that_learn():
    trainer = nt.Trainer(net := conv_net(), per_layer={"head": SGD(0.1)}, batch_size=10)
    assert [type(x) for x in trainer.solvers.values()] == [WhitenedAdam, AdamW, SGD]
    before = net.evaluate(X, Y)["loss"]
    fit(trainer, epochs=10)
    assert net.evaluate(X, Y)["loss"] < 0.9 * before


def test_an_edited_option_outlasts_later_choices():
    trainer = nt.Trainer(conv_net(), batch_size=10)
    trainer.solvers["head"].lr = 0.0123
    fit(fit(trainer, epochs=1), epochs=30)
    assert trainer.solvers["head"].lr == 0.0123


def test_each_further_fit_has_a_warm_up_and_decay_of_its_own():
    trainer, factors = nt.Trainer(dense_net(), batch_size=10), []
    note = nt.Callback(lambda trainer: factors.append(trainer.lr_factor), every=1)
    for steps in (60, 120):
        fit(trainer, steps=steps, callbacks=[note])
    assert factors[:60] == factors[60:]
    assert factors[0] < max(factors) == 1 and factors[-2] < 0.05


def test_a_loop_of_unknown_length_comes_to_an_end():
    trainer = nt.Trainer(dense_net())
    assert isinstance(trainer.schedule, nt.schedules.Plateau) and trainer.lr_factor < 0.1
    fit(trainer)
    assert trainer.finished


@pytest.mark.filterwarnings("ignore:fit took no step")
@pytest.mark.parametrize("moment", [1, 17, 35])
def test_a_script_that_is_run_again_ends_with_the_same_bits(tmp_path, moment):
    def script(path, *callbacks):
        trainer = nt.Trainer(conv_net(), batch_size=10, average=0.9, checkpoint=path)
        fit(trainer, epochs=2, callbacks=callbacks)
        return fit(trainer, epochs=5, callbacks=callbacks)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", crash_at(moment))
    resumed, unbroken = script(tmp_path / "run.h5"), script(None)
    np.testing.assert_array_equal(weights(resumed.net), weights(unbroken.net))
    np.testing.assert_array_equal(weights(resumed.averaged), weights(unbroken.averaged))


def test_a_copy_of_a_loop_carries_on_alike():
    trainer = nt.Trainer(conv_net())
    trainer.step(X, Y)
    twin = copy.copy(trainer)
    assert [trainer.step(X, Y) for _ in range(5)] == [twin.step(X, Y) for _ in range(5)]
