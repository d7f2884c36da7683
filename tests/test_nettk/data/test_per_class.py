"""Batches of a few samples for each class, and data whose size `augment` changes."""

from collections import Counter

import h5py
import numpy as np
import pytest
import scipy.sparse
from support import snapshot

import nettk as nt
import solvers

Y = np.repeat(np.arange(5), [9, 6, 4, 3, 2])
X = np.float32(np.c_[np.arange(len(Y)), Y]) / 10


def trainer(**options):
    net = nt.Net([nt.Dense(3)], 2, nt.MetricLoss(), device="numpy")
    return nt.Trainer(net, solvers.Adam(0.01), batch_size=6, **options)


def test_each_batch_has_so_many_of_each_of_its_classes():
    batches = []

    def note(x, y, rng):
        batches.append(np.rint(x * 10).astype(int))
        assert (batches[-1][:, 1] == y).all()
        return x

    trainer().fit(X, Y, epochs=20, per_class=3, augment=note, progress=False)
    assert len(batches) == 20 * 4
    for rows, labels in map(np.transpose, batches):
        assert list(Counter(labels).values()) == [3, 3]
        assert len(set(rows)) == (5 if 4 in labels else 6)  # only the class of two repeats a sample
    assert set(np.concatenate(batches)[:, 0]) == set(range(len(Y)))


def test_any_form_of_data_and_a_resumed_run_give_the_same_bits(tmp_path, monkeypatch):
    def trained(x, y, steps, **options):
        (run := trainer(**options)).fit(x, y, steps=steps, per_class=2, progress=False)
        return [value.tolist() for value in run.net.state_dict().values()]

    expected = trained(X, Y, 11)
    assert expected == trained(X, np.array(list("abcde"))[Y], 11)
    trained(X, Y, 6, checkpoint=tmp_path / "run.h5")
    assert expected == trained(X, Y, 11, checkpoint=tmp_path / "run.h5")
    with pytest.warns(UserWarning, match="other data"):
        trained(X + 1, Y, 12, checkpoint=tmp_path / "run.h5")
    np.testing.assert_allclose(trained(scipy.sparse.csr_array(X), Y, 11)[0], expected[0], atol=1e-5)
    monkeypatch.setattr("nettk.data.per_class.WHOLE", 1)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        assert expected == trained(file.create_dataset("x", data=X), file.create_dataset("y", data=Y), 11)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y), {"per_class": 4}, "multiple of 4 up to 20, not 6"),
        ((X, Y), {"per_class": 1}, "multiple of 1 up to 5"),
        ((X, Y), {"per_class": 0}, "per_class"),
        ((X, Y), {"per_class": 2, "shuffle": False}, "leave shuffle on"),
        (([(X, Y)],), {"per_class": 2}, "give both"),
    ],
)
def test_what_cannot_be_drawn_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        trainer().fit(*data, epochs=1, **options)


@pytest.mark.parametrize("is_loader", [False, True])
@pytest.mark.parametrize("is_map", [False, True])
def test_augment_may_crop_samples_and_their_maps_of_labels(is_map, is_loader):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 2, 6, 7)), rng.integers(3, size=(8, 6, 7) if is_map else 8)

    def crop(x, y, rng=None):
        return x[..., 1:5, :4], y[..., 1:5, :4] if is_map else y

    def trained(*data, **options):
        layers = [nt.Conv(3, 1)] if is_map else [nt.Flatten(), nt.Dense(3)]
        net = nt.Net(layers, (2, 4, 4), nt.SoftmaxCrossEntropy(), device="numpy")
        run = nt.Trainer(net, solvers.SGD(0.1), batch_size=4)
        run.fit(*([[data]] if is_loader else data), epochs=2, progress=False, **options)
        return snapshot(run)

    assert trained(x, y, augment=crop) == trained(*crop(x, y), augment=lambda x, y, rng: x)
    with pytest.raises(ValueError, match=r"result of augment: x has shape \(\d, 2, 6, 7\)"):
        trained(x, y, augment=lambda x, y, rng: x)
    with pytest.raises(ValueError, match="metrics need validation"):
        trained(x, y, augment=crop, metrics=[np.array_equal])


def test_a_new_batch_size_is_taken_up_at_the_next_epoch():
    def halve(trainer):
        trainer.batch_size = 4

    history = trainer().fit(X, Y, epochs=3, per_class=2, callbacks=[halve], progress=False)
    assert history["steps"] == [4, 10, 16]


def test_a_new_seed_waits_for_the_next_epoch():
    def weights(seed_at_step_2, steps):
        (run := trainer()).fit(X, Y, per_class=2, steps=2, progress=False)
        run.seed = seed_at_step_2
        run.fit(X, Y, per_class=2, steps=steps, progress=False)
        return run.net.state_dict()["dense1.weight"].tolist()

    assert weights(1, steps=4) == weights(0, steps=4)
    assert weights(1, steps=5) != weights(0, steps=5)
