"""Lock-free threads: their results vary, but their bookkeeping must not."""

import itertools
import threading

import numpy as np
import pytest
from scipy import sparse
from support import snapshot

import nettk as nt
import solvers

COUNT, BATCH = 803, 8


def private_features():
    """No two samples share a feature, so the order of the updates makes no difference."""
    return sparse.eye_array(COUNT, dtype=np.float32).tocsr(), np.linspace(1, 2, COUNT, dtype=np.float32)


def linear(lazy=True, solver=None, **options):
    net = nt.Net([nt.Dense(1, bias=False, lazy=lazy)], COUNT, nt.MeanSquaredError(), device="cpu")
    return nt.Trainer(net, solver or solvers.SGD(1), batch_size=BATCH, **options)


def weight(trainer):
    return trainer.net.state_dict()["dense1.weight"][0]


@pytest.mark.parametrize(("threads", "accumulate"), [(2, 1), (3, 2)])
def test_every_sample_is_taken_once_an_epoch(threads, accumulate):
    alone, team = linear(accumulate=accumulate), linear(accumulate=accumulate)
    threads_before = nt.get_threads()
    alone.fit(*private_features(), epochs=3, progress=False)
    team.fit(*private_features(), epochs=3, progress=False, hogwild=threads)
    np.testing.assert_allclose(weight(team), weight(alone), atol=1e-6)
    assert team.history["loss"] == pytest.approx(alone.history["loss"])
    assert team.steps == alone.steps == team.solvers["dense1"].state["weight"]["step"]
    assert nt.get_threads() == threads_before
    assert not [thread for thread in threading.enumerate() if "hogwild" in thread.name]


class Spy(nt.Layer):
    def forward(self, x):
        SEEN.add(threading.current_thread())
        return x, lambda dy: dy


SEEN = set()


def test_threads_learn_a_dense_net_together():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 10))
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    layers = [nt.Dense(32), nt.ReLU(), Spy(), nt.Dropout(0.1), nt.Dense(2)]
    net = nt.Net(layers, 10, nt.SoftmaxCrossEntropy(), device="cpu")
    trainer = nt.Trainer(net, solvers.Adam(0.01), batch_size=32, schedule=nt.schedules.Cosine())
    trainer.fit(x, y, epochs=10, progress=False, hogwild=2)
    assert net.evaluate(x, y)["accuracy"] > 0.9
    assert len(SEEN) == 2


def test_checkpoints_are_taken_with_all_threads_at_rest(tmp_path):
    path, seen = tmp_path / "run.h5", {}
    trainer = linear(checkpoint=path, checkpoint_every=30)
    start = weight(trainer)

    def look(trainer):
        seen[trainer.steps] = snapshot(trainer)
        if trainer.steps % 30 == 10 and trainer.steps > 30:
            saved = nt.Trainer.load(path, "cpu")
            assert snapshot(saved) == seen[trainer.steps - 10]
            assert (weight(saved) != start).sum() == saved.steps * BATCH

    trainer.fit(
        *private_features(), steps=80, progress=False, hogwild=2, callbacks=nt.Callback(look, every=10)
    )
    assert list(seen) == list(range(10, 81, 10))
    resumed = nt.Trainer.load(path, "cpu")
    resumed.fit(*private_features(), epochs=1, progress=False)
    assert (weight(resumed) != start).all()


def test_a_bad_batch_is_skipped_or_named():
    x, y = private_features()
    y[[100, 333]] = np.nan
    alone, team = linear(on_nonfinite="skip"), linear(on_nonfinite="skip")
    for trainer, threads in ((alone, None), (team, 2)):
        with pytest.warns(RuntimeWarning, match="skipped"):
            trainer.fit(x, y, epochs=2, progress=False, hogwild=threads)
    assert (team.steps, team.skipped) == (alone.steps, 4)
    np.testing.assert_allclose(weight(team), weight(alone), atol=1e-6)
    with pytest.raises(nt.NonFiniteError, match="the target is not finite in row (100|333)"):
        (trainer := linear()).fit(x, y, epochs=1, progress=False, hogwild=2)
    assert np.isfinite(weight(trainer)).all()


def test_the_updates_before_an_error_in_a_layer_are_counted():
    calls = itertools.count()

    class Flaky(nt.Layer):
        def forward(self, x):
            if next(calls) == 70:
                raise OSError("once")
            return x, lambda dy: dy

    def trainer():
        layers = [nt.Dense(1, bias=False, lazy=True), Flaky()]
        net = nt.Net(layers, COUNT, nt.MeanSquaredError(), device="cpu")
        return nt.Trainer(net, solvers.SGD(1), batch_size=BATCH)

    with pytest.raises(OSError, match="once"):
        (team := trainer()).fit(*private_features(), epochs=1, progress=False, hogwild=2)
    team.fit(*private_features(), epochs=1, progress=False, hogwild=2)
    (alone := trainer()).fit(*private_features(), epochs=1, progress=False)
    np.testing.assert_allclose(weight(team), weight(alone), atol=1e-6)


def test_what_cannot_be_right_is_refused():
    x, y = private_features()
    net = nt.Net([nt.Dense(2), nt.BatchNorm(), nt.Dense(1)], COUNT, nt.MeanSquaredError(), device="cpu")
    for trainer, arguments, message in [
        (nt.Trainer(net, solvers.SGD()), (x, y), "the batch norm 'batchnorm1'"),
        (linear(False, solvers.LBFGS()), (x, y), "LBFGS"),
        (linear(), ([(x, y)],), "augment or an iterable"),
    ]:
        with pytest.raises(ValueError, match=f"hogwild does not combine with {message}"):
            trainer.fit(*arguments, epochs=1, hogwild=2)
        assert trainer.steps == 0
    with pytest.raises(ValueError, match="hogwild"):
        linear().fit(x, y, epochs=1, hogwild=0)
    trainer = nt.Trainer(nt.Net([nt.Dense(2)], COUNT, nt.SoftmaxCrossEntropy(), device="cpu"), batch_size=4)
    with pytest.raises(ValueError, match="hogwild does not combine with per_class"):
        trainer.fit(x, np.arange(len(y)) % 2, epochs=1, per_class=2, hogwild=2)


def test_a_gpu_is_refused(cupy):
    trainer = linear()
    trainer.net.to("cuda")
    with pytest.raises(ValueError, match="hogwild does not combine with a GPU"):
        trainer.fit(*private_features(), epochs=1, hogwild=2)
