"""A metric judges the same samples, with the same importance, as the built-in scores beside it."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics
from support.runs import X, Y, dense_net, fit

import nettk as nt
from solvers import SGD

WEIGHTS = np.random.default_rng(1).integers(4, size=len(X))


def scores(net, y, *more, metrics):
    history = fit(
        nt.Trainer(net, SGD(0.3)), X, y, epochs=3, validation=(X, y, *more), metrics=metrics
    ).history
    return {name: values[-1] for name, values in history.items()}


@pytest.mark.parametrize(("classes", "outputs"), [("cab", 3), ("ba", 2), ("ba", 1), ("ab", 1)])
def test_the_order_of_the_classes_does_not_matter(classes, outputs):
    loss = nt.SoftmaxCrossEntropy() if outputs > 1 else nt.BinaryCrossEntropy()
    net = nt.Net([nt.Flatten(), nt.Dense(outputs)], (1, 6), loss)
    net.classes, y = list(classes), np.array(list("abc"))[X[:, 0, : len(classes)].argmax(1)]
    chosen = {
        "log": metrics.log_loss,
        "auc": lambda y, y_score: metrics.roc_auc_score(y, y_score, multi_class="ovr"),
    }
    if len(classes) == 2:
        chosen |= {label: partial(metrics.average_precision_score, pos_label=label) for label in classes}
    found = scores(net, y, metrics=chosen)
    assert found["val_log"] == pytest.approx(found["val_loss"], rel=1e-5)
    p = net.predict_proba(X).reshape(len(X), -1)
    p = np.hstack([1 - p, p]) if outputs == 1 else p
    assert found["val_auc"] == pytest.approx(
        np.mean([metrics.roc_auc_score(y == x, p[:, k]) for k, x in enumerate(classes)])
    )
    for k, label in enumerate(classes if len(classes) == 2 else ""):
        assert found[f"val_{label}"] == pytest.approx(metrics.average_precision_score(y == label, p[:, k]))


@pytest.mark.parametrize("weights", [(), (WEIGHTS,)])
@pytest.mark.parametrize("pixels", [(), (2,)])
def test_weights_and_ignored_labels_count_as_in_the_built_in_scores(weights, pixels):
    layers = [nt.Flatten(), nt.Dense(3 * max(pixels, default=1)), nt.Reshape((3, *pixels))]
    net = nt.Net(layers, (1, 6), nt.SoftmaxCrossEntropy(ignore_label=-1))
    y = np.random.default_rng(0).integers(-1, 3, size=(len(X), *pixels))
    found = scores(net, y, *weights, metrics=[metrics.accuracy_score, metrics.log_loss])
    assert found["val_accuracy_score"] == pytest.approx(found["val_accuracy"])
    assert found["val_log_loss"] == pytest.approx(found["val_loss"], rel=1e-5)


def test_a_metric_that_cannot_be_weighted_is_pointed_out():
    with pytest.warns(UserWarning, match="'val_count' weighs all samples alike"):
        found = scores(dense_net(), Y, WEIGHTS, metrics={"count": lambda y, predicted: len(y)})
    assert found["val_count"] == np.count_nonzero(WEIGHTS)


def test_evaluate_takes_batches():
    net, spans = dense_net(), [slice(0, 40), slice(40, 41), slice(41, None)]
    assert net.evaluate((X[k], Y[k], WEIGHTS[k]) for k in spans) == pytest.approx(net.evaluate(X, Y, WEIGHTS))
    with pytest.raises(ValueError, match="batch 1: the label 7"):
        net.evaluate([(X, Y), (X[:1], [7])])
    with pytest.raises(TypeError, match="evaluate takes x and y, or"):
        net.evaluate(X)
    with pytest.raises(ValueError, match="no batches"):
        net.evaluate([])


@pytest.mark.parametrize("weighting", [None, "sequences", "positions"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("has_labels", [False, True])
def test_scikit_learns_metrics_get_a_row_for_each_position_of_unequal_sequences(has_labels, axis, weighting):
    rng, lengths = np.random.default_rng(0), [1, 3, 2, 7, 3, 5]
    x = [np.moveaxis(rng.normal(size=(n, 3)), 0, axis) for n in lengths]
    y = [np.array(list("cab"))[sequence.argmax(1 - axis)] for sequence in x] if has_labels else x
    weights = {"sequences": np.arange(6), "positions": [rng.integers(3, size=n) for n in lengths]}
    layer, shape = (nt.Conv(3, 1), (3, None)) if axis else (nt.GRU(3), (None, 3))
    net = nt.Net([layer], shape, nt.SoftmaxCrossEntropy() if has_labels else nt.MeanSquaredError())
    named = {"own": metrics.log_loss, "hits": metrics.accuracy_score}
    named = named if has_labels else {"own": metrics.mean_squared_error}
    validation = x, y, weights.get(weighting)
    history = fit(nt.Trainer(net, SGD(0.3)), x, y, epochs=2, validation=validation, metrics=named).history
    assert history["val_own"] == pytest.approx(history["val_loss"], rel=1e-5)
    assert history.get("val_hits", []) == pytest.approx(history.get("val_accuracy", []))


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("axis", [1, 2])
def test_scikit_learns_metrics_get_a_column_for_each_of_a_positions_outputs(axis, weights):
    x, layer = X.reshape(-1, 2, 3), nt.Conv(2, 1) if axis == 1 else nt.GRU(3)
    net, y = nt.Net([layer], (2, 3), nt.MeanSquaredError()), x * [1, 2, 3]
    first = partial(metrics.mean_squared_error, multioutput=np.eye(x.shape[axis])[0])
    history = fit(
        nt.Trainer(net), x, y, epochs=1, validation=(x, y, weights), metrics={"first": first}
    ).history
    errors = ((net(x) - y) ** 2).take(0, axis).mean(1)
    assert history["val_first"] == pytest.approx([np.average(errors, weights=weights)], rel=1e-5)


def test_a_metric_may_give_a_tensor():
    found = scores(dense_net(), Y, metrics={"hits": lambda y, p: torch.tensor(y == p).double().mean()})
    assert found["val_hits"] == pytest.approx(found["val_accuracy"])


@pytest.mark.parametrize("metric", [lambda y, p: None, lambda y, p: "good", np.equal, lambda y, p: {}])
def test_a_metric_that_gives_no_number_is_named(metric):
    with pytest.raises(ValueError, match="the metric 'val_mine' must give one number, not "):
        scores(dense_net(), Y, metrics={"mine": metric})
