"""Winograd's method against PyTorch's direct convolution in float64."""

from functools import partial

import numpy as np
import pytest
import torch

import nettk as nt
from nettk.layers import conv
from nettk.layers.strips import Strips
from nettk.layers.winograd import Tiles


@pytest.mark.parametrize(
    "kind, side, shape, filters, size, options",
    [
        (Tiles, 4, (16, 64, 14, 14), 64, 3, {"padding": 1}),
        (Tiles, 4, (32, 19, 9, 11), 19, 3, {"padding": 1}),
        (Tiles, 4, (3, 16, 6, 5), 16, 3, {"padding": (2, 0)}),
        (Tiles, 3, (5, 3, 7, 10), 5, 3, {}),
        (Tiles, 2, (1, 16, 3, 4), 32, 3, {"padding": 1}),
        (Strips, 5, (16, 6, 14, 14), 16, 5, {}),
        (Strips, 7, (4, 96, 18, 9), 64, 3, {"padding": 1}),
        (Strips, 3, (3, 19, 11, 12), 21, (7, 3), {"padding": (6, 2), "stride": (1, 2)}),
        (Strips, 2, (8, 3, 9, 9), 5, (8, 2), {"padding": (3, 0), "dilation": (1, 3)}),
        (Strips, 4, (1, 16, 23), 24, 4, {"padding": 2}),
        (Strips, 8, (24, 5, 6), 7, 2, {}),
    ],
)
def test_outputs_and_gradients(kind, side, shape, filters, size, options, monkeypatch):
    monkeypatch.setattr(conv, "_cheapest", lambda direct, weight: kind(direct, weight, side))
    net, rng = nt.Net([nt.Conv(filters, size, **options)], shape[1:]), np.random.default_rng(0)
    x, dy = rng.random(shape, np.float32), rng.standard_normal((shape[0], *net.output_shape), np.float32)
    leaves = [torch.tensor(each).double().requires_grad_() for each in (x, *net.state_dict().values())]
    convolve = partial(torch.conv2d if x.ndim == 4 else torch.conv1d, **options)
    (y := convolve(*leaves)).backward(torch.tensor(dy).double())
    found = [net(x), net.backward(x, dy), *(parameter.grad for parameter in net.params.values())]
    for ours, theirs in zip(found, [y.detach(), *(leaf.grad for leaf in leaves)], strict=True):
        assert abs(ours - theirs.numpy()).max() < 2e-5 * theirs.abs().max()

    x[0, 0, 1] = np.nan
    spoilt, expected = np.isnan(net(x)), convolve(torch.tensor(x).double(), *leaves[1:]).isnan().numpy()
    assert spoilt[expected].all() and not spoilt[1:].any()


@pytest.fixture
def chosen(monkeypatch):
    """The names of the methods that have been chosen."""
    kinds, cheapest = [], conv._cheapest

    def noted(*args):
        kinds.append(type(method := cheapest(*args)).__name__)
        return method

    monkeypatch.setattr(conv, "_cheapest", noted)
    return kinds


@pytest.mark.parametrize(
    "kind, shape, size, stride",
    [
        ("Tiles", (32, 64, 16, 16), 3, 1),
        ("Strips", (32, 64, 16, 16), 5, 1),
        ("Strips", (32, 32, 200), 5, 1),
        ("Correlation", (32, 1, 16, 16), 3, 1),
        ("Correlation", (32, 64, 16, 16), 3, 2),
        ("Correlation", (32, 64, 16, 16), 1, 1),
        ("Correlation", (1, 16, 8, 8), 3, 1),
    ],
)
def test_it_is_chosen_only_where_it_saves_work(kind, shape, size, stride, chosen):
    nt.Net([nt.Conv(64, size, stride, size // 2)], shape[1:], device="cpu")(np.zeros(shape))
    assert chosen == [kind]


def test_float64_keeps_a_blank_background_exactly_0():
    x = np.zeros((32, 32, 16, 16))
    x[..., :4, :] = np.random.default_rng(0).random((32, 32, 4, 16))
    y = nt.Net([nt.Conv(64, 5, bias=False)], x.shape[1:], dtype="float64")(x)
    assert y[..., :4, :].all() and not y[..., 4:, :].any()


def test_no_output_feels_a_later_position():
    x = np.random.default_rng(0).standard_normal((32, 32, 200), np.float32)
    net, later = nt.Net([nt.Conv(64, 5, padding="causal")], x.shape[1:]), x.copy()
    later[..., 101:] = np.nan
    np.testing.assert_array_equal(net(later)[..., :101], net(x)[..., :101])
