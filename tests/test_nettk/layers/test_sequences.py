"""Padding in a batch of sequences, and the rule for where their features are."""

import copy

import numpy as np
import pytest
import torch

import nettk as nt
import solvers
from nettk.layers.layer import trace_chain
from nettk.layers.passes import Pass
from solvers.compiler import Plan, backend_for

LENGTHS = [5, 1, 3]


def with_mask(net, device, x, mask, dy):
    """The outputs, and the gradients of x and of each parameter."""
    backend = backend_for(device)
    plan, wanted = Plan(backend, np.float32), {p: backend.zeros_like(p.value) for p in net.params.values()}
    x, mask, dy = (plan.array(backend.upload(np.float32(array))) for array in (x, mask, dy))
    y, backward = trace_chain(net.layers, x, Pass(plan, True, wanted, needs_gradient=True, mask=mask))
    results = [backend.zeros(each.shape, np.float32) for each in (y, x)]
    for result, value in zip(results, (y, backward(dy)), strict=True):
        plan.assign((plan.array(result), value))
    backend.program(plan.compile())(1)
    return [backend.read(array) for array in (*results, *wanted.values())]


@pytest.mark.parametrize(
    "layer",
    [
        nt.Attention(2),
        nt.Attention(2, causal=True),
        nt.GRU(3, sequence=False),
        nt.GRU(3, reverse=True),
        nt.LSTM(3),
        nt.LSTM(3, sequence=False, reverse=True),
        nt.GlobalAvgPool(axis=-1),
    ],
    ids=repr,
)
def test_with_a_mask_each_sequence_gets_what_it_would_alone(device, layer):
    net, rng = nt.Net([layer.clone()], (5, 4), device=device), np.random.default_rng(0)
    x, dy = rng.normal(size=(3, 5, 4)), rng.normal(size=(3, *net.output_shape))
    mask = np.arange(5) < np.array(LENGTHS)[:, None]
    x[~mask] *= 100
    y, dx, *gradients = with_mask(net, device, x, mask, dy * mask[..., None] if dy.ndim == 3 else dy)
    for row, length in enumerate(LENGTHS):
        alone = nt.Net([layer.clone()], (length, 4), device="numpy")
        real = np.s_[row : row + 1, :length]
        kept = real if dy.ndim == 3 else real[0]
        np.testing.assert_allclose(y[kept], alone(x[real]), atol=1e-5)
        np.testing.assert_allclose(dx[real], alone.backward(x[real], dy[kept]), atol=1e-5)
        gradients = [total - p.grad for total, p in zip(gradients, alone.params.values(), strict=True)]
    assert not dx[~mask].any() and all(abs(rest).max() < 1e-5 for rest in gradients)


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
        ([nt.LSTM(3), nt.Conv(6, 1)], 6),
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
        ([norm := nt.BatchNorm(), nt.GRU(4), norm], (4, 4), "also used with axis=1"),
    ],
)
def test_a_misfit_is_named(layers, shape, words):
    with pytest.raises(ValueError, match=words):
        nt.Net(layers, shape)
