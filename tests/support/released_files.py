"""Writes a numbered set of small files, which every later release must read and carry on from.

    cd tests && python -m support.released_files 3

Run it once for each release that changes a version. A set is never rewritten.
"""

import sys
from pathlib import Path

import numpy as np

import nettk as nt
import solvers
from nettk import schedules
from nettk.run.provenance import LatestFit
from support.graphs import rows

RELEASED = Path(__file__).parents[1] / "data" / "released"
SAMPLES, BATCH, STEPS = 10, 4, 4  # which stops inside the second epoch
EPS = 1e-3  # a tiny one would magnify the differences between processors


def images(**options):
    priors = [solvers.L2(0.1, np.full((1, 3, 3), 0.2)), solvers.Orthogonal(0.1)]
    body = [nt.Conv(2, 3, padding="same", groups=2, regularizers=priors), nt.PReLU()]
    layers = [
        nt.Normalize([0.1, 0.2], 2),
        nt.Conv(2, (3, 2), 2, 1, bias=False, name="stem", lr_mult=0.5),
        nt.BatchNorm(window=3),
        nt.Residual(body, [nt.Conv(2, 1, name="still")], name="体"),
        nt.Concat([[nt.MaxPool(2), nt.Upsample(2)], [nt.AvgPool(2), nt.ConvTranspose(1, 2, 2)]]),
        nt.GlobalAvgPool(),
        nt.Dense(3, name="head", bias_lr_mult=2, regularizers=[solvers.L1(0.01), solvers.LowerBound(-0.3)]),
    ]
    net = nt.Net(layers, (2, 7, 6), nt.SoftmaxCrossEntropy([1, 2, 3], 0.1), seed=1, device="numpy")
    net.freeze("体.still")
    per_layer = {
        nt.BatchNorm: solvers.Adagrad(0.05, eps=EPS, momentum=0.5),
        "体": solvers.RMSprop(0.01, eps=EPS, momentum=0.5, centered=True),
        ("head", "stem"): solvers.SGD(0.1, momentum=0.9, nesterov=True),
    }
    solver, schedule = solvers.AdamW(0.02, eps=EPS, amsgrad=True), schedules.Cosine(20, 2)
    return nt.Trainer(net, solver, per_layer=per_layer, schedule=schedule, clip_norm={"head": 0.1}, **options)


def sequences(**options):
    twice = nt.Dense(3, name="twice")
    layers = [nt.Embedding(5, 3), nt.LayerNorm(), twice, nt.GELU(), nt.Sequential([twice, nt.RMSNorm()])]
    layers += [
        nt.Dropout(0.25),
        nt.Reshape((2, -1)),
        nt.Transpose(),
        nt.Softmax(),
        nt.Flatten(),
        nt.BatchNorm(),
        nt.Dense(2),
    ]
    net = nt.Net(layers, 4, nt.BinaryCrossEntropy(), device="numpy", dtype="float64")
    per_layer = {"twice": solvers.Lamb(0.05, eps=EPS), "dense*": solvers.Adadelta(1, eps=EPS)}
    options |= {"per_layer": per_layer, "schedule": schedules.Linear(20), "accumulate": 2, "seed": 5}
    return nt.Trainer(net, solvers.Adam(0.02, eps=EPS), **options)


def pictures(**options):
    layers = [
        nt.RandomFlip(),
        nt.RandomCrop(4, 1),
        nt.Conv(2, 2),
        nt.GroupNorm(2),
        nt.Mish(),
        nt.Resize((2, 2)),
    ]
    layers += [nt.ClippedReLU(), nt.Flatten(), nt.Dense(3), nt.SmeLU(), nt.L2Normalize()]
    net = nt.Net(layers, (1, 5, 5), nt.MetricLoss(), device="numpy")
    return nt.Trainer(net, solvers.SGD(0.1), **options)


def chosen(**options):
    net = nt.Net(
        [nt.Conv(2, 3), nt.Tanh(), nt.GlobalAvgPool(), nt.Dense(1)], (1, 104), nt.Huber(), device="numpy"
    )
    return nt.Trainer(net, **options)


def looped(**options):
    trainer = nt.Trainer(nt.Net([nt.Dense(1)], 2, nt.Huber(), device="numpy"), **options)
    for _ in range(2):
        trainer.step(np.full((8, 2), 30.0), np.full((8, 1), 40.0))
    return trainer


def twins(**options):
    return nt.Trainer(
        nt.Net([nt.Dense(2)], 3, nt.BarlowTwins(), device="numpy"), solvers.SGD(0.01), **options
    )


def recurrent(**options):
    layers = [nt.Dense(2), nt.Positions(4), nt.Attention(2, True), nt.GRU(2), nt.LSTM(2, False), nt.Dense(1)]
    return nt.Trainer(nt.Net(layers, (3, 1), nt.FocalLoss(), device="numpy"), solvers.SGD(0.1), **options)


def graph(**options):
    layers = [nt.From("b"), nt.Take([1, 0]), nt.Multiply([[], [nt.From("a"), nt.Dense(2)]], name="both")]
    layers += [nt.Dense(1, name="one"), nt.From("both"), nt.Take(slice(1, None)), nt.Dense(2, name="two")]
    losses = {"one": nt.Huber(), "two": nt.SoftmaxCrossEntropy()}
    net = nt.Net(layers, {"b": 3, "a": 1}, losses, loss_weights={"one": 0.5}, device="numpy")
    return nt.Trainer(net, solvers.Adam(0.02, eps=EPS), accumulate=2, **options)


def small(activations, loss, solver, schedule, **chosen):
    def trainer(**options):
        net = nt.Net([nt.Dense(3), *(cls() for cls in activations), nt.Dense(1)], 2, loss(), device="numpy")
        return nt.Trainer(net, solver, schedule=schedule, **chosen, **options)

    return trainer


RUNS = {
    "images": images,
    "sequences": sequences,
    "pictures": pictures,
    "recurrent": recurrent,
    "tolerant": small([], nt.EpsilonInsensitive, solvers.SGD(0.1), None),
    "twins": twins,
    "chosen": chosen,
    "looped": looped,
    "graph": graph,
    "matrices": small(
        [nt.Tanh],
        nt.Huber,
        solvers.WhitenedAdam(eps=EPS, rank=1, every=5),
        None,
        per_layer={"dense2": solvers.Muon(0.02, vector_eps=EPS)},
    ),
    "tracked": small(
        [nt.Tanh],
        nt.Huber,
        solvers.WhitenedAdam(eps=EPS, rank=1, tracked=True, every=5),
        None,
        per_layer={"dense2": solvers.WhitenedAdam(eps=EPS, full_size=8, left_power=0.15)},
    ),
    "hinge": small([nt.ReLU], nt.Hinge, solvers.SGD(0.1), schedules.OneCycle(20), on_nonfinite="rollback"),
    "huber": small([nt.LeakyReLU, nt.ELU], nt.Huber, solvers.SGD(0.1), schedules.Step(2, 0.5), loss_scale=8),
    "plateau": small([nt.SiLU], nt.MeanSquaredError, solvers.SGD(0.1), schedules.Plateau(50), clip_norm=1),
    "lbfgs": small([nt.Tanh], nt.MeanSquaredError, solvers.LBFGS(0.1, max_iter=1), schedules.Exponential(9)),
    "bfloat16": small(
        [nt.Sigmoid],
        nt.Huber,
        solvers.SGD(0.01, momentum=0.9, state_dtype="bfloat16"),
        schedules.Table(np.linspace(1, 0.1, 20)),
    ),
}


def data_for(net):
    rng = np.random.default_rng(0)
    if net.loss_weights:
        x = {name: rng.random((SAMPLES, *shape), np.float32) for name, shape in net.input_shape.items()}
        return x, {"one": x["a"], "two": np.resize(["no", "yes"], SAMPLES)}
    shape = (SAMPLES, *net.input_shape)
    x = rng.integers(5, size=shape) if isinstance(net.layers[0], nt.Embedding) else rng.normal(size=shape)
    if isinstance(net.loss, nt.SoftmaxCrossEntropy):
        return np.float32(x), np.resize(["chat", "犬", "Vogel"], SAMPLES)
    if isinstance(net.loss, nt.MetricLoss | nt.BarlowTwins):
        return np.float32(x), np.resize([0, 1], SAMPLES)
    labels = [-1, 1] if isinstance(net.loss, nt.Hinge) else [0, 1]
    return np.float32(x), rng.choice(labels, (SAMPLES, *net.output_shape))


def begun(name):
    """The run as it is saved, and its data."""
    trainer = RUNS[name](batch_size=BATCH)
    x, y = data_for(trainer.net)
    if not trainer.steps:
        trainer.fit(x, y, steps=STEPS, validation=(x, y), progress=False)
    if trainer.accumulate > 1:
        trainer.step(rows(x, slice(BATCH)), rows(y, slice(BATCH)))  # half of an update
    return trainer, x, y


def results(trainer, x, y):
    """Its outputs, and then its weights after the next step."""
    found = {"outputs": trainer.net(x), "predictions": trainer.net.predict(x)}
    trainer.fit(x, y, steps=trainer.steps + 1, progress=False)
    return flattened(found) | trainer.net.state_dict()


def flattened(arrays):
    """A dict among them gives keys such as "x:name"."""
    named = {key: x for key, x in arrays.items() if isinstance(x, dict)}
    inner = {f"{key}:{name}": x for key, each in named.items() for name, x in each.items()}
    return {key: x for key, x in arrays.items() if key not in named} | inner


def popped(arrays, key):
    """The inverse of `flattened`, for one key."""
    names = [name for name in arrays if name.startswith(f"{key}:")]
    return {name.partition(":")[2]: arrays.pop(name) for name in names} or arrays.pop(key)


def write(folder):
    folder.mkdir(parents=True)  # never over an existing set
    for name in RUNS:
        trainer, x, y = begun(name)
        if name == "huber":  # as only a trainer with a checkpoint would record
            trainer._run_state.provenance.latest_fit = LatestFit(0, 0, (None, STEPS), {"loss_scale": "8.0"})
            trainer._run_state.provenance.unnamed_fit = LatestFit(0, 0, (1, None), {})
        trainer.save(folder / f"{name}.h5")
        if name == "images":
            trainer.net.save(folder / f"{name}.model.h5")
        np.savez_compressed(folder / f"{name}.npz", **flattened({"x": x, "y": y}), **results(trainer, x, y))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    if (target := RELEASED / sys.argv[1]).exists():
        sys.exit(f"{target} exists, and released files are never rewritten; take the next number")
    write(target)
