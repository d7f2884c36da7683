import copy

import numpy as np
import pytest
from scipy import sparse
from support import snapshot
from support.graphs import (
    CASES,
    Dot,
    Small,
    assert_weights,
    by_pytorch,
    labels,
    normal,
    rows,
    three_losses,
    trained,
)
from support.runs import Crash, crash_at

import nettk as nt
import solvers

QUIET = {"progress": False}


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("make", CASES)
def test_five_updates_follow_pytorch(device, make, accumulate):
    case = make(device)
    expected = by_pytorch(case)
    assert_weights(trained(case, accumulate), expected)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_lazy_embedding_under_several_losses_follows_pytorch(accumulate):
    case = three_losses("cpu", lazy=True)
    expected = by_pytorch(case)
    assert_weights(trained(case, accumulate), expected)


def two_heads(*trunk, **options):
    layers = [
        nt.Dense(4),
        *trunk,
        nt.Tanh(name="body"),
        nt.Dense(1, name="a"),
        nt.From("body"),
        nt.Dense(3, name="b"),
    ]
    return nt.Net(
        layers, 3, {"a": nt.MeanSquaredError(), "b": nt.SoftmaxCrossEntropy()}, device="numpy", **options
    )


X, Y = normal(3), {"a": normal(1), "b": np.array(["cat", "dog", "eel"])[labels(3)]}


def test_a_trunk_under_two_heads_runs_once():
    calls = []

    class Counted(nt.Layer):
        def forward(self, x):
            calls.append("forward")
            return x, lambda dy: calls.append("backward") or dy

    net = two_heads(Counted(), nt.BatchNorm(name="norm"))
    nt.Trainer(net, solvers.SGD(0.1)).step(X, Y)
    assert calls == ["forward", "backward"] and net.state_dict()["norm.num_batches_tracked"] == 1


def test_clearing_the_weights_makes_each_of_them_1():
    (net := two_heads(loss_weights={"a": 3})).loss_weights.clear()
    assert net.loss_weights == {"a": 1, "b": 1}


def test_scores_and_results_are_by_path():
    net = two_heads(loss_weights={"a": 3})
    metrics = {
        "b": {"hits": lambda y, guess: (y == guess).mean()},
        "gap": lambda y, p: abs(y["a"] - p["a"]).mean(),
    }
    trainer = nt.Trainer(net, solvers.SGD(0), batch_size=10)
    history = trainer.fit(X, Y, epochs=1, validation=(X, Y), metrics=metrics, **QUIET)
    outputs, guesses, scores = net(X), net.predict(X), net.evaluate(X, Y)
    assert net.classes == {"b": ["cat", "dog", "eel"]} and list(net.predict_proba(X)) == ["b"]
    assert scores["a_loss"] == pytest.approx(((outputs["a"] - Y["a"]) ** 2).mean())
    assert scores["b_accuracy"] == pytest.approx((guesses["b"] == Y["b"]).mean())
    assert scores["loss"] == pytest.approx(3 * scores["a_loss"] + scores["b_loss"])
    for name, value in scores.items():
        assert history[name] + history[f"val_{name}"] == pytest.approx([value, value])
    assert history["val_b_hits"] == pytest.approx([scores["b_accuracy"]])
    assert history["val_gap"] == pytest.approx([abs(outputs["a"] - Y["a"]).mean()])


def test_a_loss_weight_may_be_set_at_any_time():
    trainer = nt.Trainer(net := two_heads(), solvers.SGD(0.1))
    trainer.step(X, Y)
    net.loss_weights["a"], before = 0, net.state_dict()
    expected = net.evaluate(X, Y)["b_loss"]
    assert trainer.step(X, Y) == pytest.approx(expected)
    assert [(net.state_dict()[name] == before[name]).all() for name in ("a.weight", "b.weight")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}])
def test_it_resumes_bit_for_bit(tmp_path, options):
    def script(*callbacks, **more):
        net, x, y, weights, _ = three_losses("cpu", lazy=True)
        trainer = nt.Trainer(net, solvers.Adam(0.01), batch_size=4, **options, **more)
        return trainer.fit(x, y, sample_weight=weights, epochs=3, callbacks=callbacks, **QUIET), snapshot(
            trainer
        )

    with pytest.raises(Crash):
        script(crash_at(5), checkpoint=tmp_path / "run.h5")
    assert script(checkpoint=tmp_path / "run.h5") == script()


def test_half_an_update_is_saved_with_each_share(tmp_path):
    net, x, y, *_ = three_losses("numpy", lazy=True)
    trainer = nt.Trainer(net, solvers.Adam(0.01), accumulate=2)
    trainer.step(rows(x, slice(9)), rows(y, slice(9)))
    trainer.save(tmp_path / "run.h5")
    loaded = nt.Trainer.load(tmp_path / "run.h5", "numpy")
    assert loaded.step(x, y) == trainer.step(x, y) and snapshot(loaded) == snapshot(trainer)
    assert loaded.net.loss_weights == {"price": 2, "kind": 1, "body": 0.5}


def test_every_form_of_data_trains_alike():
    def run(*data, **options):
        net = three_losses("numpy").net
        trainer = nt.Trainer(net, solvers.SGD(0.1), batch_size=9)
        history = trainer.fit(*data, epochs=2, shuffle=False, **options, **QUIET)
        return net.state_dict(), history["val_kind_loss"]

    _, x, y, *_ = three_losses("numpy")
    batches = [(rows(x, part), rows(y, part)) for part in np.split(np.arange(27), 3)]
    expected = run(x, y, validation=(x, y))
    for found in run(batches, validation=batches), run(x, y, validation=[x, y], augment=lambda x, y, rng: x):
        assert_weights(found[0], expected[0])
        assert found[1] == pytest.approx(expected[1])


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_inputs_go_beside_dense_ones(lazy):
    def run(convert):
        towers = [[nt.From(name), nt.Dense(2, lazy=lazy)] for name in "bc"]
        net = nt.Net(
            [nt.Concat([[nt.From("a")], *towers]), nt.Dense(1)], {"a": 3, "b": 40, "c": 9}, nt.Huber()
        )
        x = {"a": X, "b": convert(normal(40) * (normal(40) > 1)), "c": convert(normal(9) * (normal(9) > 0))}
        nt.Trainer(net, solvers.SGD(0.1), batch_size=4).fit(x, normal(1), epochs=2, **QUIET)
        return net.state_dict() | {"outputs": net(x)}

    assert_weights(run(sparse.csr_array), run(np.array))


def test_take_gives_an_embedding_its_column(device):
    columns = [[nt.Take(slice(2))], [nt.Take(2), nt.Embedding(5, 2, name="e")], [nt.Take([3, 0])]]
    net = nt.Net([nt.Concat(columns, name="c")], 4, device=device)
    x = np.column_stack([normal(2), labels(5), normal(1)])
    expected = np.column_stack([x[:, :2], net.state_dict()["c.e.weight"][labels(5)], x[:, [3, 0]]])
    np.testing.assert_allclose(net(x), expected, rtol=1e-6)
    x[4, 2] = 0.5
    with pytest.raises(ValueError, match="0.5 in row 4 and column 2 is not a whole number from 0 to 4"):
        net(x)


def test_a_block_finds_its_own_names_each_time_that_it_is_used():
    def block():
        return nt.Sequential([nt.Tanh(name="t"), nt.ReLU(), nt.Residual([nt.From("t")])])

    def expected(x):
        return np.tanh(x) + np.maximum(np.tanh(x), 0)

    twice = block()
    net = nt.Net([nt.Sigmoid(name="t"), block(), twice, twice], 3, device="numpy")
    np.testing.assert_allclose(net(X), expected(expected(expected(1 / (1 + np.exp(-X))))), rtol=1e-5)


def test_a_loss_without_labels_needs_no_y():
    def run(*data, validation):
        trainer = nt.Trainer(
            nt.Net([nt.Dense(2)], 3, Small(), device="numpy"), solvers.SGD(0.1), batch_size=9
        )
        return trainer.fit(*data, epochs=2, shuffle=False, validation=validation, **QUIET)["val_loss"]

    expected = run(X, validation=X)
    assert expected[1] < expected[0]
    assert run(np.split(X, 3), validation=(X,)) == pytest.approx(expected)
    assert run([(x,) for x in np.split(X, 3)], validation=np.split(X, 9)) == pytest.approx(expected)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_from_the_callers_gradient_has_the_dropout_of_the_forward_pass(device, accumulate):
    net = nt.Net([nt.Dense(8, bias=False), nt.Dropout(0.5)], 3, device=device)
    trainer, before, expected = nt.Trainer(net, solvers.SGD(0.01), accumulate=accumulate), net.state_dict(), 0
    for x in np.split(X, 3)[:accumulate]:
        outputs = net(x, training=True)
        assert np.isnan(trainer.step(x, output_grad=np.ones_like(outputs)))
        expected += (2 * (outputs != 0)).T @ x
    np.testing.assert_allclose(
        before["dense1.weight"] - net.state_dict()["dense1.weight"], 0.01 * expected, atol=1e-6
    )
    with pytest.raises(ValueError, match="this net has no loss"):
        trainer.fit(X, X, epochs=1)


def test_backward_takes_and_gives_dicts():
    net, x, *_ = three_losses("numpy")
    outputs = net(x, training=True)
    dx = net.backward(x, {path: np.ones_like(y) for path, y in outputs.items()})
    nudged = net(x | {"numbers": x["numbers"] + np.float32([0.01, 0, 0])})
    slope = sum((nudged[path] - y).sum(1) for path, y in outputs.items()) / 0.01
    np.testing.assert_allclose(dx["numbers"][:, 0], slope, atol=0.01)


def test_a_part_is_a_copy_with_the_weights(tmp_path):
    net, x, *_ = three_losses("numpy")
    net.freeze("in")
    front, back = net.part("all", "in"), net.part("body", "kind")
    np.testing.assert_array_equal(back(front(x)), net(x)["kind"])
    assert front["in"].frozen and back.input_shape == (5,)
    back.params["kind.weight"].value[...] = 0
    assert net.params["kind.weight"].value.any()
    with pytest.raises(ValueError, match="cuts away what it needs: layer 'from1' takes from 'body'"):
        net.part("price", "kind")

    net = nt.Net([nt.GRU(4), nt.Dense(2), nt.GlobalAvgPool()], (None, 3), device="numpy")
    tail = copy.copy(net.part("dense1", "globalavgpool1"))
    np.testing.assert_array_equal(tail(net(X[None], "gru1")), net(X[None]))


def test_one_tower_is_a_part():
    net, x, *_ = CASES[2]("numpy")
    np.testing.assert_array_equal(net.part("from2", "b")({"right": x["right"]}), net(x, "b"))
    left, right = (nt.Sequential([nt.Concat([[nt.From(k)]]), nt.Dense(2)], name=f"{k}s") for k in x)
    net = nt.Net([left, right, nt.Concat([[], [nt.From("rights")]])], dict.fromkeys(x, 4), device="numpy")
    np.testing.assert_array_equal(net.part("lefts", "lefts")({"left": x["left"]}), net(x, "lefts"))
    with pytest.raises(ValueError, match="takes the net's input, while 'dense1' takes a layer's output"):
        nt.Net([nt.ReLU(), nt.Dense(2), nt.Concat([[], [nt.From("input")]])], 3).part("dense1", "concat1")


def test_replacing_a_head_keeps_the_other():
    trainer = nt.Trainer(net := two_heads(), solvers.Adam(0.1))
    trainer.step(X, Y)
    net.replace("a", nt.Dense(2))
    assert net.classes == {"b": ["cat", "dog", "eel"]} and net.output_shape == {"a": (2,), "b": (3,)}
    assert np.isfinite(trainer.step(X, Y | {"a": normal(2)})) and trainer.report()["b"]["update_ratio"] > 0
    net = nt.Net([nt.Sequential([nt.Dense(2, name="d")], name="s"), nt.From("s.d")], 3, device="numpy")
    with pytest.raises(ValueError, match="'from1' takes from 's.d'"):
        net.replace("s", nt.Dense(2))
    assert net(X).shape == (27, 2)


@pytest.mark.parametrize(
    "layers, options, message",
    [
        (
            [nt.From("late"), nt.Dense(1, name="late")],
            {},
            "takes from 'late', but no input and no layer that ends before",
        ),
        ([nt.Dense(1)], {"input_shape": {"a": 1, "b": 1}}, r"any of the inputs \['a', 'b'\]"),
        ([nt.Dense(1, name="head")], {"loss": {"haed": nt.Huber()}}, "a loss on 'haed', but no such layer"),
        (
            [nt.Dense(1)],
            {"loss": {"dense1": nt.Huber()}, "loss_weights": {"x": 1}},
            "names 'x', which has no loss",
        ),
        ([nt.From("input", "input"), nt.Dense(1)], {}, "a tuple from From"),
        ([nt.Take(3)], {}, "index 3 is out of bounds"),
        ([nt.Multiply([[], [nt.Dense(2)]])], {}, "its branches give"),
    ],
)
def test_a_bad_graph_is_refused_by_name(layers, options, message):
    with pytest.raises(ValueError, match=message):
        nt.Net(layers, **{"input_shape": 3} | options)


def test_an_unused_layer_is_warned_of_and_gets_no_gradient():
    with pytest.warns(UserWarning, match="nothing uses the output of layer 'idle'"):
        net = nt.Net([nt.Dense(2, name="idle"), nt.From("input", "input"), Dot(), nt.Dense(1)], 3, nt.Huber())
    net.params["idle.weight"].grad = 1
    net.compute_gradients(X, Y["a"])
    assert not net.params["idle.weight"].grad.any()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x, y: ({"numbers": x["numbers"]}, y), "x lacks 'city'"),
        (lambda x, y: (x, y | {"body": 0}), "y has the spare key 'body'"),
        (lambda x, y: (x["numbers"], y), "x must be a dict with the keys"),
        (lambda x, y: (x | {"city": x["city"][1:]}, y), r"x\['numbers'\] has 27 rows but x\['city'\] has 26"),
        (lambda x, y: (x | {"city": x["city"] + 9}, y), r"x\['city'\]: the index"),
        (lambda x, y: (x, y | {"price": y["price"] * np.nan}), "the target 'price' is not finite in row"),
    ],
)
def test_bad_data_is_refused_by_name_before_any_update(change, message):
    net, x, y, *_ = three_losses("numpy")
    trainer = nt.Trainer(net, solvers.SGD(0.1))
    before = net.state_dict()
    with pytest.raises((TypeError, ValueError, solvers.NonFiniteError), match=message):
        trainer.fit(*change(x, y), epochs=1, **QUIET)
    assert_weights(net.state_dict(), before, 0)


def test_a_layer_that_is_left_unused_later_or_without_a_loss_is_warned_of():
    net = nt.Net([nt.Dense(3, name="idle"), nt.Tanh(name="last")], 3, nt.Huber(), device="numpy")
    with pytest.warns(UserWarning, match="nothing uses the output of layer 'idle'"):
        net.replace("last", nt.From("input"))
    net.loss = None
    with pytest.warns(UserWarning, match="nothing uses the output of layer 'idle'"):
        nt.Trainer(net, solvers.SGD()).step(X, output_grad=X)


def test_one_metric_may_be_given_for_a_head():
    def hits(y, guesses):
        return (y == guesses).mean()

    trainer = nt.Trainer(two_heads(), solvers.SGD(0))
    history = trainer.fit(X, Y, epochs=1, metrics={"b": hits}, **QUIET)
    assert history["b_hits"] == pytest.approx(history["b_accuracy"])
    with pytest.raises(ValueError, match="metrics names 'c', which has no loss"):
        trainer.fit(X, Y, epochs=2, metrics={"c": [hits]}, **QUIET)
    with pytest.raises(ValueError, match="for one head's, give metrics="):
        trainer.fit(X, Y, epochs=2, metrics=hits, **QUIET)


def test_a_copy_of_the_loss_weights_is_a_plain_dict_that_training_ignores():
    losses, x = dict.fromkeys("ab", nt.MeanSquaredError()), np.ones((2, 1))
    net = nt.Net([nt.Dense(1, name="a"), nt.Dense(1, name="b")], 1, losses, loss_weights={"b": 3})

    def gradient():
        net.compute_gradients(x, dict.fromkeys("ab", x))
        return net.params["b.weight"].grad.item()

    before = gradient()
    for weights in copy.copy(net.loss_weights), copy.deepcopy(net.loss_weights), {"b": 5} | net.loss_weights:
        assert type(weights) is dict and weights == {"a": 1, "b": 3}
        weights["b"] = 0
    assert gradient() == before != 0


def test_the_losses_of_several_heads_can_be_copied_but_not_edited():
    losses = {"a": nt.MeanSquaredError(), "b": nt.MeanSquaredError()}
    net = nt.Net([nt.Dense(1, name="a"), nt.Dense(1, name="b")], 1, losses)
    twin = copy.deepcopy(net.loss)
    assert repr(twin) == repr(net.loss) and twin["a"] is not net.loss["a"]
    with pytest.raises(TypeError, match="assign a new dict"):
        net.loss["a"] = twin["a"]
    del twin["a"]
    net.loss = twin
    assert list(net.loss) == ["b"]
