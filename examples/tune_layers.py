"""A badly scaled net on scikit-learn's digits: see what is wrong with it, and mend it.

python examples/tune_layers.py [--plots FOLDER]
"""

import argparse
import copy
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nettk as nt
import solvers

STEPS = 400


def badly_scaled():
    """One layer's weights start 100 times too large and the next one's 100 times too small.

    The outputs are of a normal size, so the loss gives no hint. But no single rate suits both layers.
    """
    layers = [
        nt.Dense(24, name="large"),
        nt.ReLU(),
        nt.Dense(24, name="small"),
        nt.ReLU(),
        nt.Dense(10, name="head"),
    ]
    net = nt.Net(layers, input_shape=64, loss=nt.SoftmaxCrossEntropy())
    net["large"].params["weight"].value *= 100
    net["small"].params["weight"].value /= 100
    return net


def trained(trainer, data, test):
    """A copy, so that the same start can be used again."""
    trainer = copy.copy(trainer)
    trainer.fit(*data, steps=STEPS, validation=test, progress=False)
    print(f"{trainer.report()}\ntest accuracy: {trainer.net.evaluate(*test)['accuracy']:.1%}")
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plots", type=Path, help="a folder to draw the results in")
    args = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    trainer = nt.Trainer(badly_scaled(), solvers.SGD(momentum=0.9), batch_size=32)

    print("1. Find a rate")
    rates = trainer.find_lr(x, y)
    print(rates)
    trainer.lr_scale = rates.lr_scale or 1

    print("\n2. Train, and see what each layer does")
    before = trained(trainer, (x, y), (x_test, y_test))

    print("\n3. Tune the multipliers")
    tuning = trainer.tune_multipliers(x, y, steps=STEPS, apply=True)
    print(tuning)

    print("\n4. Train again from the same start")
    after = trained(trainer, (x, y), (x_test, y_test))

    if args.plots:
        args.plots.mkdir(parents=True, exist_ok=True)
        for name, result in {"rates": rates, "before": before, "tuning": tuning, "after": after}.items():
            result.plot(args.plots / f"{name}.png")


if __name__ == "__main__":
    main()
