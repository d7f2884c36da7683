"""What a fully convolutional net pays for an image size that it has not met, and its memory over many sizes.

python benchmarks/sizes.py [SIZES]     Run it twice: the first run also compiles.
"""

import resource
import sys

import numpy as np
from timing import header, row, seconds

import nettk as nt


def main(count):
    layers = [
        nt.Conv(16, 5, 2),
        nt.BatchNorm(),
        nt.ReLU(),
        nt.Conv(32, 3, padding=1),
        nt.ReLU(),
        nt.MaxPool(2),
    ]
    net, rng = nt.Net([*layers, nt.Conv(1, 3)], (3, None, None), device="cpu"), np.random.default_rng(0)
    sizes, times = np.transpose(np.divmod(rng.permutation(200 * 200)[:count], 200)) + 40, []
    header("Sizes", "Median s", "Slowest s", "Peak MB")
    for size in sizes:
        image = rng.random((1, 3, *size), np.float32)
        times.append(seconds(lambda image=image: net(image)))
        if len(times) % (count // 5) == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            row(len(times), f"{np.median(times):.3f}", f"{max(times):.3f}", peak)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
