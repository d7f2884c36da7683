"""Every loss against PyTorch and against numerical gradients, and the labels that each accepts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import host

import nettk as nt

WEIGHTS = [0.5, 2.0, 1.0]
RNG = np.random.default_rng(0)
# name: (loss, the outputs' shape, targets, PyTorch's)
CASES = {
    "plain": (nt.SoftmaxCrossEntropy(), (7, 19), RNG.integers(19, size=7), F.cross_entropy),
    "all_options": (
        nt.SoftmaxCrossEntropy(WEIGHTS, 0.2, ignore_label=-100),
        (5, 3),
        np.array([0, -100, 2, 1, 1]),
        lambda z, y: F.cross_entropy(z, y, torch.tensor(WEIGHTS, dtype=float), label_smoothing=0.2),
    ),
    "per_pixel": (
        nt.SoftmaxCrossEntropy(ignore_label=0),
        (2, 4, 3, 5),
        RNG.integers(4, size=(2, 3, 5)),
        lambda z, y: F.cross_entropy(z, y, ignore_index=0),
    ),
    "soft": (
        nt.SoftmaxCrossEntropy(label_smoothing=0.1, soft_labels=True),
        (3, 4, 5),
        RNG.dirichlet(np.ones(4), (3, 5)).transpose(0, 2, 1),
        lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    ),
    "soft_given_hard": (
        nt.SoftmaxCrossEntropy(WEIGHTS, 0.2, soft_labels=True),
        (4, 3, 2),
        RNG.integers(3, size=(4, 2)),
        lambda z, y: F.cross_entropy(z, y, torch.tensor(WEIGHTS, dtype=float), label_smoothing=0.2),
    ),
    "pos_weight": (
        nt.BinaryCrossEntropy(pos_weight=WEIGHTS),
        (5, 3, 2),
        RNG.random((5, 3, 2)),
        lambda z, y: F.binary_cross_entropy_with_logits(z, y, pos_weight=torch.tensor(WEIGHTS)[:, None]),
    ),
    "multi_label": (nt.BinaryCrossEntropy(), (5, 7), RNG.random((5, 7)), F.binary_cross_entropy_with_logits),
    "hinge": (nt.Hinge(), (9, 1), RNG.choice([-1.0, 1.0], (9, 1)), lambda z, y: (1 - y * z).relu().mean()),
    "squared": (nt.MeanSquaredError(), (3, 2, 5), RNG.normal(size=(3, 2, 5)), F.mse_loss),
    "huber": (nt.Huber(0.7), (6, 5), RNG.normal(size=(6, 5)), lambda z, y: F.huber_loss(z, y, delta=0.7)),
}


def net_with_outputs(outputs, loss, **options):
    """Sample i is the index i, and its outputs are row i of the weight."""
    layers = [nt.Embedding(len(outputs), outputs[0].size, init=outputs.reshape(len(outputs), -1))]
    return nt.Net([*layers, nt.Reshape(outputs.shape[1:])], (), loss, **options), np.arange(len(outputs))


@pytest.mark.parametrize("case", CASES)
def test_against_pytorch(device, case):
    loss, shape, y, function = CASES[case]
    outputs = torch.tensor(np.random.default_rng(1).normal(size=shape) * 3, requires_grad=True)
    expected = function(outputs, torch.tensor(y))
    expected.backward()
    net, x = net_with_outputs(outputs.detach().numpy(), loss, device=device)
    assert net.compute_gradients(x, y) == pytest.approx(expected.item(), rel=1e-5)
    assert net.evaluate(x, y)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(
        host(net.params["embedding1.weight"].grad).reshape(shape), outputs.grad, atol=1e-6
    )


@pytest.mark.parametrize("case", CASES)
def test_numerical_gradients(case):
    loss, shape, y, _ = CASES[case]
    net, x = net_with_outputs(
        np.random.default_rng(1).normal(size=shape), loss, device="numpy", dtype="float64"
    )
    net.compute_gradients(x, y)
    (weight,) = net.params.values()
    for index in np.ndindex(weight.value.shape):
        losses = []
        for nudge in (1e-6, -2e-6, 1e-6):
            weight.value[index] += nudge
            losses.append(net.evaluate(x, y)["loss"])
        assert weight.grad[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-8)


def test_every_loss_has_a_case():
    assert {type(loss).__name__ for loss, *_ in CASES.values()} == set(nt.losses.__all__) - {"Loss"}


def test_accuracy_and_predictions(device):
    outputs = np.array([[3.0, 1, 2], [0, 0, -1], [0, 1, 5], [1, 9, 0], [1, 2, 3]])
    net, x = net_with_outputs(outputs, nt.SoftmaxCrossEntropy(ignore_label=7), device=device)
    assert net.predict(x).tolist() == [0, 0, 2, 1, 2]
    assert net.evaluate(x, [0, 1, 2, 7, 2])["accuracy"] == 0.75
    np.testing.assert_allclose(net.predict_proba(x), torch.tensor(outputs).softmax(1), rtol=1e-5)


def test_huge_outputs_stay_finite(device):
    outputs = np.array([[1e4, -1e4], [-1e4, 1e4]])
    for loss, y, expected in [
        (nt.SoftmaxCrossEntropy(), [1, 1], 1e4),
        (nt.BinaryCrossEntropy(), np.ones((2, 2)), 5e3),
    ]:
        net, x = net_with_outputs(outputs, loss, device=device)
        assert net.compute_gradients(x, y) == pytest.approx(expected)


def test_a_batch_of_ignored_labels_has_no_loss_and_no_gradient():
    net, x = net_with_outputs(np.eye(2), nt.SoftmaxCrossEntropy(ignore_label=9))
    assert net.compute_gradients(x, [9, 9]) == 0
    assert not net.params["embedding1.weight"].grad.any()


def test_a_column_of_outputs_is_matched_with_a_row_of_targets():
    net, x = net_with_outputs(np.array([[1.0], [2], [4]]), nt.MeanSquaredError())
    assert net.evaluate(x, [1, 2, 1])["loss"] == 3
    with pytest.raises(ValueError, match=r"\(3, 3\).*\(3, 1\)"):
        net.evaluate(x, np.ones((3, 3)))


@pytest.mark.parametrize("label", [3, -1, 1.5, np.nan])
def test_a_bad_label_is_refused_with_its_row(device, label):
    net, x = net_with_outputs(np.eye(3), nt.SoftmaxCrossEntropy(), device=device)
    with pytest.raises(ValueError, match=f"label {label} in row 2"):
        net.compute_gradients(x, [0, 1, label])


@pytest.mark.parametrize("labels", [[-1, 1, 1], [0, 1, 1], ["no", "yes", "yes"]])
def test_hinge_answers_in_the_terms_it_was_taught(labels):
    net, x = net_with_outputs(np.array([[-2.0], [2], [3]]), nt.Hinge())
    assert net.compute_gradients(x, labels) == 0
    assert net.predict(x).tolist() == labels
