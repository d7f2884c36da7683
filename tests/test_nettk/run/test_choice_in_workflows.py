"""What a trainer with no solver does under early stopping, in stages, and with a loss of the user's own."""

import copy
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_classification
from support import host, snapshot
from support.runs import Crash, crash_at, fit

import nettk as nt
from nettk.net.net import model_of
from nettk.run.rules.traits import is_structured, is_uneven
from nettk.schedules import Cosine, Exponential
from nettk.training.trainer import run_of
from solvers import SGD, AdamW

PIXELS, DIGITS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(DIGITS))
PIXELS, DIGITS = np.float32(PIXELS[ORDER] / 16), DIGITS[ORDER]
TRAINING, HELD_OUT = (PIXELS[:1280], DIGITS[:1280]), (PIXELS[1280:], DIGITS[1280:])
FEW = PIXELS[:96], DIGITS[:96]


def classifier(depth=2, classes=10, has_norms=False, loss=None, seed=0):
    blocks = ([nt.Dense(32), *[nt.BatchNorm()] * has_norms, nt.ReLU()] for _ in range(depth))
    layers = [*(layer for block in blocks for layer in block), nt.Dense(classes, name="head")]
    return nt.Net(layers, 64, loss or nt.SoftmaxCrossEntropy(), seed=seed, device="cpu")


def options(trainer):
    return {path: solver.config() for path, solver in trainer.solvers.items()}


# Early stopping


@pytest.mark.parametrize("epochs", [100, 2000, None])
def test_a_fit_that_stops_early_beats_adamw_whatever_its_bound(epochs):
    def loss(solver, seed):
        trainer = nt.Trainer(classifier(has_norms=True, seed=seed), solver, batch_size=32)
        stopping = nt.EarlyStopping(restore_best=True)
        fit(trainer, *TRAINING, epochs=epochs, validation=HELD_OUT, callbacks=[stopping])
        return trainer.net.evaluate(*HELD_OUT)["loss"]

    # One seed's loss varies by a fifth, and with the processor's rounding.
    ours, theirs = (sum(loss(solver, seed) for seed in range(64)) for solver in (None, AdamW(0.003)))
    assert ours < 1.1 * theirs  # with no cuts, and a bound of 100, it is about seven times as high


def scripted(trainer, scores, stops=True, callbacks=()):
    """A fit whose monitor has these scores."""
    stopping = [nt.EarlyStopping(3, "score", mode="min")] * stops
    metrics = {"score": lambda y, predicted: scores[trainer.epochs]}
    return fit(trainer, *FEW, epochs=20, metrics=metrics, callbacks=[*stopping, *callbacks])


SCORES = [9, 8, 8, 8, 7, 6, 6, 6, 6, *[0] * 11]


def test_each_stall_cuts_the_chosen_schedule_and_each_gain_takes_half_back():
    cut, whole = (scripted(nt.Trainer(classifier(), batch_size=32), SCORES, stops) for stops in (True, False))
    assert cut.epochs == 9
    stalls = np.array([0, 0, 0, 1, 2, 1, 0.5, 1.5, 2.5])
    ratios = np.divide(cut.history["lr_factor"], whole.history["lr_factor"][:9])
    np.testing.assert_allclose(ratios, 0.1 ** (stalls / 2))
    assert cut.lr_factor == cut.schedule(cut.steps)  # the cut ends with the fit


@pytest.mark.parametrize("given", [{"schedule": Cosine()}, {"solver": AdamW()}])
def test_a_schedule_that_it_did_not_choose_is_not_cut(given):
    cut, whole = (
        scripted(nt.Trainer(classifier(), batch_size=32, **given), SCORES, x) for x in (True, False)
    )
    assert cut.history["lr_factor"] == whole.history["lr_factor"][:9]


@pytest.mark.parametrize("step", [10, 12, 23])
def test_a_cut_fit_resumes(step, tmp_path):
    def run(path, stop=None):
        return scripted(
            nt.Trainer(classifier(), batch_size=32, checkpoint=path), SCORES, True, [crash_at(stop)]
        )

    with pytest.raises(Crash):
        run(tmp_path / "run.h5", step)
    assert snapshot(run(tmp_path / "run.h5")) == snapshot(run(None))


def test_a_distant_bound_changes_neither_the_solvers_nor_the_warm_up():
    def begun(epochs):
        callbacks = [nt.EarlyStopping(monitor="loss"), nt.Trainer.stop]
        trainer = fit(nt.Trainer(classifier(), batch_size=32), *FEW, epochs=epochs, callbacks=callbacks)
        assert trainer.schedule.steps == 3 * epochs
        return [(x.lr, x.weight_decay) for x in trainer.solvers.values()], trainer.schedule.warmup

    assert begun(60) == begun(10_000) != begun(30)


def test_a_run_that_was_stopped_is_told_how_to_finish():
    trainer, stop = (
        nt.Trainer(classifier(has_norms=True), batch_size=32),
        nt.Callback(nt.Trainer.stop, every=1000),
    )
    noisy = fit(trainer, *TRAINING, epochs=200, callbacks=[stop]).net.evaluate(*HELD_OUT)["loss"]
    assert "steps=1100." in str(trainer.report())
    assert fit(trainer, *TRAINING, steps=1100).net.evaluate(*HELD_OUT)["loss"] < noisy / 2
    assert "still high" not in str(trainer.report())


# Schedules and rates of one's own


@pytest.mark.parametrize(
    ("schedule", "share"),
    [
        (Cosine(), 1),
        (Exponential(250), 1),
        (nt.schedules.Plateau(), 1),
        ({"head": Cosine(floor=1)}, 1),
        (Cosine(floor=0.66), 0.5),
        (Cosine(10**6), 0.33),
        (lambda step: min(step / 50, 1), 0.33),
    ],
)
def test_a_schedule_that_ends_high_gets_a_lower_rate(schedule, share):
    def rate(**given):
        trainer = nt.Trainer(classifier(), batch_size=32, **given)
        return fit(trainer, *TRAINING, steps=1000, callbacks=[nt.Trainer.stop]).solvers["head"].lr

    assert rate(schedule=schedule) == pytest.approx(share * rate(), rel=0.06)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("lr", "epochs_before", "warns"), [(1e-3, 0, True), (0.05, 0, False), (1e-3, 1, False)]
)
def test_adams_usual_rate_on_the_chosen_solvers_is_pointed_out(lr, epochs_before, warns):
    trainer = nt.Trainer(classifier(), batch_size=32)
    if epochs_before:
        fit(trainer, *FEW, epochs=epochs_before)
    for solver in trainer.solvers.values():
        solver.lr = lr
    with pytest.warns(UserWarning, match="rate of 0.001 where") if warns else nullcontext():
        fit(trainer, *FEW, epochs=3)


# Stages and brief fits


@pytest.fixture(scope="module")
def pretrained():
    x, y = TRAINING
    return fit(nt.Trainer(classifier(5, 5), batch_size=32), x[y < 5], y[y < 5], epochs=100)


@pytest.mark.parametrize("classes", [5, 10])
def test_a_stage_fine_tunes_as_a_new_trainer_would(classes, pretrained):
    (staged := copy.copy(pretrained)).stage("next")
    if classes == 10:
        staged.net.replace("head", nt.Dense(10))
    trainers, batch = (nt.Trainer(copy.copy(staged.net), batch_size=32), staged), (PIXELS, DIGITS % classes)
    new, staged = (fit(trainer, *batch, epochs=2, shuffle=False) for trainer in trainers)
    assert options(staged) == options(new)
    np.testing.assert_array_equal(staged.net(PIXELS), new.net(PIXELS))
    assert staged.net.evaluate(*batch)["accuracy"] > 0.85


def test_a_solver_whose_rate_was_assigned_keeps_its_state_in_a_stage(pretrained):
    (trainer := copy.copy(pretrained)).solvers["head"].lr = 0.01
    trainer.stage("next")
    assert trainer.solvers["head"].state["weight"]["step"] == trainer.steps
    assert not trainer.solvers["dense1"].state


@pytest.mark.parametrize("way", ["stages", "trainers"])
def test_rounds_of_training_do_not_multiply_the_weights(way):
    x, y = make_classification(5000, 30, n_informative=12, n_classes=4, flip_y=0.02, random_state=1)
    layers = [nt.Dense(64), nt.BatchNorm(), nt.ReLU(), nt.Dense(4, name="head")]
    trainer, norms = nt.Trainer(nt.Net(layers, 30, nt.SoftmaxCrossEntropy(), seed=0), batch_size=32), []
    for count in range(1000, 5000, 100):
        if way == "stages":
            trainer.stage(str(count))
        else:
            trainer = nt.Trainer(trainer.net, batch_size=32)
        fit(trainer, x[:count], y[:count], epochs=1)
        norms.append(np.linalg.norm(trainer.net.state_dict()["head.weight"]))
    assert norms[-1] < 2 * norms[len(norms) // 2]


@pytest.mark.parametrize("shape", [(1, 9), (4, 64), (64, 30), (16, 8, 3, 3), (300, 400)])
def test_noise_does_not_look_trained(shape):
    rng = np.random.default_rng(0)
    assert not any(
        is_uneven(draw(size=shape) * 1e-3) for draw in [rng.normal, partial(rng.uniform, -1, 1)] * 50
    )
    assert not is_uneven(np.zeros(shape))


def test_a_layer_with_many_equal_directions_looks_trained():
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(64, 64)))[0]
    w = directions[:, :24] @ directions[:24]
    assert is_uneven(w) and not is_structured(w)


def test_a_stage_recalls_its_gains(pretrained, tmp_path):
    (trainer := copy.copy(pretrained)).net["head"].params["weight"].value *= 10
    trainer.stage("next")
    x, y = (part[TRAINING[1] < 5] for part in TRAINING)
    fit(trainer, x, y, epochs=2).save(tmp_path / "run.h5")
    assert trainer.solvers["head"].lr < trainer.solvers["dense2"].lr / 2
    loaded = nt.Trainer.load(tmp_path / "run.h5")
    assert snapshot(fit(loaded, x, y, epochs=4)) == snapshot(fit(trainer, x, y, epochs=4))


@pytest.mark.parametrize("steps", [2, 4])
def test_a_few_steps_do_not_undo_a_net_that_suits_its_data(steps, pretrained):
    x, y = (part[TRAINING[1] < 5] for part in TRAINING)
    net = fit(nt.Trainer(copy.copy(pretrained.net), batch_size=32), x, y, steps=steps).net
    assert net.evaluate(x, y)["loss"] < pretrained.net.evaluate(x, y)["loss"] + 0.01


@pytest.mark.parametrize("way", ["fit", "hogwild", "output_grad", "a small batch"])
def test_only_the_first_step_is_so_careful(way, pretrained):
    trainer = nt.Trainer(copy.copy(pretrained.net), batch_size=4 if way == "a small batch" else 32)
    choice, (x, y) = run_of(trainer).choice, FEW
    assert choice.novelty == 0.1
    if way == "output_grad":
        trainer.step(x, output_grad=np.ones((len(x), 5)))
    else:
        fit(trainer, x, (y + 1) % 5, steps=4, hogwild=2 if way == "hogwild" else None)
    assert choice.novelty >= 0.75


def test_a_brief_fit_on_another_task_moves_further(pretrained):
    def loss(lr_scale):
        (trainer := nt.Trainer(copy.copy(pretrained.net), batch_size=32)).lr_scale = lr_scale
        x, y = (part[TRAINING[1] < 5] for part in TRAINING)
        return fit(trainer, x, (y + 1) % 5, steps=10).net.evaluate(x, (y + 1) % 5)["loss"]

    assert loss(1) < 0.8 * loss(0.37)  # which is the rate of a fit of 200 steps


# A loss of one's own


class CrossEntropy(nt.Loss):
    integer_targets = True

    def function(self, outputs, targets):
        return -np.take_along_axis(nt.ops.log_softmax(outputs, 1), targets[:, None], 1)[:, 0]


class EagerCrossEntropy(nt.Loss):
    def target_shape(self, shape):
        return ()

    def forward(self, outputs, targets):
        hot, log_p = np.eye(outputs.shape[1])[targets.astype(int)], nt.ops.log_softmax(outputs, 1)
        return -(hot * log_p).sum(1), np.exp(log_p) - hot


def loss_of(term, is_scalar=False):
    """A loss that is the mean of term(outputs, targets)."""

    class Own(nt.Loss):
        def target_shape(self, shape):
            return () if is_scalar else shape

        def function(self, outputs, targets):
            return term(outputs, targets).reshape(len(outputs), -1).mean(1)

    return Own()


def logistic(outputs, targets):
    return np.logaddexp(0, outputs) - targets * outputs


ONE_HOT = loss_of(lambda o, t: -o.shape[1] * t * nt.ops.log_softmax(o, 1))
LOSSES = {  # each with the outputs that it takes, and the classes that they then tell apart
    "labels": (CrossEntropy(), 7, 7),
    "untraced labels": (EagerCrossEntropy(), 7, 7),
    "distributions": (ONE_HOT, 7, 7),
    "smoothed": (loss_of(lambda o, t: -(0.9 * t + 0.05) * nt.ops.log_softmax(o, 1)), 2, 2),
    "one question": (loss_of(logistic), 1, 2),
    "tags": (loss_of(logistic), 7, 2),
    "margin": (loss_of(lambda o, t: np.maximum(1 - (2 * t - 1) * o, 0) ** 2), 1, 2),
    "squares": (loss_of(lambda o, t: (o - t) ** 2), 1, 0),
    "low quantile": (loss_of(lambda o, t: np.maximum(0.1 * (t - o), 0.9 * (o - t))), 1, 0),
    "high quantile": (loss_of(lambda o, t: np.maximum(0.9 * (t - o), 0.1 * (o - t))), 3, 0),
    "counts": (loss_of(lambda o, t: np.exp(o) - t * o), 1, 0),
    "many counts": (loss_of(lambda o, t: np.exp(o) - t * o), 24, 0),
    "logarithms": (loss_of(lambda o, t: (np.log1p(np.maximum(o, 0)) - np.log1p(t)) ** 2), 8, 0),
    "gaussian": (loss_of(lambda o, t: (o[:, 0] - t) ** 2 * np.exp(-o[:, 1]) + o[:, 1], True), 2, 0),
    "direction": (loss_of(lambda o, t: 1 - o * t / np.linalg.norm(o, axis=1, keepdims=True)), 7, 0),
    "critic": (loss_of(lambda o, t: (1 - 2 * t) * o), 1, 0),
    "metric": (nt.MetricLoss(), 7, 0),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_classifiers_loss_is_known_by_how_it_behaves(name):
    loss, outputs, classes = LOSSES[name]
    model = model_of(classifier(1, outputs, loss=loss))
    assert model.classes_of(model.heads[""]) == classes


@pytest.mark.parametrize(
    ("own", "built_in", "outputs", "labels"),
    [
        (CrossEntropy(), nt.SoftmaxCrossEntropy(), 10, DIGITS),
        (CrossEntropy(), nt.SoftmaxCrossEntropy(), 2, (DIGITS == 0).astype(int)),
        (loss_of(logistic), nt.BinaryCrossEntropy(), 1, np.float32(DIGITS == 0)[:, None]),
    ],
)
def test_it_gets_the_choice_of_the_built_in_one(own, built_in, outputs, labels):
    def chosen(loss):
        trainer = nt.Trainer(classifier(2, outputs, loss=loss), batch_size=32)
        return options(fit(trainer, PIXELS[:320], labels[:320], epochs=15, callbacks=[nt.Trainer.stop]))

    assert chosen(own) == chosen(built_in)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("own", [CrossEntropy(), ONE_HOT, nt.SoftmaxCrossEntropy(soft_labels=True)])
def test_it_fine_tunes_as_the_built_in_one_does(own, shift, pretrained):
    x, y = (part[TRAINING[1] < 5][:96] for part in TRAINING)
    y = (y + shift) % 5

    def chosen(loss, targets):
        (net := copy.copy(pretrained.net)).loss = loss
        return options(fit(nt.Trainer(net, batch_size=32), x, targets, epochs=2))

    targets = y if isinstance(own, CrossEntropy) else np.eye(5)[y]
    assert chosen(own, targets) == chosen(nt.SoftmaxCrossEntropy(), y)


def test_labels_of_minus_one_are_a_class_like_any_other():
    def chosen(sign, labels):
        net = classifier(2, 1, loss=loss_of(lambda o, t: np.maximum(1 - sign(t) * o, 0)))
        return options(fit(nt.Trainer(net, batch_size=32), PIXELS, np.float32(labels[:, None]), epochs=8))

    assert chosen(lambda t: t, 2 * (DIGITS % 2) - 1) == chosen(lambda t: 2 * t - 1, DIGITS % 2)


def test_the_trial_leaves_a_loss_and_the_random_streams_as_they_were():
    class Counting(EagerCrossEntropy):
        def forward(self, outputs, targets):
            self.seen += len(targets) + np.random.rand() + random.random()
            return super().forward(outputs, targets)

    def draws(act):
        np.random.seed(0), random.seed(0), act()
        return np.random.rand(), random.random()

    (loss := Counting()).seen = np.zeros(1)
    model = model_of(net := classifier(loss=loss))
    assert draws(lambda: nt.Trainer(net)) == draws(lambda: None)
    assert model.classes_of(model.heads[""]) == 10 and net.loss.seen == 0


def test_a_trained_net_with_no_loss_can_follow_a_given_gradient(pretrained):
    (net := copy.copy(pretrained.net)).loss = None
    (trainer := nt.Trainer(net)).step(FEW[0], output_grad=np.ones((96, 5)))
    assert trainer.steps == 1 and net(FEW[0]).mean() < pretrained.net(FEW[0]).mean()


# Dicts of settings


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_chosen_schedule_that_is_handed_back_stays_chosen(epochs_before):
    def trained(hands_back):
        trainer = nt.Trainer(classifier(), batch_size=32, schedule={"head": Exponential(50)})
        if epochs_before:
            fit(trainer, *FEW, epochs=epochs_before)
        trainer.schedule = (trainer.schedule if hands_back else {}) | {"head": Exponential(40)}
        return snapshot(fit(trainer, *FEW, epochs=5))

    assert trained(True) == trained(False)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("name", "old", "new"), [("schedule", Cosine(9), Cosine(20)), ("clip_norm", 1, 2)])
@pytest.mark.parametrize("then", [lambda x: fit(x, *FEW, epochs=2), lambda x: x.step(*FEW)])
def test_an_edit_of_a_dict_that_is_not_assigned_back_is_pointed_out(name, old, new, then):
    trainer = nt.Trainer(classifier(), AdamW(), **{name: {"head": old}})
    getattr(trainer, name)["head"] = new
    with pytest.warns(UserWarning, match=f"trainer.{name} gave a copy"):
        then(trainer)
    (edited := getattr(trainer, name))["head"] = new
    setattr(trainer, name, edited)
    trainer.step(*FEW)
    assert getattr(trainer, name)["head"] == new


def test_an_edit_of_one_entry_of_the_schedules_leaves_the_others_as_they_stand():
    def trained(edits):
        schedules = {"*": nt.schedules.Plateau(5, 0.5, floor=1e-9), "head": Exponential(400)}
        trainer = fit(nt.Trainer(classifier(), AdamW(0.3), schedule=schedules), *FEW, steps=100)
        assert trainer.report()["dense1"]["lr"] < 0.1
        if edits:
            trainer.schedule = trainer.schedule | {"head": Exponential(400)}
        return fit(trainer, *FEW, steps=120).net(FEW[0])

    np.testing.assert_array_equal(trained(True), trained(False))


def test_load_says_how_to_give_a_layers_schedule_function_back(tmp_path):
    def slow(step):
        return 0.1

    fit(nt.Trainer(classifier(), schedule={"head": slow}), *FEW, epochs=1).save(tmp_path / "run.h5")
    with pytest.raises(ValueError, match=r"pass schedule=\{'head': slow\}"):
        nt.Trainer.load(tmp_path / "run.h5")


@pytest.mark.filterwarnings("ignore:.*It was skipped")
@pytest.mark.parametrize("column", ["input", "target"])
def test_a_fill_value_is_bad_data_and_so_never_rolled_back(column, device):
    x, y = PIXELS[:256].copy(), PIXELS[:256, 20:22].copy()
    (x if column == "input" else y)[70, 1] = -1e20

    def trained(policy):
        net = nt.Net([nt.Dense(8), nt.ReLU(), nt.Dense(2)], 64, nt.MeanSquaredError(), device=device)
        return fit(nt.Trainer(net, AdamW(), batch_size=32, on_nonfinite=policy), x, y, epochs=3)

    with pytest.raises(nt.NonFiniteError, match=rf"the {column} overflows, with a size of 1e\+20 in row 70"):
        trained("raise")
    rolling = trained("rollback")
    assert (rolling.lr_scale, rolling.skipped) == (1, 3)
    np.testing.assert_array_equal(host(rolling.net(PIXELS)), host(trained("skip").net(PIXELS)))


@pytest.mark.filterwarnings("ignore:.*Rolled back")
def test_a_harmless_large_number_is_not_blamed_for_a_divergence():
    x, y, weights = PIXELS[:64], PIXELS[:64, 20:21].copy(), np.arange(64) != 7
    y[7] = 1e12
    net = nt.Net([nt.Dense(1)], 64, nt.MeanSquaredError(), device="cpu")
    trainer = fit(nt.Trainer(net, SGD(1), on_nonfinite="rollback"), x, y, sample_weight=weights, steps=900)
    assert trainer.lr_scale < 1 and net.evaluate(x, y, weights)["loss"] < 1


# Saves and refusals


def test_the_save_at_a_stages_start_does_not_change_the_run(tmp_path):
    def weights(path):
        layers = [nt.Dense(12), nt.ReLU(), nt.Dense(1)]
        net = nt.Net(layers, 6, nt.MeanSquaredError(), device="cpu")
        trainer = nt.Trainer(net, batch_size=32, schedule=Cosine(), checkpoint=path)
        trainer.solvers["dense2"].lr = 0.2  # so that it keeps its state from stage to stage
        for name in "one", "two":
            if trainer.stage(name):
                fit(trainer, x, x[:, 0] * x[:, 1] + x[:, 2], epochs=30)
        return net.state_dict()

    x = np.float32(np.random.default_rng(0).normal(size=(150, 6)))
    np.testing.assert_equal(weights(tmp_path / "run.h5"), weights(None))


def test_a_schedule_that_a_callback_gives_to_an_open_ended_fit_resumes(tmp_path):
    def give(trainer):
        if trainer.steps == 4:
            trainer.schedule = Cosine(40)

    def run(path, *more):
        callbacks = [nt.Callback(give, every=1), nt.EarlyStopping(4, "loss", min_delta=1e9), *more]
        return fit(nt.Trainer(classifier(), batch_size=32, checkpoint=path), *FEW, callbacks=callbacks)

    with pytest.raises(Crash):
        run(tmp_path / "run.h5", crash_at(8))
    np.testing.assert_equal(run(tmp_path / "run.h5").net.state_dict(), run(None).net.state_dict())


@pytest.mark.parametrize("words", ["hogwild", "nothing to train"])
def test_a_refused_fit_leaves_the_choice_as_it_was(words):
    with pytest.raises(Crash):
        fit(trainer := nt.Trainer(classifier(has_norms=True)), *FEW, epochs=20, callbacks=[crash_at(15)])
    before = options(trainer), trainer.schedule
    if words != "hogwild":
        trainer.net.freeze("*")
    with pytest.raises(ValueError, match=words):
        fit(trainer, *FEW, epochs=40, hogwild=2 if words == "hogwild" else None)
    assert (options(trainer), trainer.schedule) == before


def test_dlibs_slow_statistics_keep_up_with_the_weights():
    def block(filters):
        return [nt.Conv(filters, 3, padding=1), nt.BatchNorm(window=100), nt.ReLU()]

    layers = [*block(16), *block(16), nt.MaxPool(2), *block(32), nt.GlobalAvgPool(), nt.Dense(10)]
    net, images = nt.Net(layers, (1, 8, 8), nt.SoftmaxCrossEntropy()), PIXELS.reshape(-1, 1, 8, 8)
    fit(nt.Trainer(net, batch_size=64), images[:900], DIGITS[:900], epochs=30)
    assert net.evaluate(images[900:], DIGITS[900:])["accuracy"] > 0.96


@pytest.mark.parametrize("is_loop", [False, True])
def test_a_save_between_a_new_layer_and_its_weights_changes_no_choice(is_loop, tmp_path):
    weights = fit(nt.Trainer(classifier(seed=1), batch_size=32), *TRAINING, epochs=5).net.state_dict()

    def ending(saves):
        trainer = fit(nt.Trainer(classifier(), batch_size=32), *FEW, epochs=3)
        trainer.net.replace("head", nt.Dense(10))
        if saves:
            trainer.save(tmp_path / "run.h5")
        trainer.net.load_state_dict(weights)
        trainer.step(*FEW) if is_loop else fit(trainer, *FEW, epochs=5)
        return options(trainer), trainer.net.evaluate(*FEW)

    assert ending(saves=True) == ending(saves=False)


# A lone layer whose outputs can saturate


class Brier(nt.Loss):
    def function(self, outputs, targets):
        return ((nt.ops.softmax(outputs, 1) - targets) ** 2).sum(1)


class Exponent(nt.Layer):
    def function(self, x):
        return np.exp(x)


INDICATORS = np.eye(10)[DIGITS]


@pytest.mark.parametrize(
    "after, loss, y",
    [
        ([], Brier, INDICATORS),
        ([nt.Softmax], nt.MeanSquaredError, INDICATORS),
        (
            [Exponent],
            nt.MeanSquaredError,
            np.exp(4 * PIXELS[:, :8].mean(1, keepdims=True) - 2) + DIGITS[:, None] / 9,
        ),
        ([nt.Tanh], nt.MeanSquaredError, INDICATORS),
        ([nt.ReLU], nt.MeanSquaredError, 100 * PIXELS[:, :32].mean(1, keepdims=True) + DIGITS[:, None]),
    ],
)
def test_a_lone_layer_whose_outputs_can_saturate_ends_near_a_tuned_adamw(after, loss, y):
    def ending(seed, *solver):
        layers = [nt.Dense(y.shape[1]), *(kind() for kind in after)]
        net = nt.Net(layers, 64, loss(), seed=seed, device="cpu")
        trainer = nt.Trainer(net, *solver, schedule=Cosine() if solver else None, seed=seed)
        return fit(trainer, PIXELS[:1280], y[:1280], epochs=10).net.evaluate(PIXELS[1280:], y[1280:])["loss"]

    tuned = min(ending(0, AdamW(lr)) for lr in (0.01, 0.03, 0.1, 0.3, 1))
    assert np.median([ending(seed) for seed in range(5)]) < 1.5 * tuned


def test_a_loss_of_ones_own_that_keeps_growing_leaves_a_linear_model_its_rate():
    class Squares(nt.Loss):
        def function(self, outputs, targets):
            return ((outputs - targets) ** 2).mean(1)

    own, built_in = (
        options(
            fit(nt.Trainer(nt.Net([nt.Dense(10)], 64, loss(), device="cpu")), PIXELS, INDICATORS, epochs=10)
        )
        for loss in (Squares, nt.MeanSquaredError)
    )
    assert own == built_in and own["dense1"]["lr"] > 1


# Large targets


def test_a_linear_model_of_large_targets_ends_near_the_least_absolute_error():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(1000, 10)), 100 * rng.normal(size=(1000, 1))
    y = 3000 + x @ rng.normal(0, 300, (10, 1)) + noise

    def error(seed):
        net = nt.Net([nt.Dense(1)], 10, nt.Huber(), seed=seed, device="cpu")
        return abs(fit(nt.Trainer(net, seed=seed), x, y, epochs=10).net(x) - y).mean()

    assert np.mean([error(seed) for seed in range(4)]) < 1.3 * abs(noise).mean()


def test_a_loss_that_only_ranks_gives_the_same_choice_for_targets_of_any_size():
    class Cox(nt.Loss):
        def function(self, risks, times):
            at_risk = np.where(times <= times.T, np.exp(risks.T), 0)
            return (np.log(at_risk.sum(1)) - risks[:, 0]).mean()

    def chosen(unit):
        net = nt.Net([nt.Dense(8), nt.Tanh(), nt.Dense(1)], 64, Cox(), device="cpu")
        return options(fit(nt.Trainer(net), PIXELS, unit * (1 + DIGITS[:, None]) / 8, epochs=1))

    assert all(chosen(2.0**power) == chosen(1) for power in range(2, 12))


@pytest.mark.parametrize(
    "function, is_bounded",
    [
        (lambda y, t: abs(y - t).sum(1) + 1000, False),
        (lambda y, t: -(nt.ops.log_softmax(y, 1) * t).sum(1), False),
        (lambda y, t: (np.exp(y) - y * t).sum(1), False),
        (lambda y, t: 1 - 2 * (nt.ops.sigmoid(y) * t).sum() / (nt.ops.sigmoid(y) + t).sum(), True),
        (lambda y, t: -(y * t).sum(1) / np.linalg.norm(y, axis=1), True),
        (lambda y, t: np.log1p((y - t) ** 2).sum(1), True),
    ],
)
@pytest.mark.parametrize("outputs", [2, 7])
def test_a_loss_is_known_to_level_off(function, is_bounded, outputs):
    loss = type("Tried", (nt.Loss,), {"function": lambda self, y, t: function(y, t)})()
    assert model_of(nt.Net([nt.Dense(outputs)], 3, loss, device="numpy")).has_bounded_loss == is_bounded


def test_a_net_of_single_numbers_fits_its_curve():
    class Saturation(nt.Layer):
        def build(self, shape):
            self.add_param("top", 1, 1.0)
            self.add_param("half", 1, 1.0)

        def function(self, x, top, half):
            return top * x / (abs(half) + x)

    x = np.linspace(0, 10, 1000)[:, None]
    net = nt.Net([Saturation()], 1, nt.MeanSquaredError(), device="cpu")
    fit(nt.Trainer(net, batch_size=32), x, 8 * x / (2 + x), epochs=10)
    np.testing.assert_allclose(net(x), 8 * x / (2 + x), atol=0.02)
