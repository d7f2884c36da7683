"""A metric counts the same targets, with the same weights, as the built-in score beside it."""

from functools import partial

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, log_loss, mean_squared_error, r2_score

import nettk as nt
import solvers

RNG = np.random.default_rng(0)


def scores(net, x, y, **options):
    history = nt.Trainer(net, solvers.SGD(0.01)).fit(x, y, epochs=1, progress=False, **options)
    return {name: values[-1] for name, values in history.items()}


@pytest.mark.parametrize(
    ("layer", "shape", "weighed"),
    [(nt.Conv(4, 1), (4, 4, 4), (4, 4)), (nt.Conv(3, 1), (3, 4, 4), (4, 4)), (nt.Dense(4), (4, 4), (4,))],
)
def test_weights_for_each_position(layer, shape, weighed):
    (x, y), weights = RNG.normal(size=(2, 6, *shape)), RNG.integers(3, size=(6, *weighed))
    net = nt.Net([layer], shape, nt.MeanSquaredError())
    found = scores(net, x, y, validation=(x, y, weights), metrics={"mse": mean_squared_error})
    assert found["val_mse"] == pytest.approx(found["val_loss"], rel=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_batches_of_which_only_some_have_weights(order):
    x, y, net = RNG.normal(size=(20, 3)), RNG.normal(size=20), nt.Net([nt.Dense(1)], 3, nt.MeanSquaredError())
    batches = [(x[:10], y[:10]), (x[10:], y[10:], RNG.random(10) ** 4)][::order]
    found = scores(net, x, y, validation=batches, metrics={"mse": mean_squared_error})
    assert found["val_mse"] == pytest.approx(found["val_loss"], rel=1e-5)


def test_an_ignored_label_that_is_a_string():
    x, y = RNG.normal(size=(60, 4)), RNG.choice(["_pad", "a", "b"], 60)
    net = nt.Net([nt.Dense(3)], 4, nt.SoftmaxCrossEntropy(ignore_label=0))
    found = scores(net, x, y, validation=(x, y), metrics=[accuracy_score])
    assert found["val_accuracy_score"] == pytest.approx(found["val_accuracy"])


def test_a_hinges_labels_in_two_codings():
    x, y = RNG.normal(size=(60, 4)), RNG.integers(2, size=60)
    for trained, held_out in (2 * y - 1, y), (y, 2 * y - 1):
        net = nt.Net([nt.Dense(1)], 4, nt.Hinge())
        found = scores(net, x, trained, validation=(x, held_out), metrics=[accuracy_score])
        assert found["val_accuracy_score"] == pytest.approx(found["val_accuracy"])


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_a_held_out_target_may_be_missing_only_if_it_has_no_weight(shape):
    (x, y), weights = RNG.normal(size=(2, 6, 2)), np.ones(shape)
    net, missing = nt.Net([nt.Dense(2)], 2, nt.MeanSquaredError()), y.copy()
    missing[3, 0], weights.reshape(6, -1)[3, 0] = np.nan, 0
    found = scores(net, x, y, validation=(x, missing, weights))
    assert found["val_loss"] == pytest.approx(net.evaluate(x, y, weights)["loss"])
    missing[4, 1] = np.nan
    with pytest.raises(ValueError, match="y is not finite in row 4"):
        scores(net, x, y, validation=(x, missing, weights))


@pytest.mark.filterwarnings("error")
def test_an_augment_that_moves_targets_away_from_their_weights_is_pointed_out():
    (x, y), weights = RNG.normal(size=(2, 8, 1, 4, 4)), RNG.random((8, 4, 4))
    net = nt.Net([nt.Conv(1, 1)], (1, 4, 4), nt.MeanSquaredError())
    scores(net, x, y, sample_weight=weights, augment=lambda x, y, rng: (2 * x, y))
    with pytest.warns(UserWarning, match="a sample_weight for each position stays where it is"):
        scores(net, x, y, sample_weight=weights, augment=lambda x, y, rng: (x[..., ::-1], y[..., ::-1]))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape", "loss", "labels"),
    [
        (nt.GRU(2), (5, 3), nt.SoftmaxCrossEntropy(), (5,)),
        (nt.Conv(2, 1), (3, 4, 4), nt.SoftmaxCrossEntropy(ignore_label=255), (4, 4)),
        (nt.Conv(1, 1), (3, 4, 4), nt.BinaryCrossEntropy(), (1, 4, 4)),
        (nt.GRU(1), (5, 3), nt.BinaryCrossEntropy(), (5, 1)),
    ],
)
def test_scikit_learns_metrics_count_each_position_and_ones_own_get_the_maps(
    layer, shape, loss, labels, is_weighted
):
    x, y = RNG.normal(size=(9, *shape)), RNG.integers(2, size=(9, *labels))
    metrics = {
        "right": accuracy_score,
        "log": log_loss,
        "axes": lambda y, found, sample_weight=None: found.ndim,
    }
    validation = x, y, np.arange(9) if is_weighted else None
    found = scores(nt.Net([layer.clone()], shape, loss.clone()), x, y, validation=validation, metrics=metrics)
    assert found["val_right"] == pytest.approx(found["val_accuracy"])
    assert found["val_log"] == pytest.approx(found["val_loss"], rel=1e-5)
    assert found["val_axes"] == y.ndim


def test_positions_are_not_made_of_features_or_of_what_is_averaged_by_sample():
    x, y = RNG.normal(size=(9, 1, 3)), RNG.integers(2, size=(9, 5))
    net = nt.Net([nt.Dense(3)], (1, 3), nt.MeanSquaredError())
    assert scores(net, x, x, metrics=[r2_score])["r2_score"] == pytest.approx(r2_score(x[:, 0], net(x)[:, 0]))
    net = nt.Net([nt.Embedding(2, 3), nt.GRU(2)], 5, nt.SoftmaxCrossEntropy())
    f1 = partial(f1_score, average="samples", zero_division=0)
    assert scores(net, y, y, metrics={"f1": f1})["f1"] == f1(y, net.predict(y))


def test_a_metric_that_hides_a_heads_loss_warns():
    x, net = np.ones((9, 1)), nt.Net([nt.Dense(1, name="a")], 1, {"a": nt.MeanSquaredError()})
    with pytest.warns(UserWarning, match="'val_a_loss' takes the place of the built-in score"):
        scores(net, x, {"a": x}, validation=(x, {"a": x}), metrics={"a_loss": lambda *_: 7})


def test_a_head_whose_samples_all_weigh_nothing_gives_its_metric_none():
    x, y = RNG.normal(size=(2, 9, 1))
    net = nt.Net(
        [nt.Dense(1, name="a"), nt.Dense(1, name="b")], 1, dict.fromkeys("ab", nt.MeanSquaredError())
    )
    y, metrics = dict.fromkeys("ab", y), {"a": {"count": lambda y, found: len(y)}}
    assert scores(net, x, y, validation=(x, y, {"a": np.zeros(9)}), metrics=metrics)["val_a_count"] == 0


def test_a_mask_as_the_weights():
    (x, y), net = RNG.normal(size=(2, 20, 1)), nt.Net([nt.Dense(1)], 1, nt.MeanSquaredError())
    found = scores(net, x, y, validation=(x, y, mask := x[:, 0] > 0), metrics=[r2_score])
    assert found["val_r2_score"] == pytest.approx(r2_score(y[mask], net(x[mask])))
