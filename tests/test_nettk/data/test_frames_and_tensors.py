"""Data as pandas, polars, Arrow, h5py, PyTorch and JAX hold it."""

import copy
import datetime
import tracemalloc
import warnings
from decimal import Decimal

import h5py
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from support import snapshot
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, TensorDataset

import nettk as nt
import solvers

X = np.random.default_rng(0).integers(-16, 16, (16, 3)).astype(np.float32) / 8  # exact in bfloat16
Y = (X[:, 0] > 0).astype(int)
LABELS = np.array(["café", "thé"])[Y]

each_library = pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch], ids=lambda make: make.__module__
)


def trainer(lr=0.5):
    net = nt.Net([nt.Dense(2)], 3, nt.SoftmaxCrossEntropy(), device="numpy")
    return nt.Trainer(net, solvers.SGD(lr=lr), batch_size=8)


def trained(*data, **options):
    (result := trainer()).fit(*data, epochs=2, progress=False, **options)
    return result


def frame(make, names):
    return make(dict(zip(names, X.T, strict=True)))


# Columns

TRAINING = {
    "fit": lambda t, x: t.fit(x, Y, epochs=1, progress=False),
    "step": lambda t, x: t.step(x, Y),
    "batches": lambda t, x: t.fit([(x, Y)], epochs=1, progress=False),
    "gradients": lambda t, x: t.net.compute_gradients(x, Y),
}
USING = TRAINING | {
    "call": lambda t, x: t.net(x),
    "predict": lambda t, x: t.net.predict(x),
    "evaluate": lambda t, x: t.net.evaluate(x, Y),
    "backward": lambda t, x: t.net.backward(x, X[:, :2]),
    "find_lr": lambda t, x: t.find_lr(x, Y),
    "validation": lambda t, x: t.fit(X, Y, epochs=9, validation=(x, Y), progress=False),
    "validation batches": lambda t, x: t.fit(X, Y, epochs=9, validation=[(x, Y)], progress=False),
}


@each_library
@pytest.mark.parametrize("train", TRAINING)
def test_every_way_of_training_notes_the_columns_and_a_file_holds_only_their_names(make, train, tmp_path):
    TRAINING[train](t := trainer(), frame(make, "abc"))
    t.net.save(tmp_path / "net.h5")
    with nt.storage.read(tmp_path / "net.h5") as file:
        assert file.settings["net"]["features"] == ["a", "b", "c"]
    with pytest.warns(UserWarning, match="has 'c' where the net was trained on 'a'; put them in that order"):
        nt.load(tmp_path / "net.h5", "numpy").predict(frame(pd.DataFrame, "cba"))


@pytest.mark.parametrize("use", USING)
@pytest.mark.parametrize("names, advice", [("cba", "in that order"), ("cda", "same columns")])
def test_every_way_of_using_a_net_checks_them(use, names, advice):
    (t := trainer()).step(frame(pl.DataFrame, "abc"), Y)
    t.end_epoch()
    with pytest.warns(UserWarning, match=f"has 'c' where the net was trained on 'a'.*{advice}"):
        USING[use](t, frame(pa.table, names))


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize("validation_in_batches", [False, True])
def test_validation_is_checked_against_the_same_fits_training_data(in_batches, validation_in_batches):
    data, other = (frame(pd.DataFrame, "abc"), Y), (frame(pd.DataFrame, "cba"), Y)
    with pytest.warns(UserWarning, match="columns are taken by position"):
        t = trained(
            *([[data]] if in_batches else data), validation=[other] if validation_in_batches else other
        )
    with warnings.catch_warnings(action="error"):
        t.net.predict(data[0])


def test_columns_with_no_name_in_common_get_no_warning():
    named, numbered = trained(frame(pd.DataFrame, "abc"), Y).net, trained(pd.DataFrame(X), Y).net
    with warnings.catch_warnings(action="error"):
        for x in (X, pd.DataFrame(X), pl.DataFrame(X), frame(pa.table, "abc")):
            named.predict(x), numbered.predict(x)
    with pytest.warns(UserWarning, match="has '1' where the net was trained on '0'"):
        numbered.predict(frame(pd.DataFrame, [1, 2, 3]))


@each_library
def test_a_frames_bad_value_is_named_by_row_and_column(make):
    good = {"a": [1.0, 2.0], "column_names": [1, 2]}
    with pytest.raises(ValueError, match="x has a missing value in row 1, column 'c'"):
        trainer().net(make(good | {"c": [1, None]}))
    with pytest.raises(TypeError, match="not 'red' as in column 'c'"):
        trainer().net(make(good | {"c": ["red", "blue"]}))


@each_library
@pytest.mark.parametrize(
    "moment",
    [datetime.datetime(2020, 1, 2), datetime.date(2020, 1, 2), datetime.timedelta(3), datetime.time(4)],
)
def test_dates_and_durations_are_named_by_their_column(make, moment):
    x, net = make({"a": [1.0], "when": [moment], "c": [1]}), trainer().net
    if make is pl.DataFrame:
        with pytest.warns(UserWarning, match="column 'when' of x is .* ticks"):
            assert np.array_equal(net(x), net(x.to_numpy()))
    else:
        with pytest.raises(TypeError, match="x must hold real numbers, not .* as in column 'when'"):
            net(x)


@each_library
def test_decimals_are_numbers(make):
    decimals = [[Decimal(float(x)) for x in column] for column in X.T]
    x, y = make({"a": decimals[0], "b": Y, "c": decimals[2]}), make({"y": decimals[1]})

    def regressed(x, y):
        t = nt.Trainer(nt.Net([nt.Dense(1)], 3, nt.Huber(), device="numpy"), solvers.SGD(0.1))
        history = t.fit(x, y, epochs=2, metrics={"worst": lambda y, p: abs(y - p).max()}, progress=False)
        return snapshot(t), history

    assert regressed(x, y) == regressed(np.column_stack([X[:, 0], Y, X[:, 2]]), X[:, 1].astype(float))
    with pytest.raises(TypeError, match="not 'red' as in column 'c'"):
        trainer().net(make({"a": decimals[0], "b": Y, "c": ["red"] * 16}))


def test_vast_decimals_stay_distinct_as_identities():
    net = nt.Net([nt.Dense(2)], 3, nt.MetricLoss(), device="numpy")
    assert net.evaluate(X, [Decimal(10**18 + int(y)) for y in Y]) == net.evaluate(X, Y)


@pytest.mark.filterwarnings("ignore:.*LazyFrame")
def test_a_lazy_frame_is_named():
    with pytest.raises(TypeError, match="x must be an array .* not <LazyFrame"):
        trainer().net(frame(pl.DataFrame, "abc").lazy())


@pytest.mark.parametrize("words", [["a", "b", "c"], ["1", "2", "3"]])
def test_words_in_sequences_of_unequal_lengths_are_refused_as_text(words):
    with pytest.raises(TypeError, match="encode any text"):
        nt.Net([nt.Embedding(5, 2)], (None,), device="numpy")([words[:1], words])


@pytest.mark.parametrize(
    "make",
    [pd.Series, pl.Series, pa.array, lambda y: pa.chunked_array([pa.array(y).dictionary_encode()])],
)
@pytest.mark.parametrize("labels", [[0, None], ["a", None]])
def test_a_missing_label_is_refused(make, labels):
    with pytest.raises(ValueError, match="y has a missing value in row 1"):
        trainer().step(X[:2], make(labels))


# Other forms of the same data

FORMS = {
    "series of arrays": lambda: pd.Series(list(X)),
    "series of tensors": lambda: pd.Series(list(torch.tensor(X))),
    "polars lists": lambda: pl.Series(X.tolist()),
    "polars arrays": lambda: pl.Series(X),
    "arrow lists": lambda: pa.array(X.tolist()),
    "bfloat16 tensor": lambda: torch.tensor(X).bfloat16(),
    "tensor with a gradient": lambda: torch.tensor(X, requires_grad=True),
    "list of tensors": lambda: list(torch.tensor(X, requires_grad=True).bfloat16()),
    "bfloat16 in JAX": lambda: jnp.asarray(X, jnp.bfloat16),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_to_the_same_bits(form):
    weights = torch.ones(len(X), dtype=torch.bfloat16, requires_grad=True)
    result = trained(FORMS[form](), torch.tensor(Y), sample_weight=weights, validation=(FORMS[form](), Y))
    assert snapshot(result) == snapshot(trained(X, Y, sample_weight=np.ones(len(X))))


@pytest.mark.parametrize("form", ["bfloat16 tensor", "tensor with a gradient"])
def test_tensors_take_the_short_ways_of_arrays_and_have_their_values_checked(form, monkeypatch):
    x, y, found, expected = FORMS[form](), torch.tensor(Y), trainer(), trainer()
    losses, outputs = [expected.step(X, Y) for _ in range(4)], expected.net(X)
    assert found.step(x, y) == losses[0] and found.net(x).shape == outputs.shape
    with pytest.raises(ValueError, match="the label 7 in row 0"):
        found.step(x, y * 0 + 7)
    monkeypatch.setattr("nettk.data.arrays.as_array", None)  # which a full check would call
    assert [found.step(x, y) for _ in range(3)] == losses[1:]
    np.testing.assert_array_equal(found.net(x), outputs)


@pytest.mark.parametrize("dtype", ["S5", h5py.string_dtype("utf-8", 5), h5py.string_dtype("ascii")])
def test_labels_in_hdf5_are_utf8_whatever_their_type_says(dtype, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["y"], file["latin"] = (np.char.encode(LABELS, x).astype(dtype) for x in ("utf-8", "latin-1"))
        result = trained(X, file["y"])
        with pytest.raises(ValueError, match=r"y holds b'.*\\xe9', which is not UTF-8"):
            trained(X, file["latin"])
    assert result.net.classes == ["café", "thé"] and snapshot(result) == snapshot(trained(X, Y))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(torch.tensor(X).bfloat16(), LABELS.tolist(), strict=True)


@pytest.mark.parametrize("held_as", [lambda loader: loader, list], ids=["loader", "list"])
def test_a_streaming_dataloader_trains_and_validates(held_as):
    loader = held_as(DataLoader(Stream(), batch_size=8))
    result, expected = trained(loader, validation=loader), trained(X, Y, validation=(X, Y), shuffle=False)
    assert snapshot(result) == snapshot(expected)
    assert result.history["val_loss"] == expected.history["val_loss"]


@pytest.mark.parametrize("lr", [torch.tensor(0.5), torch.tensor([0.5]), jnp.asarray(0.5), np.array(0.5)])
def test_a_rate_may_be_a_tensor(lr):
    (result := trainer(lr)).fit(X, Y, epochs=2, progress=False)
    assert snapshot(result) == snapshot(trained(X, Y))


@pytest.mark.parametrize("kind", ["float32", "Float64", "Int8", "float64[pyarrow]"])
def test_a_frame_with_dummies_is_read_without_an_object_for_each_cell(kind):
    numbers = np.random.default_rng(0).integers(10, size=(20_000, 11))
    table = pd.get_dummies(pd.DataFrame(numbers).astype(kind), columns=[10])
    net = nt.Net([nt.Dense(1)], 20)
    expected = net(np.hstack([numbers[:, :10], np.eye(10)[numbers[:, 10]]]))
    tracemalloc.start()
    found, (_, peak) = net(table), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(found, expected) and peak < 16 * table.size


# Rows


@pytest.mark.parametrize("part", ["y", "sample_weight"])
def test_an_index_in_another_order_is_pointed_out(part):
    given = {"x": pd.DataFrame(X), "y": pd.Series(Y), "sample_weight": pd.Series(X[:, 1] ** 2)}
    given[part] = given[part].sort_values()
    with pytest.warns(UserWarning, match=f"and {part} have the same index in different orders"):
        result = trained(given["x"], given["y"], sample_weight=given["sample_weight"])
    by_position = trained(X, given["y"].to_numpy(), sample_weight=given["sample_weight"].to_numpy())
    np.testing.assert_array_equal(result.net(X), by_position.net(X))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "index",
    [
        np.arange(16),
        np.arange(16)[::-1] * 2,
        np.zeros(16),
        list("abcdefghijklmnop"),
        pd.MultiIndex.from_product([range(4)] * 2),
    ],
)
def test_an_equal_or_unrelated_index_is_not(index):
    trained(pd.DataFrame(X), pd.Series(Y, index))
    trained(pd.DataFrame(X, index), pd.Series(Y, index))


# Predicting from batches

STREAMS = {
    "DataLoader": lambda: DataLoader(list(zip(X, Y, strict=True)), 5),
    "DataLoader of x": lambda: DataLoader(X, 3),
    "pairs": lambda: zip(np.split(X, 2), np.split(Y, 2), strict=True),
    "lists of arrays": lambda: map(list, zip(np.split(X, 2), np.split(X, 2), strict=True)),
    "a list of pairs": lambda: [(X[:5], Y[:5]), (X[5:], Y[5:])],
    "arrays": lambda: iter(np.split(X, [1, 9])),
    "short lists": lambda: (rows.tolist() for rows in np.split(X, 8)),
    "frames": lambda: (pd.DataFrame(rows) for rows in np.split(X, 4)),
}


@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_batches_get_the_answers_of_their_samples(stream):
    net = trained(X, LABELS).net
    np.testing.assert_array_equal(net.predict(stream()), net.predict(X))
    np.testing.assert_allclose(net.predict_proba(stream()), net.predict_proba(X), rtol=1e-6)


def test_batches_of_unequal_sequences_get_a_list():
    net = nt.Net([nt.GRU(2)], (None, 3), device="numpy")
    sequences = np.split(X, [2, 5, 10])
    found = net.predict(iter([sequences[:2], sequences[2:]]))
    for own, expected in zip(found, net.predict(sequences), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-6)


def test_batches_that_cannot_be_answered_in_order_say_so():
    net = trainer().net
    with pytest.warns(UserWarning, match="shuffle=False"):
        net.predict(DataLoader(X, 4, shuffle=True))
    rows = BatchSampler(RandomSampler(X), 4, drop_last=False)
    for loader in DataLoader(X, batch_sampler=rows), DataLoader(X, None, sampler=rows):
        with pytest.warns(UserWarning, match="shuffle=False"):
            net.predict(loader)
    with pytest.raises(ValueError, match="only once"):
        net.predict(iter([]))
    with pytest.raises(ValueError, match="batch 1: x has shape"):
        net.predict(iter([X, X[:, :2]]))
    with pytest.raises(nt.NonFiniteError, match="batch 1: the output for row 0"):
        net.predict(iter([X, X * np.nan]))


@pytest.mark.parametrize("heads", [None, ["a", "b"]])
def test_a_frame_of_targets_in_another_order_warns_even_after_loading(heads, tmp_path):
    def targets(names):
        y = pd.DataFrame(X[:, :2], columns=["price", "size"])[names]
        return dict.fromkeys(heads, y) if heads else y

    loss = dict.fromkeys(heads, nt.MeanSquaredError()) if heads else nt.MeanSquaredError()
    net = nt.Net([nt.Dense(2, name="a"), nt.Dense(2, name="b")], 3, loss, device="numpy")
    for validation in (batch := (X, targets(["size", "price"]))), [batch, batch, batch, batch]:
        with pytest.warns(UserWarning, match="y has 'size' where the net was trained on 'price'"):
            nt.Trainer(copy.copy(net)).fit(
                X, targets(["price", "size"]), steps=1, validation=validation, progress=False
            )
    nt.Trainer(net).fit(X, targets(["price", "size"]), steps=1, progress=False)
    net.save(tmp_path / "net.h5")
    with pytest.warns(UserWarning, match="y has 'size' where"):
        nt.load(tmp_path / "net.h5").evaluate(X, targets(["size", "price"]))
    with warnings.catch_warnings(action="error"):
        nt.load(tmp_path / "net.h5").evaluate(X, targets(["price", "size"]))
    net.loss = {"b": nt.MeanSquaredError()}  # the names of a head that has gone must not spoil the file
    net.save(tmp_path / "net.h5")
    assert list(nt.load(tmp_path / "net.h5").loss) == ["b"]


@pytest.mark.parametrize("labels", [Y, LABELS, Y.astype(bool), Y.astype(float)], ids=lambda y: y.dtype.kind)
def test_class_weights_by_label(labels):
    def loss_with(weights):
        return nt.Net([nt.Dense(2)], 3, nt.SoftmaxCrossEntropy(weights)).evaluate(X, labels)["loss"]

    backward = pd.Series([9, 1], np.unique(labels)[::-1])
    with pytest.warns(UserWarning, match="class_weights is taken by position.*the classes"):
        assert loss_with(backward) == loss_with([9, 1]) != loss_with([1, 9])
    with warnings.catch_warnings(action="error"):
        assert loss_with(backward.sort_index()) == loss_with({1: 9, 0: 1}) == loss_with([1, 9])
        assert loss_with(pd.Series([1, 9], [1, 2])) == loss_with([1, 9])


@pytest.mark.parametrize("keys", [[1, 2], ["café", "thé"], ["0", "1"]])
def test_a_dict_of_class_weights_needs_the_class_numbers(keys):
    with pytest.raises(ValueError, match="a key for each class number from 0 on"):
        nt.SoftmaxCrossEntropy(dict.fromkeys(keys, 1))


def test_a_series_of_means_or_pos_weights_in_another_order_than_the_columns_warns():
    x, y = frame(pd.DataFrame, [402.0, 400.5, 401.0]), frame(pd.DataFrame, "zxy") > 0

    def evaluate(means, weights):
        return nt.Net([nt.Normalize(means, 1)], 3, nt.BinaryCrossEntropy(pos_weight=weights)).evaluate(x, y)

    with warnings.catch_warnings(action="error"):
        evaluate(x.mean(), y.mean())
        evaluate(pd.Series([1, 2, 3]), pd.Series([1, 2, 3]))
    with pytest.warns(
        UserWarning, match=r"Normalize's mean .* \[400.5, 401.0, 402.0\] while the columns of x"
    ):
        evaluate(x.mean().sort_index(), y.mean())
    with pytest.warns(UserWarning, match="pos_weight .* while the columns of y"):
        evaluate(x.mean(), y.mean().sort_index())


def test_a_pos_weight_that_falls_on_the_commoner_name_warns_and_its_advice_holds():
    net, labels = nt.Net([nt.Dense(1)], 3, nt.BinaryCrossEntropy(pos_weight=7)), ["fraud", *["ok"] * 7] * 4
    x = np.tile(X, (2, 1))
    with pytest.warns(UserWarning, match=r"weighs up 'ok'.*net.classes = \['ok', 'fraud'\]"):
        net.evaluate(x, labels)
    expected, net.classes = net.evaluate(x, np.equal(labels, "fraud")), ["ok", "fraud"]
    with warnings.catch_warnings(action="error"):
        assert net.evaluate(x, labels) == expected


def test_a_new_head_may_have_other_targets():
    net, y = nt.Net([nt.Dense(2, name="head")], 3, nt.MeanSquaredError()), frame(pd.DataFrame, "abc")
    nt.Trainer(net).fit(X, y[["a", "b"]], steps=1, progress=False)
    net.replace("head", nt.Dense(2))
    with warnings.catch_warnings(action="error"):
        net.evaluate(X, y[["b", "c"]])


def test_an_empty_frame_of_mixed_types_has_no_predictions():
    assert trainer().net.predict(frame(pd.DataFrame, "abc").astype({"b": bool})[:0]).shape == (0,)


def test_batches_by_number_are_read_up_to_their_length():
    class Slices:
        def __len__(self):
            return 2

        def __getitem__(self, k):
            assert k < 9, "a slice past the end is empty, so this would go on for ever"
            return X[8 * k : 8 * k + 8], Y[8 * k : 8 * k + 8]

    net = trainer().net
    np.testing.assert_array_equal(net.predict(Slices()), net.predict(X))


def test_a_dataset_and_an_empty_loader_are_pointed_out():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(Y))
    with pytest.raises(TypeError, match="such as a DataLoader; not a TensorDataset"):
        trained(dataset)
    with pytest.raises(ValueError, match="no batches.*drop_last"):
        trained(DataLoader(dataset, 32, drop_last=True))


@pytest.mark.parametrize("values", [X[:, 0], pd.Series(X[:, 0])])
def test_intervals_as_labels_are_named(values):
    with pytest.raises(TypeError, match=r"not Interval\(.*pd.cut does with labels=False"):
        trainer().net.evaluate(X, pd.cut(values, 2))


def test_a_vast_decimal_is_named_by_its_column_and_a_vast_float_is_taken():
    net = trainer().net
    with pytest.raises(TypeError, match=r"not Decimal\('1E\+20'\) as in column 'b'"):
        net(pd.DataFrame({"a": [2**60], "b": [Decimal("1e20")], "c": [1]}))
    assert (net(pd.DataFrame({"a": [1e20], "b": [Decimal(2)], "c": [1]})) == net([[1e20, 2, 1]])).all()


@pytest.mark.parametrize("kind", [str, "timedelta64[s]"])
def test_digits_and_durations_in_sequences_of_unequal_lengths_get_only_a_warning(kind):
    net = nt.Net([nt.GRU(2), nt.GlobalAvgPool()], (None, 1), device="numpy")
    sequences = [np.array([[1], [2]]), np.array([[3]])]
    with pytest.warns(UserWarning, match="cast to floats"):
        assert (net([x.astype(kind) for x in sequences]) == net(sequences)).all()
    with pytest.raises(TypeError, match="encode any text"):
        net([[["a"], ["b"]], [["c"]]])
