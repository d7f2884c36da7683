"""The losses that come from dlib, against their formulas in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import host

import nettk as nt

RNG = np.random.default_rng(0)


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
CASES = {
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


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_against_pytorch(device, case):
    loss, outputs, y, function = CASES[case]
    z = torch.tensor(np.float32(outputs), dtype=float, requires_grad=True)
    (expected := function(z, torch.tensor(y))).backward()
    value, gradient = loss_and_gradient(loss, outputs, y, device)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, z.grad, atol=2e-6)


def test_the_search_for_hard_pairs_on_cuda(cupy):
    test_against_pytorch("cuda", "metric_few_others")


@pytest.mark.parametrize("names", [["Ann", "Bo"], [2**60, 2**60 + 1], [-0.5, 0.5]])
def test_any_labels_name_identities(names):
    outputs, y = CASES["metric"][1], np.arange(24) % 2
    named, numbered = (loss_and_gradient(nt.MetricLoss(), outputs, x)[0] for x in (np.array(names)[y], y))
    assert named == numbered > 0


@pytest.mark.parametrize("y, expected", [([0, 0, 1], 2 * 0.64), ([0, 0, 0], 0), ([0, 1, 2], 0)])
def test_samples_that_coincide_and_batches_without_a_kind_of_pair(y, expected):
    value, gradient = loss_and_gradient(nt.MetricLoss(), np.ones((3, 2)), y)
    assert value == pytest.approx(expected) and not gradient.any()


def test_refusals():
    with pytest.raises(ValueError, match="one vector for each sample"):
        nt.Net([nt.ReLU()], (2, 3), nt.MetricLoss())
    with pytest.raises(ValueError, match="the label nan in row 1"):
        loss_and_gradient(nt.MetricLoss(), np.ones((2, 2)), [0, np.nan])
    with pytest.raises(ValueError, match="two views of each sample"):
        loss_and_gradient(nt.BarlowTwins(), np.ones((3, 2)), np.zeros(3))
