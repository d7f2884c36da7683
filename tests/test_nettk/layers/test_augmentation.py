"""Flips and crops, which are random for each sample in training and absent otherwise."""

from itertools import product

import numpy as np
import pytest

import nettk as nt

IMAGE = np.arange(1.0, 25, dtype=np.float32).reshape(2, 3, 4)
X = np.broadcast_to(IMAGE, (600, *IMAGE.shape))


def test_each_sample_is_flipped_or_not(device):
    net = nt.Net([nt.RandomFlip()], IMAGE.shape, device=device)
    y = net(X, training=True)
    is_flipped = (y == IMAGE[..., ::-1]).all((1, 2, 3))
    assert 0.4 < is_flipped.mean() < 0.6 and (y[~is_flipped] == IMAGE).all()
    np.testing.assert_array_equal(net.backward(X, y), X)
    np.testing.assert_array_equal(net(X), X)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_every_window_is_as_likely_and_inference_takes_the_centre(device):
    net, padded = nt.Net([nt.RandomCrop((3, 5), 1)], IMAGE.shape, device=device), np.pad(IMAGE, 1)[1:-1]
    y = net(X, training=True)
    windows = [padded[:, row : row + 3, column : column + 5] for row, column in product(range(3), range(2))]
    counts = [(y == window).all((1, 2, 3)).sum() for window in windows]
    assert sum(counts) == len(X) and min(counts) > 70
    is_seen = (y[:, :, :, :, None, None, None] == IMAGE).any((1, 2, 3))
    np.testing.assert_array_equal(net.backward(X, y), X * is_seen)
    np.testing.assert_array_equal(net(X[:1])[0], padded[:, 1:4, :5])


@pytest.mark.parametrize(
    "layer, words", [(nt.RandomCrop(4), "larger than the padded sample"), (nt.GroupNorm(3), "must divide")]
)
def test_a_layer_that_does_not_fit_is_refused(layer, words):
    with pytest.raises(ValueError, match=words):
        nt.Net([layer], IMAGE.shape)
