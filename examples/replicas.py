"""The same script on one process or several: each takes a share of every batch.

    mpiexec -n 2 python examples/replicas.py [--epochs 30]

Stop it whenever you like, and run it again on any number of processes: it carries on.
"""

import argparse

from mpi4py import MPI
from sklearn.datasets import load_digits

import nettk as nt
import solvers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

# Every rank loads the same whole data, and builds the same net.
digits = load_digits()
x, y = digits.images[:, None] / 16, digits.target
layers = [nt.Conv(32, 3, padding=1, bias=False), nt.BatchNorm(), nt.ReLU(), nt.MaxPool(2)]
layers += [nt.Flatten(), nt.Dropout(0.2), nt.Dense(10)]
net = nt.Net(layers, input_shape=(1, 8, 8), loss=nt.SoftmaxCrossEntropy())

comm = MPI.COMM_WORLD
trainer = nt.Trainer(net, solvers.AdamW(lr=5e-3), batch_size=128, checkpoint="replicas.h5", comm=comm)
trainer.fit(x[:1536], y[:1536], epochs=args.epochs)

if comm.rank == 0:
    print(f"ranks: {comm.size}, test accuracy: {net.evaluate(x[1536:], y[1536:])['accuracy']:.1%}")
