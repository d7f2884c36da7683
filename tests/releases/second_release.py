"""Scripts written for release 0.2.0. Run under that release, this file wrote what is in `FOLDER`."""

from contextlib import suppress
from pathlib import Path

import numpy as np

import nettk as nt
import solvers

FOLDER = Path(__file__).parents[1] / "data" / "0.2.0"
X = np.sin(np.arange(80 * 40) ** 2.0).reshape(80, 1, 40)
Y = (X[:, 0, :2].sum(1) > 0).astype(int)
SOLVERS = {"chosen": None, "whitened": solvers.WhitenedAdam(0.02, rank=2, every=3)}


def script(name, checkpoint, callbacks=()):
    layers = [nt.Conv(2, 3), nt.Tanh(), nt.Flatten(), nt.Dense(2)]
    net = nt.Net(layers, (1, 40), nt.SoftmaxCrossEntropy(), device="numpy", dtype="float64")
    trainer = nt.Trainer(net, SOLVERS[name], batch_size=16, checkpoint=checkpoint)
    trainer.fit(X, Y, epochs=2, callbacks=callbacks, progress=False)
    return net(X)


def interrupt(trainer):
    raise KeyboardInterrupt


if __name__ == "__main__":
    FOLDER.mkdir()
    np.savez(FOLDER / "endings.npz", **{name: script(name, None) for name in SOLVERS})
    for name in SOLVERS:
        with suppress(KeyboardInterrupt):
            script(name, FOLDER / f"{name}.h5", [nt.Callback(interrupt, every=3)])
