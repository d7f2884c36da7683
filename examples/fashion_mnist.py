"""Train a small conv net on Fashion-MNIST. Stop it whenever you like: run again, it carries on.

python examples/fashion_mnist.py [FOLDER] [--epochs 3]
"""

import argparse
import gzip
import math
import sys
import zlib
from pathlib import Path

import numpy as np

import nettk as nt
import solvers

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_idx(path, axes):
    """An IDX file of bytes: a header of big-endian int32s (a magic number, then the sizes), and the values."""
    with open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            header = file.read(4 + 4 * axes)
            if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
                raise ValueError(f"it is not an IDX file of bytes with {axes} axes")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            count, values = math.prod(shape), bytearray()
            # A header alone takes no memory.
            while len(values) <= count <= 2**30 and (piece := file.read(2**20)):
                values += piece
            if len(values) != count:
                raise ValueError(f"its length does not match its shape {shape}")
            return np.frombuffer(values, np.uint8).reshape(shape)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} cannot be read ({error}); get it again") from None


def load(folder, part):
    """The images (count, 1, 28, 28), from 0 to 1, and the labels of "train" or "t10k"."""
    arrays = []
    for kind, axes in (("images", 3), ("labels", 1)):
        paths = [path for path in Path(folder).glob(f"{part}-{kind}?idx{axes}-ubyte*") if path.is_file()]
        if not paths:
            sys.exit(
                f"{folder} has no {part}-{kind}-idx{axes}-ubyte. On Debian or Ubuntu, `apt install "
                "dataset-fashion-mnist`; or put the four files of github.com/zalandoresearch/fashion-mnist "
                "in a folder, and name it on the command line."
            )
        arrays.append(read_idx(min(paths), axes))
    return arrays[0][:, None] / np.float32(255), arrays[1]


def conv_block(filters):
    return [nt.Conv(filters, 3, padding=1, bias=False), nt.BatchNorm(), nt.ReLU(), nt.MaxPool(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=FOLDER)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, help="use only the first so many")
    args = parser.parse_args()
    train, test = ([x[: args.samples] for x in load(args.folder, part)] for part in ("train", "t10k"))

    layers = [*conv_block(32), *conv_block(64), nt.Flatten(), nt.Dense(128), nt.ReLU(), nt.Dense(10)]
    net = nt.Net(layers, input_shape=(1, 28, 28), loss=nt.SoftmaxCrossEntropy())
    trainer = nt.Trainer(
        net, solvers.AdamW(lr=2e-3), schedule=nt.schedules.Cosine(), checkpoint="fashion_mnist.h5"
    )
    trainer.fit(*train, epochs=args.epochs, validation=test)
    print(f"test accuracy: {net.evaluate(*test)['accuracy']:.2%}")


if __name__ == "__main__":
    main()
