"""What a trainer with no solver chooses."""

import copy

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import load_digits, make_classification
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from support.runs import Crash, X, Y, conv_net, crash_at, dense_net, fit

import nettk as nt
from nettk.run import choice
from solvers import SGD, AdamW, WhitenedAdam


def weights(net):
    return np.concatenate([p.value.ravel() for p in net.params.values()])


def test_the_choices_are_ordinary_solvers_that_learn():
    trainer = nt.Trainer(net := conv_net(), per_layer={"head": SGD(0.1)}, batch_size=10)
    assert [type(x) for x in trainer.solvers.values()] == [WhitenedAdam, AdamW, SGD]
    before = net.evaluate(X, Y)["loss"]
    fit(trainer, epochs=10)
    assert net.evaluate(X, Y)["loss"] < 0.9 * before


def test_an_assigned_option_outlasts_later_choices_even_if_it_was_the_chosen_one():
    trainer = nt.Trainer(conv_net(), batch_size=10)
    head = trainer.solvers["head"]
    head.lr, head.weight_decay = 0.0123, (decay := float(repr(head.weight_decay)))
    first, *_, head = fit(copy.copy(fit(trainer, epochs=1)), epochs=30).solvers.values()
    assert (head.lr, head.weight_decay) == (0.0123, decay) and first.weight_decay != decay


def test_each_further_fit_has_a_warm_up_and_decay_of_its_own():
    trainer, factors = nt.Trainer(dense_net(), batch_size=10), []
    note = nt.Callback(lambda trainer: factors.append(trainer.lr_factor), every=1)
    for steps in (60, 120):
        fit(trainer, steps=steps, callbacks=[note])
    assert factors[:60] == factors[60:]
    assert factors[0] < max(factors) == 1 and factors[-2] < 0.05


def resizing(option, value):
    return lambda trainer: trainer.epochs == 2 and setattr(trainer, option, value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("option", "value"), [("batch_size", 5), ("batch_size", 40), ("accumulate", 1)])
def test_the_decay_ends_with_a_fit_whose_updates_change_in_size(option, value):
    trainer, factors = nt.Trainer(dense_net(), batch_size=10, accumulate=2), []
    note = nt.Callback(lambda trainer: factors.append(trainer.lr_factor), every=1)
    fit(trainer, epochs=10, callbacks=[note, resizing(option, value)])
    assert (
        trainer.steps
        == trainer.schedule.steps
        == 12 + 8 * -(-len(X) // (trainer.batch_size * trainer.accumulate))
    )
    assert min(factors[:-1]) > factors[-1] == 0


@pytest.mark.parametrize("moment", [1, 2, 3])
def test_a_run_saved_just_as_its_batches_grow_carries_on_alike(moment, tmp_path):
    def save(trainer):
        if trainer.epochs == moment:
            trainer.save(tmp_path / "run.h5")

    edit = resizing("batch_size", 30)
    whole = fit(nt.Trainer(dense_net(), batch_size=10), epochs=8, callbacks=[edit, save])
    resumed = fit(nt.Trainer.load(tmp_path / "run.h5", device="cpu"), epochs=8, callbacks=[edit])
    np.testing.assert_array_equal(weights(resumed.net), weights(whole.net))


def test_a_schedule_of_ones_own_that_a_longer_fit_outruns_is_warned_of():
    trainer = nt.Trainer(dense_net(), SGD(), batch_size=20, schedule=nt.schedules.Cosine())
    with pytest.warns(UserWarning, match="the schedule is 0 from step 60 on"):
        fit(trainer, epochs=10, callbacks=[resizing("batch_size", 5)])


@pytest.mark.filterwarnings("error")
def test_steps_in_a_callback_lengthen_the_fits_decay():
    def extra(trainer):
        trainer.step(X[:10], Y[:10])

    plain = fit(nt.Trainer(dense_net(), batch_size=10), epochs=4)
    trainer = nt.Trainer(dense_net(), batch_size=10)
    fit(trainer, epochs=4, callbacks=[nt.Callback(extra, every=4)])
    assert plain.steps < trainer.schedule.steps <= trainer.steps and 0 < trainer.lr_factor < 0.05
    rates = [[x.lr for x in each.solvers.values()] for each in (trainer, plain)]
    np.testing.assert_allclose(*rates, rtol=0.1)


@pytest.mark.parametrize("is_saved", [False, True])
def test_the_choice_follows_freezing_in_a_loop_of_steps(is_saved, tmp_path):
    def head_after_a_step(trainer):
        trainer.step(X[:10], Y[:10])
        return repr(trainer.solvers["head"])

    usual, trainer = head_after_a_step(nt.Trainer(conv_net())), nt.Trainer(conv_net())
    trainer.net.freeze(["conv", "norm"])
    alone = head_after_a_step(trainer)
    trainer.net.unfreeze("*")
    if is_saved:
        trainer.save(tmp_path / "run.h5")
        trainer = nt.Trainer.load(tmp_path / "run.h5", device="cpu")
    assert head_after_a_step(trainer) == usual != alone
    trainer.net.freeze(["conv", "norm"])
    assert head_after_a_step(trainer) == alone


def test_state_of_other_shapes_is_not_kept():
    trainer = fit(nt.Trainer(conv_net()), steps=1)
    with pytest.raises(ValueError, match="layer 'head': .* other shapes .* leave out keep_state"):
        trainer.set_solver("head", WhitenedAdam(rank=3), keep_state=True)
    trainer.set_solver("head", trainer.solvers["head"].clone(lr=0.01), keep_state=True)
    assert fit(trainer, steps=2).solvers["head"].state["weight"]["step"] == 2


def test_a_loop_of_unknown_length_comes_to_an_end():
    trainer = nt.Trainer(dense_net())
    assert isinstance(trainer.schedule, nt.schedules.Plateau) and trainer.lr_factor < 0.1
    fit(trainer)
    assert trainer.finished and trainer.steps < 3000


@pytest.mark.filterwarnings("ignore:fit took no step")
@pytest.mark.parametrize("moment", [1, 17, 35])
def test_a_script_that_is_run_again_ends_with_the_same_bits(tmp_path, moment):
    def script(path, *callbacks):
        trainer = nt.Trainer(conv_net(), batch_size=10, average=0.9, checkpoint=path)
        fit(trainer, epochs=2, callbacks=callbacks)
        return fit(trainer, epochs=20, callbacks=callbacks)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", crash_at(moment))
    resumed, unbroken = script(tmp_path / "run.h5"), script(None)
    np.testing.assert_array_equal(weights(resumed.net), weights(unbroken.net))
    np.testing.assert_array_equal(weights(resumed.averaged), weights(unbroken.averaged))


@pytest.mark.parametrize("moment", [30, 110])
def test_a_staged_script_that_is_run_again_ends_with_the_same_bits(tmp_path, moment):
    def script(path, *callbacks):
        trainer = nt.Trainer(dense_net(), batch_size=10, checkpoint=path)
        for name in ("first", "second"):
            if trainer.stage(name):
                fit(trainer, steps=100, callbacks=callbacks)
        return weights(trainer.net)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", crash_at(moment))
    np.testing.assert_array_equal(script(tmp_path / "run.h5"), script(None))


def test_a_copy_of_a_loop_carries_on_alike():
    trainer = nt.Trainer(conv_net())
    trainer.step(X, Y)
    twin = copy.copy(trainer)
    assert [trainer.step(X, Y) for _ in range(5)] == [twin.step(X, Y) for _ in range(5)]


def table(noise, count):
    rng = np.random.default_rng(count)
    x = rng.normal(size=(count, 6))
    return x, np.sin(x[:, :1] * 2) + x[:, 1:2] + rng.normal(0, noise, (count, 1))


def regressor(seed=0):
    layers = [nt.Dense(32, name="first"), nt.ReLU(), nt.Dense(32), nt.ReLU(), nt.Dense(1)]
    return nt.Net(layers, 6, nt.MeanSquaredError(), device="cpu", seed=seed)


@pytest.mark.parametrize("activation", [nt.ReLU, nt.Tanh])
def test_a_long_run_gets_more_decay_than_a_classifiers_training_loss_calls_for(activation):
    def loss(seed, decay):
        layers = [nt.Dense(48), activation(), nt.Dense(48), activation(), nt.Dense(3)]
        trainer = nt.Trainer(nt.Net(layers, 20, nt.SoftmaxCrossEntropy(), seed=seed), batch_size=32)
        for solver in trainer.solvers.values() if decay else ():
            solver.weight_decay = decay
        trainer.fit(x[:480], y[:480], epochs=200, progress=False)
        return trainer.net.evaluate(x[480:], y[480:])["loss"]

    x, y = make_classification(2500, 20, n_informative=8, n_classes=3, flip_y=0.03, random_state=0)
    x /= x.std(0)
    chosen, as_if_clean = (sum(loss(seed, decay) for seed in range(3)) for decay in (None, 0.04))
    assert chosen < 0.8 * as_if_clean


@pytest.mark.parametrize("batch_size", [32, 512])
@pytest.mark.parametrize("activation", [nt.ReLU, nt.Tanh])
def test_the_decay_of_a_long_run_does_not_flatten_a_hard_rule(activation, batch_size):
    bits = np.random.default_rng(0).integers(2, size=(512, 6))
    x, parity = 2.0 * bits - 1, bits.sum(1) % 2
    net = nt.Net([nt.Dense(64), activation(), nt.Dense(2)], 6, nt.SoftmaxCrossEntropy())
    nt.Trainer(net, batch_size=batch_size).fit(x, parity, epochs=600, progress=False)
    assert net.evaluate(x, parity)["loss"] < 0.2 * np.log(2)


def test_a_small_table_is_learnt_closely_if_it_is_clean_and_not_by_heart_if_it_is_noisy():
    def loss(noise, decay=None, seed=0):
        trainer = nt.Trainer(regressor(seed), batch_size=32)
        for solver in trainer.solvers.values() if decay else ():
            solver.weight_decay = decay
        trainer.fit(*table(noise, 384), epochs=60, progress=False)
        return trainer.net.evaluate(*table(noise, 2048))["loss"]

    for noise, unsuited in ((0, 0.12), (1, 0.013)):
        # One run's loss moves by a tenth with the processor's rounding.
        chosen, other = (sum(loss(noise, decay, seed) for seed in range(8)) for decay in (None, unsuited))
        assert chosen < 0.8 * other


def test_a_hard_function_of_few_inputs_is_not_flattened_by_decay():
    x = np.random.default_rng(0).uniform(-1, 1, (2500, 2))
    y = np.sin(5 * x[:, :1]) * np.cos(5 * x[:, 1:])
    layers = [layer for _ in range(8) for layer in (nt.Dense(32), nt.ReLU())]
    net = nt.Net([*layers, nt.Dense(1)], 2, nt.MeanSquaredError(), device="cpu")
    nt.Trainer(net, batch_size=64).fit(x[:1500], y[:1500], steps=1500, progress=False)
    assert net.evaluate(x[1500:], y[1500:])["loss"] < 0.05 * y.var()


def test_a_stumble_does_not_raise_the_decay():
    def spoil(trainer):
        if trainer.epochs == 14:
            trainer.net["first"].params["weight"].value[...] *= -8
        decays.append(trainer.solvers["first"].weight_decay)

    decays = []
    trainer = nt.Trainer(regressor(), batch_size=32)
    trainer.fit(*table(0, 384), epochs=50, callbacks=[spoil], progress=False)
    assert trainer.history["loss"][14] > 10 * trainer.history["loss"][13]
    assert max(decays[14:]) <= decays[13]


def test_a_table_of_rare_tokens_gets_a_decay_that_curbs_overfitting():
    def loss(wd_mult):
        layers = [nt.Embedding(1000, 8, wd_mult=wd_mult), nt.Flatten(), nt.Dense(2)]
        net = nt.Net(layers, 4, nt.SoftmaxCrossEntropy(), device="cpu")
        nt.Trainer(net, batch_size=32).fit(x[:1500], y[:1500], epochs=15, progress=False)
        return net.evaluate(x[1500:], y[1500:])["loss"]

    rng = np.random.default_rng(0)
    x = (1000 * rng.random((4000, 4)) ** 3).astype(int)
    y = (rng.normal(size=1000)[x].sum(1) + rng.logistic(size=len(x)) > 0).astype(int)
    assert loss(1) < 0.5 * loss(0)


def trained_regressor(device="cpu"):
    nt.Trainer(net := regressor(), batch_size=32).fit(*table(0.1, 8000), epochs=4, progress=False)
    return net.to(device)


def test_a_little_more_of_the_same_data_does_not_spoil_a_loaded_net():
    net, held_out = trained_regressor(), table(0.1, 2048)
    before = net.evaluate(*held_out)["loss"]
    nt.Trainer(net, batch_size=16).fit(*table(0.1, 96), epochs=40, progress=False)
    assert net.evaluate(*held_out)["loss"] < 1.5 * before


def test_many_epochs_on_a_few_labels_do_not_make_a_loaded_classifier_too_sure():
    def rows(count):
        x, y = table(0.3, count)
        return x, np.digitize(y[:, 0], [-1, 0, 1])

    layers = [nt.Dense(32), nt.ReLU(), nt.Dense(32), nt.ReLU(), nt.Dense(4)]
    net = nt.Net(layers, 6, nt.SoftmaxCrossEntropy(), device="cpu")
    nt.Trainer(net, batch_size=32).fit(*rows(8000), epochs=4, progress=False)
    before = net.evaluate(*rows(2048))["loss"]
    nt.Trainer(net, batch_size=16).fit(*rows(128), epochs=100, progress=False)
    assert net.evaluate(*rows(2048))["loss"] < 1.5 * before  # at the rate of a short fit it doubles


def test_a_loaded_net_moves_as_far_as_its_first_loss_shows_that_it_must(device):
    def rate(sign, batch_size, steps=20):
        (x, y), trainer = table(0.1, 64), nt.Trainer(trained_regressor(device), batch_size=batch_size)
        trainer.fit(x, sign * y, steps=steps, progress=False)
        return trainer.solvers["first"].lr

    for_novelty, for_brevity = 2 / 0.1, 10**0.5
    assert rate(-1, 32) == pytest.approx(for_novelty * for_brevity * rate(1, 32), rel=0.1)
    assert rate(-1, 4) == rate(1, 4)  # too few to tell
    assert rate(-1, 32, steps=2) == 0.06  # all that so brief a fit bears


def test_a_net_that_knows_only_the_targets_mean_has_much_to_learn():
    def unexplained(mean):
        (x, y), net = table(0, 320), regressor()
        nt.Trainer(net, AdamW(0.01), batch_size=32).fit(x, mean + x[:, 5:], epochs=60, progress=False)
        nt.Trainer(net, batch_size=32).fit(x, mean + y, epochs=10, progress=False)
        return net.evaluate(x, mean + y)["loss"] / y.var()

    assert unexplained(0) < 0.3 and unexplained(20) < 0.3


@pytest.mark.parametrize("weight", [0.01, 100])
def test_weights_on_the_loss_and_the_samples_do_not_pass_for_a_good_fit(weight):
    def rate(loss_weight, sample_weight=None):
        net = nt.Net(
            [nt.Dense(32, name="first"), nt.ReLU(), nt.Dense(32), nt.Dense(3, name="head")], 6, losses
        )
        nt.Trainer(net, AdamW(0.03)).fit(x, {"head": y}, epochs=40, progress=False)
        net.loss_weights["head"] = loss_weight
        trainer = nt.Trainer(net, batch_size=32)
        trainer.fit(
            x, {"head": (y + 1) % 3}, sample_weight=sample_weight, shuffle=False, epochs=1, progress=False
        )
        return trainer.solvers["first"].lr

    x, losses = table(0, 320)[0], {"head": nt.SoftmaxCrossEntropy()}
    y = x[:, :3].argmax(1)
    over_unmeasured = 2 / 0.75 * 20 ** ((1 - 0.75) / 2)  # for the novelty, and for so brief a fit
    assert rate(weight) == rate(1) == pytest.approx(over_unmeasured * rate(1, np.arange(320) >= 32), rel=0.05)


@pytest.mark.parametrize("moment", [1, 15])
def test_fine_tuning_resumes_with_the_same_bits(tmp_path, moment):
    def script(path, *callbacks):
        trainer = nt.Trainer(trained_regressor(), batch_size=16, checkpoint=path)
        trainer.fit(*table(0.1, 96), epochs=20, callbacks=callbacks, progress=False)
        return weights(trainer.net)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", crash_at(moment))
    np.testing.assert_array_equal(script(tmp_path / "run.h5"), script(None))


@pytest.mark.parametrize(
    ("loss", "factor", "momentum"), [(nt.BinaryCrossEntropy, 2, 0.7), (nt.MeanSquaredError, 1, 0.875)]
)
def test_only_a_classifier_is_retrained_with_more_decay_and_less_momentum(loss, factor, momentum):
    (net := trained_regressor()).replace(list(net.params)[-1].split(".")[0], nt.Dense(1))
    net.loss, (x, y), trainer = loss(), table(0.1, 96), nt.Trainer(net, batch_size=16)
    trainer.fit(x, 1.0 * (y > 0), epochs=20, progress=False)
    first, *_, head = trainer.solvers.values()
    assert first.weight_decay == pytest.approx(factor * head.weight_decay, rel=0.1) and head.weight_decay > 0
    assert first.betas[0] == head.betas[0] == momentum


def test_a_trained_table_given_a_few_noisy_labels_still_beats_a_blind_guess():
    rng = np.random.default_rng(0)
    meanings, x = rng.normal(size=(300, 3)), rng.integers(300, size=(3500, 8))
    scores = meanings[x].mean(1)[:, :2] * 5
    y = rng.gumbel(scores).argmax(1)
    table = nt.Embedding(300, 16, init=meanings @ rng.normal(size=(3, 16)) / 4)
    net = nt.Net([table, nt.GlobalAvgPool(axis=-1), nt.Dense(2)], 8, nt.SoftmaxCrossEntropy(), device="cpu")
    nt.Trainer(net, batch_size=32).fit(x[:500], y[:500], epochs=20, progress=False)
    assert net.evaluate(x[500:], y[500:])["loss"] < np.log(
        2
    )  # at the rate of other trained layers it is twice that


def test_a_stage_that_unfreezes_the_body_recalls_that_the_head_was_new(tmp_path):
    def rate(has_stages):
        (net := trained_regressor()).replace(list(net.params)[-1].split(".")[0], nt.Dense(1))
        trainer = nt.Trainer(net, batch_size=16)
        if has_stages:
            net.freeze("first")
            trainer.fit(*table(0.1, 96), epochs=5, progress=False)
            trainer.save(tmp_path / "run.h5")
            (trainer := nt.Trainer.load(tmp_path / "run.h5")).stage("whole")
            trainer.net.unfreeze("first")
        trainer.fit(*table(0.1, 96), epochs=5, progress=False)
        return trainer.solvers["first"].lr

    assert rate(True) == rate(False)


def test_an_autoencoder_of_few_samples_comes_near_their_principal_components():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 6)) @ rng.normal(size=(6, 60)) / 4 + rng.normal(0, 0.3, (600, 60))
    net = nt.Net(
        [nt.Dense(32), nt.ReLU(), nt.Dense(6), nt.Dense(60)], 60, nt.MeanSquaredError(), device="cpu"
    )
    nt.Trainer(net, batch_size=32).fit(x[:400], x[:400], epochs=60, progress=False)
    components = np.linalg.svd(x[:400], full_matrices=False)[2][:6]
    least = np.mean((x[400:] @ components.T @ components - x[400:]) ** 2)
    assert net.evaluate(x[400:], x[400:])["loss"] < 1.05 * least


def test_a_regressors_trained_table_follows_rows_that_have_drifted():
    rng = np.random.default_rng(0)
    x, (old, new) = rng.integers(400, size=(3000, 1)), rng.normal(size=(2, 400))
    net = nt.Net([nt.Embedding(400, 16), nt.Flatten(), nt.Dense(1)], 1, nt.MeanSquaredError(), device="cpu")
    table = net.params["embedding1.weight"].value
    table[...] = np.outer(old, net.params["dense1.weight"].value[0]) * 3
    net.params["dense1.weight"].value[...] += 0.01
    nt.Trainer(net, batch_size=32).fit(x, new[x], epochs=2, progress=False)
    assert net.evaluate(x, new[x])["loss"] < 0.005


def test_a_large_trained_net_is_moved_with_more_care():
    def rate(init):
        return nt.Trainer(nt.Net([nt.Dense(2000, name="wide", init=init)], 2000)).solvers["wide"].lr

    signs = np.resize([1, -1], 2000)
    boosted = rate(None) * 0.1**0.5 * 4  # as a trained linear regressor is, by its novelty
    assert rate(np.outer(signs, signs) / 6000**0.5) == pytest.approx(0.15 * 0.6 * 0.1 * boosted, rel=0.05)


def fitted(layers, shape, samples, epochs, **assigned):
    """The solvers after a fit's first step."""
    net = nt.Net(layers, shape, nt.SoftmaxCrossEntropy(), device="cpu")
    trainer = nt.Trainer(net, batch_size=16)
    for name, value in assigned.items():
        setattr(trainer.solvers["first"], name, value)
    x = np.random.default_rng(0).normal(size=(samples, *net.input_shape))
    stop = nt.Callback(nt.Trainer.stop, every=1)
    trainer.fit(x, np.arange(samples) % 2, epochs=epochs, callbacks=[stop], progress=False)
    return trainer.solvers


def convolutional():
    return [nt.Conv(4, 3, name="first"), nt.ReLU(), nt.Flatten(), nt.Dense(2, name="head")]


def test_only_weights_that_multiply_many_rows_are_whitened_in_full():
    chosen = fitted(convolutional(), (2, 10, 10), 64, epochs=1)
    assert {"left", "right"} <= chosen["first"].state["weight"].keys()
    assert not any(
        x.full_size for x in fit(nt.Trainer(dense_net(), batch_size=10), epochs=1).solvers.values()
    )


def test_a_small_head_beside_them_gets_more_whitening_and_their_filters_less():
    chosen = fitted(convolutional(), (2, 10, 10), 64, epochs=1)
    assert {"left", "sketch"} <= chosen["head"].state["weight"].keys() and chosen["head"].rank == 32
    assert chosen["first"].left_power < chosen["head"].left_power


@pytest.mark.parametrize("epochs, expected", [(2, [True, True]), (20, [True, False])])
def test_among_many_passes_only_the_first_layer_is_tracked(epochs, expected):
    net = nt.Net([nt.Dense(12), nt.ReLU(), nt.Dense(1)], 12, nt.MeanSquaredError())
    x = np.random.default_rng(0).standard_normal((64, 12))
    (trainer := nt.Trainer(net)).fit(x, x[:, :1], epochs=epochs, progress=False)
    assert [solver.tracked for solver in trainer.solvers.values()] == expected


@pytest.mark.parametrize("samples, epochs, rank", [(64, 20, 1), (64, 2, 32), (1600, 20, 11)])
def test_data_that_could_be_learnt_by_heart_is_hardly_whitened(samples, epochs, rank):
    chosen = fitted(convolutional(), (2, 10, 10), samples, epochs)
    assert chosen["head"].rank == rank and bool(chosen["first"].full_size) == (rank > 1)


def test_a_whole_number_that_is_assigned_its_present_value_is_not_chosen_again():
    assert fitted(convolutional(), (2, 10, 10), 64, epochs=1, full_size=0)["first"].full_size == 0
    assert fitted(convolutional(), (2, 10, 10), 64, epochs=20, rank=8)["first"].rank == 8


def unexplained(trainer, train, scale, offset=0):
    """The share of the targets' variance, after training on them in other units."""
    (x, y), (held_x, held_y) = table(0, 2000), table(0, 500)
    train(trainer, x, y * scale + offset)
    return trainer.net.evaluate(held_x, held_y * scale + offset)["loss"] / np.var(held_y * scale)


def on_arrays(trainer, x, y):
    trainer.fit(x, y, steps=600, progress=False)


def on_a_loader(trainer, x, y):
    trainer.fit(list(zip(np.split(x, 50), np.split(y, 50), strict=True)), steps=600, progress=False)


def in_a_loop(trainer, x, y):
    for rows in np.random.default_rng(0).integers(len(x), size=(600, 32)):
        trainer.step(x[rows], y[rows])


@pytest.mark.parametrize("train", [on_arrays, on_a_loader, in_a_loop])
@pytest.mark.parametrize("scale, offset", [(1000, 0), (1e5, 3e5)])
def test_large_targets_are_learnt_like_standardised_ones(train, scale, offset):
    usual, large = (
        unexplained(nt.Trainer(regressor(), batch_size=32), train, *x) for x in [(1,), (scale, offset)]
    )
    assert large < min(0.05, 5 * usual)


def last_rate(layers, x, y, loss=None, path="last", **options):
    """Over that of a trainer that has seen only small targets."""

    def rate(y):
        net = nt.Net([layer.clone() for layer in layers], x.shape[1], loss or nt.MeanSquaredError())
        (trainer := nt.Trainer(net)).step(x, y, **options)
        return trainer.solvers[path].lr

    return rate(y) / rate(0 * y)


def test_the_last_layer_is_hurried_only_by_what_it_has_to_make_up():
    x, y, plain = np.ones((8, 2)), np.full((8, 1), 256.0), [nt.Dense(4), nt.Dense(1, name="last")]
    assert last_rate(plain, x, y) == pytest.approx(1024, rel=0.05)
    assert last_rate(plain, 64 * x, y) == pytest.approx(16, rel=0.05)
    assert last_rate([nt.LayerNorm(), *plain], 64 * x, y) == pytest.approx(1024, rel=0.05)
    assert last_rate([nt.Embedding(99, 2), nt.Flatten(), *plain], 64 * x, y) == pytest.approx(1024, rel=0.05)
    assert last_rate([nt.Residual([nt.LayerNorm()]), *plain], 64 * x, y) == pytest.approx(16, rel=0.05)
    assert last_rate(plain, x, y * np.eye(8, 1)) == pytest.approx(128, rel=0.05)
    assert last_rate([*plain, nt.Normalize(0, 1e-3)], x, y) == 1
    assert last_rate([plain[0], plain[1].clone(init=np.full((1, 4), 100.0))], x, y) == 1
    assert last_rate(plain, x, y * (np.arange(8) > 1)[:, None], sample_weight=[1, 1, 0, 0, 0, 0, 0, 0]) == 1


class NinthDecile(nt.Loss):
    def function(self, outputs, targets):
        return np.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets)).sum(1)


class LogCounts(nt.Loss):
    def function(self, outputs, targets):
        return (np.exp(outputs) - targets * outputs).sum(1)


class SmoothRamp(nt.Activation):
    def function(self, x):
        return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@pytest.mark.parametrize(
    "after, loss, factor",
    [
        ([], NinthDecile(), 1024),
        ([], LogCounts(), 1),  # whose outputs are logarithms
        ([nt.LeakyReLU()], None, 1024),
        ([SmoothRamp()], None, 1024),
        ([nt.Sigmoid()], None, 1),
    ],
)
def test_any_loss_and_activation_that_need_large_outputs_are_known_by_what_they_do(after, loss, factor):
    layers = [nt.Dense(4), nt.Dense(1, name="last"), *after]
    assert last_rate(layers, np.ones((8, 2)), np.full((8, 1), 256.0), loss) == pytest.approx(factor, rel=0.05)


def test_a_correction_that_is_added_to_the_input_must_reach_the_targets():
    layers = [nt.Residual([nt.Dense(4), nt.ReLU(), nt.Dense(2, name="last")], name="block")]
    assert last_rate(layers, np.ones((8, 2)), np.full((8, 2), 256.0), path="block.last") > 500


def test_a_decay_that_would_hold_a_hurried_layer_down_is_warned_of():
    (x, y), trainer = table(0, 64), nt.Trainer(regressor())
    for solver in trainer.solvers.values():
        solver.weight_decay = 0.1
    with pytest.warns(
        UserWarning, match="your weight_decay of 0.1 will not let them; set the layer's wd_mult"
    ):
        trainer.fit(x, 1e4 * y, epochs=2, progress=False)


def test_a_run_on_large_targets_resumes_with_the_same_bits(tmp_path):
    def script(path, *callbacks):
        x, y = table(0, 200)
        trainer = nt.Trainer(regressor(), batch_size=20, checkpoint=path)
        trainer.fit(x, 1e4 * y, epochs=20, callbacks=callbacks, progress=False)
        return weights(trainer.net)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", crash_at(15))
    np.testing.assert_array_equal(script(tmp_path / "run.h5"), script(None))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_small_inputs_are_learnt_better_than_by_adamw_at_any_rate(form):
    def loss(*solver, **options):
        (x, y), (held_x, held_y) = table(0, 2000), table(0, 500)
        trainer = nt.Trainer(regressor(), *solver, batch_size=32, **options)
        trainer.fit(form(x / 200), y, steps=600, progress=False)
        return trainer.net.evaluate(held_x / 200, held_y)["loss"]

    assert loss() < min(loss(AdamW(lr), schedule=nt.schedules.Cosine()) for lr in (0.003, 0.01, 0.03, 0.1))


def test_one_quiet_sample_says_nothing_of_the_inputs():
    def rate(count):
        (trainer := nt.Trainer(regressor())).step(np.full((count, 6), 1e-6), np.zeros((count, 1)))
        return trainer.solvers["first"].lr

    assert rate(1) == nt.Trainer(regressor()).solvers["first"].lr == pytest.approx(rate(8) / 32, rel=0.05)


def test_a_wave_over_an_unscaled_input_is_learnt():
    def loss(seed):
        layers = [nt.Dense(40), nt.Tanh(), nt.Dense(40), nt.Tanh(), nt.Dense(1)]
        net = nt.Net(layers, 1, nt.MeanSquaredError(), seed=seed)
        nt.Trainer(net, batch_size=64).fit(x, np.sin(x * x / 3), steps=3000, progress=False)
        return net.evaluate(x, np.sin(x * x / 3))["loss"]

    x = np.linspace(0, 8, 1500)[:, None]
    assert np.median([loss(seed) for seed in range(3)]) < 0.03


def test_a_linear_model_finds_its_intercept_beside_large_inputs():
    rng = np.random.default_rng(0)
    x = rng.normal(200, 100, (3000, 4))
    y = x @ [[0.5], [-0.2], [0.1], [0.3]] - 100 + rng.normal(0, 10, (3000, 1))
    net = nt.Net([nt.Dense(1)], 4, nt.MeanSquaredError())
    nt.Trainer(net, batch_size=32).fit(x, y, steps=1500, progress=False)
    assert net.evaluate(x, y)["loss"] < 1.05 * np.mean((LinearRegression().fit(x, y).predict(x) - y) ** 2)


def test_a_very_brief_fit_beats_adamw_at_any_rate():
    def loss(*solver, **options):
        layers = [nt.Dense(64), nt.ReLU(), nt.Dense(32), nt.ReLU(), nt.Dense(10)]
        net = nt.Net(layers, 64, nt.SoftmaxCrossEntropy())
        nt.Trainer(net, *solver, batch_size=64, **options).fit(x / 16, y, steps=15, progress=False)
        return net.evaluate(x / 16, y)["loss"]

    x, y = load_digits(return_X_y=True)
    assert loss() < 0.6 * min(loss(AdamW(lr), schedule=nt.schedules.Cosine()) for lr in (0.01, 0.03, 0.1))


def test_the_decay_on_a_small_table_goes_by_the_root_of_the_batch():
    def decay(batch_size):
        trainer = nt.Trainer(regressor(), batch_size=batch_size)
        trainer.fit(
            *table(0, 256), epochs=20, progress=False, callbacks=[nt.Callback(nt.Trainer.stop, every=1)]
        )
        return trainer.solvers["first"].weight_decay

    assert decay(2) == pytest.approx(decay(32) / 4, rel=0.1)


@pytest.mark.parametrize(("loss", "share"), [(nt.MeanSquaredError, 0.5), (nt.BinaryCrossEntropy, 1)])
def test_dropout_stands_in_for_some_of_the_decay_of_a_regressor_alone(loss, share):
    def decay(rate):
        net = nt.Net([nt.Dense(16, name="first"), nt.ReLU(), nt.Dropout(rate), nt.Dense(1)], 8, loss())
        trainer = nt.Trainer(net, batch_size=32)
        trainer.fit(
            x, x[:, :1] > 0, epochs=20, progress=False, callbacks=[nt.Callback(nt.Trainer.stop, every=1)]
        )
        return trainer.solvers["first"].weight_decay

    x = np.random.default_rng(0).normal(size=(256, 8))
    assert decay(0.5) == pytest.approx(share * decay(0), rel=0.1)


@pytest.mark.parametrize("size", [1, 100])
def test_a_linear_model_comes_close_to_the_best_one(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 50))
    y = (x @ rng.normal(size=50) + rng.logistic(size=len(x)) > 0).astype(int)
    net, x = nt.Net([nt.Dense(2)], 50, nt.SoftmaxCrossEntropy()), size * x
    nt.Trainer(net, batch_size=32).fit(x, y, epochs=2 if size == 1 else 8, progress=False)
    best = log_loss(y, LogisticRegression(C=1e6).fit(x, y).predict_proba(x))
    assert net.evaluate(x, y)["loss"] < 1.03 * best


def test_only_a_first_fit_gets_a_higher_rate_for_being_brief():
    trainer, rates = nt.Trainer(regressor(), batch_size=20), []
    for steps in (40, 80):
        trainer.fit(*table(0, 2000), steps=steps, progress=False)
        rates.append(trainer.solvers["first"].lr)
    assert rates == [pytest.approx(0.075 * (1000 / 40) ** 0.4, rel=0.02), 0.075]


def rate_for(net, batch_size, steps, samples=None, **options):
    """That of the net's first layer, in a fit that sees each sample once unless there are fewer."""
    trainer = nt.Trainer(net, batch_size=batch_size, **options)
    x, y = table(0, samples or batch_size * steps * options.get("accumulate", 1))
    trainer.fit(x, y, steps=steps, progress=False, callbacks=[nt.Callback(nt.Trainer.stop, every=1)])
    return next(iter(trainer.solvers.values())).lr


def test_larger_updates_of_fresh_samples_get_a_higher_rate():
    assert [rate_for(regressor(), size, 1000) for size in (5, 20, 320)] == [0.051, 0.075, 0.16]
    assert rate_for(regressor(), 80, 1000, accumulate=4) == 0.16


def test_larger_updates_add_nothing_to_a_brief_run_a_large_net_or_many_passes():
    def wide():
        return nt.Net([nt.Dense(50_000), nt.ReLU(), nt.Dense(1)], 6, nt.MeanSquaredError())

    assert rate_for(regressor(), 320, 40) == rate_for(regressor(), 20, 40)
    assert rate_for(wide(), 100, 1000) == 0.075
    assert rate_for(regressor(), 320, 1000, 3200) == rate_for(regressor(), 20, 1000, 200)


@pytest.mark.parametrize(
    ("body", "boost"),
    [
        (lambda: [nt.GRU(4, False)], 4),
        (lambda: [nt.LSTM(4), nt.Dropout(0.1), nt.GlobalAvgPool()], 4),
        (lambda: [nt.GRU(4, False), nt.LayerNorm()], 2),
        (lambda: [nt.GRU(4, False), nt.Dense(4), nt.ReLU()], 2),
    ],
)
def test_a_classifier_that_reads_a_recurrent_state_gets_a_higher_rate(body, boost):
    net = nt.Net(
        [nt.Dense(4, name="first"), *body(), nt.Dense(3, name="last")], (5, 2), nt.SoftmaxCrossEntropy()
    )
    solvers = nt.Trainer(net).solvers
    assert solvers["last"].lr == pytest.approx(boost * solvers["first"].lr)


@pytest.mark.parametrize(("body", "boost", "vector_scale"), [(nt.Flatten, 1, 0.1), (lambda: nt.GRU(4), 4, 1)])
def test_the_last_layer_for_many_classes(body, boost, vector_scale):
    layers = [nt.Dense(4, name="first"), body(), nt.Dense(200, name="last")]
    first, *_, last = nt.Trainer(nt.Net(layers, (5, 2), nt.SoftmaxCrossEntropy())).solvers.values()
    assert (last.lr, last.vector_scale) == (pytest.approx(boost * first.lr), vector_scale)


def test_a_table_that_starts_small_is_not_held_back_by_that():
    def rate(size):
        table = nt.Embedding(50, 4, name="table", init=np.random.default_rng(0).normal(0, size, (50, 4)))
        return nt.Trainer(nt.Net([table], 1)).solvers["table"].lr

    assert rate(0.001) == rate(0.02) < rate(1) < rate(10)


def test_a_new_head_gets_its_rate_from_its_own_first_good_batch():
    def rate_after(y, new_head=False):
        if new_head:
            trainer.net.replace("last", nt.Dense(1))
        trainer.step(np.ones((8, 2)), np.full((8, 1), y))
        return trainer.solvers["last"].lr

    net = nt.Net([nt.Dense(4), nt.Dense(1, name="last")], 2, nt.MeanSquaredError())
    usual = (trainer := nt.Trainer(net)).solvers["last"].lr
    with pytest.raises(nt.NonFiniteError):
        rate_after(1e30)
    assert trainer.solvers["last"].lr == usual
    assert rate_after(256) == rate_after(1) == pytest.approx(1024 * usual, rel=0.05)
    assert rate_after(16, new_head=True) == pytest.approx(64 * usual, rel=0.05)
    net.replace("last", nt.Dense(2))
    assert trainer.solvers["last"].lr == usual


def test_a_placeholder_under_a_weight_of_0_has_no_say():
    def trained(placeholder):
        (x, y), counts = table(0, 64), np.random.default_rng(0).random((64, 3)) < 0.5
        net = nt.Net([nt.Dense(8), nt.ReLU(), nt.Dense(3)], 6, nt.MeanSquaredError())
        nt.Trainer(net).fit(
            x, np.where(counts, 50 * y, placeholder), sample_weight=counts, epochs=3, progress=False
        )
        return weights(net)

    np.testing.assert_array_equal(trained(-9999), trained(0))


def test_loaded_weights_do_not_inherit_the_rate_that_large_targets_needed():
    (x, y), trainer = table(0, 400), nt.Trainer(regressor(), batch_size=32)
    nt.Trainer(other := regressor(), batch_size=32).fit(x, y, epochs=20, progress=False)
    trainer.fit(x, 1e4 * y, epochs=5, progress=False)
    trainer.stage("other units")
    trainer.net.load_state_dict(other.state_dict())
    trainer.fit(x, y, epochs=5, progress=False)
    assert max(solver.lr for solver in trainer.solvers.values()) < 1


@pytest.mark.filterwarnings("ignore:fit took no step")
@pytest.mark.parametrize("moment", [19, 35])
def test_a_script_that_replaces_a_head_resumes_although_its_choices_have_moved_on(tmp_path, moment):
    def script(path, *callbacks):
        (x, y), trainer = table(0, 96), nt.Trainer(regressor(), batch_size=16, checkpoint=path)
        trainer.fit(x, 1000 * y, epochs=3, callbacks=callbacks, progress=False)
        trainer.net.replace(list(trainer.net)[-1], nt.Dense(1))
        trainer.fit(x, 1000 * y, epochs=6, callbacks=callbacks, progress=False)
        return weights(trainer.net)

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", crash_at(moment))
    np.testing.assert_array_equal(script(tmp_path / "run.h5"), script(None))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_the_first_batch_sets_the_same_rates_on_each_device_and_a_file_keeps_them(device, form, tmp_path):
    layers = [nt.Dense(4, name="first"), nt.ReLU(), nt.Dense(2, name="last")]
    trainer = nt.Trainer(nt.Net(layers, 2, nt.MeanSquaredError(), device=device))
    usual = trainer.solvers["first"].lr
    batch = form(np.full((8, 2), 1 / 64)), np.tile([256.0, -9999], (8, 1)), np.tile([1.0, 0], (8, 1))
    trainer.step(*batch)
    trainer.save(tmp_path / "run.h5")
    loaded = nt.Trainer.load(tmp_path / "run.h5", device=device)
    for each in (trainer, loaded):
        each.step(*(part[:4] for part in batch))
        each.stage("on")  # which chooses the rates again, from what the run has kept
    assert loaded.solvers["last"].lr == trainer.solvers["last"].lr > 100 * usual
    assert loaded.solvers["first"].lr == trainer.solvers["first"].lr
    assert trainer.step(*batch) == loaded.step(*batch)


def between_stages(trainer, look):
    trainer.stage("one")
    fit(trainer, epochs=12)
    trainer.stage("two")
    return fit(look(trainer), epochs=12)


def briefly_alone(trainer, look):
    fit(trainer, epochs=2).net.freeze(["conv", "norm"])
    (trainer := look(trainer)).solvers["head"].lr *= 0.5
    trainer.net.unfreeze("conv")
    return fit(trainer, epochs=4)


def for_smaller_targets(trainer, look):
    trainer.net.loss = nt.MeanSquaredError()
    fit(trainer, X, 1000 * X[:, 0, :3], epochs=2).net.replace("head", nt.Dense(3, init="normal"))
    return fit(look(trainer), X, X[:, 0, :3], epochs=4)


@pytest.mark.parametrize("script", [between_stages, briefly_alone, for_smaller_targets])
@pytest.mark.parametrize("look", [lambda trainer: (trainer.report(), trainer)[1], copy.copy])
def test_a_look_or_a_copy_between_edits_changes_nothing(script, look):
    plain, seen = (script(nt.Trainer(conv_net(), batch_size=20), each) for each in (lambda x: x, look))
    np.testing.assert_array_equal(weights(seen.net), weights(plain.net))


def test_a_new_trainer_is_tuned_with_the_whitening_that_a_fit_would_have():
    trainer = nt.Trainer(conv_net(), batch_size=20)
    tuning = trainer.tune_multipliers(X, Y, steps=100, progress=False)
    assert trainer.steps == 0 and np.isfinite(tuning.loss)


def test_a_file_whose_rules_are_unknown_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(choice.EDITIONS, 99, choice.Rules)
        fit(nt.Trainer(dense_net()), steps=1).save(tmp_path / "run.h5")
    with pytest.raises(nt.FileFormatError, match="choice_edition must be one of 1, 2, .*not 99"):
        nt.Trainer.load(tmp_path / "run.h5")
