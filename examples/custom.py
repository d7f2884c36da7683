"""Your own layer and your own solver, each in plain NumPy. Both run on a GPU too, and are saved with the run."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import nettk as nt
import solvers


class Gated(nt.Layer):
    """y = (x·weight + bias)·tanh(x·gate)"""

    outputs: int

    def build(self, shape):
        self.add_param("weight", (self.outputs, shape[0]))
        self.add_param("gate", (self.outputs, shape[0]))
        self.add_param("bias", (self.outputs,), init=0.0)

    def function(self, x, weight, gate, bias):
        return (x @ weight.T + bias) * np.tanh(x @ gate.T)


class Lion(solvers.Solver):
    """Steps by the sign of a blend of the gradient and its average. Chen et al., 2023."""

    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    decoupled: bool = True

    buffers = ("m",)

    def direction(self, w, g, state):
        beta1, beta2 = self.betas
        d = np.sign(beta1 * state.m + (1 - beta1) * g)
        state.m = beta2 * state.m + (1 - beta2) * g
        return d


if __name__ == "__main__":
    nt.check_layer(Gated(3), input_shape=5)  # numerical gradients, and a trip through a file

    x, y = load_digits(return_X_y=True)
    net = nt.Net([Gated(64, bias_lr_mult=2), nt.Dense(10)], input_shape=64, loss=nt.SoftmaxCrossEntropy())
    trainer = nt.Trainer(net, Lion(lr=2e-3, weight_decay=0.5), batch_size=50, schedule=nt.schedules.Cosine())
    trainer.fit(x[::2] / 16, y[::2], epochs=30)
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(Path(folder, "run.h5"))
        print(
            f"held-out accuracy: {nt.load(Path(folder, 'run.h5')).evaluate(x[1::2] / 16, y[1::2])['accuracy']:.1%}"
        )
