"""nettk as someone else gets it: installed outside the checkout, and beside their own files."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, need, run_python

PROGRAM = """
import numpy as np, nettk as nt, solvers
x = np.random.default_rng(0).normal(size=(64, 3))
net = nt.Net([nt.Dense(2)], 3, nt.SoftmaxCrossEntropy())
nt.Trainer(net, solvers.Adam(0.1), checkpoint="run.h5").fit(x, x[:, 0] > 0, epochs=1)
(trainer := nt.Trainer.load("run.h5")).fit(x, x[:, 0] > 0, epochs=50)
trainer.net.save("net.h5")
print(nt.load("net.h5").evaluate(x, x[:, 0] > 0)["accuracy"], nt.__file__, solvers.__file__)
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_trains_saves_and_resumes(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for package in ("nettk", "solvers"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source, cwd=tmp_path)
        (origin,) = tmp_path.glob("nettk-*.whl")
    else:
        need(shutil.which("git"), "needs git")
        for command in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@example.com commit -qm source",
        ):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        origin = f"git+{source.as_uri()}"
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, origin)
    accuracy, *places = run_python("-c", PROGRAM, cwd=tmp_path, env={"PYTHONPATH": str(site)}).split()
    assert float(accuracy) > 0.95 and all(place.startswith(str(site)) for place in places)
    shipped = {path.relative_to(site) for path in site.rglob("*")}
    assert all(
        path.relative_to(source) in shipped
        for name in ("nettk", "solvers")
        for path in (source / name).rglob("*")
    )


def test_a_users_own_solvers_file_is_pointed_out(tmp_path):
    (tmp_path / "solvers.py").write_text("raise SystemExit('it was run')")
    result = subprocess.run(
        [sys.executable, "-c", "import nettk"], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"{tmp_path / 'solvers.py'} hides" in result.stderr


def test_imports_run_one_way_and_heavy_ones_wait_until_used():
    heavy = {"nettk", "cupy", "h5py", "llvmlite", "matplotlib", "onnx", "scipy", "tqdm"}
    for package in ("solvers", "nettk"):
        loaded = run_python(
            "-c", f"import sys, {package}; print(*sys.modules)", env={"PYTHONPATH": str(ROOT)}
        ).split()
        assert heavy & set(loaded) <= {package}
