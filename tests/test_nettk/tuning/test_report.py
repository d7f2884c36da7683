import copy
import math
import re
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

import nettk as nt
import solvers
from nettk.run.log import next_point

X, Y = load_digits(return_X_y=True)
X = (X / 16).astype(np.float32)
BATCH = X[:32], Y[:32]


def mlp(device="numpy", **options):
    """Layers "a", "b" and "c", with the options given under those names."""
    a, b, c = (nt.Dense(n, name=k, **options.get(k, {})) for k, n in zip("abc", (16, 16, 10), strict=True))
    return nt.Net([a, nt.ReLU(), b, nt.ReLU(), c], 64, nt.SoftmaxCrossEntropy(), device=device)


def trained(net, solver, steps=30, data=(X, Y), **options):
    trainer = nt.Trainer(net, solver, **{"batch_size": 32} | options)
    trainer.fit(*data, steps=steps, progress=False)
    return trainer


def remarks(trainer):
    return {path: row["remark"] for path, row in trainer.report().items() if row["remark"]}


def test_figures_are_those_that_numpy_finds(device):
    net = mlp(device, b={"lr_mult": 0.5, "bias_lr_mult": 2, "wd_mult": 3})
    solver = solvers.SGD(0.1, momentum=0.9, weight_decay=0.01)
    options = {"per_layer": {"c": solvers.Adam(0.01)}, "clip_norm": 0.05, "schedule": lambda step: 0.5**step}
    trainer = nt.Trainer(net, solver, **options)
    trainer.step(*BATCH)
    twin = copy.copy(net).to("numpy")
    twin.compute_gradients(*BATCH)
    trainer.step(*BATCH)
    report, after = trainer.report(), net.state_dict()
    assert list(report) == ["a", "b", "c"]
    for path, row in report.items():
        weight = twin[path].params["weight"]
        norm, change = np.linalg.norm(weight.value), np.linalg.norm(after[f"{path}.weight"] - weight.value)
        found = [row[key] for key in ("weight_norm", "grad_norm", "update_ratio")]
        assert found == pytest.approx([norm, np.linalg.norm(weight.grad), change / norm], rel=1e-3)
        assert row["state_bytes"] == trainer.solvers[path].state_bytes
    assert report["a"]["dead"] == np.mean((twin(BATCH[0], layer="a") <= 0).all(0)) > 0
    rates = [report["b"][key] for key in ("lr", "bias_lr", "weight_decay", "bias_weight_decay")]
    assert rates == pytest.approx([0.025, 0.05, 0.03, 0])
    assert (report["c"]["solver"], report["c"]["lr"]) == ("Adam", 0.005)


@pytest.mark.parametrize("solver", [solvers.SGD(0.01), solvers.Adam(1e-4)])
@pytest.mark.parametrize("steps", [1, 20])
def test_extreme_multipliers_rank_fastest_and_slowest(solver, steps):
    net = mlp(a={"lr_mult": 1e-4}, c={"lr_mult": 100})
    for path in "abc":
        net[path].params["bias"].value = 0
    trainer = trained(net, solver, steps)
    report = trainer.report()
    assert report.ranking == ["c", "b", "a"]
    assert remarks(trainer) == {"a": "stalled", "c": "racing"}
    assert all(math.isfinite(x) for row in report.values() for x in row.values() if not isinstance(x, str))
    assert "Fastest: c. Slowest: a." in str(report)
    assert max(map(len, str(report).splitlines())) <= 110


HEALTHY = {
    "dense": lambda: [nt.Dense(32), nt.ReLU(), nt.Dense(32), nt.ReLU(), nt.Dense(10)],
    "normalised": lambda: [nt.Dense(32), nt.LayerNorm(), nt.PReLU(), nt.Dense(10)],
    "conv": lambda: [
        nt.Reshape((1, 8, 8)),
        nt.Conv(8, 3),
        nt.BatchNorm(),
        nt.ReLU(),
        nt.Flatten(),
        nt.Dense(10),
    ],
    "embedding": lambda: [nt.Embedding(17, 4), nt.Flatten(), nt.Dense(16), nt.ReLU(), nt.Dense(10)],
}


@pytest.mark.parametrize("kind", HEALTHY)
@pytest.mark.parametrize(
    "solver", [solvers.SGD(0.02, momentum=0.9), solvers.AdamW(2e-3)], ids=["SGD", "AdamW"]
)
def test_a_healthy_net_gets_no_remark_at_any_step(kind, solver):
    net = nt.Net(HEALTHY[kind](), 64, nt.SoftmaxCrossEntropy(), device="cpu")
    trainer, seen = nt.Trainer(net, solver, batch_size=32, schedule=nt.schedules.Cosine()), {}
    x = (X * 16).astype(int) if kind == "embedding" else X
    watch = nt.Callback(lambda trainer: seen.update(remarks(trainer)), every=1)
    trainer.fit(x[:962], Y[:962], steps=150, progress=False, callbacks=[watch])  # with a last batch of 2
    assert not seen
    assert trainer.history["loss"][-1] < trainer.history["loss"][0]


def test_the_end_of_a_decay_neither_makes_nor_hides_a_remark():
    for options, expected in ({}, {}), ({"lr_mult": 1e-4}, {"b": "stalled"}):
        trainer = trained(mlp("cpu", b=options), solvers.SGD(0.05), 4000, schedule=nt.schedules.Cosine())
        assert trainer.report()["c"]["update_ratio"] < 1e-8  # mere rounding
        assert remarks(trainer) == expected
        assert "run out" in str(trainer.report())


def test_vanishing_gradients_stall_the_early_layers_and_blame_no_other():
    layers = [layer for _ in range(5) for layer in (nt.Dense(16), nt.Sigmoid())]
    net = nt.Net([*layers, nt.Dense(10)], 64, nt.SoftmaxCrossEntropy(), device="numpy")
    found = remarks(trained(net, solvers.SGD(0.001)))
    assert {"dense1", "dense2"} <= set(found) and set(found.values()) == {"stalled"}


def test_it_is_said_when_every_layer_is_stalled():
    slowed = nt.Trainer(mlp(), solvers.SGD(0.1))
    slowed.lr_scale = 1e-5
    slowed.step(*BATCH)
    for trainer in trained(mlp(), solvers.SGD(1e-5)), trained(mlp(), solvers.Adam(1e-7)), slowed:
        assert remarks(trainer) == dict.fromkeys("abc", "stalled")
        assert "every layer has all but stopped" in str(trainer.report())


def test_it_is_said_when_a_run_has_lost_its_way():
    trainer = trained(mlp(), solvers.AdamW(0.01), 200)
    assert "far above its best" not in str(trainer.report())
    trainer.lr_scale = 100
    trainer.fit(X, Y, steps=260, progress=False)
    assert "far above its best" in str(trainer.report())


def test_unscaled_inputs_are_blamed_for_the_units_that_they_kill():
    text = str(trained(mlp(), solvers.SGD(0.03), 100, (X * 255, Y)).report())
    size = float(re.search(r"unscaled inputs: they seem to be about (\d+)", text)[1])
    assert 0.5 < size / np.sqrt(np.mean((X * 255) ** 2)) < 2


def test_a_run_of_frozen_layers_is_one_line():
    trainer = nt.Trainer(mlp(), solvers.SGD())
    trainer.net.freeze(["a", "b"])
    report = trainer.report()
    assert list(report) == ["a", "b", "c"]
    assert re.fullmatch(r"a to b +2 layers .* frozen", str(report).splitlines()[1])
    assert str(report).splitlines()[2].startswith("c ")


def test_a_trainers_own_choices_are_shown():
    trainer = trained(mlp(), None, 40)
    text = str(trainer.report())
    assert "WhitenedAdam" in text and repr(trainer.schedule) in text
    assert "Chosen" not in str(trained(mlp(), solvers.SGD()).report())


def test_dead_units():
    net = mlp()
    net["a"].params["bias"].value[:14] = -100
    trainer = trained(net, solvers.SGD())
    assert trainer.report()["a"]["dead"] >= 14 / 16 and remarks(trainer) == {"a": "dead"}
    assert "unscaled" not in str(trainer.report())
    net["a"].params["bias"].value = -100
    trainer.step(*BATCH)
    assert remarks(trainer) == {"a": "no gradient", "b": "no gradient"}


@pytest.mark.parametrize("kind", [nt.Conv, nt.ConvTranspose])
def test_a_convolutions_units_are_its_filters(kind):
    layers = [nt.Reshape((4, 4, 4)), kind(8, 3, name="conv"), nt.ReLU(), nt.Flatten(), nt.Dense(10)]
    net = nt.Net(layers, 64, nt.SoftmaxCrossEntropy(), device="cpu")
    net["conv"].params["bias"].value = [-100] * 3 + [1] * 5
    assert trained(net, solvers.SGD(), 1).report()["conv"]["dead"] == 3 / 8


def test_dead_units_are_not_counted_from_another_batch():
    trainer = trained(mlp(), solvers.SGD(), 3)
    trainer.net.compute_gradients(X[:1], Y[:1])
    assert math.isnan(trainer.report()["a"]["dead"])
    trainer = trained(mlp(), solvers.SGD(), 3, accumulate=2)
    trainer.step(X[:1], Y[:1])
    assert math.isnan(trainer.report()["a"]["dead"]) and trainer.report()["a"]["grad_norm"] > 0


def test_weights_that_start_at_zero():
    trainer = trained(mlp(c={"init": "zeros"}), solvers.SGD(0.1), 1)
    assert math.isnan(trainer.report()["c"]["update_ratio"]) and "inf" not in str(trainer.report())
    for _ in range(10):
        trainer.step(*BATCH)
        assert not remarks(trainer)


def test_layers_that_took_no_part():
    net = mlp(b={"lr_mult": 0}, c={"lr_mult": 2})
    net.freeze("a")
    trainer = nt.Trainer(net, solvers.Adam(0.01))
    report = trainer.report()
    assert "No step" in str(report) and report["c"]["lr"] == 0.02 and math.isnan(report["c"]["grad_norm"])
    trainer.step(*BATCH)
    assert remarks(trainer) == {"a": "frozen", "b": "lr_mult 0"}
    assert [trainer.report()["a"][key] for key in ("lr", "update_ratio", "state_bytes")] == [0, 0, 0]
    net.unfreeze("a")
    net.replace("c", nt.Dense(10))
    assert all(math.isnan(trainer.report()[path]["update_ratio"]) for path in "ac")
    with pytest.raises(KeyError, match="a, b, c"):
        trainer.report()["relu1"]


def test_lbfgs():
    trainer = trained(mlp(), solvers.LBFGS(max_iter=3), 2)
    report = trainer.report()
    assert all(row["update_ratio"] > 0 for row in report.values()) and not remarks(trainer)
    assert sum(row["state_bytes"] for row in report.values()) == trainer.solvers["a"].state_bytes


def test_watching_leaves_the_run_bit_identical():
    plain = trained(mlp("cpu"), solvers.Adam(), 70)
    watched = nt.Trainer(mlp("cpu"), solvers.Adam(), batch_size=32)
    watched.fit(X, Y, steps=70, progress=False, callbacks=[nt.Callback(nt.Trainer.report, every=1)])
    for name, array in plain.net.state_dict().items():
        assert array.tobytes() == watched.net.state_dict()[name].tobytes()
    assert str(plain.report()) == str(watched.report())


@pytest.mark.parametrize("bad_step", [None, 32, 33, 38])
@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_replay_that_passes_log_points_logs_what_single_steps_do(device, bad_step):
    x, logs = X[:200].copy(), []
    if bad_step:
        x[4 * bad_step - 1, 0] = np.nan
    for is_fit in True, False:
        trainer = nt.Trainer(mlp(device), solvers.SGD(0.1), batch_size=4, on_nonfinite="skip")
        trainer.schedule = {"a": nt.schedules.Cosine(60), "c": nt.schedules.Cosine(200, warmup=20)}
        if is_fit:
            trainer.fit(x, Y[:200], epochs=1, shuffle=False, progress=False)
        else:
            for start in range(0, 200, 4):
                trainer.step(x[start : start + 4], Y[start : start + 4])
        trainer.report()
        logs.append((trainer._run_state.log.points, trainer._run_state.log.series))
    assert [point.step for point in logs[0][0]] == [1, 8, 16, 24, 32, 40, 48]
    np.testing.assert_equal(*logs)


def test_a_replay_gives_up_at_the_first_log_point_after_a_bad_batch(monkeypatch):
    monkeypatch.setattr("nettk.run.loop.ATTENTION", 1e9)  # so that replays are long on any machine
    x, calls = X.copy(), []
    x[4 * 200, 0] = np.nan

    class Counted(nt.Layer):
        def forward(self, x):
            calls.append(len(x))
            return x.copy(), lambda dy: dy

    net = nt.Net(
        [Counted(), nt.Dense(16, name="a"), nt.Dense(10)], 64, nt.SoftmaxCrossEntropy(), device="cpu"
    )
    trainer = nt.Trainer(net, solvers.SGD(0.01), batch_size=4)
    with pytest.raises(nt.NonFiniteError):
        trainer.fit(x, Y, epochs=1, shuffle=False, progress=False)
    assert trainer.steps == 200 and calls.count(4) < 220
    assert trainer.report()["a"]["dead"] == 0


def test_a_checkpoint_gives_the_same_report_and_picture(tmp_path):
    trainer = trained(mlp(), solvers.Adam(), 45)
    trainer.save(tmp_path / "run.h5")
    loaded = nt.Trainer.load(tmp_path / "run.h5", device="numpy")
    np.testing.assert_equal(dict(loaded.report()), dict(trainer.report()))
    assert loaded.plot()._repr_png_() == trainer.plot()._repr_png_()


def test_a_billion_steps_keep_under_a_thousand_points():
    step = 0
    for _ in range(1000):
        step = next_point(step)
    assert step > 10**9


def test_the_plot_draws_what_happened(tmp_path):
    trainer = nt.Trainer(mlp(c={"lr_mult": 2}), solvers.SGD(0.1), batch_size=32)
    with pytest.raises(ValueError, match="before the first step"):
        trainer.plot()
    trainer.fit(X, Y, epochs=1, validation=BATCH, progress=False)
    trainer.net.freeze("a")
    trainer.fit(X, Y, steps=75, progress=False)
    losses, rates, ratios = trainer.plot(tmp_path / "run.png").axes
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert list(losses.lines[1].get_ydata()) == trainer.history["val_loss"]
    ends = [[line.get_ydata()[-1] for line in axes.lines] for axes in (rates, ratios)]
    np.testing.assert_equal(
        ends, [[np.nan, 0.1, 0.2], [np.nan, *(trainer.report()[k]["update_ratio"] for k in "bc")]]
    )


def test_names_stay_text():
    names = ["<b>&", r"$\nonsense$", "_hidden"]
    net = nt.Net([nt.Dense(10, name=name) for name in names], 64, nt.SoftmaxCrossEntropy(), device="numpy")
    trainer = trained(net, solvers.SGD(), 1)
    tuning = trainer.tune_multipliers(X, Y, steps=10)
    for shown in trainer.report(), tuning:
        assert "&lt;b&gt;&amp;" in shown._repr_html_() and "<b>" not in shown._repr_html_()
    run, tuned = trainer.plot(), tuning.plot()
    assert run._repr_png_() and tuned._repr_png_()  # mathtext would fail here
    assert [text.get_text() for text in run.axes[2].get_legend().get_texts()] == names


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_run_with_no_loss_can_be_plotted():
    trainer = nt.Trainer(nt.Net([nt.Dense(2)], 3), solvers.SGD(0.1))
    trainer.step(np.ones((4, 3)), output_grad=np.ones((4, 2)))
    assert trainer.plot().axes[0].get_yscale() == "linear"


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        trained(mlp(), solvers.SGD(), 1).plot()


def test_a_run_that_has_overflowed_can_be_printed():
    trainer = nt.Trainer(mlp("cpu"), solvers.SGD(1e25))
    trainer.step(*BATCH)
    assert "inf" in str(trainer.report())
