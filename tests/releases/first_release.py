"""A program written against nettk 0.1.0, which every later release must run to the same end.

With that release on the path, `python tests/releases/first_release.py` wrote `tests/data/0.1.0/`.
Neither this program nor those files may be edited to make a test pass.
"""

import inspect
import json
import pickle
from pathlib import Path

import numpy as np

import nettk as nt
import solvers

FOLDER = Path(__file__).parents[1] / "data" / "0.1.0"
X = np.sin(np.arange(160.0) ** 2).reshape(40, 4)
Y = np.where(X[:, 0] > X[:, 1], "left", "right")
STOPS = (7, 10, 17)  # inside the first stage, at its end, and inside the second


class GRU(nt.Layer):
    """A user's layer, with a name that nettk did not yet have."""

    gain: float = 1.0

    def build(self, shape):
        self.add_param("weight", shape, init=self.gain)
        return shape

    def forward(self, x, weight):
        return x * weight, lambda dy: (dy * weight, (dy * x).sum(0))


class Muon(solvers.Solver):
    """Likewise a solver."""

    buffers = ("m",)

    def direction(self, w, g, state):
        state.m = 0.5 * state.m + g
        return state.m


class Plain(nt.Activation):
    """This name was taken, by a class that is not public."""

    def function(self, x):
        return np.tanh(x)

    def derivative(self, x, y):
        return 1 - y * y


class OwnTrainer(nt.Trainer):
    """It assigns attributes that a later release might want for itself."""

    def __init__(self, *args, **options):
        self.loss = self.stage = self.finished = self.lr_factor = self.average = self.averaged = "mine"
        super().__init__(*args, **options)


class Stop(Exception):
    pass


def halving(step):
    return 0.5 ** (step / 20)


def trainer(cls=nt.Trainer, **options):
    body = [nt.Dense(5, regularizers=solvers.L2(0.01)), nt.BatchNorm(), Plain(), nt.Dropout(0.1)]
    layers = [nt.Sequential(body, name="body"), GRU(0.5), nt.Dense(2, name="head")]
    net = nt.Net(layers, 4, nt.SoftmaxCrossEntropy(label_smoothing=0.1), device="numpy", dtype="float64")
    options = {"schedule": nt.schedules.Cosine(40, warmup=2), "clip_norm": {GRU: 1}} | options
    return cls(net, solvers.Adam(0.02, eps=1e-3), per_layer={GRU: Muon(0.1)}, batch_size=8, **options)


def two_stages(checkpoint, stop=None):
    def stopping(trainer):
        if trainer.steps == stop:
            raise Stop

    run, options = trainer(checkpoint=checkpoint), {"callbacks": [nt.Callback(stopping, every=1)]}
    run.fit(X, Y, epochs=2, progress=False, **options)
    run.net.replace("head", nt.Dense(2, regularizers=solvers.L1(0.001)))
    run.net.freeze("body")
    run.set_solver("head", solvers.SGD(0.1, momentum=0.9))
    run.lr_scale = 0.5
    run.fit(X, Y[::-1], epochs=5, progress=False, **options)
    return run


def things_to_pickle():
    run, other = trainer(), trainer(schedule=halving, accumulate=2)
    run.fit(X, Y, steps=7, progress=False)
    for _ in range(3):
        other.step(X, Y)
    return {
        "net": run.net,
        "trainer": run,
        "accumulating": other,
        "solver": run.solvers["head"],
        "fresh layers": [nt.Conv(2, 3), nt.Flatten(), nt.Dense(2)],
        "trained layer": run.net["head"],
        "schedules": [nt.schedules.Linear(10), nt.schedules.Plateau(50)],
        "callbacks": [nt.EarlyStopping(2), nt.KeepBest("best.h5")],
        "report": run.report(),
        "range test": run.find_lr(X, Y, steps=10),
        "tuning": run.tune_multipliers(X, Y, steps=10, progress=False),
        "loaded": run.net.load_state_dict(run.net.state_dict()),
    }


def uses_of(things):
    """What the pickled things do next."""
    results = {"outputs": things["net"](X), "schedules": [each(3) for each in things["schedules"]]}
    weight = solvers.Parameter(np.ones((2, 5)))
    weight.grad = 1
    things["solver"].clone().step({"weight": weight})
    results |= {"stepped": weight.value, "state": things["solver"].state["weight"]["m"].copy()}
    things["trainer"].fit(X, Y, epochs=3, progress=False)
    things["accumulating"].step(X, Y)
    fresh = nt.Net(things["fresh layers"], (1, 4), device="numpy")
    results |= {name: things[name].net(X) for name in ("trainer", "accumulating")}
    head = things["trained layer"].params["bias"]
    results |= {"fresh": fresh(X[:, None]), "layer": [*head.value, head.lr_mult, head.wd_mult]}
    results |= {"report": things["report"]["head"]["grad_norm"], "rates": things["range test"].rates}
    return results | {"tuning": list(things["tuning"].multipliers.values())}


def surface():
    """{public name: its arguments as [name, kind, default], or None if it cannot be called}"""
    found = {}

    def note(name, thing):
        try:
            arguments = inspect.signature(thing).parameters.values()
            found[name] = [[x.name, x.kind.name, repr(x.default)] for x in arguments]
        except (TypeError, ValueError):
            found[name] = None

    for module in (nt, nt.schedules, solvers, solvers.presets):
        for name in module.__all__:
            note(path := f"{module.__name__}.{name}", thing := getattr(module, name))
            is_own_class = isinstance(thing, type) and not issubclass(thing, Exception)
            for member in dir(thing) if is_own_class else ():
                if not member.startswith("_"):
                    note(f"{path}.{member}", getattr(thing, member))
    return found


if __name__ == "__main__":
    import first_release as program  # so that the pickles name this module

    assert nt.__version__ == "0.1.0"
    FOLDER.mkdir()
    for stop in STOPS:
        try:
            program.two_stages(FOLDER / f"stopped-{stop}.h5", stop)
        except program.Stop:
            (FOLDER / f"stopped-{stop}.h5.previous").unlink(missing_ok=True)
    net = program.two_stages(None).net
    net.save(FOLDER / "own-classes.h5")
    (FOLDER / "things.pickle").write_bytes(pickled := pickle.dumps(program.things_to_pickle()))
    np.savez_compressed(FOLDER / "results.npz", ending=net(X), **program.uses_of(pickle.loads(pickled)))
    lines = (f"{json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in surface().items())
    (FOLDER / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
