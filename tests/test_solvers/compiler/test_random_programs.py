"""Seeded random programs and nets, since a code generator's faults lie in combinations that nobody lists.

RANDOM_SEEDS=100-5000 runs those seeds in place of the usual few. Do so after changing the kernels.
"""

import copy
import os
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from support import PROCESSORS, host, plan_afresh, use_processor

import nettk as nt
from nettk.layers import conv
from nettk.layers.strips import Strips
from nettk.layers.winograd import Tiles
from nettk.net import model_of
from solvers.compiler import Plan, backend_for
from solvers.compiler.cpu import chains, chunks


def seeds(usual):
    return range(*map(int, os.environ.get("RANDOM_SEEDS", f"0-{usual}").split("-")))


@pytest.fixture(params=["numpy", "cpu", "cuda", *PROCESSORS[:3]])
def target(request, monkeypatch):
    """Each back end, and the CPU's at each vector width."""
    if request.param in PROCESSORS:
        use_processor(request.param, monkeypatch)
        return "cpu"
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture(autouse=True)
def _eager_chains(seed, monkeypatch):
    """For two seeds in three, kernels form chains even where that does not pay; for one, slices share sums."""
    if seed % 3 != 1:
        plan_afresh(monkeypatch)
        monkeypatch.setattr(chains, "WORTHWHILE", 0)
    if seed % 3 == 2:
        for name, value in {"FEWEST_SLICES": 2, "USUAL_SLICES": 2, "SLICE": 1}.items():
            monkeypatch.setattr(chains, name, value)


def any_method(seed, direct, weight):
    """Winograd's method in any form that can serve, whatever it costs. The reference stays direct."""
    forms = [(kind, side) for kind in (Strips, Tiles) for side in kind.costs(direct)]
    if not forms or direct.groups > 1 or direct.plan.backend.lanes == 1:
        return direct
    kind, side = forms[-seed % len(forms)]
    return kind(direct, weight, side)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def program(rng, dtype, lift):
    """Some results. It is given NumPy's arrays or traced ones by `lift`, and makes the same choices for both."""
    shape = (10**6,)
    while np.prod(shape) > pick(rng, 300, 5000, 100_000):
        shape = tuple(
            pick(rng, 1, 2, 2, 3, 4, 6, 9, 16, 17, 32, 48, 67, 130) for _ in range(rng.integers(1, 6))
        )

    def operand():
        """Any order in memory, with gaps, in blocks, or repeated. It is positive, so that no sum cancels."""
        own = [pick(rng, size, size, 1) for size in shape]
        blocks = [pick(rng, 1, 1, *(n for n in (2, 3, 16) if size % n == 0)) for size in own]
        cut = [n for size, block in zip(own, blocks, strict=True) for n in (size // block, block)]
        order, gap = rng.permutation(len(cut)), pick(rng, 1, 1, 1, 2)
        memory = lift(rng.uniform(0.2, 1.5, [*np.take(cut, order), gap]).astype(dtype))[..., 0]
        x = memory.transpose(np.argsort(order).tolist()).reshape(own)
        return np.broadcast_to(x, shape) if isinstance(x, np.ndarray) else x.broadcast_to(shape)

    values = [operand() for _ in range(rng.integers(1, 4))]
    for _ in range(rng.integers(1, 6)):
        a, b = pick(rng, *values, values[-1]), pick(rng, *values, operand())
        value = pick(rng, np.add, np.multiply, np.multiply, np.maximum, lambda a, b: a)(a, b)
        axes = tuple(np.flatnonzero(rng.integers(2, size=len(shape))).tolist())
        if (how := pick(rng, "mean", "mean", "max", "stored", None)) == "stored":
            value = value if isinstance(value, np.ndarray) else value.stored()
        elif how:
            value = getattr(value, how)(axes, keepdims=True)
        values.append(value)
    return values[-pick(rng, 1, 2, 3) :]


@pytest.mark.parametrize("seed", seeds(30))
def test_a_program_gives_what_numpy_does(target, seed):
    backend, dtype = backend_for(target), [np.float32, np.float64][seed % 3 == 0]
    plan = Plan(backend, dtype)
    expected = program(np.random.default_rng(seed), dtype, lambda x: x.astype(float))
    results = program(np.random.default_rng(seed), dtype, lambda x: plan.array(backend.copy_of(x)))
    found = [backend.zeros(x.shape, dtype) for x in expected]
    for array, result in zip(found, results, strict=True):
        plan.assign((plan.array(array), result))
    backend.program(plan.compile())(2)
    for array, values in zip(found, expected, strict=True):
        np.testing.assert_allclose(backend.read(array), values, rtol=2000 * np.finfo(dtype).eps)


def random_layer(rng, shape, depth):
    def one(*choices):
        return pick(rng, *choices)

    def each(*choices):
        return tuple(one(*choices) for _ in shape[1:])

    def chain(most):
        return random_layers(rng, shape, rng.integers(most + 1), depth + 1)

    makers = [
        lambda: nt.Conv(
            one(1, 2, 3, 6, 16, 17, 32),
            each(1, 2, 3, 5),
            each(1, 1, 2, 3),
            one(0, 1, "same"),
            each(1, 1, 2),
            one(1, 1, 2, shape[0]),
        ),
        lambda: nt.Conv(shape[0], each(1, 3), padding="same", groups=one(1, shape[0])),
        lambda: nt.ConvTranspose(one(1, 3, 16), each(1, 2, 3), each(1, 2), one(0, 1)),
        lambda: one(nt.MaxPool, nt.AvgPool)(each(1, 2, 2, 3, 4), one(None, None, 1, 2), one(0, 0, 1)),
        lambda: one(nt.BatchNorm, nt.LayerNorm, nt.RMSNorm)(0.1),
        lambda: one(nt.BatchNorm, nt.LayerNorm, nt.RMSNorm)(0.1),
        lambda: one(nt.Tanh, nt.GELU, nt.SiLU, nt.ELU, nt.PReLU, nt.Softmax)(),
        lambda: one(nt.Flatten, nt.GlobalAvgPool, nt.GlobalAvgPool, nt.Transpose)(),
        lambda: one(
            nt.Dropout(0.3), nt.Upsample(each(1, 2, 3)), nt.Reshape(one((2, -1), (-1, 2, 2), (1, -1)))
        ),
        lambda: nt.Dense(one(1, 4, 6, 16, 30, shape[-1])),
        lambda: nt.Residual(chain(2), chain(1)),
        lambda: nt.Concat([chain(2) for _ in range(one(1, 2, 3))]),
    ]
    return one(*makers[: None if depth < 2 else -2])()


def random_layers(rng, shape, count, depth=0):
    layers, first = [], shape
    while len(layers) < count:
        with suppress(ValueError):  # it does not fit
            layer = random_layer(rng, shape, depth)
            output = nt.Net([x.clone() for x in (*layers, layer)], first, device="numpy").output_shape
            if np.prod(output) <= 3000:
                layers, shape = [*layers, layer], output
    return layers


@pytest.mark.parametrize("seed", seeds(6))
def test_a_net_has_the_references_outputs_and_true_gradients(target, seed, monkeypatch):
    """In float64, where rounding can hide nothing."""
    if seed % 2:
        plan_afresh(monkeypatch)
        monkeypatch.setattr(chunks, "CALL", 0)  # skip padding even where it does not pay
    if seed % 4 > 1:
        monkeypatch.setattr(conv, "_cheapest", partial(any_method, seed))
    rng = np.random.default_rng(seed)
    shape = (pick(rng, 1, 2, 3, 6, 16), *rng.integers(1, 12, size=pick(rng, 0, 1, 2, 2, 2)).tolist())
    reference = nt.Net(random_layers(rng, shape, rng.integers(1, 7)), shape, device="numpy", dtype="float64")
    for parameter in reference.params.values():  # equal gains would leave ties, where a pool has no slope
        parameter.value += np.random.default_rng(seed).normal(0, 0.05, parameter.value.shape)
    net, batch = copy.deepcopy(reference).to(target), pick(rng, 1, 2, 5, 8, 16, 20, 32, 63, 127)
    x, dy = (rng.normal(size=(batch, *each)) for each in (shape, net.output_shape))

    def results(net):
        return [
            net(x),
            net(x, training=True),
            net.backward(x, dy),
            *(host(p.grad) for p in net.params.values()),
        ]

    found, expected = results(net), results(reference)
    for array, values in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, values, rtol=0, atol=1e-9 * max(1, abs(values).max()))

    if target == "numpy":  # which shares the planner with the others, and so needs a check of its own
        arrays = [x, *(p.value for p in net.params.values())]
        ways, sums = [rng.normal(size=array.shape) for array in arrays], []
        for nudge in (1e-8, -2e-8):
            for array, way in zip(arrays, ways, strict=True):
                array += nudge * way
            model_of(net).draws.count = 0  # the same dropout
            sums.append((net(x, training=True) * dy).sum())
        terms = [(gradient * way).sum() for gradient, way in zip(found[2:], ways, strict=True)]
        assert (sums[0] - sums[1]) / 2e-8 == pytest.approx(sum(terms), abs=1e-4 * (1 + np.abs(terms).sum()))
