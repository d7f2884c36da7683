"""Squeeze Fashion-MNIST's pictures through 32 numbers, and save a picture of what comes back.

python examples/autoencoder.py [FOLDER] [--picture autoencoder.png]
"""

import argparse

import numpy as np
from fashion_mnist import FOLDER, load
from matplotlib.image import imsave

import nettk as nt
import solvers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=FOLDER)
parser.add_argument("--picture", default="autoencoder.png")
parser.add_argument("--samples", type=int, default=60000)
args = parser.parse_args()
x, x_test = (load(args.folder, part)[0][: args.samples] for part in ("train", "t10k"))

encoder = [nt.Conv(16, 4, 2, 1), nt.ReLU(), nt.Conv(32, 4, 2, 1), nt.ReLU(), nt.Flatten(), nt.Dense(32)]
decoder = [
    *(nt.Dense(32 * 7 * 7), nt.ReLU(), nt.Reshape((32, 7, 7))),
    *(nt.ConvTranspose(16, 4, 2, 1), nt.ReLU(), nt.ConvTranspose(1, 4, 2, 1), nt.Sigmoid()),
]
halves = [nt.Sequential(encoder, name="encoder"), nt.Sequential(decoder, name="decoder")]
net = nt.Net(halves, input_shape=(1, 28, 28), loss=nt.MeanSquaredError())
nt.Trainer(net, solvers.Adam(lr=3e-3), batch_size=64, schedule=nt.schedules.Cosine()).fit(x, x, epochs=3)

print(f"codes have shape {net(x_test, layer='encoder').shape}")
print(
    f"test error: {net.evaluate(x_test, x_test)['loss']:.4f}, against {x_test.var(0).mean():.4f} for the mean picture"
)
sheet = np.vstack([np.hstack(pictures[:12, 0]) for pictures in (x_test, net(x_test[:12]))])
imsave(args.picture, sheet.repeat(3, 0).repeat(3, 1), cmap="gray_r", vmin=0, vmax=1)
print(f"{args.picture} shows originals above their reconstructions")
