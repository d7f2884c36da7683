"""The files that dlib wrote, and the inputs that it was given."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from . import DATA, need

FOLDER = DATA / "dlib"
SHAPE = (1, 8, 6)


def noise(count):
    """So many samples, as `noise` in the C++ programs makes them."""
    i = np.arange(count * 48)
    return np.sin(0.1 * i * i).reshape(count, *SHAPE)


def numbers(name):
    """Each line of a program's results."""
    return [np.array(line.split(), float) for line in (FOLDER / f"{name}.txt").read_text().splitlines()]


def published(name):
    """One of dlib's published models. Their package is not imported, since that needs an old setuptools."""
    need(spec := find_spec("face_recognition_models"), "needs face_recognition_models")
    return Path(spec.origin).with_name("models") / f"{name}.dat"


def pictures(count, size):
    """As benchmarks/dlib_models.cpp draws them."""
    k, r, c = np.ogrid[:count, :size, :size]
    return np.stack(np.broadcast_arrays(r * r // 16 + k, 3 * c + r, r * c // 8), 1).astype(np.uint8)
