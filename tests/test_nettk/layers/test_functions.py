"""A user's layer, activation or loss as one NumPy function."""

import copy
import functools
import itertools
import math
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.special
import torch
from support import host, snapshot

import nettk as nt
import solvers
from solvers.compiler import Plan

X = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
LABELS = np.arange(12) % 4


class Gate(nt.Layer):
    gain: float = 1.0

    def build(self, shape):
        self.add_param("weight", (shape[-1], shape[-1]))
        self.add_param("bias", shape[-1], self.gain)
        self.doubled = 2 * self.gain

    def function(self, x, weight, bias):
        return self.doubled * x * nt.ops.sigmoid(x @ weight + bias)


class Noisy(nt.Layer):
    def function(self, x, training, rng):
        return x + rng.standard_normal(x.shape) * (rng.random(x.shape) < 0.25) if training else x


class Softplus(nt.Activation):
    beta: float = 1.0

    def function(self, x):
        return np.logaddexp(0, self.beta * x) / self.beta


class Pinball(nt.Loss):
    quantile: float = 0.5

    def function(self, outputs, targets):
        error = targets - outputs
        return np.maximum(self.quantile * error, (self.quantile - 1) * error).sum(1)


class Focal(nt.Loss):
    integer_targets = True

    def function(self, outputs, targets):
        log_p = nt.ops.log_softmax(outputs, 1)[np.arange(len(targets)), targets]
        return -((1 - np.exp(log_p)) ** 2) * log_p


def made(base, function, **more):
    return type("Mine", (base,), {"function": function, **more})()


def test_they_match_pytorch(device):
    net = nt.Net([Gate(0.5), Softplus(2.0)], 4, Focal(), device=device)
    w, b = (torch.tensor(host(p.value), requires_grad=True) for p in net.params.values())
    x, weights = torch.tensor(X), np.linspace(0, 2, 12)
    outputs = torch.nn.functional.softplus(x * (x @ w + b).sigmoid(), 2)
    each = torch.nn.functional.cross_entropy(outputs, torch.tensor(LABELS), reduction="none")
    loss = ((1 - (-each).exp()) ** 2 * each * torch.tensor(weights)).sum() / weights.sum()
    loss.backward()
    assert net.evaluate(X, LABELS, weights)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    nt.Trainer(net, solvers.SGD(1.0)).step(X, LABELS, weights)
    for ours, theirs in zip(net.params.values(), (w, b), strict=True):
        np.testing.assert_allclose(host(ours.value), theirs.detach() - theirs.grad, atol=1e-6)


def test_they_train_and_resume_bit_for_bit(device, tmp_path):
    def trainer():
        layers = [nt.Reshape((4, 1)), nt.GRU(4), Gate(bias_lr_mult=0), Noisy(), nt.Attention(2), Softplus()]
        net = nt.Net([*layers, nt.LSTM(4, sequence=False)], 4, Pinball(0.7), device=device)
        return nt.Trainer(net, solvers.Adam(0.02), batch_size=6)

    whole, half = trainer(), trainer()
    losses = whole.fit(X, X, epochs=4, progress=False)["loss"]
    half.fit(X, X, steps=3, progress=False)
    half.save(tmp_path / "run.h5")
    half = nt.Trainer.load(tmp_path / "run.h5", device)
    half.fit(X, X, epochs=4, progress=False)
    assert snapshot(half) == snapshot(whole)
    assert losses[-1] < losses[0] and (whole.net.state_dict()["gate1.bias"] == 1).all()


def test_float_options_are_set_without_planning_again(device, monkeypatch):
    net = nt.Net([Gate(), Softplus()], 4, Pinball(), device=device)
    net.evaluate(X, X)
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "compile", None)
        net["gate1"].gain, net["softplus1"].beta, net.loss.quantile = 3, 0.5, 0.9
        edited = net.evaluate(X, X)
    fresh = nt.Net([Gate(3), Softplus(0.5)], 4, Pinball(0.9), device=device)
    fresh.params["gate1.bias"].value = np.ones(4)
    assert edited == fresh.evaluate(X, X) == pickle.loads(pickle.dumps(net)).evaluate(X, X)
    copy.deepcopy(net).loss.quantile = 0.1
    assert net.evaluate(X, X) == edited


def test_a_float_that_steers_python_and_a_plain_attribute_take_effect_too():
    class Root(nt.Layer):
        power: float = 4.0
        shift = 0

        def function(self, x):
            return x * math.sqrt(self.power) + self.shift if self.power > 1 else x

    net = nt.Net([layer := Root()], 4, device="numpy")
    for layer.power, layer.shift, expected in [(4, 0, 2 * X), (9, 0, 3 * X), (9, 1, 3 * X + 1), (1, 1, X)]:
        np.testing.assert_allclose(net(X), expected, atol=1e-6)


def test_so_they_do_on_a_loss():
    def function(self, outputs, targets):
        return (outputs * targets).sum(1) * self.beta

    net = nt.Net([], 1, made(nt.Loss, function, beta=1), device="numpy")
    for net.loss.beta in (1, 3):
        assert net.evaluate([[2.0]], [1.0])["loss"] == 2 * net.loss.beta


def test_random_numbers_are_fresh_and_have_their_distribution(device):
    net, x = nt.Net([Noisy()], 500, device=device), np.zeros((40, 500))
    first, second = net(x, training=True), net(x, training=True)
    drawn = first[first != 0]
    assert abs(len(drawn) / x.size - 0.25) < 0.01 and abs(drawn.mean()) < 0.04 and abs(drawn.std() - 1) < 0.03
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.03 and not net(x).any()
    np.testing.assert_allclose(first, nt.Net([Noisy()], 500, device="numpy")(x, training=True), atol=1e-4)


def test_a_loss_may_look_across_the_batch():
    def spread(self, outputs, targets):
        return ((outputs - outputs.mean(0) - targets) ** 2).sum(1)

    net, weights = nt.Net([nt.Dense(4)], 4, made(nt.Loss, spread), device="numpy"), np.linspace(0, 2, 12)
    weight = torch.tensor(net.params["dense1.weight"].value, requires_grad=True)
    losses = spread(None, torch.tensor(X) @ weight.T, torch.tensor(X))
    ((losses * torch.tensor(weights)).sum() / weights.sum()).backward()
    nt.Trainer(net, solvers.SGD(1.0)).step(X, X, weights)
    np.testing.assert_allclose(net.params["dense1.weight"].value, weight.detach() - weight.grad, atol=1e-5)


def test_one_number_counts_as_the_mean_and_takes_no_weights():
    losses = [made(nt.Loss, lambda self, y, t: ((y - t) ** 2).mean()), nt.MeanSquaredError()]
    ours, built_in = (nt.Net([nt.Dense(4)], 4, loss, device="numpy") for loss in losses)
    assert ours.compute_gradients(X, X) == pytest.approx(built_in.compute_gradients(X, X))
    np.testing.assert_allclose(*(net.params["dense1.weight"].grad for net in (ours, built_in)), atol=1e-6)
    for method in (ours.evaluate, nt.Trainer(ours, solvers.SGD()).step):
        with pytest.raises(ValueError, match="no sample_weight"):
            method(X, X, np.ones(12))


def test_a_function_on_a_built_in_loss_keeps_its_labels_and_accuracy():
    net = nt.Net([], 2, made(nt.SoftmaxCrossEntropy, lambda self, y, labels: -y[np.arange(len(y)), labels]))
    assert net.evaluate([[1, 3], [1, 5]], ["a", "b"]) == {"loss": -3, "accuracy": 0.5}


def test_a_class_with_forward_keeps_its_own_function_and_names():
    def forward(self, x, bias_ih):
        return self.function(x) + bias_ih, lambda dy: (dy, dy.sum(0))

    def build(self, shape):
        self.add_param("bias_ih", shape, 0.0)
        return shape

    net = nt.Net(
        [made(nt.Layer, lambda self, x: np.partition(x, (0, 1, 2)), forward=forward, build=build)], 4
    )
    np.testing.assert_array_equal(net(X), np.sort(X))
    assert (
        net.params["mine1.bias_ih"].wd_mult == 1 != nt.Net([nt.GRU(2)], (3, 4)).params["gru1.bias_ih"].wd_mult
    )


def in_place(self, x):
    view = x[:, :2]
    view += 1
    return x


def leaking(self, x):
    products = []
    nt.ops.scan(lambda h, here: products.append(h * here) or h + here, x[:, 0], x)
    return np.stack(products, 1)


def leaking_into_another(self, x):
    products = []
    nt.ops.scan(lambda h, here: products.append(h * here) or h + here, x[:, 0], x)
    return nt.ops.scan(lambda h, here: h + products[-1], x[:, 0], x)


def under_a_broadcast(self, x):
    mean = x.mean(0)
    view = np.broadcast_to(mean, x.shape)[:, None]
    mean += 1
    return view


def beside_a_copy_of_a_broadcast(x):
    base = 2 * x
    first, second = (np.broadcast_to(base[..., None], (*x.shape, 2)).reshape(-1, 8) for _ in range(2))
    first += 1
    base += 2
    return np.hstack([first, second, base])


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda self, x: np.median(x), "np.median cannot be traced; write it with"),
        (lambda self, x: x.sort(), "use np.sort"),
        (lambda self, x: np.sort(np.tile(x, 2000)), "more than 4,096 numbers.*`forward`"),
        (lambda self, x: x if x.sum() > 0 else -x, "use np.where"),
        (lambda self, x: x * math.exp(x.sum()), "not math's"),
        (lambda self, x: x[x > 0], "np.where"),
        (lambda self, x: scipy.special.logsumexp(x, 1), "np.logaddexp.reduce in the place of SciPy"),
        (lambda self, x: np.fft.rfft(x), ": rfft cannot be traced.*`forward`"),
        (lambda self, x: np.where(x > 0, x, 0) & (x > -2), r"astype\(bool\)"),
        (lambda self, x: np.eye(4)[x.astype(int)], "cannot become a NumPy array"),
        (lambda self, x: np.array([x, x]), "np.stack"),
        (lambda self, x: x @ np.ones((5, 2)), "do not fit"),
        (lambda self, x, rng: x + rng.normal(size=x.shape), "rng.standard_normal"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(function, words):
    with pytest.raises((TypeError, ValueError), match=words) as raised:
        nt.Net([made(nt.Layer, function)], 4)
    assert f"{__file__}, line {function.__code__.co_firstlineno}," in str(raised.value)


def test_a_parameters_size_may_come_from_numpy():
    layer = made(
        nt.Layer, lambda self, x, w: x * w, build=lambda self, s: self.add_param("w", np.prod(s), 2.0)
    )
    assert nt.Net([layer], 3, device="numpy")([[1, 2, 3]]).tolist() == [[2, 4, 6]]


@pytest.mark.parametrize(
    "function, build, words",
    [
        (lambda self, x, w: x, lambda self, shape: self.add_param("w", 3), "never uses the parameter 'w'"),
        (lambda self, x: x, lambda self, shape: self.add_param("w", 3), "argument 'w'"),
        (lambda self, x: x[:, :2], lambda self, shape: shape, r"build returns \(4,\), but .* \(2,\)"),
        (lambda self, x: x.T, lambda self, shape: None, "first axis must stay"),
        (lambda self, x: None, lambda self, shape: None, "must return one array"),
        (in_place, lambda self, shape: None, "in place"),
        (under_a_broadcast, lambda self, shape: None, "in place"),
        (leaking_into_another, lambda self, shape: None, "inside scan's step"),
        (leaking, lambda self, shape: None, "inside scan's step"),
    ],
)
def test_a_faulty_layer_is_refused_at_once(function, build, words):
    with pytest.raises((TypeError, ValueError), match=f"'mine1'.*{words}"):
        nt.Net([made(nt.Layer, function, build=build)], 4)


def test_faulty_losses_and_targets_are_named():
    with pytest.raises(ValueError, match=r"Mine.function gives shape \(12, 4\).*\(12,\)"):
        nt.Net([], 4, made(nt.Loss, lambda self, y, t: y - t)).evaluate(X, X)
    with pytest.raises(ValueError, match="0.5 in row 1 is not a whole number"):
        nt.Net([], 4, Focal()).evaluate(X[:2], [1, 0.5])
    with pytest.raises(ValueError, match="target_shape"):
        nt.Net([], 4, Pinball()).evaluate(X, LABELS)
    with pytest.raises(nt.NonFiniteError, match="the loss"):
        nt.Net([nt.Dense(4)], 4, Focal()).compute_gradients(X, LABELS + 1)


@pytest.mark.parametrize(
    "loss",
    [
        Pinball(0.2),
        Focal(),
        nt.SoftmaxCrossEntropy(),
        nt.Hinge(),
        made(nt.Loss, lambda s, y, t: (y - t * np.log(y)).sum(1)),
    ],
    ids=repr,
)
def test_check_loss_passes_right_losses(loss):
    solvers.registry.register(type(loss))
    assert nt.check_loss(loss, 4)


def test_check_loss_takes_a_loss_on_pairs():
    assert nt.check_loss(nt.BarlowTwins(), 4)


def test_check_loss_catches_a_gradient_that_is_off_by_the_batch_size():
    class Averaged(nt.Loss):
        def forward(self, outputs, targets):
            return ((outputs - targets) ** 2).sum(1), 2 * (outputs - targets) / len(outputs)

    with pytest.raises(AssertionError, match="off by the batch size"):
        nt.check_loss(Averaged(), 4)


class AskingType(nt.Layer):
    k: float | tuple[float, float] = 2.0

    def function(self, x):
        return x * (self.k if isinstance(self.k, float) else 1)


class AskingSet(nt.Layer):
    k: float = 2.0

    def function(self, x):
        return x * (self.k if self.k in {2.0, 3.0} else 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", [AskingType, AskingSet])
def test_code_that_looks_at_a_float_option_itself_takes_the_right_branch(cls):
    net = nt.Net([layer := cls()], 4)
    for layer.k in (2.0, 5.0, 3.0):
        np.testing.assert_array_equal(host(net(X)), layer.function(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.ravel("F").reshape(len(x), -1),
        lambda x: x.ravel("K").reshape(len(x), -1),
        lambda x: np.einsum("bi,bi->b", x > 0, x < 1)[:, None] * x,
        lambda x: x * ((x > 0) * (x < 1) + (x > 0.5) * (x < 2)),
        lambda x: x * ((x > 0) * (x < 1) | (x < -1)) + ((x > 0) ** 2 + (x > 1) ** 2),
        lambda x: x * (((x > 0) * (x < 5)) ** 1 + (x > 0.5)) + x * (np.square(x > 0) + (x > 0.5)),
        lambda x: x * ((m := x > 0) * m + (x > 0.5)),
        lambda x: (
            np.ones_like(x) * (abs(x) + 3).astype(np.int32).min() * (abs(x) * 50).astype(np.uint8).sum()
        ),
        lambda x: (abs(x) * 3).astype(np.uint8).min(1, keepdims=True),
        lambda x: np.take_along_axis(x, abs(x).astype(np.uint8), 1),
        lambda x: x[:, (0, 2)],
        beside_a_copy_of_a_broadcast,
        lambda x: x + np.ones_like(x > 0, np.float32),
    ],
)
def test_orders_and_truths_are_as_in_numpy(function):
    np.testing.assert_array_equal(host(nt.Net([made(nt.Layer, lambda _, x: function(x))], 4)(X)), function(X))


def test_a_layer_that_draws_or_counts_for_itself_is_pointed_out():
    class Noise(nt.Layer):
        def function(self, x, training):
            return x + np.random.default_rng().normal(size=x.shape) if training else x

    class Features(nt.Layer):
        seed: int | None = None

        def build(self, shape):
            self.projection = np.random.default_rng(self.seed).normal(size=(shape[0], 8))

        def function(self, x):
            return x @ self.projection

    class Centre(nt.Layer):
        def build(self, shape):
            self.mean = np.zeros(shape)

        def function(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean

    for layer, words in (Noise(), "call to call"), (Features(), "call to call"), (Centre(), "sets self.mean"):
        with pytest.warns(UserWarning, match=words):
            nt.Net([layer], 4)
    with warnings.catch_warnings(action="error"):
        nt.Net([Features(seed=0)], 4)


def test_a_loss_that_is_nan_on_padding_gives_each_sequence_its_own_result(device):
    def cosine(self, outputs, targets):
        sizes = np.linalg.norm(outputs, axis=-1) * np.linalg.norm(targets, axis=-1)
        return -((outputs * targets).sum(-1) / sizes).mean(1)

    net = nt.Net([nt.LSTM(4, reverse=True)], (None, 4), made(nt.Loss, cosine), device=device)
    parts = [X[:3], X[3:]]
    weight, loss, gradient = next(iter(net.params.values())), 0, 0
    for x in parts:
        loss += net.compute_gradients(x[None], x[None] ** 2) * len(x) / len(X)
        gradient += host(weight.grad) * len(x) / len(X)
    assert net.compute_gradients(parts, [x**2 for x in parts]) == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(host(weight.grad), gradient, atol=1e-5)


def test_two_classes_of_one_name_are_pointed_out_when_saved(tmp_path):
    net = nt.Net([made(nt.Layer, lambda _, x: x * x), made(nt.Layer, lambda _, x: x + 1)], 4)
    with pytest.warns(UserWarning, match="two different classes here are called"):
        net.save(tmp_path / "net.h5")


class ByColumn(nt.Layer):
    factors: dict[int, float] | None = None
    other: dict | None = None

    def function(self, x):
        return x * np.array([self.factors.get(k, 1) for k in range(x.shape[1])])


def test_a_dict_with_numbers_for_keys_comes_back_from_a_file(tmp_path):
    def trainer():
        net = nt.Net([ByColumn({1: 5.0, "other": 2}, name="scale"), nt.Dense(4)], 4, nt.SoftmaxCrossEntropy())
        return nt.Trainer(net, checkpoint=tmp_path / "run.h5")

    trainer().fit(X, LABELS, steps=2, progress=False)
    np.testing.assert_array_equal(host(nt.load(tmp_path / "run.h5")(X, layer="scale"))[:, 1], 5 * X[:, 1])
    assert trainer().steps == 2
    with pytest.warns(UserWarning, match="the keys of ByColumn's other as strings"):
        nt.Net([ByColumn({}, {1: 2})], 4).save(tmp_path / "net.h5")


def test_a_draw_in_a_scans_step_is_pointed_out():
    def walk(self, x, rng):
        return nt.ops.scan(lambda h, here: h + here + rng.standard_normal(h.shape), x[:, 0], x)

    with pytest.warns(UserWarning, match="same numbers at every position"):
        nt.Net([made(nt.Layer, walk)], 4)


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x, t: h + 0.5**t * x[:, 0],
        lambda h, x, t: h + x[:, t],
        lambda h, x, t: h + [x[:, 0], x[:, 1]][t % 2],
        lambda h, x, t: h * h if t else h,
        lambda h, x, t: h + np.roll(np.arange(len(h)), t),
    ],
)
def test_a_count_that_a_scans_step_keeps_in_python_is_refused(step):
    def counting(self, x, targets=None):
        count = itertools.count()
        return nt.ops.scan(lambda h, _: step(h, x, next(count)), x[:, 0], x).sum(1)

    with pytest.raises(TypeError, match="scan's step differs from call to call"):
        nt.Net([made(nt.Layer, lambda self, x: counting(self, x))], 4)
    with pytest.raises(TypeError, match="scan's step differs from call to call"):
        nt.Net([], 4, made(nt.Loss, counting)).evaluate(X, X)


def test_a_scans_step_may_keep_what_it_has_worked_out():
    def decaying(self, x):
        rate = functools.cache(lambda: np.tanh(x[:, 0]))
        return nt.ops.scan(lambda h, here: here * 2 + h * rate(), x[:, 0], x)

    np.testing.assert_allclose(nt.Net([made(nt.Layer, decaying)], 4)(X), decaying(None, X), atol=1e-5)


def test_a_scans_step_may_give_a_weight_the_form_that_it_needs():
    def decaying(self, x):
        rate = np.tanh(x[:, :1])

        def step(h, here):
            nonlocal rate
            rate = rate.reshape(-1).astype(h.dtype)
            return here + h * rate

        return nt.ops.scan(step, x[:, 0], x)

    np.testing.assert_allclose(nt.Net([made(nt.Layer, decaying)], 4)(X), decaying(None, X), atol=1e-5)


def test_no_nan_comes_back_from_a_branch_that_a_scan_did_not_take():
    def function(self, x, w):
        def step(h, here):
            return np.where(here[0] > 0, h + here[1] @ w, h)

        return nt.ops.scan(step, x[:, :1], (x[..., None], np.log(x)[..., None]))[:, -1]

    net = nt.Net([made(nt.Layer, function, build=lambda self, shape: self.add_param("w", (1, 1)))], 4)
    net.backward(X, np.ones((12, 1)))
    assert host(net.params["mine1.w"].grad).item() == pytest.approx(np.log(X[X > 0]).sum(), rel=1e-5)


def test_an_optional_float_is_a_float_to_the_function():
    class MaybeScaled(nt.Layer):
        factor: float | None = 3.0

        def function(self, x):
            return x * (self.factor if isinstance(self.factor, float) else 1)

    net = nt.Net([layer := MaybeScaled()], 4)
    for layer.factor in 3.0, 2.0, None:
        np.testing.assert_allclose(net(X), X * (layer.factor or 1), 1e-6)


def test_a_traced_table_that_is_kept_for_the_next_call_is_refused():
    tables = {}

    def function(self, x):
        if "waves" not in tables:
            tables["waves"] = np.cos(nt.ops.positions(x, 1))
        return x * tables["waves"]

    with pytest.raises(TypeError, match="line .* kept from another call"):
        nt.Net([made(nt.Layer, function)], 4)


def test_adding_to_a_broadcast_leaves_its_base_alone():
    def function(self, x):
        spread = np.broadcast_to(first := x[:, :1], x.shape)
        spread += x
        return spread - first

    np.testing.assert_allclose(nt.Net([made(nt.Layer, function)], 4)(X), X, atol=1e-6)


def test_a_step_that_adds_in_place_gives_each_state_on_plain_arrays_too():
    def step(total, here):
        total += here
        return total

    start = np.zeros(len(X))
    np.testing.assert_allclose(nt.ops.scan(step, start, X), X.cumsum(1), atol=1e-6)
    assert not start.any()


@pytest.mark.parametrize("sort", [np.sort, np.argsort])
def test_a_sort_along_no_axis_takes_all_the_numbers(sort):
    def function(self, x):
        return x * sort(x, axis=None)[-2]

    np.testing.assert_allclose(nt.Net([made(nt.Layer, function)], 4)(X), function(None, X), 1e-6)


@pytest.mark.parametrize("make", [pd.DataFrame, torch.tensor])
def test_erf_takes_any_kind_of_array(make):
    np.testing.assert_allclose(nt.ops.erf(make(X)), scipy.special.erf(X), rtol=1e-6)
