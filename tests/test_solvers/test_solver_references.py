"""Solvers against the trajectories that other programs computed; tests/data/README.md names the sources."""

import numpy as np
import pytest
from support import reference

import solvers
from solvers.compiler import backend_for


def parameter_on(device, values, monkeypatch, **settings):
    monkeypatch.setenv("NETTK_DEVICE", device)
    return solvers.Parameter(backend_for(device).copy_of(values), **settings)


def regularizers(spec):
    priors = []
    if "l2" in spec:
        priors.append(solvers.L2(spec["l2"], np.reshape(spec.get("l2_center", [0] * 12), (3, 4))))
    if "l1" in spec:
        priors.append(solvers.L1(spec["l1"]))
    if "lower_bound" in spec:
        priors.append(solvers.LowerBound(spec["lower_bound"]))
    return priors


@pytest.mark.parametrize("case", reference("solver_trajectories"), ids=lambda case: case["name"])
def test_trajectory(device, case, monkeypatch):
    mult = case["multipliers"]
    weight = parameter_on(
        device,
        np.float32(case["weight"]).reshape(3, 4),
        monkeypatch,
        lr_mult=mult["lr_mult"],
        wd_mult=mult["wd_mult"],
        regularizers=regularizers(case.get("regularizer", {})),
    )
    bias = parameter_on(
        device,
        np.float32(case["bias"]),
        monkeypatch,
        lr_mult=mult["lr_mult"] * mult["bias_lr_mult"],
        wd_mult=mult["wd_mult"] * mult["bias_wd_mult"],
    )
    solver = getattr(solvers, case["solver"])(**case["options"])
    for scale, dw, db in zip(case["lr_scale"], case["weight_grads"], case["bias_grads"], strict=True):
        weight.grad, bias.grad = np.reshape(dw, (3, 4)), db
        solver.step({"weight": weight, "bias": bias}, lr_scale=scale)
    read = backend_for(device).read
    np.testing.assert_allclose(read(weight.value).ravel(), case["final_weight"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(read(bias.value), case["final_bias"], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", reference("lbfgs"), ids=lambda case: case["name"])
def test_lbfgs_on_rosenbrock(device, case, monkeypatch):
    point = parameter_on(device, np.array(case["start"]), monkeypatch)
    read = backend_for(device).read

    def closure():
        x = read(point.value)
        gap = x[1:] - x[:-1] ** 2
        point.grad = np.r_[-400 * gap * x[:-1] - 2 * (1 - x[:-1]), 0] + np.r_[0, 200 * gap]
        return np.sum(100 * gap**2 + (1 - x[:-1]) ** 2)

    solver = solvers.LBFGS(**case["options"])
    for step in case["steps"]:
        assert solver.minimize({"x": point}, closure) == pytest.approx(step["returned_loss"], abs=1e-6)
        np.testing.assert_allclose(read(point.value), step["x"], rtol=0, atol=1e-6)
        state = solver.state["x"]
        assert (state["evaluations"], state["iterations"]) == (step["func_evals"], step["n_iter"])
