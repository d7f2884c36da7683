"""A user's rule means what it would in plain NumPy, or is refused."""

import warnings
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

import nettk as nt
import solvers
from solvers.compiler import TraceError


def solver_of(body):
    exec(f"def direction(self, w, g, state): {body}", scope := {"np": np, "nt": nt})
    members = {"__annotations__": {"b": float}, "b": 0.5, "buffers": ("m",), "direction": scope["direction"]}
    return type("Rule", (solvers.Solver,), members)(0.1)


ANY_SHAPE = [
    "lr = self.lr; lr *= 0.5; return g",
    "b = self.b; b **= state.step; return g * b + self.b",
    "t = state.step; t -= 1; return g * t / state.step",
    "n = np.linalg.norm(g); k = n; k += 1; return g * k / n",
    "m = state.m; m *= self.b; m += g; return state.m",
    "w *= 0.5; return g",
    "h = g.astype(g.dtype); h *= 2; k = +g; k += 1; p = g**1; p -= 3; return g * h * k * p",
    "return g * ((g > 0) + (w > 0))",
    "return np.where(state.step % 3 == 0, g, w) * (state.step // 2) + g % 0.3 + w // -0.7",
    "return (g.ravel() * w.flatten().std() + np.var(g)).reshape(g.shape)",
    "return g * g.sum(dtype=np.float64) + np.mean(w > 0, dtype=g.dtype) * np.expand_dims(w, 0).squeeze(0)",
]
MATRICES = [
    "s = g.sum(0); s += 1; return g * s",
    "s = g[:1].sum(0, keepdims=True); s += 1; return g * s",
    "return np.tri(12) @ g @ np.tri(3)",
    "v = g[0] @ g.T; return np.outer(v, np.dot(g.T, v)) * (v @ v) / g.dot(w[0]).var()",
    "return np.outer(g[:, 0], [1, 2, 3]) / g.std(0, ddof=1) * np.var(w, axis=1, keepdims=True)",
    "n = (g @ g.T).sum(); g /= n; return g",
    "return g / np.linalg.norm(g, 2, 1, True) / np.linalg.norm(g, 'fro')",
    "return np.where(~((g > 0) & np.tri(12, 3, dtype=bool)), g, 0)",
    "return g * ((g > 0) + np.tri(12, 3, dtype=bool)) + ((w > 0) + True)",
    "return g * ((g > 0) * (w > 0) + (g > -1) * (w > -1)) + w * ~((g > 0) * (w > 0))",
    "return g * (abs(g) + 3).astype(np.int32).min() + (abs(g) * 50).astype(np.uint8).sum()",
    "return g * abs((abs(g) * 3).astype(np.uint8)).min(0)",
    "return np.clip(g, a_min=-1, a_max=0.5) + np.clip(w, 0, None) + np.ones_like(g > 0, dtype=float)",
    "return g * (np.maximum(g > 0, w > 0) + np.where(g > w, w > 0, True) + (g > 1).max(0) + (w > 0).min())",
    "return g * ((g > 0).T @ (w > 0))[0] + w * (g > 1).any(0) + np.all(w > -2) + g.round(1)",
    "return np.arccos(np.tanh(g)) * np.sinh(w) + np.log10(np.cosh(g)) + np.logaddexp(g, w)",
    "return g / np.linalg.norm(g, 1, 0) + w * np.linalg.norm(g.ravel(), np.inf) / np.linalg.norm(w[0], 3)",
    "return g * ((g * 9).astype(int) // -4) + w * ((w * 9).astype(int) % 4)",
    "return np.transpose(g, axes=(1, 0)).T + np.transpose(np.reshape(w, (3, 12)), None)",
    "return g * np.sum(g * 9, 0, int) + (w * 99).mean(0, int) + g.var(0, float) * np.std(w, dtype=float)",
    "return g / np.trace(g.T @ g) + g @ np.diag(np.diag(w.T @ w) ** -0.5) + w.diagonal(-1) * g.trace(1)",
    "return np.tril(g) + np.triu(w, 1) + np.flip(g, 0) + np.diff(w, 2) / np.shape(g)[0] ** np.ndim(g)",
    "return np.moveaxis(np.expand_dims(g, (0, 2)), 1, -1).squeeze().swapaxes(0, 1) * np.squeeze(w[:1])",
    "return g * [1, 2, 3] + np.maximum(g, (0, 0.5, 1)) + np.where([True, False, True], g, nt.ops.erf(w))",
]


@pytest.mark.parametrize(
    "body, shape", [(x, ()) for x in ANY_SHAPE] + [(x, (12, 3)) for x in ANY_SHAPE + MATRICES]
)
def test_it_gives_what_numpy_does(body, shape):
    rng, solver = np.random.default_rng(0), solver_of(body)
    w, state = np.array(rng.normal(size=shape)), SimpleNamespace(m=np.zeros(shape))
    parameter = solvers.Parameter(w.copy())
    for state.step in (1.0, 2.0, 3.0):
        parameter.grad = g = np.array(rng.normal(size=shape))
        solver.step({"w": parameter})
        direction = solver.direction(w, g, state)
        w -= 0.1 * direction
    np.testing.assert_allclose(parameter.value, w, rtol=1e-12)


@pytest.mark.parametrize("yes", [True, 1])
def test_a_truth_after_the_axis_is_keepdims(yes):
    w, g = np.random.default_rng(0).normal(size=(2, 12, 3))
    parameter = solvers.Parameter(w.copy())
    parameter.grad = g
    solver_of(f"return g * g.sum(1, {yes}) + g.mean(1, {yes}) * g.sum(0, False)").step({"w": parameter})
    expected = g * g.sum(1)[:, None] + g.mean(1)[:, None] * g.sum(0)
    np.testing.assert_allclose(parameter.value, w - 0.1 * expected, rtol=1e-12)


@pytest.mark.parametrize(
    "body, words",
    [
        ("f = state.m.reshape(-1); f += 1; return state.m", "in place"),
        ("t = g.T; g *= 2; return t.T", "in place"),
        ("e = np.zeros(g.shape); e += g; return e", "in place"),
        ("return g + np.random.default_rng().normal(size=g.shape)", "from call to call"),
        ("return g * np.random.default_rng().random()", "from call to call"),
        ("self.t = getattr(self, 't', 0) + 1; return g / self.t", "from call to call"),
        ("self.sum = getattr(self, 'sum', 0) + g; return self.sum", "from call to call"),
        ("return g / np.linalg.norm(g, 1)", "ord=1"),
        ("return g / np.linalg.norm(g, 2)", "ord=2"),
        ("return g.astype(np.float16)", "float16"),
        ("return np.divide(g, w, where=w != 0)", "np.divide with where="),
        ("return g * g.sum(where=g > 0)", "in Rule.direction: .*'where'"),
    ],
)
def test_what_would_mean_something_else_is_refused(body, words):
    parameter = solvers.Parameter(np.ones((2, 3)))
    with pytest.raises(TraceError, match=words):
        solver_of(body).step({"w": parameter})
    assert (parameter.value == 1).all()


@pytest.mark.parametrize("base", [solvers.Solver, nt.Layer, nt.Activation, nt.Loss, nt.schedules.Schedule])
def test_an_argument_that_is_no_option_is_refused(base):
    class Own(base):
        def __init__(self, beta=0.9):
            super().__init__()
            self.beta = beta

    with pytest.raises(TypeError, match="takes 'beta'.*beta: float"):
        Own(0.5)


def test_only_options_can_be_changed_and_any_of_them_takes_hold():
    class Line(nt.Activation):
        ends: tuple[float, float] = (1, 0)
        bend = 1.0

        def function(self, x):
            return self.ends[0] * x + self.ends[1]

    net = nt.Net([line := Line()], 1)
    assert net([[2]]) == 2
    line.ends = 3, 1
    assert net([[2]]) == 7
    with pytest.raises(AttributeError, match="Line.bend is no option"):
        line.bend = 2.0


@pytest.mark.parametrize(
    "hint, factor",
    [
        (float | None, lambda x: x if isinstance(x, float) else 1),
        (Any, lambda x: x if isinstance(x, Real) else 1),
        (float | tuple[float, float], lambda x: x if type(x) is float else x[0]),
        (float | np.ndarray, lambda x: np.full(2, x) if np.isscalar(x) else x),
    ],
)
def test_a_float_option_is_a_float_to_a_rule_that_asks(hint, factor):
    class ScaledRule(solvers.Solver):
        scale: hint = 1.0

        def direction(self, w, g, state):
            return g * factor(self.scale)

    solver, w = ScaledRule(1), solvers.Parameter(np.zeros(2))
    w.grad = 1
    for solver.scale in 10.0, 200.0:
        solver.step({"w": w})
    assert w.value.tolist() == [-210, -210]


def test_an_edit_to_the_middle_of_a_long_array_option_takes_hold():
    class Masked(solvers.Solver):
        mask: np.ndarray | None = None

        def direction(self, w, g, state):
            return g * self.mask

    solver, w = Masked(1), solvers.Parameter(np.zeros(2000))
    w.grad = 1
    for solver.mask in np.ones(2000), np.arange(2000) != 1000:
        solver.step({"w": w})
    assert w.value[999:1002].tolist() == [-2, -1, -2]


@pytest.mark.parametrize("is_alone", [True, False])
def test_an_attribute_that_is_first_set_after_a_step_takes_hold(is_alone):
    class Amplified(solvers.Solver):
        factor = None

        def direction(self, w, g, state):
            return np.ones_like(g) * (self.factor or 1)

    solver, net = Amplified(1), nt.Net([nt.Dense(1, False, init=np.zeros((1, 1)))], 1, nt.MeanSquaredError())
    trainer = nt.Trainer(net, solver)
    step = (lambda: solver.step(net.params)) if is_alone else lambda: trainer.step([[1.0]], [1.0])
    step()
    (solver if is_alone else trainer.solvers["dense1"]).factor = 10
    step()
    assert net([[1.0]]) == -11


def test_a_rule_that_counts_its_own_steps_is_pointed_out():
    with pytest.warns(UserWarning, match="sets state.step"):
        solver_of("state.step += 1; return g / state.step").step({"w": solvers.Parameter(np.ones(2))})


def test_a_rule_is_traced_again_when_an_attribute_is_assigned_and_not_when_a_list_grows():
    traces = []

    class Noting(solvers.Solver):
        table = None

        def direction(self, w, g, state):
            traces.append(1)
            return np.ones_like(g) * (self.table["factor"] if self.table else 1)

    solver, parameters = Noting(1), {"w": solvers.Parameter(np.zeros(1))}
    with warnings.catch_warnings(action="ignore"):  # that no file will have the table
        for solver.table in None, {"factor": 10}, {"factor": 100}:
            solver.step(parameters)
    assert parameters["w"].value == -111
    solver.rates = []
    solver.step(parameters)
    traces.clear()
    solver.lr = 0.5
    solver.rates.append(solver.lr)
    solver.step(parameters)
    assert not traces


@pytest.mark.parametrize(
    "body", ["return g.sum() // self.b", "return g // self.b", "return (41 * 10**7 + 1) % self.b"]
)
def test_a_quotient_by_a_setting_is_exact(body):
    solver, parameter = solver_of(body), solvers.Parameter(np.zeros(1, np.float32))
    solver.lr, solver.b, parameter.grad = 1.0, 41.0, np.float32([41])
    solver.step({"w": parameter})
    assert parameter.value == -1


def test_a_rule_may_reverse_within_the_rows_of_a_lazy_table_alone():
    def trained(layer, x):
        net = nt.Net([layer, nt.Flatten()], 1, nt.MeanSquaredError(), device="numpy")
        nt.Trainer(net, solver_of("return g[:, ::-1]")).step(x, np.eye(2, 3))
        return net.state_dict()

    lazy, dense = (trained(nt.Embedding(5, 3, lazy=x), np.array([[1], [4]])) for x in (True, False))
    np.testing.assert_equal(lazy, dense)
    net = nt.Net([nt.Dense(3, bias=False, lazy=True)], 4, nt.MeanSquaredError())
    with pytest.raises(ValueError, match="is lazy"):  # there the rule is given columns
        nt.Trainer(net, solver_of("return g[:, ::-1]")).step(np.eye(2, 4), np.eye(2, 3))


@pytest.mark.parametrize("body", ["return np.tril(g)", "return np.flip(g, 0)", "return g[::-1]"])
def test_a_rule_that_goes_by_the_place_of_a_row_is_refused_a_lazy_layer(body):
    net = nt.Net([nt.Embedding(9, 3, lazy=True)], (), nt.MeanSquaredError())
    with pytest.raises(ValueError, match="is lazy"):
        nt.Trainer(net, solver_of(body)).step(np.array([7, 2]), np.ones((2, 3)))


@pytest.mark.parametrize("body", ["return g, 2, state.m", "return (g,)"])
def test_a_tuple_that_is_no_quotient_is_refused(body):
    with pytest.raises(TypeError, match=r"must return the direction, or \(numerator, denominator\)"):
        solver_of(body).step({"w": solvers.Parameter(np.ones(3))})


def test_a_bfloat16_buffer_may_be_set_to_a_number():
    solver = solver_of("state.m = 1.5; return g").clone(state_dtype="bfloat16")
    solver.step({"w": solvers.Parameter(np.ones(3))})
    assert solver.state["w"]["m"].tolist() == [1.5] * 3
