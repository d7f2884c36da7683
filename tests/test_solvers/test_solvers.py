"""What every solver promises, and the faults of other toolkits that it must not have."""

import copy
import pickle

import numpy as np
import pytest
from support import ROOT, host, reference
from support.runs import CLASSES

import solvers
from solvers import L1, L2, LBFGS, SGD, Adam, Lamb, LowerBound, Orthogonal, Parameter, RMSprop, presets, state
from solvers.compiler import backend_for

every_solver = pytest.mark.parametrize("cls", CLASSES)
TARGET = np.array([1.0, -2, 0.5, 3, -1], np.float32)


def descend(solver, w, steps):
    def closure():
        w.grad = (host(w.value) - TARGET) * [1, 2, 3, 4, 5]
        return ((host(w.value) - TARGET) ** 2 * [1, 2, 3, 4, 5]).sum() / 2

    return [solver.minimize({"w": w}, closure) for _ in range(steps)]


def ones(size=5, **settings):
    parameter = Parameter(np.ones(size, np.float32), **settings)
    parameter.grad = 1
    return parameter


@every_solver
def test_minimises_a_quadratic(cls):
    rate = {"Adagrad": 0.5, "Adadelta": 5, "LBFGS": 1, "Lamb": 0.01, "WhitenedAdam": 0.2}.get(
        cls.__name__, 0.02
    )
    solver = cls(rate) if cls is not solvers.Muon else cls(vector_lr=rate)
    if cls in (solvers.Muon, solvers.WhitenedAdam):  # whose usual decay would move the minimum
        solver.weight_decay = 0
    losses = descend(solver, Parameter(np.full(5, 2, np.float32)), 1500 if cls is not LBFGS else 3)
    assert losses[-1] < 1e-3 * losses[0]


@every_solver
@pytest.mark.parametrize("move", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), "state"])
def test_a_copy_carries_on_exactly(cls, move):
    options = {"max_iter": 1} if cls is LBFGS else {}
    whole, first, w, halved = cls(0.1, **options), cls(0.1, **options), ones(), ones()
    descend(whole, w, 8)
    descend(first, halved, 4)
    if move == "state":
        second = first.clone()
        second.state = first
    else:
        second = move(first)
    descend(second, halved, 4)
    assert halved.value.tobytes() == w.value.tobytes()
    assert (first.state["w"]["step"], second.state["w"]["step"]) == (4, 8)


@every_solver
def test_every_option_is_in_the_repr_the_config_and_equality(cls):
    base = cls(momentum=0.5) if cls is SGD else cls()
    others = {
        "betas": (0.5, 0.6),
        "vector_betas": (0.5, 0.6),
        "ns_coefficients": (1.5, -0.5, 0.0),
        "adjust_lr_fn": "match_rms_adamw",
        "eps_mode": "inside",
        "state_dtype": "bfloat16",
        "max_eval": 3,
        "line_search_fn": "strong_wolfe",
    }
    for name, value in base._values().items():
        other = others.get(name) or (
            not value
            if isinstance(value, bool)
            else value + 1
            if isinstance(value, int)
            else value / 2 + 0.125
        )
        solver = base.clone(**{name: other})
        assert solver != base
        assert eval(repr(solver), vars(solvers)) == solvers.from_config(solver.config()) == solver


@pytest.mark.parametrize(
    "cls, options, error, words",
    [
        (SGD, {"lr": -1}, ValueError, "lr must be 0 or more, not -1"),
        (SGD, {"lr": np.nan}, ValueError, "finite"),
        (SGD, {"lr": "0.1"}, TypeError, "a number"),
        (SGD, {"momentum": -0.5}, ValueError, "momentum .* not -0.5"),
        (SGD, {"nesterov": True}, ValueError, "needs a momentum"),
        (SGD, {"momentun": 0.9}, ValueError, "did you mean 'momentum'"),
        (Adam, {"betas": (0.9, 1)}, ValueError, "below 1"),
        (Adam, {"betas": (0.9,)}, ValueError, "2 values"),
        (Adam, {"amsgrad": "no"}, TypeError, "True or False"),
        (Adam, {"state_dtype": "float16"}, ValueError, "range"),
        (Adam, {"state_dtype": {"w": "bfloat16"}}, ValueError, "no buffer"),
        (RMSprop, {"alpha": 1.5}, ValueError, "from 0 to 1"),
        (Lamb, {"trust_min": 2}, ValueError, "trust_max"),
        (Lamb, {"decoupled": True}, ValueError, "no option"),
        (LBFGS, {"line_search_fn": "strong_wolf"}, ValueError, "'strong_wolfe'"),
    ],
)
def test_bad_options_are_refused_on_construction_and_on_assignment(cls, options, error, words):
    with pytest.raises(error, match=words):
        cls(**options)
    solver = cls()
    with pytest.raises(error, match=words):
        setattr(solver, *next(iter(options.items())))
    assert solver == cls()


def test_options_after_the_rate_are_keyword_only():
    with pytest.raises(TypeError, match="too many positional"):
        SGD(0.1, 0.9)


def test_bad_parameters_are_refused_before_anything_changes():
    w, solver = ones(), Adam()
    with pytest.raises(ValueError, match=r"\(1,\).*\(5,\)"):
        w.grad = [1]
    with pytest.raises(ValueError, match="share their memory"):
        solver.step({"a": w, "b": Parameter(w.value[1:])})
    with pytest.raises(ValueError, match="lr_scale"):
        solver.step({"w": w}, lr_scale=-1)
    with pytest.raises(ValueError, match="each layer its own solver"):
        solver.step({"v": w, "w": ones(7)})
    with pytest.raises(TypeError, match="float32"):
        Parameter(np.ones(3, int))
    assert (w.value == 1).all() and list(solver.state) == ["w"]


def test_edits_apply_from_the_next_step(device):
    w = Parameter(backend_for(device).copy_of(np.zeros(3, np.float32)))
    w.grad, solver, params, seen = 1, SGD(1), {"w": w}, []
    edits = [
        (solver, "lr", 1),
        (solver, "lr", 2),
        (w, "lr_mult", 2),
        (solver, "momentum", 0.5),
        (solver, "lr", 2),
        (w, "lr_mult", 0),
    ]
    for edit in edits:
        setattr(*edit)
        solver.step(params)
        seen.append(host(w.value)[0])
    assert seen == [-1, -3, -7, -11, -17, -17]
    assert host(solver.state["w"]["step"]) == 5


def test_a_strided_array_is_updated_in_place():
    whole = np.zeros((6, 40), np.float32)
    w = Parameter(whole[::-2, 1:38:3].T)
    w.grad = np.arange(39).reshape(13, 3)
    SGD(1, momentum=0.9).step({"w": w}, lr_scale=2, grad_scale=0.25)
    assert np.array_equal(w.value, -0.5 * w.grad) and whole.sum() == w.value.sum()


def test_state_is_checked_and_never_half_set():
    solver, w = Adam(), ones()
    solver.step({"w": w})
    good = copy.deepcopy(solver.state["w"])
    for bad in ({**good, "m": np.ones(4)}, {"m": good["m"], "step": 1}, {**good, "step": 1.5}):
        with pytest.raises(ValueError):
            solver.state = {"w": bad}
    with pytest.raises(ValueError, match="do not mean the same"):
        solver.state = Lamb()
    assert all(np.array_equal(solver.state["w"][key], good[key]) for key in good)


def test_the_step_count_goes_past_the_end_of_float32():
    solver = Adam()
    solver.state = {"w": {"m": np.zeros(5), "v": np.zeros(5), "step": 2**24}}
    solver.step({"w": ones()})
    assert solver.state["w"]["step"] == 2**24 + 1


@every_solver
def test_a_non_finite_gradient_changes_nothing(cls):
    solver, w = cls(), ones()

    def closure():
        w.grad[2] = np.inf
        return 1.0

    with pytest.raises(solvers.NonFiniteError, match="'w'"):
        solver.minimize({"w": w}, closure)
    assert (w.value == 1).all() and not solver.state


def test_lbfgs_goes_back_to_its_start_on_an_error():
    solver, w, losses = LBFGS(), ones(), iter([3.0, 2.0, np.nan])

    def closure():
        w.grad = w.value
        return next(losses)

    with pytest.raises(solvers.NonFiniteError):
        LBFGS(0.1).minimize({"w": w}, closure)
    assert (w.value == 1).all()
    with pytest.raises(TypeError, match="minimize"):
        solver.step({"w": w})


def test_lbfgs_minimises_the_loss_with_its_penalty():
    w = Parameter(np.zeros(5), regularizers=[L2(2.0, center=1)])
    descend(LBFGS(line_search_fn="strong_wolfe"), w, 3)
    np.testing.assert_allclose(w.value, (TARGET * [1, 2, 3, 4, 5] + 2) / [3, 4, 5, 6, 7], atol=1e-5)


def test_lamb_on_zero_gradients_and_centred_rmsprop_on_constant_ones_stay_finite():
    for solver, gradient in ((Lamb(), 0), (RMSprop(alpha=0.5, centered=True), np.linspace(0.1, 9, 64))):
        w = ones(64)
        w.grad = gradient
        for _ in range(80):
            solver.step({"w": w})
        assert np.isfinite(w.value).all() and np.array_equal(w.grad, np.float32(gradient + np.zeros(64)))


def test_l1_stops_exactly_at_its_centre_and_a_bound_holds_whatever_the_order():
    for priors, expected in [
        ([L1(0, center=2)], [5, 2.25, -1]),
        ([L1(0.5, center=2)], [4.5, 2, -0.5]),
        ([LowerBound(3), L1(0.5)], [4.5, 3, 3]),
        ([L2([0, 1, 0.5]), L2(0.25, center=[5, 2.25, 3])], [5, 0, 0.5]),
    ]:
        w = Parameter(np.float32([5, 2.25, -1]), regularizers=priors)
        SGD(1).step({"w": w})
        assert w.value.tolist() == expected
    with pytest.raises(ValueError, match="does not broadcast"):
        w.regularizers = [L2([1, 2])]


@pytest.mark.parametrize("shape", [(3, 2, 4), (7, 2)])
def test_orthogonal_follows_the_gradient_of_its_penalty(device, shape):
    import torch

    start = torch.tensor(np.random.default_rng(0).normal(size=shape), requires_grad=True)
    rows = start.flatten(1)
    (0.3 / 4 * (rows @ rows.T - torch.eye(len(rows))).square().sum()).backward()
    w = Parameter(backend_for(device).copy_of(np.float32(start.detach())), regularizers=[Orthogonal(0.3)])
    SGD(0.1).step({"w": w})
    np.testing.assert_allclose(host(w.value), (start - 0.1 * start.grad).detach(), atol=1e-6)


def test_bfloat16_halves_the_memory_and_does_not_stall_a_slow_average():
    full, half, mixed = Adam(), Adam(state_dtype="bfloat16"), Adam(state_dtype={"v": "bfloat16"})
    for solver in (full, half, mixed):
        w = ones(1000)
        for _ in range(3000):
            solver.step({"w": w})
    assert [solver.state_bytes - 8 for solver in (full, half, mixed)] == [8000, 4000, 6000]
    assert half.state["w"]["v"].mean() == pytest.approx(1 - 0.999**3000, rel=0.01)


@pytest.mark.parametrize(
    "name, preset",
    [
        ("dlib_sgd_stock", presets.dlib_sgd(0.031)),
        ("dlib_adam_stock", presets.dlib_adam(0.053)),
        ("vectorflow_adagrad_tiny_sparse_grads", presets.vectorflow_adagrad(0.081)),
        (
            "vectorflow_adam_tiny_sparse_grads",
            presets.vectorflow_adam(0.023, betas=(0.72, 0.955), eps=2.2e-6),
        ),
        ("popart_rmsprop_decoupled_tiny_grads", presets.popart(lr=0.057, weight_decay=0.28, alpha=0.84)),
        (
            "popart_adagrad_momentum_decoupled",
            presets.popart("adagrad", 0.037, weight_decay=0.29, eps=0.13, momentum=0.76),
        ),
        (
            "popart_centered_rmsprop_momentum_decoupled",
            presets.popart("centered_rmsprop", 0.0098, weight_decay=0.21, alpha=0.83, momentum=0.61),
        ),
        (
            "popart_adadelta_momentum_decoupled",
            presets.popart("adadelta", 0.38, weight_decay=0.078, eps=0.0027, rho=0.96, momentum=0.87),
        ),
        (
            "popart_tf_rmsprop_momentum_decoupled",
            presets.tensorflow_rmsprop(0.019, weight_decay=0.0067, eps=0.26, alpha=0.87, momentum=0.8),
        ),
    ],
)
def test_presets_have_the_options_of_their_programs(name, preset):
    (case,) = [case for case in reference("solver_trajectories") if case["name"] == name]
    assert preset == getattr(solvers, case["solver"])(**case["options"])


def test_the_table_in_the_docs_is_current():
    assert solvers.table() in (ROOT / "docs" / "solvers.md").read_text()


def test_one_solver_for_two_layers_is_pointed_out():
    solver, layers = Adam(), [{"weight": ones()}, {"weight": ones()}]
    solver.step(layers[0])
    with pytest.warns(UserWarning, match="its own solver"):
        solver.step(layers[1])


def test_every_nan_stays_one_in_bfloat16():
    nans = np.array([0x7FC00000, 0xFFC00000, 0x7FFFFFFF], np.uint32).view(np.float32)  # the last is a GPU's
    assert np.isnan(state.widened(state.narrowed(nans, state.BFLOAT16))).all()


def test_a_shallow_copy_keeps_its_state_while_the_original_goes_on():
    solver, w = Adam(), ones()
    descend(solver, w, 1)
    kept = copy.copy(solver)
    descend(solver, w, 1)
    assert kept.state["w"]["step"] == 1
