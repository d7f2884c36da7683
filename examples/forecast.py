"""Forecast a series with a GRU, and say how sure it is: a loss of one's own gives three quantiles."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import nettk as nt

PAST, AHEAD, QUANTILES = 48, 6, (0.1, 0.5, 0.9)


class Pinball(nt.Loss):
    """It is least when a share quantiles[k] of the targets lies below output k."""

    quantiles: tuple[float, ...]

    def target_shape(self, shape):
        return (1,)

    def function(self, outputs, targets):
        error, shares = targets - outputs, np.array(self.quantiles)
        return np.maximum(shares * error, (shares - 1) * error).mean(1)


# A made-up hourly load, with a daily and a weekly rhythm, and more noise by day. Put your own series here.
hours = np.arange(8000)
day, week = np.sin(2 * np.pi * hours / 24), np.sin(2 * np.pi * hours / 168)
series = day + 0.5 * week + (0.2 + 0.15 * day) * np.random.default_rng(0).standard_normal(len(hours))

windows = sliding_window_view(series, PAST + AHEAD)
x, y = windows[:, :PAST, None], windows[:, -1]  # a sequence is (length, features)
train, test = slice(None, 6000), slice(6000 + PAST + AHEAD, None)  # no hour is in both

net = nt.Net([nt.GRU(32, sequence=False), nt.Dense(len(QUANTILES))], (PAST, 1), Pinball(QUANTILES))
nt.Trainer(net, batch_size=64).fit(x[train], y[train], epochs=6)

low, median, high = net(x[test]).T
yesterday = x[test, AHEAD - 25, 0]
print(
    f"mean error: {abs(median - y[test]).mean():.3f}, against {abs(yesterday - y[test]).mean():.3f} a day back"
)
print(f"inside the 80% band: {((low < y[test]) & (y[test] < high)).mean():.1%}")
