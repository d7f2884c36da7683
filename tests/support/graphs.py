"""Nets that are no plain chains. Each comes with its data, and its loss as PyTorch would compute it."""

from typing import NamedTuple

import numpy as np

import nettk as nt
import solvers

ROWS, UPDATE, RATE = 27, 6, 0.05  # five updates, of which the last has three samples


class Case(NamedTuple):
    net: nt.Net
    x: object
    y: object
    weights: object
    loss: object  # of torch.nn.functional, the parameters, x, y and the weights


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=(ROWS, *shape)))


def labels(count, *shape):
    return np.random.default_rng(count).integers(count, size=(ROWS, *shape))


def affine(p, path):
    return p[f"{path}.weight"], p[f"{path}.bias"]


def u_net(device):
    layers = [
        nt.Conv(2, 3, padding=1, name="in"),
        nt.Tanh(name="skip"),
        nt.MaxPool(2),
        nt.Conv(3, 1, name="low"),
    ]
    layers += [nt.Upsample(2), nt.Concat([[], [nt.From("skip")]]), nt.Conv(3, 1, name="out")]

    def loss(f, p, x, y, weights):
        skip = f.conv2d(x, *affine(p, "in"), padding=1).tanh()
        up = f.interpolate(f.conv2d(f.max_pool2d(skip, 2), *affine(p, "low")), scale_factor=2)
        losses = f.cross_entropy(f.conv2d(f.torch.cat([up, skip], 1), *affine(p, "out")), y, reduction="none")
        return (losses * weights).sum() / weights.sum()

    net = nt.Net(layers, (1, None, None), nt.SoftmaxCrossEntropy(), device=device)
    return Case(net, normal(1, 4, 6), labels(3, 4, 6), abs(normal(4, 6)), loss)


def squeeze_and_excite(device):
    gate = [nt.GlobalAvgPool(), nt.Dense(2, name="a"), nt.ReLU(), nt.Dense(3, name="b"), nt.Sigmoid()]
    layers = [
        nt.Conv(3, 2, name="in"),
        nt.Multiply([[], gate], name="se"),
        nt.Flatten(),
        nt.Dense(1, name="out"),
    ]

    def loss(f, p, x, y, weights):
        h = f.conv2d(x, *affine(p, "in"))
        gate = f.linear(f.linear(h.mean((2, 3)), *affine(p, "se.a")).relu(), *affine(p, "se.b")).sigmoid()
        return f.mse_loss(f.linear((h * gate[..., None, None]).flatten(1), *affine(p, "out")), y)

    return Case(
        nt.Net(layers, (2, 4, 4), nt.MeanSquaredError(), device=device),
        normal(2, 4, 4),
        normal(1),
        None,
        loss,
    )


class Dot(nt.Layer):
    def function(self, x):
        return (x[0] * x[1]).sum(1, keepdims=True)


def two_towers(device):
    shared = nt.Dense(3, name="shared")
    layers = [nt.From("left"), shared, nt.Tanh(name="a"), nt.From("right"), shared, nt.Tanh(name="b")]
    net = nt.Net(
        [*layers, nt.From("a", "b"), Dot()], {"left": 4, "right": 4}, nt.BinaryCrossEntropy(), device=device
    )

    def loss(f, p, x, y, weights):
        a, b = (f.linear(x[side], *affine(p, "shared")).tanh() for side in ("left", "right"))
        return f.binary_cross_entropy_with_logits((a * b).sum(1), y.float())

    return Case(net, {"right": normal(4), "left": normal(8)[:, :4]}, labels(2), None, loss)


class Small(nt.Loss):
    def function(self, outputs):
        return (outputs**2).mean(1)


def three_losses(device, lazy=False):
    city = [nt.From("city"), nt.Embedding(7, 2, name="city", lazy=lazy)]
    layers = [
        nt.Concat([[nt.From("numbers")], city], name="all"),
        nt.Dense(5, name="in"),
        nt.Tanh(name="body"),
    ]
    layers += [nt.Dense(1, name="price"), nt.From("body"), nt.Dense(3, name="kind")]
    losses = {"price": nt.Huber(), "kind": nt.SoftmaxCrossEntropy([1, 2, 5], ignore_label=3), "body": Small()}
    net = nt.Net(
        layers, {"numbers": 3, "city": ()}, losses, loss_weights={"price": 2, "body": 0.5}, device=device
    )

    def loss(f, p, x, y, weights):
        body = f.linear(
            f.torch.cat([x["numbers"], p["all.city.weight"][x["city"]]], 1), *affine(p, "in")
        ).tanh()
        prices = f.huber_loss(f.linear(body, *affine(p, "price")), y["price"], reduction="none")[:, 0]
        kind = f.cross_entropy(
            f.linear(body, *affine(p, "kind")), y["kind"], body.new([1, 2, 5]), ignore_index=3
        )
        return 2 * (prices * weights["price"]).sum() / weights["price"].sum() + kind + 0.5 * (body**2).mean()

    x, y = {"numbers": normal(3), "city": labels(7)}, {"price": normal(1), "kind": labels(4)}
    return Case(net, x, y, {"price": abs(normal(2)[:, 0])}, loss)


CASES = [u_net, squeeze_and_excite, two_towers, three_losses]


def rows(values, index, convert=lambda array: array):
    if isinstance(values, dict):
        return {name: rows(array, index, convert) for name, array in values.items()}
    return None if values is None else convert(values[index])


def trained(case, accumulate=1, **options):
    """The weights after five updates."""
    trainer = nt.Trainer(
        case.net, solvers.SGD(RATE), batch_size=UPDATE // accumulate, accumulate=accumulate, **options
    )
    trainer.fit(case.x, case.y, sample_weight=case.weights, epochs=1, shuffle=False, progress=False)
    return case.net.state_dict()


def by_pytorch(case):
    import torch

    params = {name: torch.tensor(x, requires_grad=True) for name, x in case.net.state_dict().items()}
    solver = torch.optim.SGD(params.values(), RATE)
    for start in range(0, ROWS, UPDATE):
        solver.zero_grad()
        batch = (rows(x, slice(start, start + UPDATE), torch.tensor) for x in case[1:4])
        case.loss(torch.nn.functional, params, *batch).backward()
        solver.step()
    return {name: x.detach().numpy() for name, x in params.items()}


def assert_weights(found, expected, atol=2e-6):
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=atol, err_msg=name)
