"""The tasks of choice.py. Those in `UNTOUCHED` played no part in setting what `Trainer(net)` chooses.

The data is scikit-learn's, and that of Debian's packages dataset-fashion-mnist and fortunes.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import datasets

import nettk as nt
import solvers

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import fashion_mnist  # noqa: E402
import finetune  # noqa: E402

FORTUNES = Path("/usr/share/games/fortunes")
CLASSES, SQUARES = nt.SoftmaxCrossEntropy, nt.MeanSquaredError


class Task(NamedTuple):
    net: Callable[[int], nt.Net]  # of the seed
    data: Callable[[], tuple]  # gives (x, y) to train on, and (x, y) to validate on
    steps: int
    batch_size: int = 128
    guess: float = 0.008  # where the grid of AdamW's rates starts


# Data


def split(x, y, count):
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (a[order].astype(np.float32 if a.dtype.kind == "f" else a.dtype) for a in (x, y))
    return (x[:count], y[:count]), (x[count:], y[count:])


def standardised(a):
    return (a - a.mean(0)) / a.std(0)


def fashion(shape, counts=(60_000, 10_000), is_standard=True):
    """At 28x28 or 14x14, whichever fills the shape."""
    side, parts = int(np.prod(shape) ** 0.5), []
    for part, count in zip(("train", "t10k"), counts, strict=True):
        x, y = (a[:count] for a in fashion_mnist.load(fashion_mnist.FOLDER, part))
        x = x.reshape(-1, side, 28 // side, side, 28 // side).mean((2, 4)).reshape(-1, *np.atleast_1d(shape))
        parts.append(((x - 0.286) / 0.33 if is_standard else x, y))
    return parts


def patches():
    return [
        (x.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49), y)
        for x, y in fashion(784, (60_000, 5000))
    ]


def colour_pictures():
    parts = (
        finetune.pictures(fashion_mnist.FOLDER, "train", 1536),
        finetune.pictures(fashion_mnist.FOLDER, "t10k", 1000),
    )
    return [(x[..., ::2, ::2].copy(), y) for x, y in parts]


def five_classes(first, count):
    parts = [(x[y // 5 == first // 5], y[y // 5 == first // 5] - first) for x, y in fashion((1, 14, 14))]
    return [a[:count] for a in parts[0]], parts[1]


def photograph():
    picture = datasets.load_sample_image("china.jpg")
    places = np.indices(picture.shape[:2]).reshape(2, -1).T
    return split(standardised(places), standardised(picture.reshape(-1, 3)), len(places) - 10_000)


def characters(length, held_out, is_for_each_position=True):
    files = sorted(path for path in FORTUNES.iterdir() if not path.suffix)
    text = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8).astype(np.int32)
    windows = sliding_window_view(np.clip(text - 31, 0, 95), length + 1)[:: length + 1]
    y = windows[:, 1:] if is_for_each_position else windows[:, -1]
    return split(windows[:, :-1], y, len(windows) - held_out)


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    return split(x / 16, y, 900)


def padded_digits():
    x, y = datasets.load_digits(return_X_y=True)
    return split(np.pad(x.reshape(-1, 1, 8, 8), [(0, 0), (0, 0), (3, 3), (3, 3)]) / 5 - 0.9, y, 600)


def friedman(count):
    x, y = datasets.make_friedman1(count + 10_000, noise=1, random_state=0)
    return split(standardised(x), standardised(y)[:, None], count)


def raw_friedman():
    """Its columns range up to 100, 1,760, 1 and 11, and its targets up to 1,760."""
    x, y = datasets.make_friedman2(20_000, noise=50, random_state=0)
    return split(x, y[:, None], 10_000)


def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    return split(x, y[:, None], 300)


def clusters():
    x, y = datasets.make_classification(
        40_000, 40, n_informative=16, n_redundant=12, n_classes=6, n_clusters_per_class=4, random_state=0
    )
    return split(x, y, 30_000)


# Nets


def net(layers, shape, loss=CLASSES):
    return lambda seed: nt.Net(layers(), shape, loss(), seed=seed)


def dense(*sizes, activation=nt.ReLU):
    return [layer for size in sizes for layer in (nt.Dense(size), activation())][:-1]


def mlp(shape, *sizes, activation=nt.ReLU, loss=CLASSES):
    return net(partial(dense, *sizes, activation=activation), shape, loss)


def conv_with_norms(classes):
    blocks = [layer for filters in (16, 32) for layer in fashion_mnist.conv_block(filters)]
    return [*blocks, nt.Flatten(), nt.Dense(64), nt.ReLU(), nt.Dense(classes, name="head")]


def conv_with_shortcuts():
    def block():
        return nt.Residual([nt.SiLU(), nt.Conv(16, 3, padding=1), nt.SiLU(), nt.Conv(16, 3, padding=1)])

    return [nt.Conv(16, 4, 2, 1), block(), block(), nt.SiLU(), nt.Flatten(), nt.Dense(10)]


def feed_forward(width):
    return nt.Residual([nt.LayerNorm(), *dense(2 * width, width, activation=nt.GELU)])


def transformer(length, width, causal):
    def block():
        return nt.Residual([nt.LayerNorm(), nt.Attention(4, causal)]), feed_forward(width)

    return [nt.Positions(length), *block(), *block(), nt.LayerNorm()]


def resnet18(seed):
    net = finetune.resnet18(size=32)
    net.replace("fc", nt.Dense(10, init=np.random.default_rng(seed).uniform(-1, 1, (10, 512)) / 512**0.5))
    return net


@cache
def trained_on_five_classes(seed):
    net = nt.Net(conv_with_norms(5), (1, 14, 14), CLASSES(), seed=seed)
    trainer = nt.Trainer(net, solvers.AdamW(0.004), batch_size=64, schedule=nt.schedules.Cosine())
    trainer.fit(*five_classes(0, 30_000)[0], epochs=2, progress=False)
    return net.state_dict()


def transferred(seed, classes=5):
    net = nt.Net(conv_with_norms(5), (1, 14, 14), CLASSES(), seed=seed)
    net.load_state_dict(trained_on_five_classes(seed))
    net.replace("head", nt.Dense(classes))
    return net


TRIED = {
    "mlp": Task(mlp(784, 256, 128, 10), partial(fashion, 784), 2000, guess=0.004),
    "deep": Task(mlp(196, *[64] * 9, 10), partial(fashion, 196), 2000),
    "picture": Task(mlp(2, 64, 64, 64, 3, loss=SQUARES), photograph, 2000, guess=0.016),
    "convbn": Task(net(partial(conv_with_norms, 10), (1, 14, 14)), partial(fashion, (1, 14, 14)), 600),
    "30-epochs": Task(mlp(196, 128, 64, 10), partial(fashion, 196, (19_200, 10_000)), 4500, guess=0.004),
    "batch-16": Task(mlp(196, 64, 64, 10), partial(fashion, 196, is_standard=False), 8000, 16, 0.004),
    "digits": Task(mlp(64, 64, 10), digits, 1160, 32),
    "friedman": Task(mlp(10, 64, 64, 1, loss=SQUARES), partial(friedman, 2000), 1600, 64),
    "raw-friedman": Task(mlp(4, 64, 64, 1, loss=SQUARES), raw_friedman, 2000),
    "transformer": Task(
        net(lambda: [nt.Embedding(96, 32), *transformer(16, 32, True), nt.Dense(96)], 16),
        partial(characters, 16, 2000),
        1000,
        32,
    ),
    "gru": Task(
        net(lambda: [nt.GRU(48, False), nt.Dense(10)], (14, 14)), partial(fashion, (14, 14)), 1000, 64
    ),
    "transfer": Task(transferred, partial(five_classes, 5, 2000), 300, 32, 0.002),
    "resnet18": Task(resnet18, colour_pictures, 48, 32, 0.002),
}
UNTOUCHED = {
    "autoencoder": Task(
        mlp(196, 96, 16, 96, 196, activation=nt.Tanh, loss=SQUARES),
        lambda: [(x, x) for x, _ in fashion(196, is_standard=False)],
        2000,
        guess=0.004,
    ),
    "clusters": Task(
        net(lambda: [nt.Dense(64), feed_forward(64), feed_forward(64), nt.LayerNorm(), nt.Dense(6)], 40),
        clusters,
        1000,
        256,
    ),
    "shortcuts": Task(net(conv_with_shortcuts, (1, 14, 14)), partial(fashion, (1, 14, 14)), 1000, 64),
    "vit": Task(
        net(lambda: [nt.Dense(32), *transformer(16, 32, False), nt.GlobalAvgPool(), nt.Dense(10)], (16, 49)),
        patches,
        1000,
        32,
        0.004,
    ),
    "text-gru": Task(
        net(lambda: [nt.Embedding(96, 24), nt.GRU(64), nt.Dense(96)], 16),
        partial(characters, 16, 2000),
        1000,
        32,
    ),
    "diabetes": Task(mlp(10, 32, 32, 1, loss=SQUARES), diabetes, 1000, 32),
    "to-digits": Task(partial(transferred, classes=10), padded_digits, 200, 32, 0.004),
}
TASKS = TRIED | UNTOUCHED
