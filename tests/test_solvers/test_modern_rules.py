"""Buffers of any shape, matrix products and periodic work: in the built-in rules and in a user's own."""

import contextlib
import copy
import functools
import statistics

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from support import host
from threadpoolctl import ThreadpoolController

import nettk as nt
import solvers
from solvers import Muon, NonFiniteError, Parameter, WhitenedAdam
from solvers.compiler import backend_for
from solvers.update import Update


class Adafactor(solvers.Solver):
    """The one in docs/extending.md."""

    lr: float = 0.01

    def buffers(self, w):
        return {"rows": (len(w), 1), "columns": (1, w[0].size)} if w.ndim > 1 else {"v": w.shape}

    def direction(self, w, g, state):
        new = state.step**-0.8
        if w.ndim > 1:
            squares = (g * g).reshape(len(w), -1)
            state.rows += new * (squares.mean(1, keepdims=True) - state.rows)
            state.columns += new * (squares.mean(0, keepdims=True) - state.columns)
            v = (state.rows * state.columns / (state.rows.mean() + 1e-30)).reshape(w.shape)
        else:
            state.v += new * (g * g - state.v)
            v = state.v
        d = g / np.sqrt(v + 1e-30)
        return d / np.maximum(1, np.sqrt((d * d).mean())) * np.maximum(1e-3, np.sqrt((w * w).mean()))


class Shampoo(solvers.Solver):
    period: int = 3

    def buffers(self, w):
        return {"gram": (len(w), len(w)), "root": np.eye(len(w))}

    def direction(self, w, g, state):
        rows = g.reshape(len(w), -1)
        state.gram += rows @ rows.T
        return (state.root @ rows).reshape(w.shape)

    @solvers.periodic("period")
    def invert(self, w, g, state):
        values, vectors = np.linalg.eigh(state.gram)
        state.root = vectors * (abs(values) + 0.1) ** -0.5 @ vectors.T


def problem(shape, steps, dtype=np.float32, size=1.0):
    """Starting weights, and gradients with a few strong directions."""
    rng = np.random.default_rng(0)
    w, gradients = rng.normal(size=shape) * size, rng.normal(size=(steps, *shape))
    return w.astype(dtype), (gradients * np.geomspace(0.1, 10, shape[-1])).astype(dtype)


def stepped(solver, w, gradients, device="cpu"):
    parameter = Parameter(backend_for(device).copy_of(w))
    for parameter.grad in gradients:
        solver.step({"w": parameter})
    return host(parameter.value)


def by_torch(make, w, gradients):
    optimizer = make([tensor := torch.tensor(w, requires_grad=True)])
    for gradient in gradients:
        tensor.grad = torch.tensor(gradient)
        optimizer.step()
    return tensor.detach().numpy()


def distance(found, expected, start):
    """As a share of the whole move."""
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - start)


MUONS = [((12, 20), {}), ((20, 12), {"nesterov": False}), ((20, 12), {"adjust_lr_fn": "match_rms_adamw"})]


@pytest.mark.parametrize("shape, options", MUONS)
def test_muon_follows_pytorchs_as_far_as_bfloat16_allows(shape, options):
    w, gradients = problem(shape, 10)
    expected = by_torch(lambda params: torch.optim.Muon(params, 0.02, **options), w, gradients)
    assert distance(stepped(Muon(0.02, **options), w, gradients), expected, w) < 0.02


@pytest.mark.parametrize("shape", [(20, 12), (6, 2, 3, 3)])
def test_muon_follows_its_equations_in_float64(shape, device):
    w, gradients = problem(shape, 10, size=0.1)
    expected, m = w.astype(float), 0
    for g in gradients.astype(float):
        m = 0.95 * m + 0.05 * g
        u, s, vt = np.linalg.svd((0.95 * m + 0.05 * g).reshape(len(w), -1), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        d = (u * s @ vt).reshape(shape) * max(1, len(w) / w[0].size) ** 0.5
        expected = expected * (1 - 0.02 * 0.1) - 0.02 * d
    assert distance(stepped(Muon(0.02), w, gradients, device), expected, w) < 1e-5


def test_muon_gives_vectors_adamw_at_their_own_rate():
    w, gradients = problem((7,), 10, np.float64)
    expected = by_torch(lambda params: torch.optim.AdamW(params, 0.05, weight_decay=0.1), w, gradients)
    np.testing.assert_allclose(stepped(Muon(9, vector_lr=0.05), w, gradients), expected, rtol=1e-12)


def whitener(moments, power=1 / 3):
    damped = moments + 0.1 * np.trace(moments) / len(moments) * np.eye(len(moments))
    return fractional_matrix_power(damped / statistics.median_high(np.linalg.eigvalsh(damped)), -power)


def whitened_adam(w, gradients, rank, every, full_size):
    """The equations of docs/solvers.md, with each whitening as a whole matrix."""
    n, m, v, tau, refreshes = w[0].size, 0, 0, 0, 0
    rank, gain = min(rank, n), np.sqrt(3 * n * np.mean(w**2))
    u = np.linalg.qr(np.random.default_rng(0).standard_normal((n, rank)))[0]
    values, p, scale = np.zeros(rank), np.eye(n), (1 if 1 / 3 <= gain <= 3 else gain) / np.sqrt(n)
    q, left, right = np.eye(len(w)), 0, 0
    for t, g in enumerate(gradients.reshape(len(gradients), len(w), n), 1):
        h, left, right = q @ g @ p, 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        m, v = 0.9 * m + 0.1 * h, 0.99 * v + 0.01 * h * h
        d = (0.9 * m + 0.1 * h) / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-12)
        w = w * (1 - 0.08 * 0.01) - 0.08 * scale * (q @ d @ p).reshape(w.shape)
        if t % every == 0 or (t < every and t in (1, 2, 4, 8)):
            q = whitener(left) if len(w) <= full_size else q
            p = whitener(right) if n <= full_size else p
        if n > full_size and (t <= 4 or t % every == 0):
            refreshes += 1
            b, gram = min(0.8, 1 - 1 / refreshes), g.T @ g / len(w)
            tau = b * tau + (1 - b) * np.trace(gram)
            u, s, _ = np.linalg.svd(
                (b * u * values + (1 - b) * gram @ u) / tau + 1e-6 * u, full_matrices=False
            )
            values, delta = tau * s, 0.1 * tau / n
            rest = max(tau - values.sum(), 0) / (n - rank) if n > rank else values.min()
            p = np.eye(n) + u * (np.sqrt(np.minimum(1, (rest + delta) / (values + delta))) - 1) @ u.T
    return w


@pytest.mark.parametrize("shape, size", [((20, 12), 0.2), ((6, 2, 3, 3), 30), ((20, 3), 1e-3), ((7, 7), 1)])
@pytest.mark.parametrize("every, full_size", [(6, 0), (11, 12), (6, 20)])
def test_whitened_adam_follows_its_equations(shape, size, every, full_size, device):
    w, gradients = problem(shape, 16, size=size)
    expected = whitened_adam(w.astype(float), gradients.astype(float), 4, every, full_size)
    solver = WhitenedAdam(rank=4, every=every, full_size=full_size)
    assert distance(stepped(solver, w, gradients, device), expected, w) < 1e-4


def tracked_adam(w, gradients, rank, every, full_size, left_power):
    """The same with `tracked`, for a weight of the usual size whose rows are too long to whiten in full."""
    n, m, v, tau, sketch, left = w[0].size, 0, 0, 0, 0, 0
    u = np.linalg.qr(np.random.default_rng(0).standard_normal((n, rank)))[0]
    p, q = np.eye(n), np.eye(len(w))
    for t, g in enumerate(gradients.reshape(len(gradients), len(w), n), 1):
        x, left = q @ g, 0.95 * left + 0.05 * g @ g.T
        sketch, tau = 0.95 * sketch + 0.05 * x.T @ x @ u, 0.95 * tau + 0.05 * np.sum(x * x)
        m, v = 0.9 * m + 0.1 * x @ p, 0.99 * v + 0.01 * (x @ p) ** 2
        d = (0.9 * m + 0.1 * x @ p) / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-12)
        w = w * (1 - 0.08 * 0.01) - 0.08 / np.sqrt(n) * (q @ d @ p).reshape(w.shape)
        if t % every == 0 or (t < every and t in (1, 2, 4, 8)):
            q = whitener(left, left_power) if len(w) <= full_size else q
            u, s, _ = np.linalg.svd(sketch / tau + 1e-6 * u, full_matrices=False)
            rest, sketch = max(1 - s.sum(), 0) / (n - rank) if n > rank else s.min(), u * s * tau
            p = np.eye(n) + u * (np.minimum(1, (rest + 0.01 / n) / (s + 0.01 / n)) ** 0.4 - 1) @ u.T
    return w


@pytest.mark.parametrize("shape, full_size", [((20, 12), 0), ((6, 2, 3, 3), 6), ((20, 4), 0), ((7, 7), 0)])
@pytest.mark.parametrize("every", [3, 11])
def test_tracked_whitening_follows_its_equations(shape, full_size, every, device):
    w, gradients = problem(shape, 16, size=0.2)
    expected = tracked_adam(w.astype(float), gradients.astype(float), 4, every, full_size, 0.15)
    solver = WhitenedAdam(rank=4, tracked=True, every=every, full_size=full_size, left_power=0.15)
    assert distance(stepped(solver, w, gradients, device), expected, w) < 1e-4


def test_tracking_finds_the_strongest_inputs_of_a_single_output():
    """Each gradient is one noisy row, so only an average over the steps can show them."""
    sizes = np.r_[10, 10, np.ones(30)]
    gradients = (np.random.default_rng(0).standard_normal((256, 1, 32)) * sizes).astype(np.float32)
    stepped(solver := WhitenedAdam(rank=2, tracked=True, every=128), np.zeros((1, 32), np.float32), gradients)
    (state,) = solver.state.values()
    assert np.sum(state["basis"][:2] ** 2) > 1.9 and np.all(state["shrinkage"] < -0.7)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_the_whitening_is_as_strong_after_tracking_is_switched(is_tracked):
    gradients = (np.random.default_rng(0).standard_normal((24, 64, 12)) * np.r_[10, np.ones(11)]).astype("f")
    solver, parameter = WhitenedAdam(rank=1, every=6), Parameter(np.zeros((64, 12), np.float32))
    for step, parameter.grad in enumerate(gradients):
        solver.tracked = is_tracked == (step >= 18)
        solver.step({"w": parameter})
    state = solver.state["w"]
    assert abs(state["basis"][0, 0]) > 0.99 and -0.92 < state["shrinkage"][0] < -0.8


def test_tracking_may_begin_from_a_basis_that_was_never_refreshed():
    w, gradients = problem((20, 12), 4)
    solver, parameter = WhitenedAdam(rank=4, tracked=True, every=6), Parameter(w)
    for step, parameter.grad in enumerate(gradients):
        solver.step({"w": parameter})
        if not step:
            solver.state["w"]["basis"][:] = solver.state["w"]["sketch"][:] = 0
    assert solver.state["w"]["shrinkage"].min() < 0


@pytest.mark.parametrize("size", [0, 1e-25, 1e15])
@pytest.mark.parametrize("options", [{}, {"full_size": 20}, {"tracked": True}], ids=str)
def test_whitened_adam_takes_gradients_of_any_size(size, options):
    w, gradients = problem((20, 12), 8)
    solver = WhitenedAdam(rank=4, every=6, **options)
    assert np.isfinite(stepped(solver, 0 * w, gradients * size)).all()


def test_an_edit_that_reshapes_buffers_starts_only_those_again():
    w, gradients = problem((20, 12), 6)
    solver, parameter = WhitenedAdam(rank=4, every=6), Parameter(w)
    for step, parameter.grad in enumerate(gradients):
        solver.rank = 4 if step < 5 else 2
        solver.step({"w": parameter})
    state = solver.state["w"]
    np.testing.assert_allclose(state["basis"].T @ state["basis"], np.eye(2), atol=1e-5)
    assert state["step"] == 6


def test_only_the_large_buffers_take_a_plain_state_dtype():
    solver = WhitenedAdam(rank=4, state_dtype="bfloat16")
    stepped(solver, *problem((20, 12), 2))
    assert solver.state_bytes == 2 * 2 * 240 + 4 * (48 + 4 + 4 + 1 + 1) + 8


@pytest.mark.parametrize("shape", [(20, 12), (7,)])
def test_adafactor_follows_pytorchs_with_its_smaller_state(shape, device):
    w, gradients = problem(shape, 10)
    solver = Adafactor()
    assert (
        distance(stepped(solver, w, gradients, device), by_torch(torch.optim.Adafactor, w, gradients), w)
        < 1e-4
    )
    assert solver.state_bytes == 4 * sum(shape) + 8


def test_periodic_work_does_what_numpy_would(device):
    w, gradients = problem((4, 6), 8, np.float64)
    expected, gram, root = w.copy(), 0, np.eye(4)
    for step, g in enumerate(gradients, 1):
        expected, gram = expected - 0.1 * root @ g, gram + g @ g.T
        if step % 3 == 0:
            values, vectors = np.linalg.eigh(gram + 0.1 * np.eye(4))
            root = vectors / np.sqrt(values) @ vectors.T
    np.testing.assert_allclose(stepped(Shampoo(0.1), w, gradients, device), expected, rtol=1e-9)


def test_periodic_work_has_one_blas_thread_and_gives_the_others_back_even_if_it_fails():
    blas, seen = ThreadpoolController().select(user_api="blas"), []
    if not blas.lib_controllers:
        pytest.skip("this NumPy's BLAS has no threads to set")

    class Counting(Shampoo):
        def invert(self, w, g, state):
            seen.extend(x["num_threads"] for x in blas.info())
            raise RuntimeError

    with blas.limit(limits=2):
        with pytest.raises(RuntimeError):
            stepped(Counting(0.1), *problem((4, 6), 3))
        assert set(seen) == {1} and {x["num_threads"] for x in blas.info()} == {2}


# In a trainer

X = np.random.default_rng(1).normal(size=(96, 5)).astype(np.float32)
Y = X[:, :2] ** 2


def trainer_of(solver, device="cpu", **options):
    layers = [nt.Dense(4, name="body"), nt.Tanh(), nt.Dense(2, name="head")]
    return nt.Trainer(
        nt.Net(layers, 5, nt.MeanSquaredError(), device=device), solver, batch_size=8, **options
    )


def everything(trainer):
    state = {
        (path, name, key): x
        for path, solver in trainer.solvers.items()
        for name, held in solver.state.items()
        for key, x in held.items()
    }
    return {name: host(x).tobytes() for name, x in (trainer.net.state_dict() | state).items()}


@pytest.mark.parametrize(
    "solver", [Shampoo(0.01), WhitenedAdam(rank=2, every=5), WhitenedAdam(full_size=9, every=11)], ids=repr
)
def test_a_run_is_the_same_however_it_is_cut_up(solver, device, tmp_path):
    whole, by_step, resumed = (trainer_of(solver, device) for _ in range(3))
    whole.fit(X, Y, steps=12, shuffle=False, progress=False)
    for start in range(0, 96, 8):
        by_step.step(X[start : start + 8], Y[start : start + 8])
    for steps in (5, 7, 12):
        resumed.save(tmp_path / "run.h5")
        resumed = nt.Trainer.load(tmp_path / "run.h5", device)
        resumed.fit(X, Y, steps=steps, shuffle=False, progress=False)
    assert everything(whole) == everything(by_step) == everything(resumed)


@pytest.mark.parametrize("is_alone", [True, False])
def test_periodic_work_follows_a_count_that_is_reset_in_place(is_alone):
    steps = []

    class Noting(solvers.SGD):
        @solvers.periodic(10, first=2)
        def note(self, w, g, state):
            steps.append(state.step)

    params, solver = {"weight": Parameter(np.ones(3))}, Noting()
    trainer = nt.Trainer(nt.Net([nt.Dense(2, bias=False)], 5, nt.MeanSquaredError()), solver)
    for step in range(16):
        if step == 4:
            (solver if is_alone else trainer.solvers["dense1"]).state["weight"]["step"][...] = 0
        solver.step(params) if is_alone else trainer.step(X, Y)
    assert steps == [1, 2, 1, 2, 10]


def test_periodic_work_sees_the_gradient_that_the_rule_did():
    class Both(solvers.Solver):
        buffers = ("traced", "seen")

        def direction(self, w, g, state):
            state.traced = g
            return g

        @solvers.periodic(2)
        def look(self, w, g, state):
            state.seen += g - state.seen

    trainer = trainer_of(Both(), clip_norm=0.01, loss_scale=64, accumulate=2)
    trainer.fit(X, Y, steps=4, progress=False)
    state = trainer.solvers["body"].state["weight"]
    np.testing.assert_allclose(state["seen"], state["traced"], rtol=1e-4)


def test_whitening_is_not_refreshed_for_a_vector_but_a_subclass_may_have_work_there(monkeypatch):
    class WhitenedSubclass(solvers.WhitenedAdam):
        pass

    @functools.wraps(solvers.WhitenedAdam.refresh)
    def refresh(self, w, g, state):
        seen.append(w.shape)

    monkeypatch.setattr(solvers.WhitenedAdam, "refresh", refresh)
    for kind, expected in ((solvers.WhitenedAdam, [(2, 3)]), (WhitenedSubclass, [(2, 3), (2,)])):
        seen = []
        kind().step({"weight": Parameter(np.ones((2, 3))), "bias": Parameter(np.ones(2))})
        assert seen == expected


def test_a_gpu_is_waited_for_only_when_periodic_work_is_due(stand_in, cupy, monkeypatch):
    w, gradients = problem((4, 6), 1)
    solver, parameter, reads = Shampoo(period=25), Parameter(cupy.asarray(w)), []
    solver.step({"w": parameter})
    backend = backend_for(parameter.device)
    read = backend.read
    monkeypatch.setattr(backend, "read", lambda array: (reads.append(step), read(array))[1])
    for step in range(2, 56):  # noqa: B007
        solver.step({"w": parameter})
    assert set(reads) == {25, 50}


class Failing(solvers.Solver):
    """It fails at its third step, in its weights or in its buffer."""

    where: str = "direction"
    buffers = ("m",)

    def direction(self, w, g, state):
        fault = g * 0 / (state.step - 3)
        state.m = g + fault if self.where == "buffer" else g
        return g + fault if self.where == "direction" else g

    @solvers.periodic(3)
    def invert(self, w, g, state):
        state.m += 1
        state.m = np.linalg.inv(np.zeros((2, 2))) if self.where == "inverse" else state.m / 0


@pytest.mark.parametrize("where", ["direction", "buffer"])
def test_a_rule_that_fails_is_named_and_changes_nothing(where, device):
    trainer = trainer_of(solvers.Adam(), device, per_layer={"head": Failing(where=where)})
    twin = copy.copy(trainer)
    twin.fit(X, Y, steps=2, progress=False)
    with pytest.raises(NonFiniteError, match=r"step 3: Failing.direction gave 'head.weight'"):
        trainer.fit(X, Y, steps=9, progress=False)
    assert trainer.steps == 2 and everything(trainer) == everything(twin)


def test_a_rule_that_fails_on_its_own_changes_nothing():
    parameter = Parameter(np.ones(3))
    with pytest.raises(NonFiniteError, match="Adam.direction gave 'w'"):
        solvers.Adam(eps=0).step({"w": parameter})
    assert (parameter.value == 1).all()


@pytest.mark.parametrize("where", ["inverse", "division"])
def test_periodic_work_that_fails_is_named_and_the_run_is_saved(where, tmp_path):
    class Sound(Failing):
        def direction(self, w, g, state):
            state.m = g
            return g

    trainer = trainer_of(
        solvers.Adam(), per_layer={"head": Sound(where=where)}, checkpoint=tmp_path / "run.h5"
    )
    with pytest.raises(NonFiniteError, match=r"Sound.invert failed for 'head.weight' after its step 3"):
        trainer.fit(X, Y, steps=9, progress=False)
    saved = nt.Trainer.load(tmp_path / "run.h5")
    assert saved.steps == 3
    assert (saved.solvers["head"].state["weight"]["m"] == trainer.net.params["head.weight"].grad).all()


@pytest.mark.parametrize(
    "members, words",
    [
        (
            {"direction": lambda self, w, g, state: setattr(state, "gram", g.sum(1)) or g},
            r"state.gram .*\(4,\)",
        ),
        ({"direction": lambda self, w, g, state: g @ g.T}, r"the shape \(4, 4\)"),
        ({"direction": lambda self, w, g, state: g + state.gram}, "broadcast"),
        ({"invert": lambda self, w, g, state: setattr(state, "root", g)}, r"state.root .*\(4, 5\)"),
    ],
)
def test_a_wrong_shape_is_refused_by_the_names_of_solver_and_parameter(members, words):
    net = nt.Net([nt.Dense(4, False, name="body"), nt.Dense(2)], 5, nt.MeanSquaredError())
    trainer = nt.Trainer(net, solvers.SGD(), per_layer={"body": type("Wrong", (Shampoo,), members)()})
    with pytest.raises(ValueError, match=words) as caught:
        trainer.fit(X, Y, steps=3, progress=False)
    assert "Wrong" in str(caught.value) and "'body.weight'" in str(caught.value)


def test_state_that_does_not_fit_is_refused_whole():
    solver = Shampoo()
    stepped(solver, *problem((4, 6), 1))
    good = solver.state["w"]
    for bad, words in [(good | {"root": np.eye(3)}, r"has shape \(3, 3\)"), ({"step": 1}, "is missing")]:
        with pytest.raises(ValueError, match=f"Shampoo's '.*' for 'w' {words}"):
            solver.state = {"w": bad}
    assert solver.state["w"]["root"] is good["root"]


def test_a_trainer_says_that_it_never_calls_step():
    with pytest.warns(UserWarning, match="never calls Own.step"):
        trainer_of(type("Own", (solvers.SGD,), {"step": lambda *args: None})())


class Peek(solvers.Solver):
    def buffers(self, w):
        return {"seen": w.shape, "start": w}

    def direction(self, w, g, state):
        return g

    @solvers.periodic(1)
    def look(self, w, g, state):
        state.seen = g


@pytest.mark.parametrize("accumulate", [1, 2])
def test_periodic_work_sees_a_lazy_layers_gradient(device, accumulate):
    def seen(lazy):
        net = nt.Net([nt.Embedding(9, 3, lazy=lazy, name="table")], 2, nt.MeanSquaredError(), device=device)
        trainer = nt.Trainer(net, Peek(0.1), accumulate=accumulate, clip_norm=0.1)
        for x in [[[0, 1]], [[1, 2]] * 40, [[3, 3], [4, 8]], [[8, 5], [3, 8], [8, 8]]] * 2:
            trainer.step(x, np.ones((len(x), 2, 3)))
        return host(trainer.solvers["table"].state["weight"]["seen"])

    assert seen(False).any(1).sum() == 2 + accumulate
    np.testing.assert_allclose(seen(True), seen(False), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*It was skipped")
@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_a_failed_first_step_fixes_no_starting_value(policy):
    net = nt.Net([nt.Dense(1, name="a")], 3, nt.MeanSquaredError())
    trainer = nt.Trainer(net, Peek(), on_nonfinite=policy)
    net["a"].params["weight"].value[0, 0] = np.nan
    with contextlib.suppress(NonFiniteError):
        trainer.step([[1, 1, 1]], [1])
    net["a"].params["weight"].value = [[1, 2, 3]]
    trainer.step([[1, 1, 1]], [1])
    assert host(trainer.solvers["a"].state["weight"]["start"]).tolist() == [[1, 2, 3]]


def test_a_copy_follows_an_edit_that_reshapes_its_buffers():
    solver, parameter = WhitenedAdam(rank=3), Parameter(np.ones((4, 6)))
    solver.step({"w": parameter})
    solver.rank = 2
    (twin := copy.deepcopy(solver)).step({"w": parameter})
    assert twin.state["w"]["basis"].shape == (6, 2)


def test_a_buffer_of_only_small_weights_may_have_its_own_type():
    solver = WhitenedAdam(full_size=8, state_dtype={"left_moments": "float64"})
    solver.step({"w": Parameter(np.ones((4, 6), np.float32))})
    assert solver.state["w"]["left_moments"].dtype == np.float64


def step_with_periodic(method, every=1):
    members = {"direction": lambda self, w, g, state: g, "job": solvers.periodic(every)(method)}
    solver = type("Mistaken", (solvers.Solver,), members)(0.1)
    trainer_of(solver).step(X, Y)


def test_periodic_work_that_tries_to_change_the_weights_is_told_how():
    with pytest.warns(UserWarning, match="what Mistaken.job returns is not used; .* `state`"):
        step_with_periodic(lambda self, w, g, state: w / 2)
    with pytest.raises(ValueError, match="In Mistaken.job, w cannot be changed"):
        step_with_periodic(lambda self, w, g, state: w.fill(0))


def test_a_period_from_a_mistyped_option_is_named():
    with pytest.raises(AttributeError, match="Mistaken.job takes its period from 'l', which is no option"):
        step_with_periodic(lambda self, w, g, state: None, "l")


def test_a_callback_that_only_reads_the_state_has_nothing_checked_anew(monkeypatch):
    checks, adapt = [], Update.adapt
    monkeypatch.setattr(Update, "adapt", lambda *args: checks.append(1) or adapt(*args))
    trainer = nt.Trainer(nt.Net([nt.Dense(2)], 5, nt.MeanSquaredError()), WhitenedAdam(), batch_size=1)
    watch = nt.Callback(lambda trainer: trainer.solvers["dense1"].state, every=1)
    trainer.fit(X, Y, epochs=2, callbacks=[watch], progress=False)
    assert len(checks) < 3 < trainer.steps


@pytest.mark.parametrize("as_batches", [False, True])
def test_periodic_work_follows_a_count_that_a_callback_resets(as_batches):
    steps = []

    class Noting(solvers.SGD):
        @solvers.periodic(100, first=2)
        def note(self, w, g, state):
            steps.append(state.step)

    trainer = nt.Trainer(nt.Net([nt.Dense(2, bias=False)], 5, nt.MeanSquaredError()), Noting(), batch_size=1)
    solver = trainer.solvers["dense1"]

    def reset(trainer):
        if trainer.steps == 40:
            solver.state["weight"]["step"][...] = 0

    data = [[(X, Y)] * 200] if as_batches else [np.resize(X, (200, 5)), np.resize(Y, (200, 2))]
    trainer.fit(*data, epochs=1, callbacks=[nt.Callback(reset, every=1)], progress=False)
    assert steps == [1, 2, 1, 2, 100]
