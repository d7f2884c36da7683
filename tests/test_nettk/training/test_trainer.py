"""Multipliers, freezing, and the trainer's options."""

import copy

import numpy as np
import pytest
import torch
from support import host, snapshot
from support.runs import CLASSES, RNG, X, Y, conv_net, dense_net, fit

import nettk as nt
import solvers
from nettk.data import feed
from solvers import LBFGS, SGD, Adam, AdamW, Lamb


def changed(before, after):
    return {name for name in after if before.get(name) != after[name]}


def assert_close(a, b, atol=1e-6):
    for name, array in a.net.state_dict().items():
        np.testing.assert_allclose(array, b.net.state_dict()[name], rtol=0, atol=atol, err_msg=name)


def test_bias_multipliers_multiply_the_layers(device, tmp_path):
    net = nt.Net([nt.Dense(1, lr_mult=0.5, bias_lr_mult=2)], 1, nt.MeanSquaredError(), device=device)
    net.load_state_dict({"dense1.weight": [[1]], "dense1.bias": [1]})
    net.save(tmp_path / "net.h5")
    for each in (net, nt.load(tmp_path / "net.h5", device)):
        nt.Trainer(each, SGD(0.1)).step([[1]], [1.5])  # both gradients are 1
        assert each.state_dict() == {"dense1.weight": pytest.approx(0.95), "dense1.bias": pytest.approx(0.9)}


@pytest.mark.parametrize("cls", CLASSES)
def test_a_bias_multiplier_of_zero_holds_every_kind_of_bias(cls):
    layers = [
        nt.Conv(2, 3),
        nt.BatchNorm(),
        nt.ConvTranspose(2, 2),
        nt.Flatten(),
        nt.LayerNorm(),
        nt.Dense(3),
    ]
    net = nt.Net(layers, (1, 6), nt.SoftmaxCrossEntropy())
    net.configure("*", bias_lr_mult=0)
    trainer = nt.Trainer(net, cls(**({} if cls is LBFGS else {"weight_decay": 0.1})))
    before = snapshot(trainer)
    assert changed(before, snapshot(fit(trainer, steps=2))) & set(net.params) == {
        x for x in net.params if "weight" in x
    }


@pytest.mark.parametrize("bias", [True, False])
def test_decay_shrinks_only_conv_and_dense_weights_and_all_of_them(bias):
    layers = [nt.Conv(2, 3, bias=bias), nt.BatchNorm(momentum=0), nt.Flatten(), nt.LayerNorm(), nt.Dense(3)]
    net = nt.Net(layers, (1, 6), nt.SoftmaxCrossEntropy(ignore_label=0))
    net["batchnorm1"].params["bias"].value = net["layernorm1"].params["bias"].value = 1
    before = net.state_dict()
    nt.Trainer(net, SGD(1, weight_decay=0.1)).step(X, Y * 0)
    for name, array in net.state_dict().items():
        if array.ndim:
            np.testing.assert_allclose(
                array, before[name] * (0.9 if array.ndim > 1 else 1), rtol=1e-6, err_msg=name
            )


def test_each_layer_has_its_own_solver_from_the_last_match():
    original = Adam()
    trainer = nt.Trainer(conv_net(), original, per_layer={(nt.Conv, "head"): SGD(1), "he*": SGD(2)})
    assert dict(trainer.solvers) == {"conv": SGD(1), "norm": Adam(), "head": SGD(2)}
    original.lr = 5
    with pytest.warns(UserWarning, match="trainer.solvers"):
        trainer.step(X, Y)
    with pytest.raises(KeyError, match="head"):
        nt.Trainer(conv_net(), Adam(), per_layer={"haed": SGD()})


def test_mixed_solvers_clipping_and_a_schedule_match_pytorch(device):
    net = conv_net(device)
    per_layer = {"head": SGD(0.1, momentum=0.9), "conv": solvers.Adagrad(0.05, eps=1e-3)}
    trainer = nt.Trainer(
        net,
        AdamW(0.01),
        per_layer=per_layer,
        batch_size=40,
        clip_norm=0.3,
        schedule=nt.schedules.Step(2, 0.5),
    )
    conv, norm, head = torch.nn.Conv1d(1, 3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(12, 3)
    model = torch.nn.ModuleDict({"conv": conv, "norm": norm, "head": head})
    model.load_state_dict({name: torch.tensor(array) for name, array in net.state_dict().items()})
    rules = [
        torch.optim.Adagrad(conv.parameters(), 0.05, eps=1e-3),
        torch.optim.Adam(norm.parameters(), 0.01),
        torch.optim.SGD(head.parameters(), 0.1, momentum=0.9),
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(rule, 2, 0.5) for rule in rules]
    for x, y in [*zip(torch.tensor(X).split(40), torch.tensor(Y).split(40), strict=True)] * 2:
        model.zero_grad()
        torch.nn.functional.cross_entropy(head(norm(conv(x)).relu().flatten(1)), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        for rule in rules + schedules:
            rule.step()
    fit(trainer, epochs=2, shuffle=False)
    for name, array in net.state_dict().items():
        np.testing.assert_allclose(array, model.state_dict()[name], atol=1e-5, err_msg=name)


def test_clipping_by_selector_bounds_each_group_alone():
    trainer = nt.Trainer(conv_net(), SGD(1), clip_norm={"*": 1e-3, "head": 1e-2})
    before = trainer.net.state_dict()
    trainer.step(X, Y)
    moves = {name: ((host(p.value) - before[name]) ** 2).sum() for name, p in trainer.net.params.items()}
    head = moves.pop("head.weight") + moves.pop("head.bias")
    assert (head**0.5, sum(moves.values()) ** 0.5) == pytest.approx((1e-2, 1e-3), rel=1e-3)


def test_lambs_norm_spans_the_layers_that_ask_for_it(device):
    lamb = Lamb(0.1, eps=0.1)
    trainer, twin = nt.Trainer(conv_net(device), lamb, per_layer={"norm": SGD(0)}), conv_net("numpy")
    trainer.step(X, Y)
    twin.compute_gradients(X, Y)
    lamb.step({name: p for name, p in twin.params.items() if not name.startswith("norm")})
    for name, array in twin.state_dict().items():
        np.testing.assert_allclose(trainer.net.state_dict()[name], array, atol=1e-6, err_msg=name)


def test_lbfgs_trains_the_whole_net_with_one_mask_and_one_move_of_the_statistics(device):
    layers = [nt.Flatten(), nt.BatchNorm(), nt.Dropout(0.5), nt.Dense(3)]
    net = nt.Net(layers, (1, 6), nt.SoftmaxCrossEntropy(), device=device)
    trainer = nt.Trainer(net, LBFGS(line_search_fn="strong_wolfe", max_iter=40))
    first = trainer.step(X, Y)
    np.testing.assert_allclose(host(net["batchnorm1"].running_mean), 0.1 * X.mean(0)[0], atol=1e-6)
    assert trainer.solvers["dense1"] is trainer.solvers["batchnorm1"] and trainer.steps == 1
    assert net.compute_gradients(X, Y) < first  # this has the first step's mask too
    assert max(abs(host(p.grad)).max() for p in net.params.values()) < 2e-3


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: nt.Trainer(conv_net(), Adam(), per_layer={"head": LBFGS()}), "whole net"),
        (lambda: nt.Trainer(conv_net(), LBFGS(), per_layer={"head": Adam()}), "whole net"),
        (lambda: nt.Trainer(conv_net(lr_mult=2), LBFGS()), "multiplier of 2"),
        (lambda: nt.Trainer(conv_net(regularizers=[solvers.L1(1)]), LBFGS()), "L1"),
        (lambda: nt.Trainer(conv_net(), Adam(), batch_size=0), "batch_size must be 1 or more"),
        (lambda: nt.Trainer(conv_net(), Adam(), on_nonfinite="ignore"), "'skip'"),
        (lambda: nt.Trainer(conv_net(), Adam()).fit(X, Y), "epochs="),
        (lambda: nt.Trainer(conv_net(lr_mult=0), Adam()).step(X, Y), "nothing to train"),
        (
            lambda: nt.Trainer(conv_net(), Adam(), schedule=lambda step: -1).step(X, Y),
            "step 0 must be 0 or more",
        ),
        (
            lambda: fit(nt.Trainer(conv_net(), Adam()), epochs=1, validation=(X, Y + 1)),
            "validation: the label 3",
        ),
        (lambda: fit(nt.Trainer(conv_net(), Adam()), callbacks=[nt.EarlyStopping()]), "validation="),
        (lambda: fit(nt.Trainer(conv_net(), Adam()), epochs=1, sample_weight=-Y), "sample weight"),
    ],
)
def test_what_cannot_be_right_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_frozen_layer_stands_still_and_rejoins_the_schedule(device):
    trainer = nt.Trainer(
        conv_net(device),
        SGD(0.1, momentum=0.9, weight_decay=0.1),
        batch_size=103,
        schedule=nt.schedules.Linear(20),
    )
    before = snapshot(fit(trainer, steps=5))
    trainer.net.freeze(["conv", "norm"])
    assert all(name.startswith("head") for name in changed(before, snapshot(fit(trainer, steps=10))))
    assert trainer.net.evaluate(X, Y)["loss"] == pytest.approx(trainer.step(X, Y), rel=1e-6)
    trainer.net.unfreeze("*")
    weight = trainer.net.state_dict()["conv.weight"]
    state = fit(trainer, steps=12).solvers["conv"].state["weight"]
    assert host(state["step"]) == 6
    moved = weight - trainer.net.state_dict()["conv.weight"]
    np.testing.assert_allclose(moved, 0.1 * (1 - 11 / 20) * host(state["momentum"]), atol=1e-7)


def test_a_frozen_prefix_costs_no_backward_work_and_a_frozen_middle_passes_gradients():
    class Spy(nt.Layer):
        def forward(self, x):
            return x, lambda dy: calls.append(self.name) or dy

    for frozen, expected in (("dense1", ["spy2"]), ("dense2", ["spy2", "spy1"]), ("dense[12]", [])):
        layers, calls = [nt.Flatten(), nt.Dense(4), Spy(), nt.Dense(4), Spy(), nt.Dense(3)], []
        net = nt.Net(layers, (1, 6), nt.SoftmaxCrossEntropy())
        net.freeze(frozen)
        nt.Trainer(net, SGD()).step(X, Y)
        assert calls == expected and net.params["dense1.weight"].grad.any() == (frozen == "dense2")


def test_a_new_head_trains_and_the_body_keeps_its_state():
    trainer = fit(nt.Trainer(conv_net(), Adam(), per_layer={"head": SGD(0.1)}), steps=3)
    trainer.net.replace("head", nt.Dense(5))
    weight = trainer.net.state_dict()["head.weight"]
    trainer.step(X, Y + 2)
    assert [int(x.state["weight"]["step"]) for x in trainer.solvers.values()] == [4, 4, 1]
    assert trainer.solvers["head"] == SGD(0.1) and (trainer.net.state_dict()["head.weight"] != weight).any()


def test_set_solver_keeps_state_only_where_it_means_the_same():
    trainer = fit(nt.Trainer(conv_net(), Adam()), steps=3)
    with pytest.raises(ValueError, match="do not mean the same"):
        trainer.set_solver("*", Lamb(), keep_state=True)
    trainer.set_solver("conv", AdamW(), keep_state=True)
    trainer.set_solver("head", SGD())
    trainer.step(X, Y)
    assert [int(x.state["weight"]["step"]) for x in trainer.solvers.values()] == [4, 4, 1]


def test_numbers_edited_in_mid_run_apply_at_once(device):
    trainer = nt.Trainer(
        nt.Net([nt.Dense(1, bias=False, init="zeros")], 1, nt.Huber(1), device=device), SGD(1)
    )
    seen = []
    for edit in [
        (trainer, "lr_scale", 1),
        (trainer, "lr_scale", 2),
        (trainer.solvers["dense1"], "lr", 3),
        (trainer.net["dense1"], "lr_mult", 5),
    ]:
        setattr(*edit)
        trainer.step([[1]], [100])  # the gradient is -1
        seen.append(trainer.net.state_dict()["dense1.weight"].item())
    assert seen == [1, 3, 9, 39]


def test_moving_the_net_takes_the_solver_state_along(device):
    moved, unmoved = (fit(nt.Trainer(dense_net(), Adam(0.01)), steps=2) for _ in range(2))
    moved.net.to(device)
    fit(moved, steps=4).net.to("cpu")
    assert_close(fit(moved, steps=6), fit(unmoved, steps=6))


def test_micro_batches_make_the_update_of_one_batch(device):
    weights = RNG.random(10)
    parts, whole, by_hand = (
        nt.Trainer(dense_net(device), Adam(0.1), batch_size=b, accumulate=k)
        for b, k in ((4, 3), (10, 1), (4, 3))
    )
    for trainer in (parts, whole):
        fit(trainer, X[:10], Y[:10], epochs=1, sample_weight=weights)
    for rows in (slice(4), slice(4, 8), slice(8, 10)):
        by_hand.step(X[rows], Y[rows], weights[rows])
    assert parts.steps == by_hand.steps == 1 and parts.history["loss"] == pytest.approx(whole.history["loss"])
    assert_close(parts, whole, 1e-5)
    assert_close(by_hand, whole, 1e-5)


def test_sample_weights_are_like_repeats_and_loss_scale_changes_nothing():
    repeats = RNG.integers(3, size=len(X))
    weighted = fit(nt.Trainer(dense_net(), SGD(1), loss_scale=1024), epochs=1, sample_weight=repeats)
    repeated = nt.Trainer(dense_net(), SGD(1))
    assert weighted.history["loss"] == pytest.approx([repeated.step(X.repeat(repeats, 0), Y.repeat(repeats))])
    assert_close(weighted, repeated)


def test_an_epochs_loss_is_weighted_by_samples():
    trainer = fit(nt.Trainer(dense_net(), SGD(0), batch_size=50), epochs=1)
    assert (
        trainer.history["loss"] == pytest.approx([trainer.net.evaluate(X, Y)["loss"]]) and trainer.steps == 3
    )


def test_a_last_batch_of_one_uses_the_running_statistics_and_leaves_them(device):
    net = nt.Net([nt.Flatten(), nt.BatchNorm(), nt.Dense(3)], (1, 6), nt.SoftmaxCrossEntropy(), device=device)
    trainer = fit(nt.Trainer(net, SGD(), batch_size=102), steps=1)
    assert not any("running" in name for name in changed(snapshot(trainer), snapshot(fit(trainer, epochs=1))))
    assert trainer.steps == 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_nan_pixel_is_named_and_changes_nothing(device, accumulate):
    x = X.copy()
    x[20 * accumulate + 3, 0, 5] = np.nan
    clean, raising, skipping = (
        nt.Trainer(conv_net(device), Adam(), batch_size=10, accumulate=accumulate, on_nonfinite=mode)
        for mode in ("raise", "raise", "skip")
    )
    fit(clean, steps=2, shuffle=False)
    with pytest.raises(
        nt.NonFiniteError, match=f"step 3: the input is not finite in row {20 * accumulate + 3}"
    ):
        fit(raising, x, steps=5, shuffle=False)
    assert snapshot(raising) == snapshot(clean) and raising.steps == 2
    with pytest.warns(RuntimeWarning, match="skipped"):
        fit(skipping, x, steps=3, shuffle=False)
    for start in range(30 * accumulate, 40 * accumulate, 10):
        clean.step(X[start : start + 10], Y[start : start + 10])
    assert snapshot(skipping) == snapshot(clean) and skipping.skipped == 1


def test_the_first_layer_to_overflow_is_named(device):
    trainer = nt.Trainer(dense_net(device), SGD())
    trainer.net["dense1"].params["weight"].value = np.nan
    with pytest.raises(nt.NonFiniteError, match="output of layer 'dense1'"):
        trainer.step(X, Y)


def test_skipping_that_never_stops_is_an_error():
    trainer = nt.Trainer(dense_net(), SGD(), on_nonfinite="skip")
    with pytest.warns(RuntimeWarning), pytest.raises(nt.NonFiniteError, match="50 batches before"):
        fit(trainer, X * np.nan, steps=1)


def test_rollback_gives_up_on_a_rule_that_fails_at_any_rate():
    class Brief(solvers.Solver):
        lr: float = 0.01

        def direction(self, w, g, state):
            return g / np.sqrt(3.5 - state.step)

    trainer = nt.Trainer(dense_net(), Brief(), on_nonfinite="rollback")
    with pytest.warns(RuntimeWarning), pytest.raises(nt.NonFiniteError, match="Brief.direction gave 'dense1"):
        fit(trainer, steps=300)
    assert trainer.skipped == 50


def test_rollback_gives_up_on_a_batch_that_overflows_at_any_rate():
    net = nt.Net([nt.Flatten(), nt.Dense(1)], (1, 6), nt.MeanSquaredError())
    trainer = nt.Trainer(net, SGD(), on_nonfinite="rollback")
    with pytest.warns(RuntimeWarning), pytest.raises(nt.NonFiniteError, match="lr_scale down to 8.9e-16"):
        fit(trainer, [(X, Y), (X, Y + 1e30)], None, epochs=60)


def test_rollback_saves_a_run_whose_rate_is_too_high():
    net = nt.Net([nt.Flatten(), nt.Dense(1)], (1, 6), nt.MeanSquaredError())
    trainer = nt.Trainer(net, SGD(6), on_nonfinite="rollback")
    with pytest.warns(RuntimeWarning, match="Rolled back"):
        fit(trainer, X, X.sum(2), steps=900)
    assert trainer.lr_scale < 1 / 6 and trainer.history["loss"][-1] < 1e-6


def test_fit_counts_in_all_and_says_when_there_is_nothing_to_do():
    trainer = fit(nt.Trainer(dense_net(), SGD(), batch_size=50, schedule=nt.schedules.Cosine()), epochs=2)
    with pytest.warns(UserWarning, match=r"epochs=trainer.epochs \+ n"):
        fit(trainer, epochs=2)
    with pytest.warns(UserWarning, match="0 from step 6"):
        fit(trainer, steps=7)
    with pytest.raises(ValueError, match="inside an epoch over 103"):
        fit(trainer, X[:50], Y[:50], epochs=9)
    assert (trainer.steps, trainer.epochs) == (7, 2)


def test_callbacks_metrics_and_stopping():
    seen, trainer = [], nt.Trainer(dense_net(), SGD(), batch_size=10)
    callbacks = [nt.Callback(lambda t: seen.append(t.steps), every=7), lambda t: t.epochs == 2 and t.stop()]
    fit(
        trainer,
        epochs=9,
        validation=(X, Y[:, None]),
        metrics={"hits": lambda y, p: (y == p).mean()},
        callbacks=callbacks,
    )
    assert seen == [7, 14, 21] and trainer.history["steps"] == [11, 22]
    assert trainer.history["val_hits"] == pytest.approx(trainer.history["val_accuracy"])


def test_an_iterable_of_batches_trains_like_the_arrays():
    batches = [(X[k : k + 25], Y[k : k + 25]) for k in range(0, 103, 25)]
    arrays, listed, streamed = (nt.Trainer(conv_net(), Adam(), batch_size=25) for _ in range(3))
    fit(arrays, epochs=2, shuffle=False)
    fit(copy.copy(fit(listed, batches, None, steps=3)), batches, None, epochs=2)
    stream = iter(batches * 2)
    fit(fit(streamed, stream, None, steps=4), stream, None, steps=10)
    assert snapshot(arrays) == snapshot(fit(listed, batches, None, epochs=2)) == snapshot(streamed)
    assert listed.history == arrays.history
    with pytest.raises(ValueError, match="ran out"):
        fit(streamed, stream, None, epochs=3)


def test_large_data_is_shuffled_whole_and_alike_in_memory_and_from_a_file(monkeypatch, tmp_path):
    for name, size in (("WHOLE", 1000), ("WINDOW", 1000), ("BLOCK", 100)):
        monkeypatch.setattr(feed, name, size)
    np.save(tmp_path / "x.npy", X)
    on_disk, seen = np.load(tmp_path / "x.npy", mmap_mode="r"), []
    trainers = [nt.Trainer(conv_net(), Adam(), batch_size=10) for _ in range(3)]
    fit(trainers[0], epochs=2)
    fit(fit(trainers[1], on_disk, steps=5), on_disk, epochs=2)
    fit(trainers[2], on_disk, epochs=2, augment=lambda x, y, rng: seen.extend(x[:, 0, 0]) or x)
    assert snapshot(trainers[0]) == snapshot(trainers[1]) == snapshot(trainers[2])
    assert sorted(seen[:103]) == sorted(seen[103:]) == sorted(X[:, 0, 0]) and set(seen[:30]) != set(
        seen[103:133]
    )


def test_a_batch_size_beyond_large_data_takes_it_all(monkeypatch, tmp_path):
    monkeypatch.setattr(feed, "WHOLE", 1000)
    np.save(tmp_path / "x.npy", X)
    on_disk = np.load(tmp_path / "x.npy", mmap_mode="r")
    whole, huge = (
        fit(nt.Trainer(conv_net(), Adam(), batch_size=n), on_disk, epochs=2) for n in (103, 10**13)
    )
    np.testing.assert_equal(huge.net.state_dict(), whole.net.state_dict())


def test_shuffling_is_uniform():
    places = np.array([feed.permutation(5, 0, epoch) for epoch in range(5000)])
    assert abs(np.array([(places == k).mean(0) for k in range(5)]) - 0.2).max() < 0.025


@pytest.mark.parametrize("count", [1, 5, 2**14, 40_000])
def test_the_order_is_that_of_splitmix64(count):
    """A released run that stopped inside an epoch must find the same order again."""

    def mixed(x):
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            x = (x % 2**64 ^ x % 2**64 >> shift) * factor % 2**64
        return x ^ x >> 31

    key, golden = 0, 0x9E3779B97F4A7C15
    for word in 7, 3, 0:
        key = mixed((key ^ word) + golden)
    expected = sorted(range(count), key=lambda place: mixed(place * golden + key) >> count.bit_length())
    assert feed.permutation(count, 7, 3, 0).tolist() == expected


def test_without_a_terminal_progress_is_a_few_plain_lines(capsys):
    nt.Trainer(dense_net(), SGD(), batch_size=10).fit(X, Y, epochs=50)
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("nettk:")]
    assert 2 <= len(lines) <= 10 and "step 550/550: loss" in lines[-1] and "samples/s" in lines[-1]


def test_a_rollback_does_not_undo_a_load():
    trainer = nt.Trainer(nt.Net([nt.Dense(1)], 1, nt.MeanSquaredError()), SGD(), on_nonfinite="rollback")
    trainer.step([[1]], [1])
    trainer.net.load_state_dict({"dense1.weight": [[7]], "dense1.bias": [8]})
    with pytest.warns(RuntimeWarning, match="Rolled back"):
        trainer.step([[1e30]], [1])
    assert trainer.net.state_dict() == {"dense1.weight": 7, "dense1.bias": 8}


def test_a_rollback_does_not_undo_the_steps_for_which_it_was_off():
    trainer = nt.Trainer(nt.Net([nt.Dense(1)], 1, nt.MeanSquaredError()), SGD(), on_nonfinite="rollback")
    trainer.step([[1]], [1])
    trainer.on_nonfinite = "raise"
    trainer.fit([[1]], [1], steps=300, progress=False)
    trained, trainer.on_nonfinite = trainer.net.state_dict(), "rollback"
    with pytest.warns(RuntimeWarning, match="Rolled back"):
        trainer.step([[1e30]], [1])
    assert trainer.net.state_dict() == trained


def test_what_would_be_silently_wrong_is_said():
    spoilt = X.copy()
    spoilt[3, 0, 1] = np.nan
    with pytest.raises(ValueError, match="validation: x is not finite in row 3"):
        fit(nt.Trainer(dense_net(), SGD()), epochs=1, validation=(spoilt, Y))
    with pytest.raises(nt.NonFiniteError, match="row 3"):
        dense_net().evaluate(spoilt, Y)
    with pytest.raises(ValueError, match="missing value in row 1"):
        dense_net().evaluate(X[:3], ["a", float("nan"), "b"])
    with pytest.warns(UserWarning, match="raw outputs"):
        nt.Net([nt.Dense(1), nt.Sigmoid()], 4, nt.BinaryCrossEntropy())
    with pytest.raises(nt.NonFiniteError, match="Adam.direction gave 'dense1.weight'"):
        fit(nt.Trainer(dense_net(), Adam(eps=0)), X * 0, steps=1)
    with pytest.raises(ValueError, match="label 2"):
        fit(nt.Trainer(conv_net(), SGD()), epochs=2, callbacks=[lambda t: t.net.replace("head", nt.Dense(2))])
    with pytest.raises(ValueError, match="already has '<lambda>'"):
        fit(nt.Trainer(conv_net(), SGD()), epochs=1, metrics=[lambda y, p: 0, lambda y, p: 1])
    trainer = fit(nt.Trainer(dense_net(), SGD(), batch_size=10), steps=1)
    with pytest.raises(ValueError, match="shuffle"):
        fit(trainer, epochs=1, shuffle=False)


def test_metrics_see_labels_in_the_terms_of_the_predictions():
    trainer = nt.Trainer(dense_net(), SGD())
    trainer.net.classes = list("abc")
    fit(trainer, epochs=1, validation=(X, Y), metrics={"hits": lambda y, p: (y == p).mean()})
    assert trainer.history["val_hits"] == pytest.approx(trainer.history["val_accuracy"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_fit_reads_its_own_data_and_leaves_the_last_ones_alone(device, dtype):
    first, second = X[:20].astype(dtype), X[20:40].astype(dtype)
    reused, by_hand = (nt.Trainer(dense_net(device), SGD(0.5)) for _ in range(2))
    for x, y in ((first, Y[:20]), (second, Y[20:40]), (first, Y[40:60]), (first, Y[:20])):
        x *= 2
        fit(reused, x, y, epochs=reused.epochs + 1, shuffle=False)
        by_hand.step(x, y)
    assert snapshot(reused) == snapshot(by_hand)
    assert np.array_equal(first, 8 * X[:20]) and np.array_equal(second, 2 * X[20:40])


@pytest.mark.parametrize(
    "prior", [solvers.Orthogonal(1), solvers.L2(1), solvers.L1(1), solvers.LowerBound(9)], ids=repr
)
def test_regularizers_spare_the_bias(prior):
    net = nt.Net(
        [nt.Flatten(), nt.Dense(3, regularizers=[prior])], (1, 6), nt.SoftmaxCrossEntropy(ignore_label=0)
    )
    trainer = nt.Trainer(net, SGD(0.1))
    before = snapshot(trainer)
    trainer.step(X, Y * 0)
    assert changed(before, snapshot(trainer)) & set(net.params) == {"dense1.weight"}
