"""The nets of dlib's example programs, against what dlib makes of them."""

import sys
from math import prod

import numpy as np
import pytest
from support import ROOT
from support.dlib_files import FOLDER

import nettk as nt
import solvers

sys.path.insert(0, str(ROOT / "examples"))

import dlib_nets  # noqa: E402

DLIB = {
    name: np.array(numbers, float)
    for name, *numbers in map(str.split, (FOLDER / "examples.txt").read_text().splitlines())
}


def series(count):
    """As `fill` in examples.cpp."""
    return np.resize(np.float32(np.arange(10007) ** 2 % 10007 / 5003 - 1), count)


def dlibs_outputs_from(net):
    """Those that examples.cpp prints, with its weights and inputs."""
    arrays, is_text = net.state_dict(), isinstance(net.layers[0], nt.Embedding)
    for path, layer in net.select("*").items():
        if isinstance(layer, nt.Dense | nt.Conv | nt.ConvTranspose | nt.Embedding) and layer.name != "gain":
            weight, count = arrays[f"{path}.weight"], sum(x.value.size for x in layer.params.values())
            flat = series(count) * (1 if isinstance(layer, nt.Embedding) else count**-0.25)
            (weight.T if isinstance(layer, nt.Dense) else weight).flat = flat[: weight.size]
            arrays |= {f"{path}.bias": flat[weight.size :]} if "bias" in layer.params else {}
    net.load_state_dict(arrays)
    x = (1 + series(2 * prod(net.input_shape)).reshape(2, *net.input_shape)) / 2
    if isinstance(scaling := net.layers[0], nt.Normalize):
        x = x * scaling.std + np.reshape(scaling.mean, (-1, 1, 1))
    y = (net(np.floor(256 * x)) if is_text else net(x, training=True)).ravel()
    return y[np.arange(20) * y.size // 20]


@pytest.mark.parametrize("name", DLIB)
def test_at_dlibs_own_size(name):
    net, (count, *shape), outputs = getattr(dlib_nets, name)(device="cpu"), DLIB[name][:4], DLIB[name][4:]
    uncounted = 257 * 64 if name == "transformer" else 0  # dlib leaves out its embeddings
    assert sum(x.value.size for x in net.params.values()) == count + uncounted
    assert [*net.output_shape, 1, 1][:3] == shape
    np.testing.assert_allclose(dlibs_outputs_from(net), outputs, rtol=0, atol=1e-4 * abs(outputs).max())


SMALL = {
    "lenet": {},
    "inception": {},
    "residual_digits": {"counts": (2, 1)},
    "metric": {},
    "faces": {"size": 40, "width": 4, "counts": (1, 1)},
    "resnet34": {"size": 40, "width": 4, "counts": (1, 1), "classes": 3},
    "resnet50": {"size": 40, "width": 2, "counts": (1, 1), "classes": 3},
    "segmentation": {"size": 31, "width": 4, "depth": 2, "count": 1, "classes": 3},
    "transformer": {"length": 5, "width": 8, "heads": 2, "blocks": 2, "vocabulary": 6},
}


@pytest.mark.parametrize("name", SMALL)
def test_it_learns_at_a_small_size(name):
    net, y = getattr(dlib_nets, name)(device="numpy", **SMALL[name]), np.arange(4) % 2
    top = {"transformer": 6, "metric": 2}.get(name, 256)
    x = np.random.default_rng(0).integers(top, size=(4, *net.input_shape))
    if name == "segmentation":
        y = np.broadcast_to(y[:, None, None], (4, *net.output_shape[1:])).copy()
        y[:, 0] = 65535
    trainer = nt.Trainer(net, solvers.Adam(0.01))
    losses = [trainer.step(x, y) for _ in range(12)]
    assert losses[-1] < 0.7 * losses[0]


def test_the_generator_learns_from_the_discriminator():
    maker, judge = (
        dlib_nets.gan_trainer(net(4, device="numpy"), lr=0.03)
        for net in (dlib_nets.generator, dlib_nets.discriminator)
    )
    rng, real = np.random.default_rng(0), np.zeros((4, 1, 28, 28))
    noise = rng.normal(size=(4, 100, 1, 1))
    before = maker.net(noise, training=True).mean()
    for _ in range(12):
        dlib_nets.gan_step(maker, judge, real, rng)
    assert maker.net(noise, training=True).mean() < 0.7 * before  # on its way to the real pictures' black
