"""Padding in a batch of sequences, and the rule for where their features are."""

import copy

import numpy as np
import pytest
import torch

import nettk as nt
import solvers


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layers, expected",
    [
        ([], 5),
        ([nt.GRU(3), nt.Dense(7), nt.ReLU(), nt.LayerNorm(), nt.Dropout(0.1)], 7),
        ([nt.Residual([nt.LayerNorm(), nt.Attention(2)])], 4),
        ([nt.Concat([[nt.GRU(3)], [nt.GRU(4, reverse=True)]])], 7),
        ([nt.Positions(5), nt.Residual([nt.Transpose(), nt.Conv(4, 1), nt.Transpose()])], 4),
        ([nt.Positions(5), type("Half", (nt.Layer,), {"function": lambda self, x: x[..., :2]})()], 2),
        ([nt.LSTM(3), nt.Transpose()], 3),
        ([nt.LSTM(3), nt.Reshape((5, 3))], 5),
        pytest.param(
            [nt.LSTM(3), nt.Conv(6, 1)], 6, marks=pytest.mark.filterwarnings("ignore:layer 'conv1' takes")
        ),
    ],
)
def test_the_default_axis_follows_the_layers_before(layers, expected):
    assert nt.Net([*layers, nt.GlobalAvgPool()], (5, 4), device="numpy").output_shape == (expected,)


def test_it_warns_where_the_features_are_plainly_last():
    with pytest.warns(UserWarning, match="GlobalAvgPool works along axis 1.*axis=-1"):
        assert nt.Net([nt.Embedding(9, 4), nt.GlobalAvgPool()], 5).output_shape == (5,)


@pytest.mark.parametrize("soft_labels", [False, True])
def test_the_loss_takes_classes_last(soft_labels):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(6, 4, 4)), rng.integers(4, size=(6, 4))
    loss = nt.SoftmaxCrossEntropy([1, 2, 3, 4], soft_labels=soft_labels, axis=-1)
    net = nt.Net([], (4, 4), loss, device="numpy")
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(x).mT, torch.tensor(labels), torch.arange(1.0, 5).double()
    )
    for y in [labels, np.eye(4)[labels]][: 1 + soft_labels]:
        assert net.evaluate(x, y) == pytest.approx(
            {"loss": expected.item(), "accuracy": (x.argmax(2) == labels).mean()}
        )
    assert (net.predict(x) == x.argmax(2)).all() and np.allclose(net.predict_proba(x).sum(2), 1)
    assert nt.check_loss(loss, (3, 4))


def test_a_copy_task_whose_length_is_its_number_of_classes_is_learnt():
    x = np.random.default_rng(0).integers(6, size=(256, 6))
    net = nt.Net(
        [nt.Embedding(6, 8), nt.Positions(6), nt.Dense(6)], 6, nt.SoftmaxCrossEntropy(), device="numpy"
    )
    nt.Trainer(net, solvers.Adam(0.05), batch_size=16).fit(x, x, epochs=3, progress=False)
    assert (net.predict(x) == x).all() and (copy.deepcopy(net).predict(x) == x).all()


@pytest.mark.parametrize(
    "layers, shape, words",
    [
        ([nt.Positions(4)], (5, 2), r"length 5 is longer than Positions\(4\)"),
        ([nt.Attention(3)], (5, 4), "3 heads must divide the 4"),
        ([nt.GRU(3)], 5, r"\(length, features\)"),
        ([nt.Conv(2, 1), nt.GRU(3)], (5, 4), "Transpose"),
        ([nt.Conv(2, 2, padding="causal")], (1, 4, 4), r"\(channels, length\)"),
        ([norm := nt.BatchNorm(), nt.GRU(4), norm], (4, 4), "has been used with axis=1"),
    ],
)
def test_a_misfit_is_named(layers, shape, words):
    with pytest.raises(ValueError, match=words):
        nt.Net(layers, shape)
