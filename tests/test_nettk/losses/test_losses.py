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
    assert {type(loss).__name__ for loss, *_ in (CASES | DLIBS).values()} == set(nt.losses.__all__) - {"Loss"}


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


# The losses that come from dlib, against their formulas in PyTorch


def metric(z, y):
    first, second = torch.triu_indices(len(z), len(z), 1)
    distances, is_same = torch.pdist(z), y[first] == y[second]
    same, others = distances[is_same], distances[~is_same]
    hard = others[others <= others.sort().values[min(len(same), len(others)) - 1]]
    return ((same - 0.56).relu().sum() + (0.64 - hard).relu().sum()) / len(same)


def barlow_twins(z, y):
    first, second = (F.batch_norm(half, None, None, training=True, eps=1e-4) for half in z.chunk(2))
    c = first.T @ second / len(first)
    return ((c.diag() - 1) ** 2).sum() + 0.1 * ((c - c.diag().diag()) ** 2).sum()


def focal(z, y):
    p = z.sigmoid()
    return -(3 * y * (1 - p) ** 1.5 * p.log() + (1 - y) * p**1.5 * (1 - p).log()).mean()


# name: (loss, outputs, targets, PyTorch's)
DLIBS = {
    "metric": (nt.MetricLoss(), RNG.normal(size=(24, 3)) / 4, np.arange(24) % 8, metric),
    "metric_few_others": (nt.MetricLoss(), RNG.normal(size=(7, 2)) / 4, np.arange(7) // 6, metric),
    "metric_far_apart": (nt.MetricLoss(), RNG.normal(size=(24, 3)) + 100, np.arange(24) % 8, metric),
    "barlow_twins": (nt.BarlowTwins(0.1), RNG.normal(size=(10, 4)), np.zeros(10), barlow_twins),
    "focal": (nt.FocalLoss(1.5, pos_weight=3), RNG.normal(size=(5, 3)) * 3, RNG.random((5, 3)), focal),
    "epsilon": (
        nt.EpsilonInsensitive(0.5),
        RNG.normal(size=(5, 3)),
        RNG.normal(size=(5, 3)),
        lambda z, y: ((z - y).abs() - 0.5).relu().mean(),
    ),
}


def loss_and_gradient(loss, outputs, y, device="numpy"):
    net = nt.Net([nt.Embedding(*np.shape(outputs), init=np.array(outputs, float))], (), loss, device=device)
    return net.compute_gradients(np.arange(len(y)), y), host(net.params["embedding1.weight"].grad)


@pytest.mark.parametrize("case", DLIBS)
def test_dlibs_losses_against_pytorch(device, case):
    loss, outputs, y, function = DLIBS[case]
    z = torch.tensor(np.float32(outputs), dtype=float, requires_grad=True)
    (expected := function(z, torch.tensor(y))).backward()
    value, gradient = loss_and_gradient(loss, outputs, y, device)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, z.grad, atol=2e-6)


@pytest.mark.parametrize("names", [["Ann", "Bo"], [2**60, 2**60 + 1], [-0.5, 0.5]])
def test_any_labels_name_identities(names):
    outputs, y = DLIBS["metric"][1], np.arange(24) % 2
    named, numbered = (loss_and_gradient(nt.MetricLoss(), outputs, x)[0] for x in (np.array(names)[y], y))
    assert named == numbered > 0


@pytest.mark.parametrize("y, expected", [([0, 0, 1], 2 * 0.64), ([0, 0, 0], 0), ([0, 1, 2], 0)])
def test_samples_that_coincide_and_batches_without_a_kind_of_pair(y, expected):
    value, gradient = loss_and_gradient(nt.MetricLoss(), np.ones((3, 2)), y)
    assert value == pytest.approx(expected) and not gradient.any()


def test_refusals_of_losses_on_embeddings():
    with pytest.raises(ValueError, match="one vector for each sample"):
        nt.Net([nt.ReLU()], (2, 3), nt.MetricLoss())
    with pytest.raises(ValueError, match="the label nan in row 1"):
        loss_and_gradient(nt.MetricLoss(), np.ones((2, 2)), [0, np.nan])
    with pytest.raises(ValueError, match="two views of each sample"):
        loss_and_gradient(nt.BarlowTwins(), np.ones((3, 2)), np.zeros(3))


@pytest.mark.parametrize("loss", [nt.BinaryCrossEntropy, lambda **options: nt.FocalLoss(0, **options)])
@pytest.mark.parametrize(
    "layer, shape, given, along",
    [
        (nt.Dense(3), (3,), (3,), (3,)),
        (nt.GRU(3), (4, 3), (4, 3), (3,)),
        (nt.GRU(3), (4, 3), (1, 3), (3,)),
        (nt.Dense(3), (4, 3), (4, 3), (3,)),
        (nt.Conv(3, 1), (3, 2, 5), (3, 2, 5), (3, 1, 1)),
        (nt.Conv(3, 1), (3, 3), (3, 1), (3, 1)),
    ],
)
def test_a_pos_weight_for_each_output_goes_with_a_weight_for_each(loss, layer, shape, given, along, device):
    rng = np.random.default_rng(0)
    (x, y), weights = rng.random((2, 6, *shape)), rng.integers(3, size=(6, *given))
    net = nt.Net([layer.clone()], shape, loss(pos_weight=WEIGHTS), device=device, dtype="float64")
    z, spread = torch.tensor(host(net(x)), requires_grad=True), np.broadcast_to(weights, y.shape)
    expected = F.binary_cross_entropy_with_logits(
        z, torch.tensor(y), torch.tensor(spread / spread.mean()), pos_weight=torch.tensor(WEIGHTS).view(along)
    )
    net.backward(x, torch.autograd.grad(expected, z)[0].numpy())
    gradients = [host(p.grad).copy() for p in net.params.values()]
    assert net.compute_gradients(x, y, weights) == pytest.approx(expected.item())
    for parameter, gradient in zip(net.params.values(), gradients, strict=True):
        np.testing.assert_allclose(host(parameter.grad), gradient, atol=1e-12)
