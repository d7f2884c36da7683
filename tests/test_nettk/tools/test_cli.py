import json
import os
import subprocess
import sys

import h5py
import numpy as np
import onnx
import pytest
from support import ROOT

import nettk as nt
import solvers
from nettk import storage
from nettk.tools import cli

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
ESCAPE = "\x1b[2J"


@pytest.fixture
def run(capsys):
    def main(*arguments):
        capsys.readouterr()
        return cli.main(list(map(str, arguments))), *capsys.readouterr()

    return main


def trained(*extra):
    body = nt.Residual([nt.Dense(4, name="inner", lr_mult=0.25), *extra], [nt.Dense(4)], name="体")
    layers = [body, nt.Dense(2, name="head", bias_lr_mult=3, regularizers=solvers.L2(0.1))]
    net = nt.Net(layers, 4, nt.SoftmaxCrossEntropy(), device="numpy")
    net.freeze("体.dense2")
    trainer = nt.Trainer(net, solvers.Adam(), per_layer={"head": solvers.SGD(0.5)}, batch_size=4)
    trainer.fit(X, ["no", f"yes{ESCAPE}"] * 4, epochs=12, progress=False, metrics={ESCAPE: lambda *_: np.nan})
    return trainer


@pytest.fixture
def path(tmp_path):
    trained().save(tmp_path / "run.h5")
    return tmp_path / "run.h5"


def test_info(run, path):
    status, out, _ = run("info", path)
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line}
    assert status == 0 and "step 24, epoch 12" in out and "SGD 1: SGD(lr=0.5," in out
    assert rows["体.inner"] == ["Dense", "20", "0.25", "1", "1", "0", "Adam", "1"]
    assert rows["head"] == ["Dense", "10", "1", "1", "3", "0", "SGD", "1", "L2"]
    assert rows["体.dense2"][-1] == "frozen"
    assert float(rows["12"][0]) == pytest.approx(trained().history["loss"][-1], rel=1e-4)
    assert "\x1b" not in out and r"\x1b[2J" in out


def test_info_as_strict_json(run, path):
    facts = json.loads(run("info", "--json", path)[1], parse_constant=pytest.fail)
    head = facts["layers"][-1]
    assert (facts["kind"], facts["steps"], facts["classes"]) == ("checkpoint", 24, ["no", f"yes{ESCAPE}"])
    assert facts["history"]["loss"] == trained().history["loss"] and facts["history"][ESCAPE] == [None] * 12
    assert (head["path"], head["bias_lr_mult"], head["solver"]["lr"]) == ("head", 3, 0.5)
    assert head["arrays"] == {"weight": [2, 4], "bias": [2]}


def test_info_on_a_model_and_on_lbfgs(run, path):
    net = nt.Net([shared := nt.Dense(4), shared], 4, nt.Huber(), device="numpy")
    net.save(path)
    assert "A model" in run("info", path)[1] and "20 parameters" in run("info", path)[1]
    nt.Trainer(net, solvers.LBFGS(), schedule=nt.schedules.Step(3)).save(path)
    assert "LBFGS 1: LBFGS(" in run("info", path)[1] and "schedule Step(every=3" in run("info", path)[1]


def test_a_process_that_lacks_the_users_class_and_utf8(path):
    class Cube(nt.Activation):
        def function(self, x):
            return x**3

        def derivative(self, x, y):
            return 3 * x**2

    def process(*arguments):
        command, environment = (
            [sys.executable, "-m", "nettk", *arguments],
            os.environ | {"PYTHONIOENCODING": "ascii"},
        )
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)

    trained(Cube()).net.save(path)
    shown, exported = process("info", path), process("export", path, path.with_suffix(".npz"))
    assert shown.returncode == 0 and r"\u4f53.cube1" in shown.stdout
    assert exported.returncode == 1 and "'Cube'" in exported.stderr and "Traceback" not in exported.stderr


def test_verify_names_the_edit_and_reseal_accepts_it(run, path, tmp_path):
    nt.load(path, "numpy").save(good := tmp_path / f"good{ESCAPE}.h5")
    with h5py.File(path, "r+") as file:
        file["layers/head/bias"][0] = 7
    status, out, err = run("verify", path, good)
    assert status == 1 and "'layers/head/bias' changed" in err and out.endswith("good\\x1b[2J.h5: ok\n")
    assert run("reseal", path)[0] == run("verify", path)[0] == 0
    assert nt.Trainer.load(path, "numpy").net["head"].params["bias"].value[0] == 7


def test_export(run, path):
    for name in "net.onnx", "net.safetensors", "net.npz", "net.h5":
        assert run("export", path, path.with_name(name)) == (0, "", "")
    net = nt.load(path.with_name("net.h5"), "numpy")
    assert net.load_weights(path.with_name("net.safetensors")).skipped == []
    np.testing.assert_equal(dict(np.load(path.with_name("net.npz"))), net.state_dict())
    assert {x.name for x in onnx.load(path.with_name("net.onnx")).graph.initializer} == set(net.params)
    assert run("export", path, path)[0] == 1 and nt.Trainer.load(path, "numpy").steps == 24


@pytest.mark.parametrize("command", ["info", "verify", "reseal", "export"])
def test_a_users_mistakes_get_one_line(run, tmp_path, command):
    (tmp_path / "text.h5").write_text("hello")
    for name in "text.h5", f"missing{ESCAPE}.h5", ".":
        status, out, err = run(command, tmp_path / name, *[tmp_path / "out.npz"] * (command == "export"))
        assert (status, out, err.count("\n")) == (1, "", 1) and str(tmp_path) in err and "\x1b" not in err


def test_a_sealed_file_that_holds_no_net(run, path):
    storage.write(path, {"net": {"layers": 3}}, {})
    assert run("info", path)[0] == 1


@pytest.mark.parametrize("arguments", [[], ["fly"], ["info"], ["export", "a.h5", "b.pt"]])
def test_bad_usage(run, arguments):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)


@pytest.mark.parametrize("passed, status", [(True, 0), (False, 1)])
def test_check_gives_the_exit_status(run, monkeypatch, passed, status):
    monkeypatch.setattr(cli, "check", lambda: passed)
    assert run("check")[0] == status
