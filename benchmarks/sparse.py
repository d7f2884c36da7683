"""Sparse training against scikit-learn and PyTorch, by width, and with Hogwild.

python benchmarks/sparse.py [linear] [hidden] [width] [hogwild]

Each contender's time is that of a whole `fit` from fresh weights, with its checks of the data and its planning.
"""

import sys
import time

import numpy as np
from scipy import sparse
from timing import header, restart_fairly, row

import nettk as nt
import solvers

WIDTH, ENTRIES, BATCH, HIDDEN = 2**18, 50, 128, 32
SAMPLES, HELD_OUT, EPOCHS = 200_000, 20_000, 3
RATE = 0.1


def data(width):
    """Half of a row's columns are drawn evenly and half by Zipf's law, as with words. A noisy linear rule labels it."""
    rng, count = np.random.default_rng(0), SAMPLES + HELD_OUT
    ends = np.concatenate([[0], rng.poisson(ENTRIES, count).cumsum()])
    ranks = np.where(
        rng.random(ends[-1]) < 0.5, rng.random(ends[-1]) * width, width ** rng.random(ends[-1]) - 1
    )
    columns = rng.permutation(width).astype(np.int32)[ranks.astype(int)]
    x = sparse.csr_matrix((np.full(ends[-1], ENTRIES**-0.5, np.float32), columns, ends), (count, width))
    x.sum_duplicates()
    scores = x @ rng.normal(size=width) + rng.normal(0, 0.1, count)
    y = (scores > np.median(scores)).astype(np.int64)
    return x[:SAMPLES], y[:SAMPLES], x[SAMPLES:], y[SAMPLES:]


# A contender prepares what is not timed, and returns its training and its predicting function.


def ours(hidden, hogwild=None, epochs=EPOCHS):
    def prepare(x, y):
        first = nt.Dense(hidden or 1, lazy=True)
        layers = [first, nt.ReLU(), nt.Dense(1)] if hidden else [first]
        net = nt.Net(layers, x.shape[1], nt.BinaryCrossEntropy(), device="cpu")
        trainer = nt.Trainer(
            net, solvers.Adagrad(RATE if hidden else 1, initial_accumulator=1e-6), batch_size=BATCH
        )
        return lambda: trainer.fit(x, y, epochs=epochs, progress=False, hogwild=hogwild), net.predict

    return prepare


def scikit_learn(alpha, epochs):
    from sklearn.linear_model import SGDClassifier

    def prepare(x, y):
        model = SGDClassifier(alpha=alpha, max_iter=epochs, tol=None, shuffle=True, random_state=0)
        return lambda: model.fit(x, y), model.predict

    return prepare


def pytorch(x, y):
    import torch

    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    bag = torch.nn.EmbeddingBag(x.shape[1], HIDDEN, mode="sum", sparse=True, include_last_offset=True)
    torch.nn.init.uniform_(bag.weight, -(x.shape[1] ** -0.5), x.shape[1] ** -0.5)
    bias, head = torch.zeros(HIDDEN, requires_grad=True), torch.nn.Linear(HIDDEN, 1)
    solver = torch.optim.Adagrad([bag.weight, bias, *head.parameters()], RATE, initial_accumulator_value=1e-6)

    def outputs(rows):
        return head(torch.relu(bag(*map(torch.from_numpy, (rows.indices, rows.indptr, rows.data))) + bias))[
            :, 0
        ]

    def train():
        for epoch in range(EPOCHS):
            order = np.random.default_rng(epoch).permutation(len(y))
            rows, labels = x[order], torch.from_numpy(np.float32(y[order]))
            for start in range(0, len(y), BATCH):
                batch = slice(start, start + BATCH)
                solver.zero_grad()
                torch.nn.functional.binary_cross_entropy_with_logits(
                    outputs(rows[batch]), labels[batch]
                ).backward()
                solver.step()

    return train, lambda rows: (outputs(rows) > 0).numpy()


def compare(contenders, rounds):
    """Prints each one's best round of those in which all take a turn, and its time over the first one's."""
    best, accuracy = dict.fromkeys(contenders, np.inf), {}
    for _ in range(rounds):
        for name, (prepare, (x, y, x_test, y_test)) in contenders.items():
            train, predict = prepare(x, y)
            start = time.perf_counter()
            train()
            best[name] = min(best[name], time.perf_counter() - start)
            accuracy[name] = np.mean(predict(x_test) == y_test)
    header("", "Seconds", "Time over the first", "Accuracy")
    for name, seconds in best.items():
        ratio = seconds / next(iter(best.values()))
        row(name, f"{seconds:.3g}", f"{ratio:.2f}", f"{accuracy[name]:.1%}")


def main(parts):
    restart_fairly()
    nt.set_threads(1)
    usual = data(WIDTH)
    hidden = {f"nettk, {HIDDEN} hidden units": (ours(HIDDEN), usual)}
    if "linear" in parts:
        linear = {  # each alpha is the most accurate of 1e-4, 1e-5, 3e-6 and 1e-6
            "SGDClassifier, 3 epochs": scikit_learn(3e-6, 3),
            "SGDClassifier, 10 epochs": scikit_learn(1e-6, 10),
            "nettk, 1 epoch": ours(0, epochs=1),
            "nettk, 3 epochs": ours(0, epochs=3),
            "nettk, 10 epochs": ours(0, epochs=10),
        }
        compare({name: (prepare, usual) for name, prepare in linear.items()}, 5)
    if "hidden" in parts:
        compare(hidden | {"PyTorch, sparse EmbeddingBag": (pytorch, usual)}, 2)
    if "width" in parts:
        compare(hidden | {"ten times the columns": (ours(HIDDEN), data(10 * WIDTH))}, 3)
    if "hogwild" in parts:
        compare({"hogwild=2": (ours(HIDDEN, 2), usual)} | hidden, 5)


if __name__ == "__main__":
    main(sys.argv[1:] or ["linear", "hidden", "width", "hogwild"])
