"""Warnings for nets in which a layer takes one axis for another."""

import warnings

import numpy as np
import pytest
from scipy.special import softmax

import nettk as nt

TAKING_CHANNELS = [
    nt.Conv(4, 3),
    nt.ConvTranspose(4, 3),
    nt.MaxPool(2),
    nt.AvgPool(2),
    nt.Upsample(2),
    nt.Resize(4),
    nt.RandomCrop(4),
    nt.RandomFlip(),
    nt.GroupNorm(2),
]


def quiet_net(*args):
    with warnings.catch_warnings(action="error"):
        return nt.Net(*args)


@pytest.mark.parametrize("layer", TAKING_CHANNELS, ids=repr)
@pytest.mark.parametrize(("first", "shape"), [(nt.Embedding(9, 8), 6), (nt.GRU(8), (6, 3))], ids=repr)
def test_a_layer_that_takes_channels_first_warns_of_features_last_and_its_advice_holds(first, shape, layer):
    def layers(*between):
        return [first.clone(), nt.Dropout(0.1), *between, layer.clone(name="late")]

    advice = r"'late' takes channels first.*\(6, 8\).*Transpose\(\(1, 0\)\).*Transpose\(\(0, 1\)\)"
    with pytest.warns(UserWarning, match=advice):
        warned = nt.Net(layers(), shape)
    quiet_net(layers(nt.Transpose((1, 0))), shape)
    x = np.random.default_rng(0).integers(9, size=(2, *warned.input_shape))
    np.testing.assert_array_equal(quiet_net(layers(nt.Transpose((0, 1))), shape)(x), warned(x))


def test_softmax_warns_after_an_embedding_of_a_grid_and_its_advice_holds():
    x = np.random.default_rng(0).integers(9, size=(2, 3, 5))
    scores = nt.Net([nt.Embedding(9, 4)], (3, 5))(x)
    with pytest.warns(UserWarning, match=r"'softmax1' takes channels first.*Transpose\(\(2, 0, 1\)\)"):
        net = nt.Net([nt.Embedding(9, 4), nt.Softmax()], (3, 5))
    np.testing.assert_allclose(net(x), softmax(scores, 1), rtol=1e-5)
    net = quiet_net([nt.Embedding(9, 4), nt.Transpose((2, 0, 1)), nt.Softmax()], (3, 5))
    np.testing.assert_allclose(np.moveaxis(net(x), 1, -1), softmax(scores, -1), rtol=1e-5)
    quiet_net([nt.Embedding(9, 4), nt.Softmax()], 5)


def test_a_replacement_that_leaves_the_features_last_warns():
    net = quiet_net([nt.GRU(6), nt.Transpose(name="turn"), nt.Conv(4, 3)], (6, 3))
    with pytest.warns(UserWarning, match="'conv1' takes channels first"):
        net.replace("turn", nt.ReLU())


class Gain(nt.Layer):
    returns_shape: bool = False

    def build(self, shape):
        self.add_param("weight", (shape[0], 1), 1.0)
        return shape if self.returns_shape else None

    def function(self, x, weight):
        return x * weight


def test_softmax_warns_if_a_users_layer_has_hidden_where_the_channels_are_and_its_advice_holds():
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    scores = nt.Net([nt.Conv(4, 1)], (3, 4))(x)
    with pytest.warns(UserWarning, match="'softmax1' works along the last axis, since 'gain1'"):
        net = nt.Net([nt.Conv(4, 1), Gain(), nt.LeakyReLU(1), nt.Softmax()], (3, 4))
    np.testing.assert_allclose(net(x), softmax(scores, -1), rtol=1e-5)
    for mended in [Gain(True)], [Gain(), nt.AvgPool(1)]:
        net = quiet_net([nt.Conv(4, 1), *mended, nt.Softmax()], (3, 4))
        np.testing.assert_allclose(net(x), softmax(scores, 1), rtol=1e-5)
    quiet_net([nt.Conv(4, 1), Gain(), nt.Transpose((0, 1)), nt.Softmax()], (3, 4))


@pytest.mark.parametrize("width", [8, 64])
def test_a_gate_that_ties_the_free_axis_to_its_own_size_warns_and_its_advice_holds(width):
    def gated(*more):
        return [nt.Multiply([[], [nt.GlobalAvgPool(axis=-1), *more]])]

    with pytest.warns(UserWarning, match="fits hardly any size of input.*Reshape it"):
        nt.Net(gated(), (None, width))
    x = np.random.default_rng(0).normal(size=(2, width, width))
    net = quiet_net(gated(nt.Reshape((1, width))), (None, width))
    np.testing.assert_allclose(net(x), x * x.mean(1, keepdims=True), atol=1e-5)


def test_one_channel_given_to_a_norm_as_in_pytorch_warns():
    with pytest.warns(UserWarning, match="BatchNorm takes no number of channels"):
        nt.BatchNorm(1)
    with warnings.catch_warnings(action="error"):
        nt.BatchNorm(eps=1).clone(), nt.BatchNorm(1e-3)
