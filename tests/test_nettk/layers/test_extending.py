"""A user's own solver, layer, activation and loss."""

import numpy as np
import pytest
from support import host, snapshot

import nettk as nt
import solvers
from solvers.compiler import backend_for


class Lion(solvers.Solver):
    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    decoupled: bool = True

    buffers = ("m",)

    def direction(self, w, g, state):
        d = np.sign(self.betas[0] * state.m + (1 - self.betas[0]) * g)
        state.m *= self.betas[1]
        state.m += (1 - self.betas[1]) * g
        return d


class LowRank(nt.Layer):
    rank: int

    def build(self, shape):
        self.add_param("down", (shape[0], self.rank))
        self.add_param("up", (self.rank, shape[0]))
        self.add_param("bias", shape, 0.0)
        return shape

    def forward(self, x, down, up, bias):
        inner = x @ down

        def backward(dy):
            d_inner = dy @ up.T
            return d_inner @ down.T, x.T @ d_inner, inner.T @ dy, dy.sum(0)

        return inner @ up + bias, backward


class Softsign(nt.Activation):
    def function(self, x):
        return x / (1 + abs(x))

    def derivative(self, x, y):
        return (1 - abs(y)) ** 2


class HalfSquares(nt.Loss):
    def forward(self, outputs, targets):
        return ((outputs - targets) ** 2).sum(1) / 2, outputs - targets


def test_lion_matches_optax(device):
    import optax

    rng = np.random.default_rng(0)
    theirs = rng.normal(size=37).astype(np.float32)
    w, lion = solvers.Parameter(backend_for(device).copy_of(theirs), lr_mult=2), Lion(0.01, weight_decay=0.1)
    rule = optax.lion(0.02, weight_decay=0.1)
    state = rule.init(theirs)
    for gradient in rng.normal(size=(10, 37)).astype(np.float32):
        w.grad = gradient
        lion.step({"w": w})
        change, state = rule.update(gradient, state, theirs)
        theirs = theirs + change
    np.testing.assert_allclose(host(w.value), theirs, rtol=1e-5, atol=1e-6)


def test_all_four_train_together_and_resume(device, tmp_path):
    x = np.random.default_rng(0).normal(size=(16, 5))

    def trainer():
        layers = [LowRank(3, bias_lr_mult=0, regularizers=[solvers.L2(1e-3)]), Softsign(), nt.Dense(5)]
        return nt.Trainer(nt.Net(layers, 5, HalfSquares(), device=device), Lion(0.02), batch_size=8)

    whole, half = trainer(), trainer()
    losses = whole.fit(x, x, epochs=8, progress=False)["loss"]
    half.fit(x, x, steps=7, progress=False)
    half.save(tmp_path / "run.h5")
    half = nt.Trainer.load(tmp_path / "run.h5", device)
    half.fit(x, x, epochs=8, progress=False)
    assert snapshot(half) == snapshot(whole)
    assert losses[-1] < 0.8 * losses[0] and not whole.net.state_dict()["lowrank1.bias"].any()


def test_check_layer_passes_right_layers_and_catches_wrong_ones():
    class Careless(Softsign):
        def derivative(self, x, y):
            return 1 - abs(y)

    class Forgetful(nt.Layer):
        def forward(self, x):
            scale = vars(self).setdefault("scale", id(self) % 1009 + 1 / id(self))
            return x * scale, lambda dy: dy * scale

    assert (
        nt.check_layer(LowRank(2), 4)
        and nt.check_layer(Softsign(), (2, 3))
        and nt.check_layer(nt.Dropout(0.5), 9)
    )
    with pytest.raises(AssertionError, match="slope"):
        nt.check_layer(Careless(), 4)
    with pytest.raises(AssertionError, match="saved and loaded"):
        nt.check_layer(Forgetful(), 4)


def test_a_forward_used_at_two_sizes_goes_backward_at_each():
    class Share(nt.Layer):
        def build(self, shape):
            self.count = shape[0]
            return shape

        def forward(self, x):
            return x / self.count, lambda dy: dy / self.count

    assert nt.check_layer(nt.Sequential([shared := Share(), nt.Dense(2), shared]), 5)


def test_the_checks_take_a_free_size():
    assert nt.check_layer(nt.Conv(2, 3), (2, None)) and nt.check_loss(nt.Huber(), (None, 2))


def test_check_layer_takes_indices_beside_numbers():
    assert nt.check_layer(nt.Concat([[nt.Take(0), nt.Embedding(3, 2)], [nt.Take([1, 2]), nt.Dense(2)]]), 3)


def test_a_layer_may_ask_for_the_mode_and_a_generator(device):
    class Noise(nt.Layer):
        def forward(self, x, training, rng):
            return x + training * rng.normal(size=x.shape), lambda dy: dy

    nets = [nt.Net([Noise(), nt.Dense(1)], 3, nt.MeanSquaredError(), device=x) for x in (device, "numpy")]
    losses = [[net.compute_gradients(np.ones((4, 3)), np.ones(4)) for _ in range(2)] for net in nets]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6) and losses[0][0] != losses[0][1]
    assert (nets[0](np.ones((4, 3)), layer="noise1") == 1).all()


def test_a_gradient_of_the_wrong_shape_is_never_broadcast():
    class Sloppy(nt.Layer):
        def forward(self, x):
            return x, lambda dy: dy.sum(0)

    with pytest.raises(ValueError, match=r"'sloppy1'.*\(3,\).*\(2, 3\)"):
        nt.Net([Sloppy()], 3).backward(np.ones((2, 3)), np.ones((2, 3)))


@pytest.mark.parametrize(
    "rule, words",
    [
        (lambda g, state: np.median(g), "Odd.direction: np.median"),
        (lambda g, state: g if g.sum() > 0 else -g, "`if`"),
        (lambda g, state: state.m, "Odd.buffers"),
        (lambda g, state: None, "must return"),
    ],
)
def test_a_rule_that_cannot_be_traced_is_named(rule, words):
    class Odd(solvers.Solver):
        def direction(self, w, g, state):
            return rule(g, state)

    with pytest.raises(TypeError, match=words):
        Odd().step({"w": solvers.Parameter(np.ones(3))})


def test_a_class_named_like_ours_does_not_take_its_place():
    class Adam(Lion):
        pass

    assert type(solvers.from_config(solvers.Adam().config())) is solvers.Adam
    assert type(solvers.from_config(Adam().config())) is Adam
