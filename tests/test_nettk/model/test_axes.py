"""Samples whose axes happen to be equally long are read as any others are."""

import copy

import numpy as np
import pytest
import torch
from support import host

import nettk as nt
import solvers

RNG = np.random.default_rng(0)
MEAN, STD = np.arange(8.0) * 10, np.arange(1.0, 9)


@pytest.mark.parametrize("features", [8, 64])
def test_normalize_keeps_to_the_features_at_any_length(features):
    mean, std = np.resize(MEAN, features), np.resize(STD, features)
    net = nt.Net([nt.Normalize(mean, std)], (None, features))
    for length in (features - 1, features):
        x = RNG.normal(mean, std, (2, length, features))
        np.testing.assert_allclose(host(copy.copy(net)(x)), (x - mean) / std, atol=1e-4)
    ragged = [RNG.normal(mean, std, (length, features)) for length in (features - 3, features - 1)]
    for x, y in zip(ragged, net(ragged), strict=True):
        np.testing.assert_allclose(host(y), (x - mean) / std, atol=1e-4)


def test_normalize_keeps_to_the_channels_at_any_length():
    x = RNG.normal(size=(2, 8, 8))
    for shape in ((8, None), (8, 8)):
        y = nt.Net([nt.Normalize(MEAN, STD)], shape)(x)
        np.testing.assert_allclose(host(y), (x - MEAN[:, None]) / STD[:, None], atol=1e-4)


@pytest.mark.parametrize("before", [nt.Dense, nt.GRU])
def test_normalize_asks_which_axis_is_meant_where_features_are_last(before):
    with pytest.warns(UserWarning, match=r"give its values the shape \(1, 8\)"):
        nt.Net([before(8), nt.Normalize(MEAN, STD)], (8, 3))(np.ones((1, 8, 3)))
    net = nt.Net([before(8, name="before"), nt.Normalize(MEAN[None], STD[None])], (8, 3))
    x = RNG.normal(size=(2, 8, 3))
    np.testing.assert_allclose(host(net(x)), (host(net(x, layer="before")) - MEAN) / STD, atol=1e-4)


@pytest.mark.parametrize("length", [4, None])
def test_a_softmax_used_twice_keeps_to_each_places_axis(length):
    layers = [nt.Conv(4, 1), shared := nt.Softmax(), nt.Transpose(), shared]
    net, x = nt.Net(layers, (2, length)), RNG.normal(size=(3, 2, 4))
    expected = torch.tensor(host(net(x, layer="conv1"))).softmax(1).mT.softmax(-1)
    np.testing.assert_allclose(host(net(x)), expected, atol=1e-6)
    np.testing.assert_allclose(host(net([x[0], x[1, :, : length or 2]])[0]), expected[0], atol=1e-6)


def test_a_replacement_that_fails_leaves_a_softmax_its_axis():
    net, x = nt.Net([nt.Conv(4, 1), nt.Softmax()], (4, 5)), RNG.normal(size=(3, 4, 5))
    with pytest.raises(ValueError, match="init gives shape"):
        net.replace("conv1", nt.Dense(5, init=np.zeros((2, 2))))
    np.testing.assert_allclose(host(net(x)).sum(1), 1, atol=1e-6)


def test_a_users_layer_that_keeps_the_shape_keeps_the_channels():
    class Gain(nt.Layer):
        def build(self, shape):
            self.add_param("weight", (shape[0], 1), init=1.0)
            return shape

        def function(self, x, weight):
            return x * weight

    y = nt.Net([nt.Conv(3, 1), Gain(), nt.Softmax()], (3, 6))(RNG.normal(size=(2, 3, 6)))
    np.testing.assert_allclose(host(y).sum(1), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("first", "last", "x"),
    [
        (nt.Conv(4, 3), nt.Softmax(), RNG.normal(size=(2, 3, 6))),
        (nt.Embedding(9, 4), nt.Multiply([[], [nt.GlobalAvgPool(axis=-1)]]), RNG.integers(9, size=(2, 4))),
    ],
)
def test_a_saved_part_remembers_which_axis_is_which(first, last, x, tmp_path):
    net = nt.Net([first.clone(name="first"), last.clone(name="last")], x.shape[1:])
    net.part("last", "last").save(tmp_path / "part.h5")
    np.testing.assert_allclose(host(nt.load(tmp_path / "part.h5")(net(x, layer="first"))), host(net(x)), 1e-6)


@pytest.mark.parametrize("length", [2, 3, 5])
@pytest.mark.parametrize("loss", [nt.BinaryCrossEntropy, lambda **options: nt.FocalLoss(0, **options)])
@pytest.mark.parametrize("middle", [[], [nt.GRU(4)]])
def test_pos_weight_goes_with_a_dense_layers_outputs(loss, length, middle):
    weight, x, y = np.array([1, 5, 9.0]), RNG.integers(5, size=(4, length)), RNG.random((4, length, 3))
    net = nt.Net(
        [nt.Embedding(5, 4), *(x.clone() for x in middle), nt.Dense(3)], (None,), loss(pos_weight=weight)
    )
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        torch.tensor(host(net(x))).double(), torch.tensor(y), pos_weight=torch.tensor(weight)
    )
    assert net.evaluate(x, y)["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("outputs", [64, 128])
def test_pos_weights_may_be_as_many_as_a_trial_size(outputs):
    weight, x, y = RNG.random(outputs), RNG.normal(size=(2, 64, 3)), RNG.random((2, 64, outputs))
    net = nt.Net([nt.Dense(outputs)], (None, 3), nt.BinaryCrossEntropy(pos_weight=weight))
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        torch.tensor(host(net(x))).double(), torch.tensor(y), pos_weight=torch.tensor(weight)
    )
    assert net.evaluate(x, y)["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_pos_weight_that_fits_either_axis_is_pointed_out():
    with pytest.warns(UserWarning, match="pos_weight lies along axis 1"):
        nt.Net([nt.Dense(3)], (3, 3), nt.BinaryCrossEntropy(pos_weight=[1, 5, 9]))


@pytest.mark.parametrize("loss", [nt.BinaryCrossEntropy, nt.FocalLoss, nt.Hinge, nt.MeanSquaredError])
@pytest.mark.parametrize("shape", [(6, 3), (6, 3, 1)])
def test_weights_go_with_positions_where_those_are_as_many_as_the_outputs(loss, shape):
    net = nt.Net([nt.GRU(5), nt.Dense(3)], (None, 2), loss())
    x, y, weights = RNG.normal(size=(6, 3, 2)), RNG.integers(2, size=(6, 3, 3)), np.ones(shape)
    weights[:, -1] = 0
    assert net.evaluate(x, y, weights) == pytest.approx(net.evaluate(x[:, :2], y[:, :2]), rel=1e-5)


def test_weights_with_all_their_axes_are_taken_as_they_lie():
    net, (x, y) = nt.Net([nt.Conv(3, 1)], (3, 3), nt.MeanSquaredError()), RNG.normal(size=(2, 6, 3, 3))
    weights = np.ones((6, 3, 1)) * [[0], [1], [1]]
    assert net.evaluate(x, y, weights)["loss"] == pytest.approx(((host(net(x)) - y)[:, 1:] ** 2).mean(), 1e-5)


def test_a_sequence_of_one_position_is_predicted_as_a_sequence():
    net = nt.Net([nt.GRU(3), nt.Dense(1)], (None, 2), nt.BinaryCrossEntropy())
    assert [y.shape for y in net.predict([np.ones((1, 2)), np.ones((3, 2))])] == [(1, 1), (3, 1)]


@pytest.mark.filterwarnings("error")
def test_normalize_has_no_doubt_about_as_many_features_as_a_free_length_is_tried_with():
    mean, x = np.arange(64.0), RNG.normal(size=(2, 64, 3))
    net = nt.Net([nt.Dense(64, name="dense"), nt.Normalize(mean, 1)], (None, 3))
    np.testing.assert_allclose(host(net(x)), host(net(x, layer="dense")) - mean, atol=1e-4)


@pytest.mark.parametrize("answer", [lambda y: y.max((1, 2)), lambda y: [str(len(row)) for row in y]])
def test_a_users_loss_may_give_one_answer_for_a_whole_sequence(answer):
    class Summing(nt.MeanSquaredError):
        def predict(self, outputs):
            return answer(outputs)

    net = nt.Net([nt.Dense(2)], (None, 2), Summing(), device="cpu")
    sequences = [RNG.normal(size=(length, 2)) for length in (1, 3)]
    assert net.predict(sequences) == [answer(y[None])[0] for y in net(sequences)]


def test_normalize_follows_the_shapes_after_a_replace_and_keeps_its_axis_if_that_fails():
    x, mean = np.random.default_rng(0).normal(size=(2, 16)), np.arange(4.0)
    by_row = x.reshape(2, 4, 4) - mean[:, None]

    def net(first, *more):
        return nt.Net([nt.Sequential(first, name="first"), nt.Normalize(mean, 1), *more], 16, device="numpy")

    square, oblong = [nt.Reshape((4, 4))], [nt.Take(slice(12)), nt.Reshape((3, 4))]
    (replaced := net([layer.clone() for layer in oblong])).replace("first", nt.Sequential(square).clone())
    np.testing.assert_allclose(replaced(x), by_row, atol=1e-6)
    kept = net(square, nt.Reshape(16))
    with pytest.raises(ValueError, match="12 numbers cannot take the shape"):
        kept.replace("first", nt.Sequential(oblong))
    np.testing.assert_allclose(kept(x), by_row.reshape(2, 16), atol=1e-6)


def convolving():
    return nt.Sequential([nt.Transpose(), nt.Conv(4, 3, padding=1)], name="body")


@pytest.mark.parametrize("length", [4, 6, None])
def test_default_axes_follow_a_replace_and_stay_if_that_fails(length):
    def net(body):
        return nt.Net([body, nt.BatchNorm(), nt.GlobalAvgPool(), nt.Dense(2)], (length, 3))

    replaced, x = net(nt.GRU(4, name="body")), RNG.normal(size=(2, length or 5, 3))
    with pytest.raises(ValueError, match="would need"):
        replaced.replace("body", nt.Sequential([nt.Transpose(), nt.Conv(5, 1)]))
    np.testing.assert_array_equal(host(replaced(x)), host(net(nt.GRU(4, name="body"))(x)))
    replaced.replace("body", convolving())
    np.testing.assert_array_equal(host(replaced(x)), host(net(convolving())(x)))


def test_a_dense_in_the_place_of_a_gru_is_warned_of_as_in_a_new_net():
    net = nt.Net([nt.GRU(4, name="body"), nt.GlobalAvgPool()], (6, 3))
    with pytest.warns(UserWarning, match="GlobalAvgPool works along axis 1.*give it axis=-1"):
        net.replace("body", nt.Dense(4))


def test_a_run_resumes_after_a_replace_that_moved_the_classes(tmp_path):
    x, y = RNG.normal(size=(8, 6, 3)), RNG.integers(4, size=(8, 6))

    def script(checkpoint, epochs):
        net = nt.Net([nt.GRU(4, name="body"), nt.BatchNorm()], (6, 3), nt.SoftmaxCrossEntropy())
        trainer = nt.Trainer(net, solvers.SGD(0.1), checkpoint=checkpoint)
        if trainer.stage("convolve"):
            net.loss = None
            net.replace("body", convolving())
            net.loss = nt.SoftmaxCrossEntropy()
        if trainer.stage("train"):
            trainer.fit(x, y, epochs=epochs, progress=False)
        return net.state_dict()

    script(tmp_path / "run.h5", 1)
    np.testing.assert_equal(script(tmp_path / "run.h5", 2), script(None, 2))


@pytest.mark.filterwarnings("error")
def test_a_users_loss_is_tried_along_its_own_axis():
    class Doubled(nt.FocalLoss):
        def function(self, outputs, targets):
            return 2 * super().function(outputs, targets)

    net, (x, y) = nt.Net([nt.GRU(3)], (3, 3), Doubled(pos_weight=[1, 2, 3])), RNG.random((2, 4, 3, 3))
    assert net.evaluate(x, y, np.ones((4, 3))) == pytest.approx(net.evaluate(x, y))
