"""Learn an embedding in which pictures of one identity lie close together, and tell unseen pairs apart by it.

    python examples/metric_learning.py
    python examples/metric_learning.py FOLDER [--start dlib_face_recognition_resnet_model_v1.dat]

FOLDER has a folder of pictures for each identity. Without one, scikit-learn's digits stand in.
"""

import argparse
import sys

import numpy as np
from sklearn.datasets import load_digits

import nettk as nt
import solvers

PER_CLASS, CLASSES_IN_A_BATCH = 5, 8


def small_net(shape):
    layers = [nt.Normalize(128, 256), nt.RandomCrop(shape[1:], padding=shape[1] // 16)]
    for filters in 16, 32, 64:
        layers += [nt.Conv(filters, 3, padding=1, bias=False), nt.BatchNorm(), nt.ReLU(), nt.MaxPool(2)]
    return nt.Net([*layers, nt.Flatten(), nt.Dense(32), nt.L2Normalize()], shape, nt.MetricLoss())


def pairs_right(net, x, y):
    """The mean of two shares: of matching pairs within the loss's threshold, and of other pairs beyond it."""
    vectors, (first, second) = net(x), np.triu_indices(len(y), 1)
    is_near = np.linalg.norm(vectors[first] - vectors[second], axis=1) < net.loss.threshold
    is_same = y[first] == y[second]
    return (is_near[is_same].mean() + 1 - is_near[~is_same].mean()) / 2


def held_out(y, most=500):
    """A third of the pictures of each identity that has six or more, so that some pairs match."""
    rows = [np.flatnonzero(y == label) for label in np.unique(y)]
    chosen = [own[::3][:40] for own in rows if len(own) >= 6]
    if len(chosen) < 2:
        sys.exit("At least two identities need six pictures each.")
    return np.isin(np.arange(len(y)), np.concatenate(chosen)[:most])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--start", help="a net from dlib to fine-tune")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    if args.start and not args.folder:
        parser.error("--start needs a folder of pictures")
    try:
        net = (
            nt.import_dlib(args.start) if args.start else small_net((3, 48, 48) if args.folder else (1, 8, 8))
        )
        if args.folder:
            pictures = nt.ImageFolder(args.folder, [size or 150 for size in net.input_shape[1:]])
            x, y = pictures.x[:], pictures.y
        else:
            x, y = load_digits(return_X_y=True)
            x = x.reshape(-1, 1, 8, 8) * 15
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    test = held_out(y)
    print(f"held-out pairs told rightly before: {pairs_right(net, x[test], y[test]):.1%}")
    net.unfreeze("*")  # dlib's `affine` layers arrive frozen
    trainer = nt.Trainer(
        net,
        solvers.Adam(2e-5 if args.start else 3e-3),
        batch_size=PER_CLASS * min(CLASSES_IN_A_BATCH, len(set(y))),
        schedule=nt.schedules.Cosine(),
    )
    trainer.fit(x[~test], y[~test], steps=args.steps, per_class=PER_CLASS)
    print(f"held-out pairs told rightly after: {pairs_right(net, x[test], y[test]):.1%}")


if __name__ == "__main__":
    main()
