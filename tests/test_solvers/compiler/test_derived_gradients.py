"""Derived gradients against PyTorch's, on random functions."""

import numpy as np
import pytest
import torch
from support import host
from support.random_functions import SEEDS, RandomFunction, leaves, results

import nettk as nt
from solvers.compiler.autodiff.variable import FUNCTIONS


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_function_matches_pytorchs_autograd(device, seed):
    arrays = [torch.tensor(x, requires_grad=True) for x in leaves(seed)]
    expected = results(seed, *arrays)
    weights = np.random.default_rng(seed).normal(size=(1, len(expected)))
    expected.backward(torch.tensor(weights[0]))

    net, x = nt.Net([RandomFunction(seed)], 1, device=device, dtype=float), np.ones((1, 1))
    np.testing.assert_allclose(net.backward(x, weights), [weights @ expected.detach().numpy()], 1e-9, 1e-9)
    for ours, theirs in zip(net.params.values(), arrays, strict=True):
        np.testing.assert_allclose(host(ours.grad), theirs.grad, 1e-9, 1e-9)


def test_the_seeds_use_every_operation(monkeypatch):
    unused = set(FUNCTIONS)

    def counted(name, function):
        return lambda *args, **options: unused.discard(name) or function(*args, **options)

    for name, function in FUNCTIONS.items():
        monkeypatch.setitem(FUNCTIONS, name, counted(name, function))
    for seed in SEEDS:
        nt.Net([RandomFunction(seed)], 1, device="numpy")
    assert not unused
