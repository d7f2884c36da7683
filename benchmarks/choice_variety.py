"""Small tasks of many kinds, on which the constants of `Trainer(net)`'s rules were fitted. See choice.py."""

from functools import cache, partial

import numpy as np
from choice_tasks import (
    CLASSES,
    SQUARES,
    Task,
    characters,
    conv_with_norms,
    dense,
    digits,
    fashion,
    feed_forward,
    five_classes,
    friedman,
    mlp,
    net,
    split,
    standardised,
    transferred,
    transformer,
)
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfTransformer

import nettk as nt
import solvers

YES_OR_NO, HELD = nt.BinaryCrossEntropy, 3000


class Pinball(nt.Loss):
    quantile: float = 0.5

    def function(self, outputs, targets):
        error = targets - outputs
        return np.maximum(self.quantile * error, (self.quantile - 1) * error).sum(1)


class Poisson(nt.Loss):
    def function(self, outputs, targets):
        return (np.exp(outputs) - targets * (outputs + 1 - np.log(targets + 1e-9))).sum(1)


# Data


def drawn(make):
    """Turns make(rng, samples, ...), which gives x and y, into the data of a task with that many to train on."""
    return lambda count, *args: partial(
        lambda: split(*make(np.random.default_rng(0), count + HELD, *args), count)
    )


def bundled(load, count):
    x, y = load(return_X_y=True)
    return split(standardised(x), y, count)


@drawn
def classes(rng, samples, columns, count, flipped=0.02):
    options = {"n_informative": min(columns // 2, 12), "n_classes": count, "flip_y": flipped}
    x, y = datasets.make_classification(samples, columns, **options, random_state=1)
    return standardised(x), y


@drawn
def spirals(rng, samples):
    turn, y = rng.uniform(0.1, 1, samples), rng.integers(3, size=samples)
    z = 2 * turn * np.exp(1j * (7 * turn + 2.094 * y + rng.normal(0, 0.45, samples)))
    return np.c_[z.real, z.imag], y


@drawn
def tags(rng, samples):
    x, y = datasets.make_multilabel_classification(samples, 60, n_classes=8, length=80, random_state=0)
    return np.log1p(x), y.astype(float)


@drawn
def linear(rng, samples, columns, noise):
    x = rng.normal(size=(samples, columns))
    return x, x @ rng.normal(0, columns**-0.5, (columns, 1)) + rng.normal(0, noise, (samples, 1))


@drawn
def teacher(rng, samples, columns, noise):
    x = rng.normal(size=(samples, columns))
    y = np.tanh(x @ rng.normal(0, 1.5 * columns**-0.5, (columns, 12))) @ rng.normal(size=(12, 2))
    return x, standardised(y) + rng.normal(0, noise, y.shape)


@drawn
def field(rng, samples, waves, noise):
    x = rng.uniform(-1, 1, (samples, 2))
    return x, np.sin(waves * x[:, :1]) * np.cos(waves * x[:, 1:]) + rng.normal(0, noise, (samples, 1))


@drawn
def prices(rng, samples, size):
    x = rng.normal(size=(samples, 8))
    logs = 0.3 * x[:, :1] + 0.2 * np.tanh(x[:, 1:2] * x[:, 2:3]) - 0.1 * abs(x[:, 3:4])
    return x, size * np.exp(logs + rng.normal(0, 0.1, logs.shape))


@drawn
def visits(rng, samples):
    x = rng.normal(size=(samples, 6))
    return x, rng.poisson(np.exp(2 + 0.5 * x[:, :1] + 0.4 * np.sin(2 * x[:, 1:2]))).astype(float)


@drawn
def ratings(rng, samples, users, items):
    """Users and then items are numbered in one range."""
    tastes, biases = rng.normal(0, 0.6, (users + items, 5)), rng.normal(0, 0.3, users + items)
    x = np.c_[rng.integers(users, size=samples), users + (items * rng.random(samples) ** 2).astype(int)]
    return x, (tastes[x].prod(1).sum(1) + biases[x].sum(1) + rng.normal(0, 0.4, samples))[:, None]


@drawn
def clicks(rng, samples, levels):
    """Six categories, each with its own range of numbers and a long tail."""
    x = (levels * rng.random((samples, 6)) ** 3).astype(int) + levels * np.arange(6)
    effects = rng.normal(0, 0.7, 6 * levels)[x]
    odds = effects.sum(1) + effects[:, 0] * effects[:, 1] - 1
    return x, (odds + rng.logistic(size=samples) > 0)[:, None].astype(float)


def topical_words(rng, samples, words, length):
    y = rng.integers(4, size=samples)
    odds = np.exp(rng.normal(0, 0.45, (4, words))) / (10 + np.arange(words))
    choices = np.array([rng.choice(words, (samples, length), p=p / p.sum()) for p in odds])
    return choices[y, np.arange(samples)], y


documents = drawn(topical_words)


@drawn
def tf_idf(rng, samples):
    x, y = topical_words(rng, samples, 800, 24)
    counts = [np.bincount(row, minlength=800) for row in x]
    return TfidfTransformer().fit_transform(counts).toarray(), y


@drawn
def forecasts(rng, samples, size):
    time = rng.uniform(0, 100, (samples, 1)) + rng.uniform(0.2, 0.7, (samples, 1)) * np.arange(17)
    series = size * (np.sin(time) + 0.5 * np.sin(2.3 * time) + rng.normal(0, 0.15, time.shape))
    return series[:, :-1, None] / size, series[:, -1:]


@drawn
def marked_sums(rng, samples):
    values, marks = rng.random((samples, 12)), rng.permuted(np.tile(np.arange(12) < 2, (samples, 1)), axis=1)
    return np.stack([values, marks], 2), (values * marks).sum(1)[:, None] + rng.normal(0, 0.05, (samples, 1))


def pictures(shape, count):
    return partial(fashion, shape, (count, HELD))


def noisy_pictures():
    rng = np.random.default_rng(0)
    return [(x + rng.normal(0, 0.5, x.shape).astype(x.dtype), x) for x, _ in pictures((1, 14, 14), 8000)()]


def text(length, count, is_for_each_position=True):
    def data():
        (x, y), held = characters(length, 2000, is_for_each_position)
        return (x[:count], y[:count]), held

    return data


def altered(change, count):
    """More pictures of the five classes that `transferred` was trained on."""
    return lambda: [(change(x[-count:]).copy(), y[-count:]) for x, y in five_classes(0, 30_000)]


def fashion_rows(first, count):
    return lambda: [(x.reshape(-1, 196), y) for x, y in five_classes(first, count)]


# Nets


class Dot(nt.Layer):
    def function(self, x):
        return (x[:, 0] * x[:, 1]).sum(1, keepdims=True)


def regressor(shape, *sizes, activation=nt.ReLU):
    return mlp(shape, *sizes, activation=activation, loss=SQUARES)


def with_each(extra, shape, *sizes, loss=CLASSES):
    def layers():
        hidden = [x for size in sizes[:-1] for x in (nt.Dense(size), extra(), nt.ReLU())]
        return [*hidden, nt.Dense(sizes[-1])]

    return net(layers, shape, loss)


def tables(count, size, length, *sizes, loss, lazy=False):
    return net(lambda: [nt.Embedding(count, size, lazy=lazy), nt.Flatten(), *dense(*sizes)], length, loss)


def bag(words, *sizes, lazy=False):
    return net(lambda: [nt.Embedding(words, 16, lazy=lazy), nt.GlobalAvgPool(axis=-1), *dense(*sizes)], 24)


def factors(count):
    start = np.random.default_rng(0).normal(0, 0.1, (count, 8))
    return net(lambda: [nt.Embedding(count, 8, init=start), Dot()], 2, SQUARES)


def plain_conv():
    blocks = [x for filters in (8, 16) for x in (nt.Conv(filters, 3, padding=1), nt.ReLU(), nt.MaxPool(2))]
    return [*blocks, nt.Flatten(), nt.Dense(10)]


def denoiser():
    return [nt.Conv(8, 4, 2, 1), nt.ReLU(), nt.Conv(8, 3, padding=1), nt.ReLU(), nt.ConvTranspose(1, 4, 2, 1)]


def recurrent(kind, shape, size, outputs, loss=SQUARES):
    return net(lambda: [kind(size, False), nt.Dense(outputs)], shape, loss)


def with_body_frozen(seed):
    net = transferred(seed)
    net.freeze([path for path in net if path != "head"])
    return net


def as_trained(build, data):
    """The net, after two epochs of AdamW on that data."""

    @cache
    def weights(seed):
        trainer = nt.Trainer(build(seed), solvers.AdamW(0.003), schedule=nt.schedules.Cosine())
        trainer.fit(*data()[0], epochs=2, progress=False)
        return trainer.net.state_dict()

    def trained(seed):
        (net := build(seed)).load_state_dict(weights(seed))
        return net

    return trained


CONV, CONV_WITH_NORMS = (net(x, (1, 14, 14)) for x in (plain_conv, partial(conv_with_norms, 10)))
TRAINED_CONV = as_trained(net(partial(conv_with_norms, 5), (1, 14, 14)), partial(five_classes, 0, 15_000))
TRAINED_MLP = as_trained(mlp(196, 96, 64, 5), fashion_rows(0, 30_000))
DROPOUT = partial(nt.Dropout, 0.2)

VARIETY = {
    # Tables with labels
    "cancer": Task(mlp(30, 32, 16, 2), partial(bundled, datasets.load_breast_cancer, 300), 500, 32),
    "wine": Task(mlp(13, 32, 3), partial(bundled, datasets.load_wine, 80), 300, 16),
    "digits-deep": Task(mlp(64, 64, 64, 64, 64, 10), digits, 900, 32),
    "digits-dropout": Task(with_each(DROPOUT, 64, 128, 64, 10), digits, 1500, 32),
    "digits-brief": Task(mlp(64, 64, 10), digits, 75, 64),
    "classes-500": Task(mlp(20, 64, 32, 2), classes(500, 20, 2), 800, 32),
    "classes-3000": Task(mlp(30, 128, 64, 5), classes(3000, 30, 5), 1400, 64),
    "classes-noisy": Task(mlp(20, 64, 64, 3), classes(4000, 20, 3, 0.25), 1250, 64),
    "classes-norms": Task(with_each(nt.BatchNorm, 30, 64, 64, 4), classes(8000, 30, 4), 1250, 64),
    "classes-one-pass": Task(mlp(30, 64, 64, 5), classes(40_000, 30, 5), 312),
    "classes-large-batch": Task(mlp(30, 64, 64, 5), classes(20_000, 30, 5), 400, 512),
    "spirals": Task(mlp(2, 32, 32, 32, 3, activation=nt.Tanh), spirals(1500), 1500, 64),
    "spirals-whole": Task(mlp(2, 32, 32, 3), spirals(300), 600, 300),
    "tags": Task(mlp(60, 64, 8, loss=YES_OR_NO), tags(4000), 1250, 64),
    "logistic": Task(mlp(196, 10), pictures(196, 10_000), 800, 64),
    "tf-idf": Task(mlp(800, 32, 4), tf_idf(4000), 500, 64),
    "tf-idf-linear": Task(mlp(800, 4), tf_idf(4000), 600, 64, 0.03),
    # Regressions
    "linear-300": Task(regressor(20, 64, 32, 1), linear(300, 20, 0.5), 1000, 32),
    "linear-5000": Task(regressor(40, 64, 1), linear(5000, 40, 0.3), 1500, 64),
    "least-squares": Task(regressor(30, 1), linear(2000, 30, 0.3), 600, 32, 0.03),
    "teacher-600": Task(regressor(8, 64, 64, 2), teacher(600, 8, 0.2), 1900, 32),
    "teacher-clean": Task(regressor(10, 64, 64, 2, activation=nt.GELU), teacher(10_000, 10, 0.03), 2000, 64),
    "teacher-noisy": Task(regressor(16, 128, 128, 2), teacher(4000, 16, 0.7), 1250, 64),
    "teacher-brief": Task(regressor(10, 64, 64, 2), teacher(10_000, 10, 0.1), 80),
    "teacher-batch-8": Task(regressor(10, 32, 32, 2), teacher(5000, 10, 0.2), 5000, 8),
    "teacher-blocks": Task(
        net(lambda: [nt.Dense(32), feed_forward(32), feed_forward(32), nt.Dense(2)], 12, SQUARES),
        teacher(5000, 12, 0.2),
        1200,
        64,
    ),
    "friedman-400": Task(regressor(10, 64, 64, 1), partial(friedman, 400), 1300, 32),
    "friedman-deep": Task(regressor(10, *[48] * 6, 1), partial(friedman, 800), 1500, 32),
    "friedman-dropout": Task(
        with_each(DROPOUT, 10, 64, 64, 1, loss=SQUARES), partial(friedman, 1500), 1400, 32
    ),
    "field-tanh": Task(regressor(2, *[32] * 5, 1, activation=nt.Tanh), field(1000, 6, 0.03), 2000, 128),
    "field-whole": Task(regressor(2, 48, 48, 48, 1, activation=nt.Tanh), field(256, 4, 0.02), 2000, 256),
    "field-deep": Task(regressor(2, *[32] * 8, 1), field(1500, 5, 0.05), 1500, 64),
    "field-silu": Task(regressor(2, 64, 64, 64, 1, activation=nt.SiLU), field(5000, 5, 0.05), 2000),
    "prices": Task(regressor(8, 64, 64, 1), prices(3000, 2e5), 1400, 64, 0.1),
    "prices-median": Task(mlp(8, 64, 32, 1, loss=Pinball), prices(3000, 300), 1000, 64, 0.03),
    "prices-quantile": Task(mlp(8, 32, 32, 1, loss=partial(Pinball, 0.9)), prices(800, 5e4), 1000, 32, 0.1),
    "prices-positive": Task(
        net(lambda: [*dense(64, 32, 1), nt.LeakyReLU()], 8, SQUARES), prices(5000, 1000), 800, 64, 0.03
    ),
    "prices-norms": Task(with_each(nt.BatchNorm, 8, 32, 32, 1, loss=nt.Huber), prices(3000, 40), 1000, 64),
    "visits": Task(mlp(6, 32, 32, 1, loss=Poisson), visits(4000), 1000, 64),
    # Embeddings
    "ratings": Task(tables(500, 8, 2, 32, 1, loss=SQUARES), ratings(20_000, 300, 200), 2400, 128, 0.016),
    "ratings-few": Task(tables(900, 16, 2, 64, 32, 1, loss=SQUARES), ratings(8000, 500, 400), 1250, 64),
    "factors": Task(factors(500), ratings(20_000, 300, 200), 1600, 128, 0.016),
    "factors-few": Task(factors(900), ratings(15_000, 500, 400), 1200, 256, 0.016),
    "clicks": Task(tables(1200, 4, 6, 32, 1, loss=YES_OR_NO), clicks(20_000, 200), 800),
    "clicks-one-pass": Task(tables(3000, 8, 6, 32, 1, loss=YES_OR_NO), clicks(100_000, 500), 400, 256),
    "clicks-few": Task(tables(300, 4, 6, 32, 1, loss=YES_OR_NO), clicks(3000, 50), 1400, 64),
    "clicks-lazy": Task(tables(6000, 8, 6, 32, 1, loss=YES_OR_NO, lazy=True), clicks(30_000, 1000), 1200),
    "bag": Task(bag(2000, 4), documents(6000, 2000, 24), 950, 64, 0.016),
    "bag-few": Task(bag(1000, 32, 4), documents(1500, 1000, 24), 900, 32, 0.016),
    "bag-lazy": Task(bag(3000, 4, lazy=True), documents(20_000, 3000, 24), 650, 64, 0.016),
    "next-letter": Task(tables(96, 12, 6, 96, 96, loss=CLASSES), text(6, 200_000, False), 1200),
    "next-letter-few": Task(tables(96, 12, 6, 96, 96, loss=CLASSES), text(6, 10_000, False), 1500, 64),
    # Sequences
    "letters-lstm": Task(
        net(lambda: [nt.Embedding(96, 16), nt.LSTM(40), nt.Dense(96)], 12), text(12, 10**6), 700, 32
    ),
    "letters-attention": Task(
        net(lambda: [nt.Embedding(96, 24), *transformer(12, 24, True), nt.Dense(96)], 12),
        text(12, 2000),
        700,
        32,
    ),
    "topics-gru": Task(
        net(lambda: [nt.Embedding(500, 16), nt.GRU(24, False), nt.Dense(4)], 24),
        documents(4000, 500, 24),
        600,
        32,
    ),
    "forecast-lstm": Task(recurrent(nt.LSTM, (16, 1), 24, 1), forecasts(4000, 1), 700, 64, 0.016),
    "forecast-raw": Task(recurrent(nt.GRU, (16, 1), 24, 1), forecasts(1000, 80), 900, 32, 0.03),
    "marked-sums": Task(recurrent(nt.GRU, (12, 2), 24, 1), marked_sums(10_000), 600, 64, 0.016),
    "rows-lstm": Task(recurrent(nt.LSTM, (14, 14), 32, 10, CLASSES), pictures((14, 14), 3000), 900, 32),
    # Pictures
    "conv": Task(CONV, pictures((1, 14, 14), 20_000), 600, 64),
    "conv-few": Task(CONV, pictures((1, 14, 14), 1000), 650, 32),
    "conv-brief": Task(CONV, pictures((1, 14, 14), 10_000), 80, 64),
    "norms-few": Task(CONV_WITH_NORMS, pictures((1, 14, 14), 2000), 600, 32),
    "denoiser": Task(net(denoiser, (1, 14, 14), SQUARES), noisy_pictures, 500, 32),
    "pixels-few": Task(mlp(196, 128, 64, 10), pictures(196, 1500), 900, 32, 0.004),
    "pixels-wide": Task(mlp(196, 384, 10), pictures(196, 20_000), 600, 64, 0.004),
    "pixels-sigmoid": Task(mlp(196, 64, 64, 10, activation=nt.Sigmoid), pictures(196, 10_000), 1000, 64),
    "pixels-brief": Task(mlp(196, 128, 10), pictures(196, 10_000), 40, 256),
    # Fine-tuning
    "new-classes-few": Task(transferred, partial(five_classes, 5, 300), 200, 32),
    "new-classes-many": Task(transferred, partial(five_classes, 5, 10_000), 300, 32),
    "new-head-alone": Task(with_body_frozen, partial(five_classes, 5, 2000), 300, 32, 0.03),
    "new-classes-mlp": Task(TRAINED_MLP, fashion_rows(5, 1000), 400, 32, 0.004),
    "upside-down": Task(TRAINED_CONV, altered(lambda x: x[..., ::-1, :], 1000), 200, 32, 0.004),
    "negatives": Task(TRAINED_CONV, altered(np.negative, 3000), 200, 32, 0.004),
    "more-of-the-same": Task(TRAINED_CONV, altered(np.asarray, 2000), 200, 32, 0.001),
    "other-teacher": Task(
        as_trained(regressor(10, 64, 64, 2), teacher(20_000, 10, 0.1)), teacher(500, 10, 0.2), 500, 32
    ),
}
