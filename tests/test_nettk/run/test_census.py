"""What a trainer with no solver makes of a user's own batches."""

import copy
from itertools import islice

import numpy as np
import pytest
import scipy.sparse
from support.runs import Crash, crash_at

import nettk as nt

RNG = np.random.default_rng(0)
X = RNG.normal(size=(960, 6)).astype(np.float32)
Y = (X[:, 0] * X[:, 1] + RNG.normal(0, 0.5, len(X)) > 0).astype(int)
ORDERS = {
    "shuffled": lambda rng, count: rng.permutation(count),
    "fixed": lambda rng, count: np.arange(count),
    "drawn": lambda rng, count: rng.integers(count, size=count),
}


def classifier(device="cpu"):
    layers = [nt.Dense(16, name="first"), nt.ReLU(), nt.Dense(2)]
    return nt.Net(layers, 6, nt.SoftmaxCrossEntropy(), device=device)


def stream(x=X, y=Y, size=32, order="shuffled"):
    rng = np.random.default_rng(1)
    while True:
        for rows in ORDERS[order](rng, len(y)).reshape(-1, size):
            yield x[rows], y[rows]


def looped(trainer, batches, count):
    for batch in islice(batches, count):
        trainer.step(*batch)
    return trainer


def epoch_steps(trainer):
    return trainer._run_state.choice.census.epoch_steps


def assert_alike(trainer, other):
    assert repr(trainer.solvers) == repr(other.solvers)
    for name, weights in trainer.net.state_dict().items():
        np.testing.assert_array_equal(weights, other.net.state_dict()[name])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("size", [4, 15, 120, 960])
def test_an_epoch_is_counted_to_within_a_factor_of_two(order, size):
    batches = len(X) // size
    trainer = looped(nt.Trainer(classifier()), stream(size=size, order=order), max(12 * batches, 200))
    assert batches / 2 <= epoch_steps(trainer) <= 2 * batches


def test_sparse_batches_accumulated_ones_and_each_device_are_counted_alike(device):
    plain = epoch_steps(looped(nt.Trainer(classifier(device)), stream(size=64), 120))
    sparse = looped(nt.Trainer(classifier(device)), stream(scipy.sparse.csr_array(X), size=64), 120)
    accumulated = looped(nt.Trainer(classifier(device), accumulate=3), stream(size=64), 120)
    assert 8 <= plain <= 30 and 8 <= epoch_steps(sparse) <= 30
    assert epoch_steps(accumulated) == pytest.approx(plain / 3, rel=0.5)


def test_batches_on_the_gpu_are_counted_alike(cupy):
    on_gpu = looped(nt.Trainer(classifier("cuda")), (map(cupy.asarray, x) for x in stream(size=120)), 80)
    assert epoch_steps(on_gpu) == epoch_steps(looped(nt.Trainer(classifier()), stream(size=120), 80)) > 1


def fresh(rng):
    return rng.normal(size=(32, 6)), rng.integers(2, size=32)


def augmented(rng):
    return X[:32] + rng.normal(0, 0.01, (32, 6)), Y[:32]


def letters(rng):
    """Few inputs, whose targets are left to chance."""
    return X[rng.integers(40, size=32)], rng.integers(2, size=32)


@pytest.mark.parametrize("draw", [fresh, augmented, letters])
def test_data_that_cannot_be_learnt_by_heart_is_not_taken_for_a_small_set(draw):
    rng = np.random.default_rng(0)
    assert epoch_steps(looped(nt.Trainer(classifier()), iter(lambda: draw(rng), None), 1000)) is None


def test_a_stream_of_rare_tokens_is_learnt_by_heart_no_more_than_arrays_of_them():
    def loss(train):
        net = nt.Net([nt.Embedding(1000, 8), nt.Flatten(), nt.Dense(2)], 4, nt.SoftmaxCrossEntropy())
        train(nt.Trainer(net, batch_size=32))
        return net.evaluate(x[1600:], y[1600:])["loss"]

    rng = np.random.default_rng(0)
    x = (1000 * rng.random((4000, 4)) ** 3).astype(int)
    y = (rng.normal(size=1000)[x].sum(1) + rng.logistic(size=len(x)) > 0).astype(int)
    data, length = (x[:1600], y[:1600]), {"steps": 1500, "progress": False}
    bound = 1.1 * loss(lambda trainer: trainer.fit(*data, **length))
    assert loss(lambda trainer: looped(trainer, stream(*data), 1500)) < bound
    assert loss(lambda trainer: trainer.fit(stream(*data), **length)) < bound


def test_a_loop_under_a_schedule_of_set_length_is_chosen_for_like_such_a_fit():
    def first_rate(schedule, steps=None):
        trainer = nt.Trainer(classifier(), schedule=schedule, batch_size=32)
        if steps:
            trainer.fit(np.tile(X, (4, 1)), np.tile(Y, 4), steps=steps, progress=False)
        else:
            trainer.step(X[:32], Y[:32])
        return trainer.solvers["first"].lr

    cosine, warm_up = nt.schedules.Cosine(100), nt.schedules.Table(np.linspace(0.05, 1, 20))
    assert first_rate(cosine) == first_rate({"*": cosine}) == first_rate(None, steps=100) == 0.2
    assert first_rate(nt.schedules.Step(100)) == first_rate(warm_up) == 0.04  # which may stay at the peak


def test_a_schedule_that_is_given_on_the_way_gets_the_rate_that_suits_it():
    trainer = looped(nt.Trainer(classifier()), stream(), 10)
    assert trainer.solvers["first"].lr == 0.1
    trainer.schedule = None
    assert looped(trainer, stream(), 1).solvers["first"].lr == 0.04


def test_a_trial_step_on_one_sample_does_not_set_the_size_of_the_batch():
    trainer = looped(nt.Trainer(classifier()), stream(size=1), 1)
    assert looped(trainer, stream(), 3)._run_state.choice.census.update_size == 32


def test_a_fit_that_carries_on_a_loop_goes_by_its_own_data():
    def decay(trainer):
        trainer.fit(X, Y, callbacks=[nt.Callback(nt.Trainer.stop, every=1)], progress=False)
        return trainer.solvers["first"].weight_decay

    trainer = looped(nt.Trainer(classifier(), batch_size=32), stream(X[:32], Y[:32]), 100)
    assert (
        trainer.solvers["first"].weight_decay
        > decay(trainer)
        == decay(nt.Trainer(classifier(), batch_size=32))
    )


def test_a_loader_is_tuned_for_whatever_the_trainers_batch_size():
    batches = list(islice(stream(size=4), 60))
    first, second = (
        nt.Trainer(classifier(), batch_size=size).tune_multipliers(batches, steps=40, progress=False)
        for size in (4, 128)
    )
    assert (first.previous_loss, first.multipliers) == (second.previous_loss, second.multipliers)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loader_is_chosen_for_by_its_own_batches(accumulate):
    arrays = nt.Trainer(classifier(), batch_size=8, accumulate=accumulate)
    arrays.fit(X, Y, epochs=5, shuffle=False, progress=False)
    loader = nt.Trainer(classifier(), accumulate=accumulate)
    loader.fit(list(islice(stream(size=8, order="fixed"), 120)), epochs=5, progress=False)
    assert_alike(loader, arrays)


@pytest.mark.parametrize("moment", [1, 20, 70, 333])
def test_a_saved_loop_carries_on_with_the_same_bits(moment, tmp_path):
    trainer = looped(nt.Trainer(classifier()), batches := stream(), moment)
    trainer.save(tmp_path / "run.h5")
    rest = list(islice(batches, 500))
    assert_alike(looped(nt.Trainer.load(tmp_path / "run.h5", "cpu"), rest, 500), looped(trainer, rest, 500))
    assert trainer.solvers["first"].weight_decay > 0.01


@pytest.mark.parametrize("moment", [20, 150])
def test_a_fit_on_an_endless_stream_resumes_with_the_same_bits(moment, tmp_path):
    def script(path, *callbacks):
        trainer = nt.Trainer(classifier(), checkpoint=path, accumulate=2)
        trainer.fit(stream(), steps=300, callbacks=callbacks, progress=False)
        return trainer

    with pytest.raises(Crash):
        script(tmp_path / "run.h5", crash_at(moment))
    assert_alike(script(tmp_path / "run.h5"), script(None))


def test_neither_a_look_nor_a_bad_batch_changes_the_count():
    plain, disturbed = looped(nt.Trainer(classifier()), stream(), 200), nt.Trainer(classifier())
    for x, y in islice(stream(), 200):
        with pytest.raises(nt.NonFiniteError):
            disturbed.step(x * np.nan, y)
        disturbed.step(x, y)
        disturbed.report()
    assert_alike(copy.copy(disturbed), plain)


@pytest.mark.parametrize(("size", "rank"), [(1, 0), (100, 8)])
def test_only_a_layer_with_large_inputs_keeps_its_whitening_on_few_labels(size, rank):
    trainer = looped(nt.Trainer(classifier()), stream(size * X[:64], Y[:64]), 100)
    assert trainer.solvers["first"].rank == rank


@pytest.mark.parametrize(("schedule", "rank"), [(None, 2), (nt.schedules.Linear(200), 8)])
def test_a_layer_with_offset_inputs_keeps_it_if_the_runs_end_is_known(schedule, rank):
    trainer = looped(nt.Trainer(classifier(), schedule=schedule), stream(0.3 * X[:64] + 1, Y[:64]), 100)
    assert trainer.solvers["first"].rank == rank


def test_a_new_stage_counts_anew():
    trainer = looped(nt.Trainer(classifier()), stream(X[:64], Y[:64]), 100)
    assert epoch_steps(trainer) <= 2
    trainer.stage("more data")
    assert epoch_steps(looped(trainer, stream(), 10)) is None


@pytest.mark.parametrize("order", ["shuffled", "fixed", "fresh"])
def test_a_loaders_epochs_give_the_length_only_if_its_samples_recur(order):
    rng, batches = np.random.default_rng(2), stream(order=order)

    class Loader:
        def __iter__(self):
            fresh = ((rng.normal(size=(32, 6)), Y[:32]) for _ in range(30))
            return fresh if order == "fresh" else islice(batches, 30)

    (trainer := nt.Trainer(classifier())).fit(Loader(), epochs=8, progress=False)
    assert epoch_steps(trainer) == (None if order == "fresh" else 30)
