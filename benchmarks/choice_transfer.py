"""The tasks of `choice.py --set transfer`: small trained nets get a new head, and then a task that is near or far.

Each of five nets for pictures makes each of twelve moves, with two amounts of data. Their letters are drawn in
matplotlib's fonts. A sixth net classifies bags of tokens, whose meanings drift from those that it has learnt.
"""

from copy import copy
from functools import cache, partial
from itertools import cycle, product
from pathlib import Path

import matplotlib
import numpy as np
from choice_tasks import CLASSES, Task, dense, fashion, split
from PIL import Image, ImageDraw, ImageFont

import nettk as nt
import solvers

HELD_OUT = 3000


def clothes(*classes):
    x, y = fashion((1, 14, 14), is_standard=False)[0]
    is_kept = np.isin(y, classes)
    return x[is_kept], np.searchsorted(classes, y[is_kept])


def letters(alphabet, count, jitter=1.0):
    folder, rng = Path(matplotlib.get_data_path()) / "fonts" / "ttf", np.random.default_rng(1)
    paths = sorted(x for x in [*folder.glob("DejaVu*"), *folder.glob("STIXGen*")] if "Display" not in x.name)
    fonts = [ImageFont.truetype(path, size) for path in paths for size in range(22, 36)]

    def drawn(letter):
        picture, font = Image.new("L", (42, 42)), fonts[rng.integers(len(fonts))]
        ImageDraw.Draw(picture).text(rng.normal(21, 2.5 * jitter, 2), letter, 255, font, anchor="mm")
        return np.asarray(picture.rotate(rng.normal(0, 14 * jitter), Image.BILINEAR).reduce(3))[None] / 255

    y = rng.integers(len(alphabet), size=count)
    return rng.normal([drawn(alphabet[label]) for label in y], 0.05), y


def stripes(count):
    """A class is one of four directions, and one of two widths."""
    rng, (rows, columns) = np.random.default_rng(2), np.indices((14, 14))
    y = rng.integers(8, size=(count, 1, 1, 1))
    angle, frequency = rng.normal(y % 4, 0.17) * np.pi / 4, rng.lognormal(np.where(y < 4, -0.35, 0.25), 0.1)
    phase = frequency * (rows * np.cos(angle) + columns * np.sin(angle)) + rng.uniform(0, 7, y.shape)
    return rng.normal(0.4 + 0.3 * np.sin(phase), 0.3), y.ravel()


DOMAINS = {
    "clothes": partial(clothes, *range(10)),
    "first-five": partial(clothes, *range(5)),
    "last-five": partial(clothes, *range(5, 10)),
    "six": partial(clothes, 0, 1, 2, 5, 8, 9),
    "easy-four": partial(clothes, 1, 3, 7, 8),
    "hard-three": partial(clothes, 2, 4, 6),
    "letters": partial(letters, "abcdefghijklmnop", 15_000),
    "capitals": partial(letters, "QRSTUVWXYZ", 6000),
    "neat-capitals": partial(letters, "ABEHKMNPRS", 6000, jitter=0.45),
    "stripes": partial(stripes, 6000),
}
MOVES = {
    "clothes": ("hard-three", "last-five", "neat-capitals"),
    "first-five": ("last-five", "capitals"),
    "six": ("hard-three", "easy-four", "stripes"),
    "letters": ("capitals", "neat-capitals", "clothes", "stripes"),
}
SIZES = (150, 60), (1000, 200), (400, 400), (3000, 100), (150, 120), (3000, 400), (400, 100)  # samples, steps


@cache
def domain(name):
    x, y = DOMAINS[name]()
    return ((x - 0.286) / 0.33).astype(np.float32), y


def data(name, count):
    x, y = domain(name)
    return (x[HELD_OUT:][:count], y[HELD_OUT:][:count]), (x[:HELD_OUT], y[:HELD_OUT])


def normed(layer):
    return layer, nt.BatchNorm(), nt.ReLU()


def conv(filters, stride=1):
    return nt.Conv(filters, 3, stride, padding=1)


def top(*sizes):
    return nt.Flatten(), *dense(*sizes), nt.ReLU()


BODIES = {
    "pooled": lambda: [*normed(conv(12)), nt.MaxPool(2), *normed(conv(24)), nt.MaxPool(2), *top(48)],
    "averaged": lambda: [*normed(conv(16, 2)), *normed(conv(32, 2)), *normed(conv(48)), nt.GlobalAvgPool()],
    "strided": lambda: [conv(16, 2), nt.ReLU(), conv(32, 2), nt.ReLU(), *top(64)],
    "dense": lambda: top(128, 64),
    "normed": lambda: [nt.Flatten(), *normed(nt.Dense(96)), *normed(nt.Dense(96))],
}


def fresh(body, name, seed):
    head = nt.Dense(int(domain(name)[1].max()) + 1, name="head")
    return nt.Net([*BODIES[body](), head], (1, 14, 14), CLASSES(), seed=seed)


@cache
def trained_weights(body, source, seed):
    net, (x, y) = fresh(body, source, seed), domain(source)
    trainer = nt.Trainer(net, solvers.AdamW(0.004), batch_size=64, schedule=nt.schedules.Cosine())
    trainer.fit(x[-15_000:], y[-15_000:], steps=1000, progress=False)
    return net.state_dict()


def with_new_head(body, source, target, seed):
    net = fresh(body, source, seed)
    net.load_state_dict(trained_weights(body, source, seed))
    net.replace("head", nt.Dense(int(domain(target)[1].max()) + 1))
    return net


def bags(tokens, count, classes, drift=0.0):
    """A token means six numbers, of which `drift` is the share that is new. A bag's mean decides its class."""
    rng, (old, new) = np.random.default_rng(classes), np.random.default_rng(3).normal(size=(2, tokens, 6))
    x, meanings = (
        (tokens * rng.random((count, 8)) ** 2).astype(int),
        (1 - drift) ** 0.5 * old + drift**0.5 * new,
    )
    scores = meanings[x].mean(1) @ rng.normal(size=(6, classes))
    return x, rng.gumbel(scores, 0.2).argmax(1)


def few_bags(tokens, count, drift):
    return split(*bags(tokens, count + HELD_OUT, 3, drift), count)


@cache
def bag_classifier(tokens, seed):
    body = [nt.Embedding(tokens, 16), nt.GlobalAvgPool(axis=-1), nt.Dense(32), nt.ReLU()]
    net = nt.Net([*body, nt.Dense(8, name="head")], 8, CLASSES(), seed=seed)
    solver = solvers.AdamW(0.02, weight_decay=0.1)
    trainer = nt.Trainer(net, solver, batch_size=128, schedule=nt.schedules.Cosine())
    trainer.fit(*bags(tokens, 200_000, 8), steps=4000, progress=False)
    return net


def for_other_bags(tokens, seed):
    (net := copy(bag_classifier(tokens, seed))).replace("head", nt.Dense(3))
    return net


PAIRS = [(source, target) for source, targets in MOVES.items() for target in targets]
TRANSFER = {
    f"{body}:{source}:{target}:{count}": Task(
        partial(with_new_head, body, source, target), partial(data, target, count), steps, 32
    )
    for (body, (source, target), _), (count, steps) in zip(product(BODIES, PAIRS, range(2)), cycle(SIZES))
} | {
    f"bags:{tokens}:{drift}:{count}": Task(
        partial(for_other_bags, tokens), partial(few_bags, tokens, count, drift), epochs * count // 32, 32
    )
    for (tokens, drift, count), epochs in zip(
        product((500, 3000), (0, 0.2, 0.8), (400, 1500, 6000)), cycle((3, 20, 6, 12))
    )
}
