import numpy as np
import pandas as pd
import pytest
import torch
from support import host, snapshot
from support.graphs import assert_weights
from support.runs import Crash, crash_at

import nettk as nt
import solvers
from nettk.model.padding_trial import Trial

LENGTHS = [5, 2, 11, 8]
QUIET = {"progress": False}


def sequences(shape, lengths=LENGTHS):
    rng = np.random.default_rng(0)
    return [np.float32(rng.normal(size=[size or length for size in shape])) for length in lengths]


class Largest(nt.Layer):
    def function(self, x):
        return x.max(1)


class Centred(nt.Layer):
    def function(self, x):
        return x - x.mean(1, keepdims=True)


@pytest.mark.parametrize(
    "layers, shape",
    [
        (
            [nt.Positions(11), nt.Attention(2), nt.Residual([nt.LayerNorm(), nt.Attention(2, causal=True)])],
            (None, 4),
        ),
        ([nt.GRU(3, reverse=True), nt.LSTM(3, sequence=False)], (None, 4)),
        ([nt.Concat([[nt.GRU(3)], [nt.LSTM(2, reverse=True)]]), nt.GlobalAvgPool()], (None, 4)),
        (
            [nt.Conv(3, 3, padding=1), nt.Sigmoid(), nt.Conv(2, 3, stride=2, padding=1), nt.Upsample(2)],
            (2, None),
        ),
        (
            [nt.Conv(3, 2, padding="causal"), nt.MaxPool(3, 2, 1), nt.Transpose(), nt.Dense(2), Largest()],
            (2, None),
        ),
    ],
)
def test_each_sequence_gets_its_own_outputs_and_gradients(device, layers, shape):
    net, alone = (nt.Net(nt.Sequential(layers).clone().layers, shape, device=x) for x in (device, "numpy"))
    x = sequences(shape)
    y = net(x)
    dy = [np.cos(5 * each) for each in y]
    dx = net.backward(x, dy)
    rest = {name: np.array(host(p.grad)) for name, p in net.params.items()}
    for row, sample in enumerate(x):
        np.testing.assert_allclose(y[row], alone(sample[None])[0], atol=1e-5)
        np.testing.assert_allclose(dx[row], alone.backward(sample[None], dy[row][None])[0], atol=1e-5)
        rest = {name: rest[name] - p.grad for name, p in alone.params.items()}
    assert max(abs(x).max() for x in rest.values()) < 2e-5


def tagger(device="numpy", loss=None):
    return nt.Net(
        [nt.Embedding(6, 3), nt.GRU(4), nt.Dense(3)], (None,), loss or nt.SoftmaxCrossEntropy(), device=device
    )


WORDS = [np.random.default_rng(n).integers(6, size=n).tolist() for n in [*LENGTHS, 1, 20, 3]]
TAGS = [[("noun", "verb", "other")[word % 3] for word in words] for words in WORDS]


def test_a_loss_on_sequences_is_a_mean_over_all_real_positions():
    net = tagger()
    loss = net.compute_gradients(WORDS, TAGS)
    outputs = torch.tensor(np.concatenate([net(np.array([words]))[0] for words in WORDS]))
    labels = torch.tensor([net.classes.index(tag) for tags in TAGS for tag in tags])
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(outputs, labels).item())
    hits = np.concatenate(net.predict(WORDS)) == np.concatenate(TAGS)
    assert net.evaluate(WORDS, TAGS) == pytest.approx({"loss": loss, "accuracy": hits.mean()})
    losses = torch.nn.functional.cross_entropy(outputs, labels, reduction="none").numpy()
    for weights in [np.arange(len(words)) for words in WORDS], np.arange(7):
        each = np.concatenate([np.broadcast_to(w, len(x)) for w, x in zip(weights, WORDS, strict=True)])
        assert net.evaluate(WORDS, TAGS, weights)["loss"] == pytest.approx(np.average(losses, weights=each))


def test_ragged_batches_accumulate_as_one():
    def run(**options):
        nt.Trainer(net := tagger(), solvers.SGD(0.5), **options).fit(WORDS, TAGS, epochs=3, **QUIET)
        return net.state_dict()

    assert_weights(run(batch_size=2, accumulate=4), run(batch_size=8))


def test_a_ragged_run_learns_and_resumes_bit_for_bit(tmp_path):
    def script(*callbacks, **options):
        trainer = nt.Trainer(tagger("cpu"), solvers.Adam(0.1), batch_size=4, **options)
        lengths = {"positions": lambda y, guesses: sum(map(len, guesses))}
        history = trainer.fit(
            WORDS, TAGS, epochs=15, validation=(WORDS, TAGS), metrics=lengths, callbacks=callbacks, **QUIET
        )
        assert history["val_accuracy"][-1] == 1 and history["val_positions"][-1] == 50
        return history, snapshot(trainer)

    with pytest.raises(Crash):
        script(crash_at(3), checkpoint=tmp_path / "run.h5")
    assert script(checkpoint=tmp_path / "run.h5") == script()


def test_two_towers_may_have_their_own_lengths_until_they_join():
    towers = [[nt.From(name), nt.GRU(2, sequence=False)] for name in "ab"]
    net = nt.Net([nt.Concat(towers)], {"a": (None, 1), "b": (None, 2)}, device="numpy")
    x = {"a": sequences((None, 1)), "b": sequences((None, 2), [3, 30, 1, 2])}
    np.testing.assert_allclose(net(x)[1:2], net({name: each[1][None] for name, each in x.items()}), atol=1e-6)
    net = nt.Net([nt.Concat([[nt.From("a")], [nt.From("b")]], axis=-1)], net.input_shape, device="numpy")
    assert [y.shape for y in net(x | {"b": sequences((None, 2))})] == [(n, 3) for n in LENGTHS]
    with pytest.raises(ValueError):
        net(x)
    with pytest.raises(ValueError, match="'concat1' joins sequences whose lengths differ, as in row 0"):
        net(x | {"b": sequences((None, 2), [4, 2, 11, 8])})


@pytest.mark.parametrize(
    "layer", [Centred(), nt.Take(-1), nt.GroupNorm(1), nt.RandomFlip(), nt.BatchNorm()], ids=repr
)
def test_a_layer_that_would_notice_the_padding_says_so(layer):
    shape = (None, 2) if isinstance(layer, Centred | nt.Take) else (2, None)
    net = nt.Net([layer.clone(name="odd")], shape, device="numpy")
    net(sequences(shape, [4, 4]), training=True)
    with pytest.raises(ValueError, match="layer 'odd' cannot give each of these sequences"):
        net(sequences(shape), training=True)


@pytest.mark.parametrize(
    "x, y, message",
    [
        ([[1], []], [[0], []], "x has an empty sequence in row 1"),
        ([[1], [1, 2]], [[0], [0]], "y has 1 positions in row 1, but the outputs there have 2"),
        ([[1], [1] * 9], [[0], [0] * 9], r"row 1 has length 9, and .* longer than Positions\(8\)"),
        ([[1], [1, 7]], [[0], [0, 0]], "the index 7"),
        ([[1], [1, 2]], [[0], [0, 1], [1]], "x has 2 rows but y has 3"),
    ],
)
def test_bad_sequences_are_named(x, y, message):
    net = nt.Net([nt.Embedding(6, 2), nt.Positions(8)], (None,), nt.SoftmaxCrossEntropy(), device="numpy")
    with pytest.raises(ValueError, match=message):
        net.evaluate(x, y)


def test_images_may_differ_in_size_between_batches(tmp_path):
    def layers():
        return [nt.Conv(2, 3), nt.BatchNorm(), nt.MaxPool(2), nt.GlobalAvgPool(), nt.Dense(2)]

    batches = [
        (np.float32(np.random.default_rng(0).normal(size=(4, 1, *size))), [0, 1, 1, 0])
        for size in ((6, 9), (8, 5))
    ]
    net = nt.Net(layers(), (1, None, None), nt.SoftmaxCrossEntropy(), device="numpy")
    history = nt.Trainer(net, solvers.SGD(0.1)).fit(batches, epochs=1, validation=batches, **QUIET)
    assert history["val_loss"] == pytest.approx(
        [np.mean([net.evaluate(*batch)["loss"] for batch in batches])]
    )
    net.save(tmp_path / "net.h5")
    for x, _ in batches:
        fixed = nt.Net(layers(), x.shape[1:], device="numpy")
        fixed.load_state_dict(net.state_dict())
        np.testing.assert_array_equal(nt.load(tmp_path / "net.h5", "numpy")(x), fixed(x))
    with pytest.raises(ValueError, match=r"layer 'conv1' cannot take samples of shape \(1, 2, 2\)"):
        net(np.zeros((1, 1, 2, 2)))
    with pytest.raises(ValueError, match="so the size cannot be None"):
        nt.Net([nt.Flatten(), nt.Dense(1)], (None, 2))


def test_a_weight_for_each_output_leaves_out_missing_targets():
    net = nt.Net([], 3, nt.MeanSquaredError(), device="numpy")
    assert net.evaluate([[1, 2, 3]], [[0, 0, 0]], [[1, 0, 3]])["loss"] == pytest.approx(7)
    with pytest.raises(ValueError, match="give one number for each sample"):
        nt.Net([], 3, nt.SoftmaxCrossEntropy(), device="numpy").evaluate([[1, 2, 3]], [0], [[1, 0, 3]])


def test_a_bad_value_in_a_ragged_list_is_found_by_sequence_and_position():
    net = nt.Net([nt.Embedding(5, 2), nt.GRU(3)], (None,), nt.SoftmaxCrossEntropy(), device="numpy")
    with pytest.raises(ValueError, match="the index 7 at position 1 of sequence 1 is not"):
        net([[1, 2], [0, 7, 1]])
    with pytest.raises(ValueError, match="the label 4 at position 0 of sequence 1 is not"):
        net.evaluate([[1, 2], [0, 4, 1]], [[1, 2], [4, 0, 1]])


@pytest.mark.parametrize("kept, lengths", [(slice(6), [3, 9]), (slice(-200, None), [3, 220])])
def test_a_slice_that_cuts_only_some_of_the_sequences_says_so(kept, lengths):
    net = nt.Net([nt.Take(kept), nt.GlobalAvgPool(axis=-1)], (None, 2), device="numpy")
    x = sequences((None, 2), [7, 200])
    np.testing.assert_allclose(net(x), [each[kept].mean(0) for each in x], atol=1e-6)
    with pytest.raises(ValueError, match=r"in row \d has length \d+, and layer 'take1'"):
        net(sequences((None, 2), lengths))


class CentredInTraining(nt.Layer):
    def function(self, x, training):
        return x - x.mean(1, keepdims=True) if training else x


class Jittery(nt.Layer):
    def function(self, x, training, rng):
        return x + rng.random(x.shape) if training else x


def test_a_users_layer_is_tried_in_training_too():
    x, net = sequences((None, 2)), nt.Net([Jittery(), CentredInTraining()], (None, 2), device="numpy")
    np.testing.assert_equal(net(x), x)
    with pytest.raises(ValueError, match="'centredintraining1' cannot give each"):
        net(x, training=True)


def test_pictures_of_unequal_widths_are_pooled():
    x, net = sequences((2, 8, None)), nt.Net([nt.GlobalAvgPool()], (2, 8, None), device="numpy")
    np.testing.assert_allclose(net(x), [each.mean((1, 2)) for each in x], atol=1e-6)


@pytest.mark.parametrize("length", [3, 5])
def test_a_classifier_of_sequences_takes_a_weight_for_each_position(length):
    rng, net = np.random.default_rng(0), tagger()
    x, weights = rng.integers(3, size=(2, length)), rng.random((2, length))
    losses = torch.nn.functional.cross_entropy(torch.tensor(net(x)).mT, torch.tensor(x), reduction="none")
    assert net.evaluate(x, x, weights)["loss"] == pytest.approx(np.average(losses.numpy(), weights=weights))


def test_a_metric_on_ragged_outputs_gets_the_probabilities_and_weights_that_it_asks_for():
    def entropy(y, y_proba, sample_weight):
        chances = np.concatenate(y_proba)[np.arange(50), np.concatenate(y)]
        return np.average(-np.log(chances), weights=np.concatenate(sample_weight))

    data = WORDS, [np.array(words) % 3 for words in WORDS], [np.arange(len(words)) for words in WORDS]
    history = nt.Trainer(tagger(), solvers.SGD()).fit(
        *data[:2], epochs=1, validation=data, metrics=entropy, **QUIET
    )
    assert history["val_entropy"] == pytest.approx(history["val_loss"])


def layer_of(function):
    return type("Mine", (nt.Layer,), {"function": lambda self, x: function(x)})()


def counts(lengths):
    return [np.round(20 * each) for each in sequences((None, 2), lengths)]


@pytest.mark.parametrize(
    "function, lengths",
    [
        (lambda x: (x == 0).mean(1), LENGTHS),
        (lambda x: (x == -999).mean(1), LENGTHS),
        (lambda x: (x > 30).mean(1), LENGTHS),
        (lambda x: (x / 255 > 0.5).mean(1), LENGTHS),
        (lambda x: np.maximum(x - 40, 0).mean(1), LENGTHS),
        (lambda x: x[:, :8].mean(1), LENGTHS),
        (lambda x: x[:, :200].mean(1), [150, 300]),
        (lambda x: x[:, -128:].sum(1), [100, 200]),
        (lambda x: x[:, -1000:].max(1), [900, 1100]),
    ],
)
def test_a_threshold_or_a_window_does_not_hide_that_a_layer_notices_the_padding(function, lengths):
    with pytest.raises(ValueError, match="layer 'mine1' cannot give each"):
        nt.Net([layer_of(function)], (None, 2), device="numpy")(counts(lengths))


def causal_attention(x):
    scores = x @ x.mT / 100 + np.triu(np.full((x.shape[1],) * 2, -1e4), 1)
    return nt.ops.softmax(scores) @ x


@pytest.mark.parametrize(
    "function, lengths",
    [
        (lambda x: (x > 30).sum(1), LENGTHS),
        (lambda x: (x == 0).sum(1), LENGTHS),
        (lambda x: x[:, :8].mean(1), [8, 20]),
        (lambda x: x[:, -128:].sum(1), [100, 120]),
        (lambda x: np.clip(x, -3, 40) * np.exp(x / 50), LENGTHS),
        (lambda x: nt.ops.scan(lambda h, x: np.maximum(h / 2 + x, 0), x[:, 0] * 0, x), [3, 300]),
        (causal_attention, LENGTHS),
    ],
)
def test_a_layer_with_a_threshold_or_a_window_is_taken_where_it_can_be_right(function, lengths):
    net, x = nt.Net([layer_of(function)], (None, 2), device="numpy"), counts(lengths)
    for found, each in zip(net(x), x, strict=True):
        np.testing.assert_allclose(found, function(np.float64(each[None]))[0], rtol=1e-4, atol=1e-4)


class Blended(nt.Layer):
    share: float = 0.0

    def function(self, x):
        return x + self.share * x.mean(1, keepdims=True)


def test_a_layer_is_tried_again_when_an_option_stops_hiding_a_term():
    net, x = nt.Net([Blended()], (None, 2), device="numpy"), sequences((None, 2))
    np.testing.assert_equal(net(x), x)
    net["blended1"].share = 0.1
    with pytest.raises(ValueError, match="'blended1' cannot give each"):
        net(x)


class NoisyCentred(nt.Layer):
    def function(self, x, training, rng):
        return np.where(rng.random(x.shape) < 0.2, x.mean(1, keepdims=True), x) if training else x


class StraightThrough(nt.Layer):
    def function(self, x):
        return x + (mean := x.mean(1, keepdims=True)) - nt.ops.stop_gradient(mean)


@pytest.mark.parametrize("kind", [NoisyCentred, StraightThrough])
def test_random_draws_and_gradients_must_not_notice_the_padding_either(kind):
    net = nt.Net([nt.Dense(2), kind(name="odd")], (None, 2), nt.MeanSquaredError(), device="numpy")
    net(x := sequences((None, 2)))
    with pytest.raises(ValueError, match="'odd' cannot give each"):
        net.compute_gradients(x, x)
    with pytest.raises(ValueError, match="'odd' cannot give each"):
        net.backward(x, x)


class ErrorOfTheSum(nt.Loss):
    def function(self, outputs, targets, mask):
        errors = (outputs - targets)[..., 0]
        return (errors if mask is None else errors * mask).sum(1) ** 2


def test_a_loss_that_wants_whole_sequences_warns_when_weights_cut_them_up():
    net, x = nt.Net([], (None, 1), ErrorOfTheSum(), device="numpy"), sequences((None, 1))
    y = [np.zeros_like(each) for each in x]
    expected = np.average([each.sum() ** 2 for each in x], weights=LENGTHS)
    assert net.evaluate(x, y, LENGTHS)["loss"] == pytest.approx(expected)
    with pytest.warns(UserWarning, match="ErrorOfTheSum names `mask`"):
        net.evaluate(x, y, [np.ones(length) for length in LENGTHS])


def test_a_layer_that_takes_only_probabilities_is_tried_on_them():
    net = nt.Net([nt.Sigmoid(), layer_of(lambda x: np.sqrt(x * (1 - x)).mean(1))], (None, 2), device="numpy")
    with pytest.raises(ValueError, match="'mine1' cannot give each"):
        net(sequences((None, 2)))


def test_a_window_is_found_although_another_input_cannot_be_so_long():
    title = [nt.From("a"), nt.Positions(80), nt.GRU(2, sequence=False)]
    body = [nt.From("b"), layer_of(lambda x: x[:, -140:].sum(1))]
    net = nt.Net([nt.Concat([title, body])], {"a": (None, 2), "b": (None, 2)}, device="numpy")
    with pytest.raises(ValueError, match="mine1' cannot give each"):
        net({"a": counts([3, 5]), "b": counts([150, 200])})


def test_long_sequences_are_not_tried_at_their_full_length(monkeypatch):
    tried, ignores_padding = [], Trial.ignores_padding
    monkeypatch.setattr(
        Trial, "ignores_padding", lambda *args: tried.extend(args[2]) or ignores_padding(*args)
    )
    net = nt.Net([layer_of(np.tanh)], (None, 2), device="numpy")
    net(counts([3000, 2000]))
    count = len(tried)
    net(counts([3000, 1000]))
    assert max(tried) <= (128, 2) and len(tried) == count


class MeanWithEpsilon(nt.Layer):
    def function(self, x, mask):
        return x.mean(1) if mask is None else (x * mask[..., None]).sum(1) / (mask.sum(1)[:, None] + 1e-6)


class DroppingKeys(nt.Layer):
    def function(self, x, mask, training, rng):
        scores = x @ x.mT + (0 if mask is None else (mask[:, None] - 1) * 1e9)
        scores = np.where(rng.random(scores.shape) < 0.15, -1e9, scores) if training else scores
        return nt.ops.softmax(scores) @ x


class DroppingFlat(nt.Layer):
    def function(self, x, training, rng):
        return x * (rng.random(x.size) < 0.8).reshape(x.shape) if training else x


@pytest.mark.parametrize(
    "layer",
    [
        MeanWithEpsilon(),
        DroppingKeys(),
        DroppingFlat(),
        layer_of(lambda x: np.maximum(causal_attention(x), 0)),
    ],
)
def test_usual_masks_and_dropouts_pass_their_trials(layer):
    net, x = nt.Net([layer], (None, 2), device="numpy"), sequences((None, 2), [1, 2, 9])
    for found, trained, each in zip(net(x), net(x, training=True), x, strict=True):
        np.testing.assert_allclose(found, net(each[None])[0], atol=1e-5)
        assert trained.shape == found.shape


def loss_of(formula):
    return type("Mine", (nt.Loss,), {"function": lambda self, outputs, targets: formula(outputs, targets)})()


@pytest.mark.parametrize(
    "formula, x, weights",
    [
        (lambda z, y: (np.array([1, 10, 100]) * (z - y) ** 2).mean(1), np.ones((4, 3)), np.ones((4, 3))),
        (lambda z, y: -(y * nt.ops.log_softmax(z, 1)).sum(1), np.ones((4, 3)), np.ones((4, 3))),
        (lambda z, y: -(z * y).sum((1, 2)) / (z + y).sum((1, 2)), np.ones((4, 5, 3)), np.ones((4, 5))),
        (lambda z, y: ((z - y) ** 2).max((1, 2)), [np.ones((2, 3)), np.ones((5, 3))], None),
    ],
)
def test_a_loss_that_changes_when_samples_are_cut_up_warns(formula, x, weights):
    net = nt.Net([], (None, 3)[-x[0].ndim :], loss_of(formula), device="numpy")
    with pytest.warns(UserWarning, match="Mine needs whole samples"):
        net.evaluate(x, x, weights)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "formula",
    [
        lambda z, y: (np.array([1, 10, 100]) * (z - y) ** 2).mean((1, 2)),
        lambda z, y: abs(z - y).sum((1, 2)) + 0.9,
        lambda z, y: -(y * nt.ops.log_softmax(z, 2)).sum(2).mean(1),
        lambda z, y: np.log(z - y).mean((1, 2)),
        lambda z, y: (abs(z - y) * (y >= 0)).sum((1, 2)) / ((y >= 0).sum((1, 2)) + 1e-5),
    ],
)
def test_a_mean_or_sum_over_the_positions_does_not(formula):
    net, x = nt.Net([], (None, 3), loss_of(formula), device="numpy"), [np.ones((2, 3)), np.ones((5, 3))]
    expected = formula(np.ones((1, 1, 3)), np.full((1, 1, 3), 0.5))
    assert net.evaluate(x, [each / 2 for each in x])["loss"] == pytest.approx(expected.item())


def assert_each_as_alone(layers, lengths):
    net = nt.Net([nt.Conv(2, 1), *layers], (1, None), device="numpy")
    for sample, y in zip(x := sequences((1, None), lengths), net(x), strict=True):
        np.testing.assert_allclose(y, net(sample[None])[0], atol=1e-5)


@pytest.mark.parametrize(
    "layers, lengths",
    [
        ([nt.Conv(2, 3, padding="same", dilation=128)], [300, 500]),
        ([nt.AvgPool(32), nt.Conv(2, 3, padding=4, dilation=4)], [300, 500]),
        ([nt.Conv(2, 12, stride=10, padding=1)], range(40, 51)),
        ([nt.AvgPool(9, padding=2)], range(40, 50)),
        ([nt.AvgPool(32), nt.MaxPool(3, 2, 1)], [96, 170, 300]),
        ([nt.Conv(2, 4, stride=2, padding="same")], [5, 8, 11]),
    ],
)
def test_a_window_that_reaches_the_padding_only_at_some_lengths_finds_it_blank(layers, lengths):
    assert_each_as_alone(layers, lengths)


def test_a_same_padding_that_shifts_with_the_length_is_refused_at_any_depth():
    with pytest.raises(ValueError, match="'conv2' cannot give each"):
        assert_each_as_alone([nt.AvgPool(15), nt.Conv(2, 3, stride=2, padding="same")], [75, 90])


def test_a_users_window_is_found_behind_a_long_stride():
    ahead = layer_of(lambda x: np.pad(x, [(0, 0), (0, 0), (0, 8)])[:, :, 8:])
    with pytest.raises(ValueError, match="cannot give each"):
        assert_each_as_alone([nt.AvgPool(32), ahead], [700, 2000])


@pytest.mark.parametrize(
    "layers",
    [
        [nt.Conv(2, 5, stride=4, padding=2) for _ in range(4)],
        [nt.Conv(2, 80, stride=16), nt.MaxPool(4), nt.MaxPool(4), nt.Conv(2, 3), nt.MaxPool(16)],
    ],
)
def test_a_length_stays_free_behind_the_strides_of_a_net_for_sound(layers):
    assert nt.Net([layer.clone() for layer in layers], (1, None)).output_shape == (2, None)
    assert_each_as_alone(layers, [8000, 16000, 12345])


def test_a_net_that_fits_no_size_is_not_tried_at_vast_ones():
    lengths = []
    with pytest.raises(ValueError, match="3 heads must divide"):
        nt.Net([layer_of(lambda x: lengths.append(x.shape[1]) or x), nt.Attention(3)], (None, 4))
    assert max(lengths) == 2048


@pytest.mark.parametrize("shape", [(1, None), (None, 1)])
def test_sequences_that_lack_an_axis_are_named(shape):
    with pytest.raises(ValueError, match=r"sequences of shape \(5,\), but the net takes"):
        nt.Net([], shape)(sequences((None,)))


def blurred_and_halved(x):
    x = np.pad(x, [(0, 0), (0, 0), (1, 1)])
    return (x[:, :, :-2] + 2 * x[:, :, 1:-1] + x[:, :, 2:])[:, :, ::2]


@pytest.mark.parametrize("stride", [4, 16, 32])
def test_a_users_layer_is_tried_at_odd_and_even_lengths_behind_a_stride(stride):
    layers = [nt.Conv(2, 3, stride=stride, padding=1), layer_of(blurred_and_halved)]
    assert_each_as_alone(layers, [stride * length for length in (4, 5, 7, 10)])


def test_branches_that_are_alike_for_each_sequence_are_not_resized_for_its_padding():
    joined = nt.Concat([[nt.MaxPool(2), nt.Upsample(2)], []], resize=True)
    assert_each_as_alone([nt.AvgPool(32), joined], [64, 70, 90])


class Small(nt.Loss):
    def function(self, outputs):
        return (outputs**2).reshape(len(outputs), -1).mean(1)


@pytest.mark.parametrize("shape", [(None,), (None, 3), (1, None)])
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist])
def test_a_loss_without_targets_takes_a_list_of_sequences_or_of_batches(shape, form):
    net, x = nt.Net([nt.PReLU()], shape, Small(), device="numpy"), sequences(shape)
    samples = list(map(form, x))
    history = nt.Trainer(net).fit(samples, epochs=1, validation=samples, **QUIET)
    expected = np.mean(np.concatenate([net(each[None]).ravel() for each in x]) ** 2)
    assert history["val_loss"] == pytest.approx([expected])
    for given in samples, [(samples,)], [[samples]], [(pd.Series(x),)]:
        assert net.evaluate(given)["loss"] == pytest.approx(expected)
    assert net.evaluate([x[0][None]]) == net.evaluate(x[0][None])


@pytest.mark.parametrize("size, hop, margin", [(7, 5, 1), (17, 16, 8), (60, 40, 10)])
def test_a_users_frames_are_tried_at_a_length_where_the_last_reaches_past_the_end(size, hop, margin):
    def frames(x):
        x = np.pad(x, [(0, 0), (0, 0), (margin, margin)])
        return x[:, :, : 1 - size : hop] + x[:, :, size - 1 :: hop]

    assert_each_as_alone([layer_of(frames)], range(5 * hop - 1, 6 * hop))


def test_a_users_layer_may_fail_in_any_way_at_a_length_that_is_only_tried():
    def differences(x):
        assert x.shape[2] > 40
        return x[:, :, 1:] - x[:, :, :-1]

    assert_each_as_alone([layer_of(differences)], [70, 90])


def test_a_logarithm_of_the_padding_spoils_no_sequence():
    class Logarithm(nt.Layer):
        def function(self, x):
            return np.log(x)

    layers = [nt.Conv(2, 3, padding=1), nt.Sigmoid(), nt.MaxPool(3, 2, 1), Logarithm(), nt.Transpose()]
    layers += [nt.Attention(1), nt.GlobalAvgPool()]
    net = nt.Net(layers, (1, None), nt.MeanSquaredError(), device="numpy", dtype=float)
    x, y = [np.random.default_rng(n).normal(size=(1, n)) for n in (5, 11)], np.eye(2)

    def gradients(*batch):
        net.compute_gradients(*batch)
        return np.concatenate([parameter.grad.ravel() for parameter in net.params.values()])

    np.testing.assert_allclose(net(x), [net(each[None])[0] for each in x])
    alone = [gradients(each[None], target[None]) for each, target in zip(x, y, strict=True)]
    np.testing.assert_allclose(gradients(x, y), np.mean(alone, 0), atol=1e-12)
