"""A trainer that chose its own solvers under release 0.3.9, and was pickled, ends as it would have there.

Run under that release, this file wrote the pickle.
"""

import copy
import pickle
from pathlib import Path

import numpy as np

import nettk as nt

PATH = Path(__file__).parents[1] / "data" / "0.3.9" / "chosen.pickle"
X = 50 * np.sin(np.arange(64 * 4) ** 2.0).reshape(64, 4)


def trained(trainer, epochs):
    trainer.fit(X, X[:, :1], epochs=epochs, progress=False)
    return trainer


def test_it_loads_and_carries_on():
    trainer, outputs = pickle.loads(PATH.read_bytes())
    np.testing.assert_allclose(trained(trainer, 4).net(X), outputs, rtol=1e-6, atol=1e-9)


if __name__ == "__main__":
    layers = [nt.Dense(4), nt.Tanh(), nt.Dense(1)]
    net = nt.Net(layers, 4, nt.MeanSquaredError(), device="numpy", dtype="float64")
    trainer = trained(nt.Trainer(net, batch_size=16), 3)
    PATH.parent.mkdir()
    PATH.write_bytes(pickle.dumps((trainer, trained(copy.copy(trainer), 4).net(X))))
