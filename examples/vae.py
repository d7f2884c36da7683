"""A variational autoencoder on Fashion-MNIST: two losses, and new pictures from its decoder alone.

python examples/vae.py [FOLDER] [--picture vae.png]
"""

import argparse

import numpy as np
from fashion_mnist import FOLDER, load
from matplotlib.image import imsave

import nettk as nt

CODE = 16


class Draw(nt.Layer):
    """From means and log variances, a code: a normal draw in training, and otherwise the mean."""

    def function(self, x, training, rng):
        mean, log_variance = np.split(x, 2, axis=1)
        return mean + np.exp(log_variance / 2) * rng.standard_normal(mean.shape) if training else mean


class Divergence(nt.Loss):
    """Kullback and Leibler's, of the code's distribution from the standard normal. It needs no targets."""

    def function(self, outputs):
        mean, log_variance = np.split(outputs, 2, axis=1)
        return (mean**2 + np.exp(log_variance) - log_variance - 1).sum(1) / 2


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=FOLDER)
parser.add_argument("--picture", default="vae.png")
parser.add_argument("--samples", type=int, default=60000)
args = parser.parse_args()
x, x_test = (load(args.folder, part)[0][: args.samples] for part in ("train", "t10k"))

encoder = [nt.Flatten(), nt.Dense(256), nt.SiLU(), nt.Dense(2 * CODE)]
decoder = [nt.Dense(256), nt.SiLU(), nt.Dense(28 * 28), nt.Reshape((1, 28, 28))]
net = nt.Net(
    [nt.Sequential(encoder, name="code"), Draw(), nt.Sequential(decoder, name="picture")],
    input_shape=(1, 28, 28),
    loss={"code": Divergence(), "picture": nt.BinaryCrossEntropy()},
    loss_weights={"picture": 28 * 28},  # that loss is a mean over the pixels, and the bound wants their sum
)
nt.Trainer(net, batch_size=64).fit(x, {"picture": x}, epochs=8)

decode = net.part("picture", "picture")
copies = nt.ops.sigmoid(net(x_test)["picture"])
inventions = nt.ops.sigmoid(decode(np.random.default_rng(0).standard_normal((12, CODE))))
print(
    f"test error: {np.mean((copies - x_test) ** 2):.4f}, against {x_test.var(0).mean():.4f} for the mean picture"
)

sheet = np.vstack([np.hstack(pictures[:12, 0]) for pictures in (x_test, copies, inventions)])
imsave(args.picture, sheet.repeat(3, 0).repeat(3, 1), cmap="gray_r", vmin=0, vmax=1)
print(f"{args.picture} shows originals, their reconstructions, and pictures from random codes")
