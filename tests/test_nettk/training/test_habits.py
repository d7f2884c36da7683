"""Habits from other toolkits either work, or are pointed out. None gives a wrong result in silence."""

import copy
from functools import partial, wraps
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import snapshot
from support.runs import X, Y, dense_net, fit

import nettk as nt
from solvers import SGD


@pytest.mark.parametrize("norm", [nt.BatchNorm, nt.LayerNorm, nt.RMSNorm])
def test_a_norm_takes_no_count_of_channels(norm):
    with pytest.raises(ValueError, match="number of channels is not an argument"):
        norm(32)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("conv", [nt.Conv, nt.ConvTranspose])
def test_a_convolution_takes_no_count_of_input_channels(conv):
    with pytest.warns(UserWarning, match=rf"write {conv.__name__}\(8, 3\)"):
        nt.Net([conv(1, 8, 3)], (1, 28, 28))
    nt.Net([conv(1, 8, stride=3), conv(4, 8, 3), conv(4, 3, 2)], (1, 99, 99))


def test_a_net_has_no_switch_to_set():
    with pytest.raises(AttributeError, match="'trainable'.*freeze"):
        dense_net().trainable = False


@pytest.mark.parametrize(
    "outputs, loss, y, graded",
    [
        (3, nt.SoftmaxCrossEntropy(), Y, lambda net, x: net.predict_proba(x)),
        (2, nt.SoftmaxCrossEntropy(), np.where(Y, "b", "a"), lambda net, x: net.predict_proba(x)[:, 1]),
        (1, nt.BinaryCrossEntropy(), Y % 2, lambda net, x: net.predict_proba(x)[:, 0]),
        (3, nt.BinaryCrossEntropy(), np.eye(3)[Y], lambda net, x: net.predict_proba(x)),
        (1, nt.Hinge(), Y % 2, lambda net, x: net(x)[:, 0]),
    ],
)
def test_ranking_metrics_are_given_scores_and_others_labels(outputs, loss, y, graded):
    net = nt.Net([nt.Flatten(), nt.Dense(outputs)], (1, 6), loss)
    ranking = metrics.log_loss if outputs == 3 and y.ndim == 1 else metrics.roc_auc_score
    history = fit(nt.Trainer(net, SGD()), X, y, epochs=1, metrics=[ranking, metrics.accuracy_score]).history
    assert history[ranking.__name__] == [ranking(y, graded(net, X))]
    assert history["accuracy_score"] == [metrics.accuracy_score(y, net.predict(X))]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_frames_columns_are_remembered_and_named():
    frame, net = pd.DataFrame(X[:, 0, :3], columns=list("abc")), nt.Net([nt.Dense(1)], 3, nt.Huber())
    fit(nt.Trainer(net, SGD()), frame, Y, epochs=1)
    assert np.array_equal(net(frame), net(frame.set_axis(list("xyz"), axis=1)))
    with pytest.warns(UserWarning, match="has 'c' where the net was trained on 'b'"):
        copy.deepcopy(net).predict(frame[["a", "c", "b"]])
    for column in ("text", pd.Timestamp(2020, 1, 1)):
        with pytest.raises(TypeError, match="column 'b'"):
            net(frame.assign(b=column))


def test_backward_repeats_the_dropout_of_the_outputs_just_given(device):
    net, x = nt.Net([nt.Dropout(0.5, name="drop"), nt.BatchNorm()], 6, device=device), X[:20, 0]
    before = net.state_dict()
    assert not np.array_equal(net(x, "drop", training=True), kept := net(x, "drop", training=True))
    np.testing.assert_equal(net.state_dict(), before)
    other = net(-x, "drop", training=True)
    for given, outputs in (x, kept), (x, kept), (-x, other):
        assert np.array_equal(net.backward(given, x**2) != 0, outputs != 0)
    assert not np.array_equal(net.backward(2 * x, x**2) != 0, net.backward(2 * x, x**2) != 0)


def test_the_rows_of_a_jacobian_share_one_dropout_until_later_outputs_displace_it():
    net, x = nt.Net([nt.Dropout(0.5)], 40), np.ones((1, 40))
    dropped = net(x, training=True)
    jacobian = np.concatenate([net.backward(x, row[None]) for row in np.eye(40)])
    np.testing.assert_array_equal(jacobian, np.diag(dropped[0]))
    net(-x, training=True)
    assert not np.array_equal(net.backward(x, x), dropped)


def test_a_step_after_backward_has_the_same_dropout_and_the_next_has_its_own():
    net, x = nt.Net([nt.Dropout(0.5), nt.Dense(40, init="zeros", name="out")], 40), np.ones((1, 40))
    trainer, dropped = nt.Trainer(net, SGD(1, momentum=0)), net(x, "dropout1", training=True)
    net.backward(x, -x)
    trainer.step(x, output_grad=-x)
    np.testing.assert_array_equal(net.state_dict()["out.weight"][:1], dropped)
    trainer.step(x, output_grad=x)
    assert net.state_dict()["out.weight"].any()


def test_soft_labels_must_be_probabilities():
    net = nt.Net([nt.Dense(2)], 1, nt.SoftmaxCrossEntropy(soft_labels=True))
    for second, words in ([0.5, 0.6], "sum 1.1 in row 1"), ([2, -1], "probability -1.0 in row 1"):
        with pytest.raises(ValueError, match=words):
            net.evaluate([[0], [0]], [[0.5, 0.5], second])
    assert net.evaluate([[0], [0]], [[0.9, 0.1], [0.2, 0.8]])["accuracy"] == 0.5


def test_a_second_fit_after_one_cycle_is_told_that_it_learns_nothing():
    trainer = fit(nt.Trainer(dense_net(), SGD(), schedule=nt.schedules.OneCycle()), epochs=9)
    with pytest.warns(UserWarning, match="4e-06 from step 9 on"):
        fit(trainer, epochs=10)


def test_early_stopping_can_start_afresh():
    trainer, how = nt.Trainer(dense_net(), SGD(0)), {"validation": (X, Y)}
    assert fit(trainer, callbacks=[nt.EarlyStopping(2)], **how).epochs == 3
    assert fit(trainer, callbacks=[nt.EarlyStopping(2, start_epoch=3)], **how).epochs == 6


def test_batches_beyond_an_iterables_length_are_not_dropped():
    class Floored(list):
        def __len__(self):
            return 2

    with pytest.raises(ValueError, match=r"len\(\) of the batches is 2, but there are more"):
        fit(nt.Trainer(dense_net(), SGD()), Floored([(X, Y)] * 3), None, epochs=1)


def test_a_metric_of_decisions_is_given_raw_outputs():
    trainer = fit(nt.Trainer(dense_net(), SGD()), epochs=1, metrics=metrics.hinge_loss)
    assert trainer.history["hinge_loss"] == [metrics.hinge_loss(Y, trainer.net(X))]


@pytest.mark.parametrize("kind", [iter, list])
def test_a_loader_serves_for_validation(kind):
    loader = kind((X[k : k + 40], Y[k : k + 40]) for k in (0, 40, 80))
    trainer = fit(nt.Trainer(dense_net(), SGD()), epochs=2, validation=loader)
    assert trainer.history["val_loss"][-1] == trainer.net.evaluate(X, Y)["loss"]


def test_nothing_to_score_is_no_perfect_score():
    with pytest.raises(ValueError, match="nothing to score"):
        dense_net().evaluate(X, Y, sample_weight=0 * Y)


def test_a_new_bound_keeps_the_accumulated_batches():
    late, early = (nt.Trainer(dense_net(), SGD(), accumulate=2, clip_norm=bound) for bound in (9, 0.01))
    for trainer in (late, early):
        trainer.step(X[:9], Y[:9])
        trainer.clip_norm = 0.01
        trainer.step(X[9:], Y[9:])
    assert late.steps == 1 and snapshot(late) == snapshot(early)


@pytest.mark.parametrize(
    "where, name, advice",
    [
        ("Trainer", "lr", "lr_scale"),
        ("Trainer", "epochs", "give it to fit"),
        ("Trainer", "batchsize", "did you mean 'batch_size'"),
        ("Trainer.fit", "batch_size", r"give it to Trainer\("),
        ("Trainer.fit", "validation_split", r"validation=\(x, y\)"),
        ("Trainer.fit", "class_weight", "to the loss"),
    ],
)
def test_a_misplaced_argument_is_shown_its_place(where, name, advice):
    calls = {
        "Trainer": partial(nt.Trainer, dense_net()),
        "Trainer.fit": partial(nt.Trainer(dense_net()).fit, X, Y),
    }
    with pytest.raises(TypeError, match=f"^{where} takes no '{name}'; .*{advice}"):
        calls[where](**{name: 1})


def test_validation_is_no_share():
    with pytest.raises(TypeError, match="hold the samples out yourself"):
        nt.Trainer(dense_net()).fit(X, Y, epochs=1, validation=0.2)


def test_a_length_is_normalised_along_no_axis():
    with pytest.warns(UserWarning, match="no axis or order"):
        nt.Net([nt.L2Normalize(1)], 3)


@pytest.mark.parametrize("loss", ["mse", lambda outputs, targets: outputs - targets])
def test_a_loss_is_no_name_or_function(loss):
    with pytest.raises(TypeError, match="subclass nt.Loss"):
        nt.Net([nt.Dense(1)], 3, loss)


class Picked(nt.Loss):
    integer_targets = True

    def function(self, outputs, targets):
        return -np.take_along_axis(outputs, targets[:, None], 1)[:, 0]


def test_a_label_past_the_outputs_is_suspected():
    with pytest.raises(nt.NonFiniteError, match="label that indexes past"):
        nt.Trainer(nt.Net([nt.Dense(2)], 1, Picked())).step([[1], [2]], [0, 2])


def test_a_target_shape_is_a_tuple():
    class Sized(Picked):
        def target_shape(self, shape):
            return 1

    with pytest.raises(ValueError, match=r"a tuple, like \(1,\)"):
        nt.Net([nt.Dense(2)], 1, Sized())


class KerasCallback(nt.Callback):
    def __init__(self):
        self.losses = []

    def on_epoch_end(self, epoch, logs):
        self.losses.append(logs["loss"])


@pytest.mark.parametrize(
    "options, advice",
    [
        ({"callbacks": [nt.schedules.Plateau()]}, r"Trainer\(\.\.\., schedule=\)"),
        ({"callbacks": [KerasCallback()]}, r"KerasCallback must define __call__\(self, trainer\)"),
        ({"metrics": {"f1": metrics.get_scorer("f1_macro")}}, r"function\(y, predictions\), not make_scorer"),
    ],
)
def test_what_would_fail_after_the_first_epoch_is_refused_before_it(options, advice):
    with pytest.raises(TypeError, match=advice):
        fit(trainer := nt.Trainer(dense_net(), SGD()), epochs=1, **options)
    assert trainer.steps == 0


def test_early_stopping_names_its_own_option():
    with pytest.raises(TypeError, match="'restore_best_weights'.*'restore_best'"):
        nt.EarlyStopping(restore_best_weights=True)


class OnEpochEnd(nt.Callback):
    def __init__(self):
        pass

    def __call__(self, epoch, logs):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [lambda epoch, logs: None]},
        {"callbacks": [nt.Callback(lambda: None, every=5)]},
        {"callbacks": [OnEpochEnd()]},
        {"metrics": [lambda predictions: 0]},
        {"metrics": [lambda net, x, y: 0]},
    ],
)
def test_a_function_with_other_arguments_is_refused_before_training(options):
    trainer = nt.Trainer(dense_net(), SGD())
    with pytest.raises(TypeError, match="is a function.*cannot be called so"):
        fit(trainer, epochs=1, **options)
    assert trainer.steps == 0


def test_any_function_that_can_take_the_arguments_will_do():
    def supplied(function):
        return wraps(function)(lambda trainer: function(trainer, "logs"))

    seen = []
    callbacks = [
        seen.append,
        print,
        supplied(lambda trainer, logs: seen.append(logs)),
        lambda t, more=1: None,
    ]
    weighted = {"most": lambda y, predictions, sample_weight: sample_weight.max()}
    trainer = nt.Trainer(dense_net(), SGD())
    fit(trainer, epochs=1, callbacks=callbacks, metrics=weighted, sample_weight=Y + 1)
    assert seen == [trainer, "logs"] and trainer.history["most"] == [3]


def test_a_callback_that_appends_to_the_history_is_pointed_to_metrics():
    with pytest.warns(UserWarning, match="give fit metrics="):
        fit(nt.Trainer(dense_net()), epochs=2, callbacks=lambda t: t.history.setdefault("mine", []).append(1))


def test_keep_best_takes_a_file_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = nt.Trainer(dense_net(), SGD())
    with pytest.raises(IsADirectoryError, match="name a file"):
        fit(trainer, epochs=1, validation=(X, Y), callbacks=[nt.KeepBest(tmp_path)])
    assert trainer.steps == 0
    with pytest.warns(UserWarning, match="give monitor="):
        fit(trainer, epochs=1, validation=(X, Y), callbacks=[nt.KeepBest("val_accuracy")])


def test_a_suffix_does_not_choose_the_format(tmp_path):
    with pytest.warns(UserWarning, match="save_weights"):
        dense_net().save(tmp_path / "model.safetensors")


def test_spent_validation_batches_are_named():
    with pytest.raises(ValueError, match="validation has no batches.*only once"):
        fit(nt.Trainer(dense_net()), epochs=1, validation=iter([]))


def test_a_metric_need_not_take_all_that_the_function_which_it_wraps_does():
    macro = wraps(metrics.f1_score)(lambda y, predictions: metrics.f1_score(y, predictions, average="macro"))
    trainer = nt.Trainer(dense_net(), SGD())
    fit(trainer, epochs=1, metrics=macro)
    assert trainer.history["f1_score"] == [metrics.f1_score(Y, trainer.net.predict(X), average="macro")]


def test_an_object_is_judged_by_how_it_is_called():
    class Static:
        @staticmethod
        def __call__(y, predictions):
            return 2

    mock, trainer = Mock(spec=lambda trainer: None), nt.Trainer(dense_net(), SGD())
    fit(trainer, epochs=1, metrics={"two": Static()}, callbacks=[mock])
    assert trainer.history["two"] == [2] and mock.call_count == 1
