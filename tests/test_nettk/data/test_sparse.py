"""Sparse inputs against dense ones, and lazy updates against PyTorch and against the rules row by row."""

import copy
import re
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from support import ROOT, host, run_python, snapshot

import nettk as nt
import solvers

WIDTH = 300


def data(count=45, entries=5):
    """Rows of about so many entries, but for an empty one and a long one."""
    rng = np.random.default_rng(0)
    density = np.full((count, 1), entries / WIDTH)
    density[2], density[7] = 0, 0.7
    x = rng.normal(size=(count, WIDTH)) * (rng.random((count, WIDTH)) < density)
    return sparse.csr_array(np.float32(x)), rng.integers(3, size=count)


def net_of(*first, device="cpu", width=WIDTH, **options):
    layers = [*(first or [nt.Dense(4, name="wide", **options)]), nt.Tanh(), nt.Dropout(0.2), nt.Dense(3)]
    return nt.Net(layers, width, nt.SoftmaxCrossEntropy(), device=device)


def fitted(net, x, y, solver=None, epochs=2, **options):
    trainer = nt.Trainer(net, solver or solvers.Adagrad(0.1, eps=1e-3), **{"batch_size": 8} | options)
    trainer.fit(x, y, epochs=epochs, progress=False)
    return trainer


def assert_close(a, b):
    for (name, first), second in zip(a.state_dict().items(), b.state_dict().values(), strict=True):
        np.testing.assert_allclose(first, second, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_sparse_run_is_the_dense_run(device, lazy):
    x, y = data(20)
    solver = solvers.AdamW(0.01, eps=1e-3, weight_decay=0.1)
    nets = [net_of(device=each, lazy=lazy, regularizers=[solvers.L1(1e-3)]) for each in (device, "numpy")]
    runs = [
        fitted(net, each, y, solver, clip_norm=0.5) for net, each in zip(nets, (x, x.toarray()), strict=True)
    ]
    assert runs[0].step(x[:8], y[:8]) == pytest.approx(runs[1].step(x[:8].toarray(), y[:8]), abs=1e-5)
    assert_close(*nets)
    assert runs[0].history["loss"] == pytest.approx(runs[1].history["loss"], abs=1e-5)
    for figure in ("grad_norm", "update_ratio"):
        assert runs[0].report()["wide"][figure] == pytest.approx(runs[1].report()["wide"][figure], rel=1e-4)
    np.testing.assert_allclose(nets[0](x), nets[1](x.toarray()), atol=1e-5)
    assert nets[0].evaluate(x, y) == pytest.approx(nets[1].evaluate(x.toarray(), y), abs=1e-5)


@pytest.mark.parametrize(("lazy", "accumulate", "entries"), [(False, 3, 60), (True, 1, 60), (True, 3, 5)])
def test_long_rows_branches_and_accumulation(lazy, accumulate, entries):
    x, y = data(300, entries)

    def run(x):
        twice = nt.Dense(2, lazy=lazy)
        branches = [[twice], [twice, nt.ReLU()], [nt.Sequential([nt.Dense(1, bias=False)])]]
        return fitted(net_of(nt.Concat(branches)), x, y, epochs=1, accumulate=accumulate, batch_size=4).net

    assert_close(run(x), run(x.toarray()))


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("width", [64, 700])
def test_a_linear_classifier_learns_alike_however_its_weight_lies(width, accumulate, device):
    x, y = sparse.random(96, width, 0.1, "csr", np.float32, 0), np.arange(96) % 3

    def run(x, device):
        net = nt.Net([nt.Dense(3, name="only")], width, nt.SoftmaxCrossEntropy(), device=device)
        assert net.params["only.weight"].value.flags.c_contiguous == (width == 64)
        return fitted(net, x, y, batch_size=16, accumulate=accumulate).net

    assert_close(run(x, device), run(x.toarray(), "numpy"))


def test_gradients_are_whole_even_for_a_lazy_layer():
    (x, y), lazy, plain = data(), net_of(lazy=True), net_of()
    assert lazy.compute_gradients(x, y) == pytest.approx(plain.compute_gradients(x.toarray(), y))
    np.testing.assert_allclose(lazy.params["wide.weight"].grad, plain.params["wide.weight"].grad, atol=1e-6)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_every_format(kind):
    x, net = data()[0], net_of(device="numpy")
    for given in (x.asformat(kind), sparse.csr_matrix(x, dtype=np.float64).asformat(kind)):
        np.testing.assert_array_equal(net(given), net(x))
    np.testing.assert_allclose(net(x != 0), net((x != 0).toarray()), atol=1e-6)
    np.testing.assert_array_equal(net(sparse.csr_array((3, WIDTH))), net(np.zeros((3, WIDTH))))


def test_unsorted_repeated_and_zero_entries_give_the_clean_result():
    x, y = data()
    unused = np.flatnonzero(abs(x).sum(0) == 0)[0]
    columns = np.concatenate(
        [[*row.indices[::-1], unused, *row.indices, unused] for row in sparse.csr_matrix(x)]
    )
    values = np.concatenate([[*row.data[::-1] / 2, 1, *row.data / 2, -1] for row in sparse.csr_matrix(x)])
    messy = sparse.csr_array((np.float32(values), columns, 2 * (x.indptr + np.arange(len(y) + 1))), x.shape)
    solver = solvers.SGD(0.1, weight_decay=0.1)
    assert_close(*(fitted(net_of(lazy=True, device="numpy"), each, y, solver).net for each in (x, messy)))
    np.testing.assert_array_equal(messy.indices, columns)
    np.testing.assert_array_equal(messy.data, values)


def spoilt(kind, field, value):
    x = data()[0].astype(np.float64).asformat(kind)
    getattr(x, field)[3] = value
    return x


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (spoilt("csr", "indices", WIDTH), "column index 300 in row 1"),
        (spoilt("csr", "indices", -1), "column index -1 in row 1"),
        (spoilt("csc", "indices", 10**6), "row index 1000000 in column"),
        (spoilt("coo", "row", 10**6), "row index 1000000"),
        (spoilt("csr", "indptr", 10**6), "malformed"),
        (spoilt("csr", "data", np.nan), "nan as float32 in row 1"),
        (spoilt("coo", "data", 1e300), "inf as float32 in row 1"),
        (data()[0][:, :-1], r"\(45, 299\), but the net takes samples of shape \(300,\)"),
    ],
)
def test_a_bad_matrix_is_refused_and_changes_nothing(x, message):
    trainer, y = nt.Trainer(net_of(), solvers.SGD(), on_nonfinite="skip"), data()[1]
    before, net = snapshot(trainer), trainer.net
    for use in (
        trainer.step,
        net.evaluate,
        lambda x, y: net.predict(x),
        lambda x, y: trainer.fit(x, y, epochs=1),
    ):
        with pytest.raises(ValueError, match=message):
            use(x, y)
    assert snapshot(trainer) == before


def test_what_cannot_take_a_sparse_matrix_says_so():
    x, y = data()
    with pytest.raises(TypeError, match="goes to layer 'dropout1'"):
        net_of(nt.Dropout(0.1), nt.Dense(2))(x)
    with pytest.raises(TypeError, match="an empty branch of 'residual1'"):
        net_of(nt.Residual([nt.Dense(WIDTH)]))(x)
    with pytest.raises(TypeError, match="use compute_gradients"):
        net_of().backward(x, np.ones((45, 3)))
    with pytest.raises(TypeError, match="y cannot be sparse"):
        net_of().evaluate(x, x)
    with pytest.raises(ValueError, match="augment takes dense batches"):
        nt.Trainer(net_of(), solvers.SGD()).fit(x, y, epochs=1, augment=lambda x, y, rng: x)
    with pytest.raises(ValueError, match="a lazy Dense takes the net's input"):
        net_of(nt.Dense(2), nt.Dense(2, lazy=True))


class Normalised(solvers.Solver):
    def direction(self, w, g, state):
        return g / (abs(g).sum(0) + 1)


@pytest.mark.parametrize(
    ("solver", "regularizers"),
    [
        (solvers.Lamb(global_norm=False), []),
        (solvers.LBFGS(), []),
        (Normalised(), []),
        (solvers.SGD(), [solvers.Orthogonal(0.1)]),
    ],
)
def test_a_rule_that_is_not_elementwise_is_refused(solver, regularizers):
    with pytest.raises(ValueError, match="'wide.weight' is lazy, which does not combine with"):
        nt.Trainer(net_of(lazy=True, regularizers=regularizers), solver)


STRENGTHS = np.linspace(0, 0.05, WIDTH)


@pytest.mark.parametrize(
    "solver",
    [
        solvers.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        solvers.AdamW(0.01, eps=1e-3, amsgrad=True),
        solvers.Adagrad(0.1, eps=1e-3, lr_decay=0.1),
        solvers.RMSprop(0.01, eps=1e-3, centered=True, momentum=0.5),
        solvers.Adadelta(1),
    ],
    ids=lambda solver: type(solver).__name__,
)
def test_a_lazy_update_is_the_dense_one_in_the_touched_columns_and_nothing_elsewhere(solver):
    x, y = data()
    priors = [solvers.L1(STRENGTHS), solvers.L2(0.1, center=np.arange(4.0)[:, None])]
    lazy, dense = (
        nt.Trainer(net_of(lazy=each, regularizers=priors, device=device), solver, clip_norm=0.5)
        for each, device in ((True, "cpu"), (False, "numpy"))
    )

    def arrays(trainer):
        buffers = trainer.solvers["wide"].state["weight"]
        return [
            trainer.net.params["wide.weight"].value,
            *(x for name, x in buffers.items() if name != "step"),
        ]

    before = [dense.net.params["wide.weight"].value.copy(), *[np.zeros((4, WIDTH))] * 4]
    for rows in (slice(0, 6), slice(3, 9), slice(0, 6), slice(9, 15)):
        lazy.step(x[rows], y[rows])
        dense.step(x[rows].toarray(), y[rows])
        untouched = ~x[rows].toarray().any(0)
        for old, expected, found in zip(before, arrays(dense), arrays(lazy), strict=False):
            expected[:, untouched] = old[:, untouched]
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
        before = [array.copy() for array in arrays(dense)]


def test_a_feature_that_is_first_touched_late_starts_from_the_initial_accumulator(device):
    layer = nt.Dense(1, False, lazy=True, init=np.zeros((1, 3)))
    net = nt.Net([layer], 3, nt.MeanSquaredError(), device=device)
    trainer = nt.Trainer(net, solvers.RMSprop(0.1, alpha=0.9, initial_accumulator=4))
    for row in np.eye(3):
        trainer.step(sparse.csr_matrix(row[None]), [0.5])  # a gradient of -1
    np.testing.assert_allclose(host(net.state_dict()["dense1.weight"]), 0.1 / (0.9 * 4 + 0.1) ** 0.5, 1e-5)


def test_a_lazy_embedding_is_pytorchs_sparse_adam(device):
    import torch

    rng = np.random.default_rng(0)
    net = nt.Net([nt.Embedding(30, 2, lazy=True)], 3, nt.MeanSquaredError(), device=device)
    table = torch.nn.Embedding.from_pretrained(
        torch.tensor(net.state_dict()["embedding1.weight"]), False, sparse=True
    )
    trainer = nt.Trainer(net, solvers.Adam(0.1, eps_mode="uncorrected"), accumulate=2)
    theirs = torch.optim.SparseAdam(table.parameters(), 0.1)
    for sizes in ((2, 30), (4, 2), (2, 2)):
        x, y = rng.integers(30, size=(sum(sizes), 3)), rng.normal(size=(sum(sizes), 3, 2))
        for part in zip(*(np.split(array, sizes[:1]) for array in (x, y)), strict=True):
            trainer.step(*part)
        theirs.zero_grad()
        ((table(torch.tensor(x)) - torch.tensor(y)) ** 2).mean().backward()
        theirs.step()
    np.testing.assert_allclose(host(net.params["embedding1.weight"].value), table.weight.detach(), atol=1e-5)


def test_batches_of_many_sizes_let_old_plans_go():
    x = np.arange(120).reshape(15, 8) % 30
    nets = [nt.Net([nt.Embedding(30, 1, lazy=lazy)], 8, nt.Huber(), device="numpy") for lazy in (True, False)]
    for net in nets:
        trainer = nt.Trainer(net, solvers.SGD(1), accumulate=2)
        for size in [*range(1, 16), 1]:
            trainer.step(x[:size], x[:size] / 30)
    assert_close(*nets)


def test_a_lazy_run_resumes_to_the_same_bits(tmp_path):
    (x, y), path = data(100), tmp_path / "run.h5"
    solver = solvers.Adam(0.01, state_dtype="bfloat16")
    unbroken = nt.Trainer(net_of(lazy=True), solver, batch_size=4, accumulate=2, clip_norm=0.1)
    broken = copy.copy(unbroken)
    for steps in (3, 14, 20):
        broken.fit(x, y, steps=steps, progress=False)
        broken.save(path)
        broken = nt.Trainer.load(path, "cpu")
    unbroken.fit(x, y, steps=20, progress=False)
    for trainer in (unbroken, broken):
        trainer.step(x[4:8], y[4:8])
    broken.save(path)  # half of an update, in more room than the other half needs
    broken = nt.Trainer.load(path, "cpu")
    for trainer in (unbroken, broken):
        trainer.step(x[:4], y[:4])
    assert snapshot(broken) == snapshot(unbroken)
    assert nt.load(path)["wide"].lazy


def test_a_lazy_run_follows_its_net_to_another_device_and_back():
    x, y = data()
    moved, still = (fitted(net_of(lazy=True), x, y, epochs=1) for _ in range(2))
    moved.net.to("numpy").to("cpu")
    for trainer in (moved, still):
        trainer.fit(x, y, epochs=2, progress=False)
    assert snapshot(moved) == snapshot(still)


def test_a_lazy_step_that_overflows_changes_nothing():
    x, y = data()
    net = nt.Net([nt.Dense(1, lazy=True)], WIDTH, nt.MeanSquaredError())
    trainer = fitted(net, x, y, epochs=1)
    before = snapshot(trainer)
    with pytest.raises(nt.NonFiniteError, match="the loss is the first"):
        trainer.step(x[:8] * 1e30, y[:8])
    assert snapshot(trainer) == before


def test_nothing_as_wide_as_the_input_is_made_in_training_or_predicting():
    (x, y), width = data(), 2**22
    x = sparse.csr_array((x.data, x.indices * 10_000, x.indptr), (len(y), width))
    trainer = fitted(net_of(lazy=True, width=width), x, y, epochs=1)
    trainer.net.predict(x)
    tracemalloc.start()
    trainer.fit(x, y, epochs=3, validation=(x, y), progress=False)
    trainer.net.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < width


def test_the_example_tells_two_files_apart(tmp_path):
    rng = np.random.default_rng(0)
    for name, words in (("sky", ["sun", "moon", "the", "a"]), ("sea", ["cod", "eel", "the", "a"])):
        (tmp_path / name).write_text("\n".join(" ".join(rng.choice(words, 12)) for _ in range(60)))
    printed = run_python(
        ROOT / "examples" / "sparse_text.py", tmp_path / "sky", tmp_path / "sea", cwd=tmp_path
    )
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) > 95
