"""`python -m nettk check`: what is installed, and whether each device trains as the NumPy reference does."""

import platform
from importlib import metadata

import numpy as np

import solvers
from solvers.compiler import backend_for
from solvers.compiler.cuda import describe_cards, driver

from .._version import __version__
from ..layers import BatchNorm, Conv, Dense, Dropout, Flatten, MaxPool, ReLU
from ..losses import SoftmaxCrossEntropy
from ..model.placement import PASSED, WRONG
from ..net import Net
from ..training.trainer import Trainer

TOLERANCE = 1e-4
EPOCHS = 2


def check() -> bool:
    """Print the findings. True if every device that is there passed."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "llvmlite", "h5py"))
    print(f"nettk {__version__}, Python {platform.python_version()}, {versions}")
    devices, failed = {"cpu": f"{platform.system()} on {platform.machine()}"}, []
    has_card, fault = driver.probe()
    if has_card:
        try:
            backend_for("cuda")
            devices |= describe_cards()
        except Exception as error:
            print(f"cuda: FAILED: {error}")
            failed.append("cuda")
    else:
        print(f"cuda: not checked: {fault}")

    expected = _trained("numpy")
    for device, description in devices.items():
        passed, finding = _compared(device, expected)
        print(f"{device} ({description}): {'passed' if passed else 'FAILED'}: {finding}", flush=True)
        failed += [] if passed else [device]
    print(f"Failed: {', '.join(failed)}." if failed else f"All passed: {', '.join(devices)}.")
    return not failed


def try_card() -> None:
    """Print the verdict that device="auto" keeps. An error is no verdict, and is raised."""
    passed, finding = _judged(_trained("cuda"), _trained("numpy"))
    print(PASSED if passed else WRONG + finding)


def _compared(device: str, expected: np.ndarray) -> tuple[bool, str]:
    try:
        return _judged(_trained(device), expected)
    except Exception as error:  # the other devices are still worth hearing about
        return False, f"{type(error).__name__}: {error}"


def _judged(found: np.ndarray, expected: np.ndarray) -> tuple[bool, str]:
    worst = abs(found - expected).max()
    finding = f"a small conv net, trained, is within {worst:.0e} of the NumPy reference"
    return bool(worst <= TOLERANCE), f"{finding} (the limit is {TOLERANCE:.0e})"


def _trained(device: str) -> np.ndarray:
    """Every loss, weight and statistic of a short run with two kinds of solver and a ragged last batch."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 2, 8, 8)).astype(np.float32), rng.integers(0, 5, 40)
    layers = [Conv(6, 3, padding=1, bias=False), BatchNorm(), ReLU(), MaxPool(2), Flatten(), Dropout(0.2)]
    net = Net([*layers, Dense(5)], x.shape[1:], SoftmaxCrossEntropy(), device=device)
    per_layer = {Dense: solvers.Adam(lr=1e-2, eps=1e-4)}  # a tiny eps would magnify rounding
    trainer = Trainer(net, solvers.SGD(lr=0.05, momentum=0.9), per_layer=per_layer, batch_size=16)
    history = trainer.fit(x, y, epochs=EPOCHS, progress=False)
    return np.concatenate([history["loss"], *(array.ravel() for array in net.state_dict().values())])
