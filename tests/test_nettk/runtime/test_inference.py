"""A call like an earlier one takes a short way, which must give the same outputs and the same errors."""

import copy
import gc
import weakref

import numpy as np
import pytest

import nettk as nt
from nettk.data import recent
from nettk.runtime import inference

MSE = nt.MeanSquaredError
NETS = {
    "numbers": lambda: nt.Net([nt.Dense(2)], 3),
    "one number": lambda: nt.Net([nt.Dense(2)], 1),
    "indices": lambda: nt.Net([nt.Embedding(9, 4), nt.Flatten(), nt.Dense(2)], 3),
    "a table": lambda: nt.Net([nt.Concat([[nt.Take(0), nt.Embedding(9, 4)], [nt.Take([1, 2])]])], 3),
    "heads": lambda: nt.Net(
        [nt.Dense(2, name="p"), nt.From("input"), nt.Dense(1, name="q")], 3, {"p": MSE(), "q": MSE()}
    ),
    "inputs": lambda: nt.Net([nt.Concat([[nt.From("a"), nt.Dense(2)], [nt.From("b")]])], {"a": 3, "b": 3}),
}


def batch(name, size, rng):
    def array():
        return rng.integers(9, size=size if name == "one number" else (size, 3)).astype(np.float32)

    return {"b": array(), "a": array()} if name == "inputs" else array()


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("size", [1, 4, 9])
def test_later_calls_skip_the_checks_of_form_and_give_their_own_outputs(name, size, device, monkeypatch):
    net, rng, checks, check = NETS[name]().to(device), np.random.default_rng(0), [], inference.inputs
    batches = [batch(name, size, rng) for _ in range(3)]
    expected = [copy.copy(net)(x) for x in batches]
    monkeypatch.setattr(inference, "inputs", lambda *args: checks.append(args) or check(*args))
    np.testing.assert_equal([net(x) for x in batches], expected)
    assert len(checks) == 1


@pytest.mark.parametrize("name", ["indices", "a table"])
@pytest.mark.parametrize("bad", [9, -1, 0.5, np.nan])
def test_a_bad_index_is_refused_in_a_known_form_too(name, bad):
    net, x = NETS[name](), np.ones((2, 3), np.float32)
    net(x)
    x[1, 0] = bad
    with pytest.raises(ValueError, match="the index .* in row 1 .*is not a whole number from 0 to 8"):
        net(x)


def test_a_dict_does_not_pass_for_the_array_in_it():
    net, x = NETS["numbers"](), np.ones((2, 3), np.float32)
    net(x)
    with pytest.raises(TypeError, match="takes one array"):
        net({None: x})


def test_the_short_way_follows_new_weights_and_new_heads():
    net, x = NETS["heads"](), np.ones((3, 3), np.float32)
    before = net(x)
    net["q"].params["bias"].value += 1
    np.testing.assert_allclose(net(x)["q"], before["q"] + 1, rtol=1e-6)
    net.loss = {"q": MSE(), "p": MSE()}
    np.testing.assert_array_equal(net(x)["p"], before["p"])
    assert net(x, "p").shape == (3, 2) and net(x)["q"].shape == (3, 1)


@pytest.fixture
def plans(monkeypatch):
    """The size of each plan that is made, with a weak reference to it."""
    made, make = [], inference._Planned

    def noted(model, shape, ends):
        made.append((shape.size, weakref.ref(planned := make(model, shape, ends))))
        return planned

    monkeypatch.setattr(inference, "_Planned", noted)
    return made


def test_batches_of_every_size_share_few_plans_and_are_padded_little(plans, monkeypatch):
    net, x = NETS["numbers"]().to("cpu"), np.random.default_rng(0).normal(size=(256, 3))
    expected = NETS["numbers"]().to("numpy")(x)
    plans.clear()
    for size in range(1, 257):
        np.testing.assert_allclose(net(x[:size]), expected[:size], atol=1e-5)
        assert size <= plans[-1][0] < 1.25 * size
    assert len(plans) == 28
    monkeypatch.setattr(inference, "inputs", None)  # no size needs the full checks again
    assert [len(net(x[:size])) for size in range(1, 257)] == list(range(1, 257))


def test_the_short_ways_keep_no_plan_that_was_let_go(plans, monkeypatch):
    monkeypatch.setattr(recent, "MOST_ENTRIES", 3)
    net = NETS["indices"]().to("cpu")
    for size in range(1, 9):
        net(np.ones((size, 3), int))
    gc.collect()
    assert [size for size, planned in plans if planned()] == [6, 7, 8]
