"""Forty held-out tasks for choice.py, written without sight of what `Trainer(net)` chooses.

The data is scikit-learn's, seeded NumPy's, and that of Debian's packages dataset-fashion-mnist and fortunes.
"""

import re
from collections import Counter
from functools import cache, partial

import choice_tasks
import numpy as np
from choice_tasks import CLASSES, FORTUNES, SQUARES, Task, characters, dense, net, split, standardised
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import datasets

import nettk as nt
import solvers

BINARY, PICTURE = nt.BinaryCrossEntropy, (1, 14, 14)
TOPICS = "computers", "definitions", "politics", "science", "songs-poems", "work"


class Pinball(nt.Loss):
    def function(self, outputs, targets):
        error = targets - outputs
        return np.maximum(0.9 * error, -0.1 * error).sum(1)


class PoissonDeviance(nt.Loss):
    def function(self, outputs, targets):
        return 2 * (np.exp(outputs) - targets + targets * (np.log(np.maximum(targets, 1)) - outputs)).sum(1)


# Data


def cancer(is_standard=True):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return split(standardised(x) if is_standard else x, y[:, None], 280)


def classified(count, features, informative, classes, **options):
    options |= {"n_informative": informative, "n_classes": classes, "random_state": 1}
    x, y = datasets.make_classification(count + 10_000, features, **options)
    return split(standardised(x), y if classes > 2 else y[:, None], count)


def tags():
    x, y = datasets.make_multilabel_classification(7000, 100, n_classes=12, n_labels=3, random_state=0)
    return split(np.log1p(x), y, 4000)


def assays():
    """Few rows, many correlated columns, and a noisy linear target."""
    x, y = datasets.make_regression(3400, 120, n_informative=25, effective_rank=30, noise=1.5, random_state=0)
    return split(standardised(x), standardised(y)[:, None], 400)


def houses(count, target=np.asarray):
    """Standardised features, and `target` of the price in thousands, which is skewed and about 250."""
    rng, rows = np.random.default_rng(1), count + 5000
    area, age, place = rng.lognormal(4.7, 0.35, rows), rng.uniform(0, 90, rows), rng.normal(size=(rows, 2))
    rooms, extras = np.rint(area / 30 + rng.normal(0, 0.7, rows)), rng.random((rows, 6)) < 0.3
    rate = 1.5 + 2 * np.exp(-(place**2).sum(1)) + 0.3 * np.sin(2 * place[:, 0]) + 0.6 * np.exp(-age / 20)
    price = area * rate * np.exp(extras @ rng.normal(0, 0.08, 6) + rng.normal(0, 0.12, rows))
    return split(standardised(np.c_[area, age, place, rooms, extras]), target(price)[:, None], count)


def customers(count, is_for_claims=False):
    """Who leaves, from raw columns; or how many claims each makes, from standardised ones."""
    rng, rows = np.random.default_rng(2), count + 10_000
    age, months, bill = rng.uniform(18, 80, rows), rng.exponential(24, rows), rng.gamma(6, 11, rows)
    calls, plan = rng.poisson(1.5, rows), np.eye(4)[rng.integers(4, size=rows)]
    risk = ((age - 50) / 30) ** 2 - 0.5 * np.log1p(months) + calls * bill / 300 + plan @ [0.6, 0, -0.4, -0.9]
    x = np.c_[age, months, bill, calls, plan]
    if is_for_claims:
        return split(standardised(x), rng.poisson(np.exp(np.minimum(risk, 2)))[:, None], count)
    return split(x, (1.5 * risk + rng.logistic(size=rows) > -0.5).astype(int)[:, None], count)


def sales():
    """Columns for the shop, the product and the weekday, and then four numbers."""
    rng = np.random.default_rng(3)
    codes, x = rng.integers((60, 300, 7), size=(25_000, 3)), rng.normal(size=(25_000, 4))
    shop, product, day = (rng.normal(size=(300, 2))[column].T for column in codes.T)
    y = 0.5 * shop[0] + product[0] + 0.3 * day[0] * shop[1] - x[:, 0] * np.exp(0.3 * product[1])
    return split(np.c_[codes, x], standardised(rng.normal(y + (x[:, 1] > 1), 0.5))[:, None], 20_000)


def sensors():
    """Thirty readings that follow from four hidden quantities, as their own targets."""
    rng = np.random.default_rng(4)
    x = np.tanh(rng.normal(size=(10_000, 4)) @ rng.normal(0, 0.6, (4, 16))) @ rng.normal(size=(16, 30))
    x = standardised(x + rng.normal(0, 0.4, x.shape))
    return split(x, x, 8000)


def arm():
    """Where a robot's arm of four joints ends, measured almost exactly."""
    rng = np.random.default_rng(5)
    x = rng.uniform(-1.5, 1.5, (15_000, 4))
    y = np.stack([f(x.cumsum(1)) @ [0.4, 0.3, 0.2, 0.1] for f in (np.cos, np.sin)], 1)
    return split(x, y + rng.normal(0, 0.002, y.shape), 12_000)


def damped_wave():
    rng = np.random.default_rng(6)
    x = rng.uniform(0, 6, (2400, 1))
    return split(x, np.exp(-x / 3) * np.sin(4 * x) + rng.normal(0, 0.05, x.shape), 400)


def impedance(count, skew=0.0):
    """The phase in a circuit, with noise. `skew` makes it a somewhat different circuit."""
    x, y = datasets.make_friedman3(count + 5000, noise=0.05, random_state=count)
    x = standardised(x)
    return split(x, ((y - 1.3) / 0.3 + skew * (x[:, 0] * x[:, 1] + x[:, 3] + 1))[:, None], count)


def digits(side=8):
    nearest = np.arange(side) * 8 // side
    return [(x.reshape(-1, 1, 8, 8)[:, :, nearest][..., nearest], y) for x, y in choice_tasks.digits()]


def garments(count, noise=0.0, target=lambda x, y: y, side=14):
    """Pictures from 0 to 1 with noise added, and `target` of the clean pictures and their labels."""
    rng, parts = np.random.default_rng(7), choice_tasks.fashion((1, side, side), (count, 2000), False)
    return [(x + noise * rng.standard_normal(x.shape, np.float32), target(x, y)) for x, y in parts]


def dim_garments():
    """A few more pictures, as from a worse camera."""
    (x, y), validation = garments(21_000, 0.15)
    return [(0.6 * x + 0.2, y) for x, y in ((x[20_000:], y[20_000:]), validation)]


def demand(length, horizon, is_standard=True):
    """Windows of hourly load, with daily and weekly cycles and weather. The last hours validate."""
    rng, hours = np.random.default_rng(8), np.arange(12_000)
    weather = np.convolve(rng.normal(size=len(hours)), 0.95 ** np.arange(100), "same")
    day = np.sin(hours * np.pi / 12) + 0.5 * np.sin(hours * np.pi / 6 + 1)
    load = 60 + 12 * day * np.where(hours // 24 % 7 < 5, 1, 0.5) + 2 * weather + rng.normal(0, 2, len(hours))
    windows = sliding_window_view(standardised(load) if is_standard else load, length + horizon)
    parts = windows[:9000].astype(np.float32), windows[9000 + length + horizon :].astype(np.float32)
    return [(part[:, :length, None], part[:, length:]) for part in parts]


def motions(count):
    """Three noisy channels over 48 ticks, from six activities that differ in pace and in shape."""
    rng, rows = np.random.default_rng(9), count + 2000
    y = rng.integers(6, size=rows)
    pace = (0.3 + 0.1 * (y % 3)) * rng.lognormal(0, 0.08, rows)
    angle = (pace[:, None] * np.arange(48) + rng.uniform(0, 7, (rows, 1)))[..., None] + [0, 1, 2]
    x = np.sin(angle) + 0.5 * np.sin(2 * angle + 2 * (y // 3)[:, None, None])
    return split(x * rng.lognormal(0, 0.3, (rows, 1, 3)) + rng.normal(0, 0.8, x.shape), y, count)


def wear():
    """Twenty readings of six gauges, and the cycles that the machine has left."""
    rng = np.random.default_rng(10)
    left = rng.uniform(0, 125, (7000, 1))
    damage = np.exp(-(left + np.arange(20)[::-1]) / rng.normal(50, 5, left.shape))[..., None]
    return split(standardised(damage * rng.normal(size=6) + rng.normal(0, 0.2, (7000, 20, 6))), left, 5000)


def topics(is_bag=False):
    """A fortune's first 24 words among the 2,000 commonest, or which of those it has, and its file."""
    files = [(FORTUNES / name).read_text("latin-1").lower().split("\n%\n") for name in TOPICS]
    texts = [re.findall("[a-z']+", text) for file in files for text in file]
    common = Counter(word for text in texts for word in text).most_common(1999)
    codes = {word: code for code, (word, _) in enumerate(common, 1)}
    x = np.zeros((len(texts), 2000 if is_bag else 24), np.float32 if is_bag else np.int32)
    for row, text in zip(x, texts, strict=True):
        known = [codes[word] for word in text if word in codes]
        if is_bag:
            row[known] = 1
        else:
            row[: len(known)] = known[:24]
    return split(x, np.repeat(range(len(files)), [len(file) for file in files]), len(x) - 1200)


def prose(names, count):
    """Windows of 16 characters from those files, and the character after each."""
    text = np.frombuffer(b"".join((FORTUNES / name).read_bytes() for name in names), np.uint8)
    windows = sliding_window_view(np.clip(text.astype(np.int32) - 31, 0, 95), 17)[::17]
    return split(windows[:, :-1], windows[:, 1:], count)


def ratings(count, is_clicks=False):
    """500 users and 300 items, some far more popular than others; one to five stars, or a click."""
    rng, rows = np.random.default_rng(11), count + 5000
    x = (rng.random((rows, 2)) ** 2 * [500, 300]).astype(np.int32)
    user, item = (rng.normal(size=(500, 5))[column] for column in x.T)
    liking = 0.4 * (user[:, 0] + item[:, 0] + (user * item)[:, 1:].sum(1)) + rng.normal(0, 0.5, rows)
    y = (liking > 0.7).astype(int) if is_clicks else np.clip(np.rint(3.5 + liking), 1, 5)
    return split(x, y[:, None], count)


# Nets


def stack(*sizes, activation=nt.ReLU, norm=None, dropout=0.0):
    layers = []
    for size in sizes[:-1]:
        layers += [nt.Dense(size), *([norm()] if norm else []), activation()]
        layers += [nt.Dropout(dropout)] if dropout else []
    return [*layers, nt.Dense(sizes[-1], name="head")]


def table(shape, sizes, loss=CLASSES, activation=nt.ReLU, **options):
    return net(partial(stack, *sizes, activation=activation, **options), shape, loss)


def conv(filters, size=3, stride=1, norm=None, activation=nt.ReLU):
    return [nt.Conv(filters, size, stride, size // 2), *([norm()] if norm else []), activation()]


def embedded(*shapes, **options):
    """A branch for each of the first columns."""
    return [[nt.Take(column), nt.Embedding(*shape, **options)] for column, shape in enumerate(shapes)]


def shop_net():
    columns = nt.Concat([*embedded((60, 6), (300, 12), (7, 3)), [nt.Take(slice(3, 7))]])
    return [columns, *stack(96, 48, 1, norm=nt.BatchNorm, dropout=0.1)]


def lenet():
    features = [nt.Conv(6, 5), nt.Tanh(), nt.AvgPool(2), nt.Conv(16, 5), nt.Tanh(), nt.AvgPool(2)]
    return [*features, nt.Flatten(), *stack(120, 84, 10, activation=nt.Tanh)]


def small_conv():
    return [*conv(12), nt.MaxPool(2), *conv(24), nt.MaxPool(2), nt.Flatten(), *stack(64, 10, dropout=0.25)]


def augmented():
    block = partial(conv, norm=nt.BatchNorm)
    body = [*block(16, 3, 2), nt.Residual(block(16)), *block(32, 3, 2)]
    return [nt.RandomFlip(), nt.RandomCrop(14, 1), *body, nt.GlobalAvgPool(), nt.Dense(10)]


def conv_autoencoder():
    decoder = [nt.ConvTranspose(8, 3, 2, 1), nt.ReLU(), nt.ConvTranspose(1, 4, 2, 1), nt.Sigmoid()]
    return [*conv(8, 3, 2), *conv(16, 3, 2), *decoder]


def unet():
    block = partial(conv, norm=partial(nt.GroupNorm, 2), activation=nt.SiLU)
    return [*block(8), nt.Concat([[], [nt.MaxPool(2), *block(16), nt.Upsample(2)]]), *block(8), nt.Conv(1, 1)]


def dilated():
    blocks = [nt.Residual([nt.Conv(16, 3, padding="causal", dilation=d), nt.GELU()]) for d in (1, 2, 4, 8)]
    return [nt.Transpose(), nt.Conv(16, 1), *blocks, nt.Transpose(), nt.Take(47), nt.Dense(12)]


def motion_conv():
    body = [*conv(16, 7, norm=nt.BatchNorm), nt.MaxPool(2), *conv(32, 5, norm=nt.BatchNorm)]
    return [nt.Transpose(), *body, nt.GlobalAvgPool(), nt.Dense(6)]


def motion_attention():
    """Patches of four ticks, through one block with its norms after the sums."""
    block = [nt.Residual([nt.Attention(2)]), nt.LayerNorm(), nt.Residual(dense(64, 32)), nt.LayerNorm()]
    return [nt.Reshape((12, 12)), nt.Dense(32), nt.Positions(12), *block, nt.GlobalAvgPool(), nt.Dense(6)]


def text_conv():
    features = [nt.Embedding(2000, 24), nt.Transpose(), *conv(32), nt.MaxPool(24), nt.Flatten()]
    return [*features, nt.Dropout(0.5), nt.Dense(6)]


def text_lstm():
    both = nt.Concat([[nt.LSTM(24, False)], [nt.LSTM(24, False, reverse=True)]])
    return [nt.Embedding(2000, 16), both, nt.Dropout(0.3), nt.Dense(6)]


def language_model():
    block = nt.Residual([nt.RMSNorm(), nt.Attention(2, causal=True)]), choice_tasks.feed_forward(32)
    return [nt.Embedding(96, 32), nt.Positions(16), *block, nt.RMSNorm(), nt.Dense(96)]


def factors():
    tables = embedded((500, 16), (300, 16), init=lambda shape, rng: rng.normal(0, 0.1, shape))
    return [nt.Multiply(tables), nt.Dense(1)]


def pretrained(make, data, steps, head=None, frozen=None):
    """Nets that start from AdamW's run on `data`, perhaps with a new head of that size or a frozen part."""

    @cache
    def weights(seed):
        net, schedule = make(seed), nt.schedules.Cosine(steps, warmup=steps // 20)
        trainer = nt.Trainer(net, solvers.AdamW(0.005), batch_size=64, schedule=schedule, seed=seed)
        trainer.fit(*data()[0], steps=steps, progress=False)
        return net.state_dict()

    def start(seed):
        net = make(seed)
        net.load_state_dict(weights(seed))
        if head:
            net.replace("head", nt.Dense(head))
        if frozen:
            net.freeze(frozen)
        return net

    return start


moons = partial(split, *datasets.make_moons(5500, noise=0.25, random_state=0), 500)
few_rows = partial(classified, 150, 12, 6, 3, class_sep=1.5)
frauds = partial(classified, 30_000, 28, 12, 2, weights=[0.97], flip_y=0.004)
mislabelled = partial(classified, 5000, 30, 12, 5, flip_y=0.2)
letters = partial(classified, 16_000, 16, 12, 26, class_sep=2)
log_prices, scaled_prices = partial(houses, 16_000, np.log), partial(houses, 5000, lambda price: price / 100)
noisy_garments = partial(garments, 8000, 0.2, lambda x, y: x)
outlines = partial(garments, 1000, 0.3, lambda x, y: np.float32(x > 0.1))

digit_conv = net(small_conv, (1, 8, 8), partial(CLASSES, label_smoothing=0.1))
load_lstm = net(lambda: [nt.LSTM(32, False), nt.Dense(1)], (24, 1), SQUARES)
load_mlp = net(lambda: [nt.Flatten(), *stack(128, 64, 24)], (96, 1), SQUARES)
two_grus = net(lambda: [nt.GRU(24), nt.GRU(24, False), *stack(16, 1)], (20, 6), SQUARES)
letter_mlp = net(lambda: [nt.Embedding(96, 12), nt.Flatten(), *stack(128, 96, activation=nt.Tanh)], 6)
letter_lstm = net(lambda: [nt.Embedding(96, 16), nt.LSTM(48), nt.LayerNorm(), nt.Dense(96)], 32)
click_net = net(lambda: [nt.Concat(embedded((500, 16), (300, 16))), *stack(64, 1, dropout=0.2)], 2, BINARY)
garment_net = partial(pretrained, net(small_conv, PICTURE), partial(garments, 20_000), 1500)
circuit_net = pretrained(table(4, (64, 64, 1), SQUARES, nt.GELU), partial(impedance, 20_000), 3000)
fortune_net = pretrained(net(language_model, 16), partial(prose, TOPICS, 55_000), 1500)

HELD_OUT = {
    # Tables
    "cancer": Task(table(30, (32, 16, 1), BINARY, dropout=0.2), cancer, 300, 32),
    "raw-cancer": Task(table(30, (64, 1), BINARY), partial(cancer, False), 1500, 16),
    "150-rows": Task(table(12, (32, 3)), few_rows, 400, 16),
    "fraud": Task(table(28, (64, 32, 1), BINARY, norm=nt.BatchNorm, dropout=0.2), frauds, 1200, 512),
    "wrong-labels": Task(table(30, (128, 128, 5), CLASSES, nt.GELU, dropout=0.3), mislabelled, 2400, 64),
    "26-classes": Task(table(16, (*[96] * 5, 26), CLASSES, nt.Mish, norm=nt.BatchNorm), letters, 1250),
    "tags": Task(table(100, (128, 12), BINARY), tags, 1250, 64),
    "churn": Task(table(8, (32, 16, 1), BINARY), partial(customers, 7000), 4400, 32),
    "moons": Task(table(2, (16, 16, 2), CLASSES, nt.Tanh), moons, 1000, 50),
    "assays": Task(table(120, (64, 32, 1), SQUARES, nt.ELU), assays, 1300, 32),
    "prices": Task(table(11, (64, 64, 1), SQUARES), partial(houses, 1500), 4700, 32),
    "log-prices": Task(table(11, (*[64] * 4, 1), nt.Huber, nt.SiLU, norm=nt.LayerNorm), log_prices, 2500),
    "quantile": Task(table(11, (48, 48, 1), Pinball, nt.LeakyReLU), scaled_prices, 2000, 100),
    "claims": Task(table(8, (32, 32, 1), PoissonDeviance), partial(customers, 25_000, True), 500, 256),
    "sales": Task(net(shop_net, 7, SQUARES), sales, 800, 256),
    "sensors": Task(table(30, (32, 16, 4, 16, 32, 30), SQUARES, nt.ELU), sensors, 3750, 64),
    # Functions
    "arm": Task(table(4, (64, 64, 64, 2), SQUARES, nt.SiLU), arm, 5000),
    "damped-wave": Task(table(1, (32, 32, 1), SQUARES, nt.Tanh), damped_wave, 3000, 40),
    # Images
    "lenet": Task(net(lenet, (1, 28, 28)), partial(garments, 32_000, side=28), 500, 64),
    "digit-conv": Task(digit_conv, digits, 900, 32),
    "augmented": Task(net(augmented, PICTURE), partial(garments, 6000), 1400, 64),
    "denoiser": Task(net(conv_autoencoder, PICTURE, SQUARES), noisy_garments, 1250, 32),
    "outlines": Task(net(unet, PICTURE, BINARY), outlines, 750, 8),
    # Sequences
    "load-lstm": Task(load_lstm, partial(demand, 24, 1), 1400, 32),
    "load-dilated": Task(net(dilated, (48, 1), nt.Huber), partial(demand, 48, 12), 700, 64),
    "raw-load": Task(load_mlp, partial(demand, 96, 24, False), 2800, 64, 0.002),
    "motion-conv": Task(net(motion_conv, (48, 3)), partial(motions, 1500), 940, 32),
    "motion-attention": Task(net(motion_attention, (48, 3)), partial(motions, 8000), 2000, 64),
    "wear": Task(two_grus, wear, 800, 64),
    # Text and recommenders
    "bag-of-words": Task(table(2000, (32, 6), dropout=0.5), partial(topics, True), 350, 64),
    "text-conv": Task(net(text_conv, 24), topics, 1400, 32),
    "text-lstm": Task(net(text_lstm, 24), topics, 700, 32),
    "next-letter": Task(letter_mlp, partial(characters, 6, 10_000, False), 2800),
    "letter-lstm": Task(letter_lstm, partial(characters, 32, 1000), 1200, 32),
    "stars": Task(net(factors, 2, SQUARES), partial(ratings, 30_000), 2400, 256),
    "clicks": Task(click_net, partial(ratings, 30_000, True), 1200, 256),
    # Fine-tuning
    "new-camera": Task(garment_net(), dim_garments, 320, 32, 0.002),
    "frozen-convs": Task(garment_net(head=10, frozen=nt.Conv), partial(digits, 14), 280, 32),
    "new-circuit": Task(circuit_net, partial(impedance, 200, 0.2), 500, 16, 0.002),
    "star-trek": Task(fortune_net, partial(prose, ["startrek"], 700), 100, 32, 0.002),
}
