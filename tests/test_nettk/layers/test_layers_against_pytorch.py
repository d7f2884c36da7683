"""Every layer, forward and backward, against PyTorch on awkward shapes."""

import numpy as np
import pytest
import torch
from support import host
from support.layer_cases import CASES, random_net

import nettk as nt


@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward(device, case):
    layers, shape, function = CASES[case]
    net, rng = nt.Net(layers(), shape[1:], device=device), np.random.default_rng(0)
    for parameter in net.params.values():
        parameter.value = rng.normal(size=parameter.value.shape) / 2
    x = rng.integers(5, size=shape) if case == "embedding" else np.float32(rng.normal(size=shape) * 2)
    inputs = torch.tensor(x) if case == "embedding" else torch.tensor(x, dtype=float, requires_grad=True)
    params = [torch.tensor(host(p.value), dtype=float, requires_grad=True) for p in net.params.values()]
    expected = function(inputs, *params)
    dy = np.float32(rng.normal(size=expected.shape))
    expected.backward(torch.tensor(dy, dtype=float))

    outputs, dx = net(x, training=True), net.backward(x, dy)
    pairs = [
        (outputs, expected),
        *((host(p.grad), t.grad) for p, t in zip(net.params.values(), params, strict=True)),
    ]
    pairs += [(dx, inputs.grad)] * (case != "embedding")
    pairs += [(net(x), expected)] * (not any(layer.buffers for layer in net.select("*").values()))
    for ours, theirs in pairs:
        theirs = theirs.detach().numpy()
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * abs(theirs).max())


def test_every_layer_has_a_case():
    nets = [nt.Net(layers(), shape[1:], device="numpy") for layers, shape, _ in CASES.values()]
    covered = {type(layer).__name__ for net in nets for layer in net.select("*").values()}
    assert covered == set(nt.layers.__all__) - {"Layer", "Activation"}


@pytest.mark.parametrize("case", CASES)
def test_numerical_gradients(case):
    layers, shape, _ = CASES[case]
    assert nt.check_layer(nt.Sequential(layers()), shape[1:])


@pytest.mark.parametrize("seed", range(8))
def test_random_nets_match_the_reference(device, seed):
    rng = np.random.default_rng(seed)
    reference = random_net(rng)
    batch = [1, 2, 7, 16, 17, 31, 32, 5][seed]
    x, y = rng.normal(size=(batch, *reference.input_shape)), rng.integers(2, size=batch)
    exact = nt.Net(
        [x.clone() for x in reference.layers],
        reference.input_shape,
        reference.loss,
        device="numpy",
        dtype="float64",
    )
    net = reference.to(device)
    assert net.compute_gradients(x, y) == pytest.approx(exact.compute_gradients(x, y), rel=1e-5)
    scale = max(abs(p.grad).max() for p in exact.params.values())
    for name, parameter in net.params.items():
        np.testing.assert_allclose(
            host(parameter.grad), exact.params[name].grad, atol=2e-5 * scale, err_msg=name
        )
