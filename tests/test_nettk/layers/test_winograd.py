"""Winograd's method against PyTorch's direct convolution in float64."""

import numpy as np
import pytest
import torch

import nettk as nt
from nettk.layers import conv, winograd
from nettk.layers.windows import Windows


@pytest.mark.parametrize(
    "side, shape, filters, padding",
    [
        (4, (16, 64, 14, 14), 64, 1),
        (4, (32, 19, 9, 11), 19, 1),
        (4, (3, 16, 6, 5), 16, (2, 0)),
        (3, (5, 3, 7, 10), 5, 0),
        (2, (1, 16, 3, 4), 32, 1),
    ],
)
def test_outputs_and_gradients(side, shape, filters, padding, monkeypatch):
    monkeypatch.setattr(conv, "best_tile", lambda *args: side)
    net, rng = nt.Net([nt.Conv(filters, 3, padding=padding)], shape[1:]), np.random.default_rng(0)
    x, dy = rng.random(shape, np.float32), rng.standard_normal((shape[0], *net.output_shape), np.float32)
    leaves = [torch.tensor(each).double().requires_grad_() for each in (x, *net.state_dict().values())]
    (y := torch.conv2d(*leaves, padding=padding)).backward(torch.tensor(dy).double())
    found = [net(x), net.backward(x, dy), *(parameter.grad for parameter in net.params.values())]
    for ours, theirs in zip(found, [y.detach(), *(leaf.grad for leaf in leaves)], strict=True):
        assert abs(ours - theirs.numpy()).max() < 2e-5 * theirs.abs().max()

    x[0, 0, 1, 1] = np.nan
    spoilt = np.isnan(net(x))
    expected = torch.conv2d(torch.tensor(x).double(), *leaves[1:], padding=padding).isnan().numpy()
    assert spoilt[expected].all() and not spoilt[1:].any()


def test_it_is_chosen_only_for_wide_3x3_convolutions():
    def chosen(channels, size=3, stride=1, batch=32):
        return winograd.best_tile(Windows.over((channels, 16, 16), size, stride, 1), batch, channels, 64, 16)

    assert chosen(64) == 4
    assert not (chosen(3) or chosen(64, size=5) or chosen(64, stride=2) or chosen(16, batch=1))
