"""Building, selecting, editing and feeding a net."""

import copy

import h5py
import numpy as np
import pandas as pd
import pytest
from support import host, reference, snapshot

import nettk as nt
import solvers

RNG = np.random.default_rng(0)


def nested(**options):
    body = [nt.Conv(2, 3), nt.BatchNorm(), nt.Residual([nt.Conv(2, 1)], [nt.Conv(2, 1)], name="block")]
    layers = [
        nt.Sequential(body, name="body"),
        nt.Flatten(),
        nt.Dense(4),
        nt.ReLU(),
        nt.Dense(3, name="head"),
    ]
    return nt.Net(layers, (1, 4, 4), nt.SoftmaxCrossEntropy(), **options)


@pytest.mark.parametrize("run", reference("dlib_net")["runs"], ids=lambda run: run["solver"])
def test_five_steps_of_real_dlib(device, run):
    case = reference("dlib_net")
    mult = case["multipliers"]
    layers = [
        nt.Conv(4, 3, padding=1, name="con", **mult["con"]),
        nt.BatchNorm(eps=1e-4, window=100, name="bn_con", **mult["bn_con"]),
        *(nt.ReLU(), nt.MaxPool(2), nt.Flatten()),
        nt.Dense(3, name="fc", **mult["fc"]),
    ]
    net = nt.Net(layers, (1, 8, 8), nt.SoftmaxCrossEntropy(), device=device)

    def ours(arrays):
        for path, pair in arrays.items():
            weight, bias = pair.values()
            yield (
                f"{path}.weight",
                np.reshape(weight, (64, 3)).T
                if path == "fc"
                else np.reshape(weight, net[path].params["weight"].value.shape),
            )
            yield f"{path}.bias", np.array(bias)

    net.load_state_dict(dict(ours(case["initial"])), strict=False)
    solver = getattr(solvers, run["solver"])(**run["options"])
    trainer = nt.Trainer(net, solver, schedule=nt.schedules.Table(run["lr_scale"]))
    losses = [trainer.step(np.reshape(case["batch"], (6, 1, 8, 8)), case["labels"]) for _ in range(5)]
    np.testing.assert_allclose(losses, run["losses"], rtol=0, atol=1e-4)
    statistics = {"bn_con.running_mean": run["running_mean"], "bn_con.running_var": run["running_variance"]}
    for name, expected in (dict(ours(run["final"])) | statistics).items():
        np.testing.assert_allclose(net.state_dict()[name], expected, rtol=0, atol=1e-4, err_msg=name)
    outputs = net(np.reshape(case["test_inputs"], (4, 1, 8, 8)))
    np.testing.assert_allclose(outputs.ravel(), run["test_logits"], rtol=0, atol=1e-4)


def test_paths_and_selectors():
    net = nested()
    assert list(net.select("body.block")) == ["body.block", "body.block.conv1", "body.block.conv2"]
    assert list(net.select([nt.Dense, "*.batchnorm?"])) == ["body.batchnorm1", "dense1", "head"]
    assert net.configure("body", lr_mult=0.5) == [
        "body.conv1",
        "body.batchnorm1",
        "body.block.conv1",
        "body.block.conv2",
    ]
    with pytest.raises(KeyError, match="did you mean 'head'"):
        net.configure(["dense1", "haed"], lr_mult=2)
    with pytest.raises(ValueError, match="'head'.*broadcast"):
        net.configure(nt.Dense, lr_mult=2, regularizers=solvers.L2(np.ones(8)))
    with pytest.raises(ValueError, match="did you mean 'lr_mult'"):
        net["head"].lr_mul = 2
    with pytest.raises(AttributeError, match="on the layer"):
        net["head"].params["bias"].lr_mult = 2
    assert net["dense1"].lr_mult == 1


def test_the_summary_shows_shapes_counts_multipliers_and_freezing():
    net = nested()
    net.freeze("body.conv1")
    net["head"].bias_lr_mult = 2
    rows = {line.split()[0]: line.split()[1:] for line in net.summary().splitlines()}
    assert rows["head"] == ["Dense", "(3,)", "15", "1", "1", "2", "0"] and rows["body.conv1"][-1] == "frozen"
    assert "87 parameters, 67 being trained" in net.summary()
    assert "&lt;b&gt;" in nt.Net([nt.Dense(1, name="<b>")], 1).summary()._repr_html_()


@pytest.mark.parametrize("name", ["a/b", "", "a.b", "a*", "a\0", "\ud800"])
def test_a_name_that_could_not_be_saved_is_refused_at_once(name):
    with pytest.raises(ValueError, match="name"):
        nt.Dense(1, name=name)


def test_names_in_any_script_round_trip(tmp_path):
    nt.Net([nt.Dense(2, name="頭 слой")], 3).save(tmp_path / "net.h5")
    assert nt.load(tmp_path / "net.h5")["頭 слой"].outputs == 2


@pytest.mark.parametrize(
    "layers, shape, words",
    [
        (lambda: [nt.Dense(1, name="a"), nt.Dense(1, name="a")], 1, "two layers have the path 'a'"),
        (lambda: [nt.Dense(3)], (1, 4, 4), r"'dense1'.*\(1, 4, 4\).*Flatten"),
        (lambda: [nt.Conv(2, 3), nt.ReLU(), nt.Dense(3)], (1, 9), "Flatten"),
        (lambda: [nt.Conv(2, 5)], (28, 28, 3), "transpose"),
        (lambda: [nt.Conv(2, (3, 3))], (1, 9), "1-D"),
        (lambda: [nt.Conv(4, 1, groups=2)], (3, 9), "groups"),
        (
            lambda: [nt.Sequential([nt.Residual([nt.Dense(2)])])],
            3,
            r"'sequential1.residual1'.*\(2,\).*\(3,\)",
        ),
        (lambda: [nt.Concat([[], [nt.MaxPool(2)]])], (1, 4), r"\(1, 4\), \(1, 2\)"),
        (lambda: [nt.Reshape((2, -1))], 5, "cannot take"),
        (lambda: [nt.Dense(2), nt.Embedding(2, 2)], 2, "nothing may come before"),
        (lambda: [nt.Dense(3)] * 2, 2, "used twice"),
        (lambda: [nt.Dense(3, init=np.ones((2, 3)))], 2, r"\(2, 3\).*\(3, 2\)"),
        (lambda: [nested()["head"]], 4, "already belongs"),
    ],
)
def test_layers_that_do_not_fit_are_refused(layers, shape, words):
    with pytest.raises(ValueError, match=words):
        nt.Net(layers(), shape)


@pytest.mark.parametrize(
    "shape, hint", [((2, 4, 4, 1), "moveaxis"), ((1, 4, 4), r"x\[None\]"), ((2, 16), "reshape")]
)
def test_inputs_of_the_wrong_shape_get_a_hint(shape, hint):
    with pytest.raises(ValueError, match=hint):
        nested()(np.zeros(shape))


def test_a_seed_gives_the_same_weights_on_every_device(device):
    ours, same, other = (
        net.state_dict() for net in (nested(device=device), nested(device="numpy"), nested(seed=1))
    )
    assert all(np.array_equal(ours[name], same[name]) for name in ours)
    assert not np.array_equal(ours["head.weight"], other["head.weight"])


def test_starting_weights():
    def weight(init):
        return nt.Net([nt.Dense(100, init=init)], 400).state_dict()["dense1.weight"]

    assert abs(weight(None)).max() == pytest.approx(1 / 20, rel=1e-2)
    assert weight("he").std() == pytest.approx((2 / 400) ** 0.5, rel=2e-2)
    assert weight("glorot").max() == pytest.approx((6 / 500) ** 0.5, rel=1e-2)
    np.testing.assert_allclose(weight("orthogonal") @ weight("orthogonal").T, np.eye(100), atol=1e-5)
    assert (weight(lambda shape, rng: np.full(shape, 3)) == 3).all()


@pytest.mark.parametrize("count", [0, 1, 3, 300])
def test_any_number_of_samples_and_any_layer(count):
    net, x = nested(), RNG.normal(size=(count, 1, 4, 4))
    weights = net.state_dict()
    expected = net(x, layer="relu1") @ weights["head.weight"].T + weights["head.bias"]
    assert net(x).shape == (count, 3)
    np.testing.assert_allclose(net(x), expected, atol=1e-6)


def test_plans_read_live_parameters_and_follow_edits():
    net, x = nt.Net([nt.Dense(1, init="ones", bias=False), nt.LeakyReLU(0.5)], 1), [[-1.0]]
    assert net(x) == -0.5
    net["dense1"].params["weight"].value *= 4
    assert net(x) == -2
    net["leakyrelu1"].slope = 0.25
    assert net(x) == copy.deepcopy(net)(x) == -1


@pytest.mark.parametrize(
    ("layer", "option", "value"),
    [(nt.GroupNorm(1), "eps", 0.5), (nt.L2Normalize(), "eps", 0.5), (nt.RandomFlip(0), "rate", 1)],
)
def test_options_that_change_no_shape_may_be_set(layer, option, value):
    net, x = nt.Net([layer.clone()], (2, 3)), np.linspace(0, 1, 48).reshape(8, 2, 3)
    before, expected = (
        net(x, training=True),
        nt.Net([layer.clone(**{option: value})], (2, 3))(x, training=True),
    )
    setattr(net.layers[0], option, value)
    assert not np.allclose(before, expected)
    np.testing.assert_array_equal(net(x, training=True), expected)


def test_a_prediction_is_never_made_from_nan():
    x = np.zeros((3, 1, 4, 4))
    x[2, 0, 1, 1] = np.nan
    with pytest.raises(nt.NonFiniteError, match="row 2"):
        nested().predict(x)


def test_batch_norm_keeps_its_precision_far_from_zero(device):
    net, x = nt.Net([nt.BatchNorm(momentum=1)], 3, device=device), np.float32(RNG.normal(1e4, 1, (200, 3)))
    net.backward(x, x * 0)
    np.testing.assert_allclose(host(net["batchnorm1"].running_var), x.astype(float).var(0, ddof=1), rtol=1e-4)


def test_dropout_drops_its_share_afresh_for_each_batch():
    net, x = nt.Net([nt.Dropout(0.3)], 1000), np.ones((100, 1000))
    first, second = net.backward(x, x), net.backward(x, x)
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.01) and first.mean() == pytest.approx(1, abs=0.01)
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
    assert (net(x) == 1).all()


def test_a_layer_used_twice_adds_its_gradients_and_stays_shared(tmp_path):
    twice = nt.Dense(1, bias=False, init=np.array([[2.0]]))
    net = nt.Net([twice, nt.Sequential([twice])], 1, nt.MeanSquaredError())
    trainer = nt.Trainer(net, solvers.SGD(0.01, momentum=0.9))
    assert trainer.step([[1.0]], [0.0]) == 16  # w⁴, whose gradient is 32
    assert net.state_dict() == {"dense1.weight": pytest.approx(2 - 0.32)}
    assert trainer.solvers["dense1"].state["weight"]["step"] == 1
    net.save(tmp_path / "net.h5")
    loaded = nt.load(tmp_path / "net.h5")
    assert loaded.layers[0] is loaded["sequential1"].layers[0]


def test_loading_is_all_or_nothing():
    net, other = nested(), nested(seed=1)
    other.replace("head", nt.Dense(10))
    before = net.state_dict()
    with pytest.raises(ValueError, match=r"'head.weight' has shape \(10, 4\) there, but \(3, 4\)"):
        net.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="nothing was loaded"):
        net.load_state_dict({"fc.weight": np.ones(2)}, strict=False)
    assert all(np.array_equal(array, before[name]) for name, array in net.state_dict().items())
    assert net.load_state_dict(other.state_dict(), strict=False).skipped == ["head.weight", "head.bias"]
    assert np.array_equal(net.state_dict()["dense1.weight"], other.state_dict()["dense1.weight"])


def test_a_replacement_that_does_not_fit_changes_nothing():
    net, x = nested(), RNG.normal(size=(2, 1, 4, 4))
    before, new = net(x), nt.Conv(3, 3)
    with pytest.raises(ValueError, match="body.batchnorm1"):
        net.replace("body.conv1", new)
    assert (
        np.array_equal(net(x), before) and np.array_equal(copy.deepcopy(net)(x), before) and new.name is None
    )
    net.replace("body.block.conv1", nt.Tanh())
    assert isinstance(net["body.block.conv1"], nt.Tanh) and "body.block.conv2.weight" in net.params


X, Y = RNG.integers(0, 9, (30, 4)).astype(np.float32), np.arange(30) % 2


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def in_hdf5(folder, *arrays):
    file = h5py.File(folder / "data.h5", "w")
    return [file.create_dataset(str(k), data=array) for k, array in enumerate(arrays)]


def memory_mapped(folder):
    np.save(folder / "x.npy", X)
    return np.load(folder / "x.npy", mmap_mode="r"), Y


FORMS = {
    "lists": lambda _: (X.tolist(), Y.tolist()),
    "small_types": lambda _: (X.astype(np.uint8), Y.astype(np.uint8)),
    "wide_types": lambda _: (X.astype(float), Y.astype(float)),
    "half": lambda _: (X.astype(np.float16), Y.astype(np.int32)[:, None]),
    "big_endian": lambda _: (X.astype(">f4"), Y.astype(">i2")),
    "strided": lambda _: (np.asfortranarray(X[::-1])[::-1], Y.repeat(2)[::2]),
    "read_only": lambda _: (read_only(X), read_only(Y.astype(bool))),
    "strings": lambda _: (X, np.array(["ant", "bee"])[Y].tolist()),
    "memory_map": memory_mapped,
    "h5py": lambda folder: in_hdf5(folder, X, Y),
    "h5py_strings": lambda folder: in_hdf5(folder, X, np.array([b"ant", b"bee"])[Y]),
    "pandas": lambda _: (
        pd.DataFrame(X, index=range(30, 0, -1)).astype({0: int, 1: "Int64", 2: "Float32"}),
        pd.Series(np.array(["ant", "bee"])[Y], dtype="category"),
    ),
}


def trained_on(x, y):
    trainer = nt.Trainer(nt.Net([nt.Dense(2)], 4, nt.SoftmaxCrossEntropy()), solvers.Adam(), batch_size=8)
    trainer.fit(x, y, epochs=2, validation=(x, y), progress=False)
    trainer.step(x, y)
    return trainer


@pytest.mark.parametrize("form", FORMS)
def test_data_in_any_form_trains_to_the_same_bits(form, tmp_path):
    ours, plain = trained_on(*FORMS[form](tmp_path)), trained_on(X, Y)
    assert snapshot(ours) == snapshot(plain) and ours.history == plain.history


def test_string_classes_are_sorted_saved_and_predicted(tmp_path):
    trained_on(X, np.array(["猫", "dog"])[Y]).net.save(tmp_path / "net.h5")
    net = nt.load(tmp_path / "net.h5")
    assert net.classes == ["dog", "猫"] and net.predict(X).tolist() == [
        net.classes[k] for k in net(X).argmax(1)
    ]
    with pytest.raises(ValueError, match="'dgo' in row 1"):
        net.evaluate(X[:2], ["dog", "dgo"])


def test_missing_values_and_bad_indices_are_refused_with_their_rows():
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame.loc[7, "c"] = None
    with pytest.raises(ValueError, match="row 7, column 'c'"):
        trained_on(frame, Y)
    with pytest.raises(ValueError, match="x has 30 rows but y has 29"):
        trained_on(X, Y[1:])
    with pytest.raises(ValueError, match="index 5 in row 1"):
        nt.Net([nt.Embedding(5, 2)], 2)([[0, 4], [5, 1]])


def test_a_container_is_frozen_when_all_its_parameters_are():
    net = nt.Net([nt.Sequential([nt.Dense(2), nt.ReLU(), nt.Dense(2)], name="body")], 2)
    net.freeze("body.dense1")
    assert not net["body"].frozen
    net.freeze("body")
    assert net["body"].frozen


def test_the_batches_of_an_evaluation_number_their_labels_alike():
    net, x = nt.Net([nt.Dense(2)], 3, nt.SoftmaxCrossEntropy()), np.eye(3)
    batches = [(x[:2], ["a", "b"]), (x[2:], ["b"])]
    assert net.evaluate(batches) == pytest.approx(net.evaluate(x, [0, 1, 1]))
    with pytest.raises(ValueError, match="'c'.* is not one of the net's classes"):
        net.evaluate([batches[0], (x[:2], ["b", "c"])])
    assert net.classes is None
