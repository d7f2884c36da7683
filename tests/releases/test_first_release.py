"""What release 0.1.0 wrote and offered still works."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import first_release
import numpy as np
import pytest
from first_release import FOLDER, STOPS, X, Y
from support import run_python

import nettk as nt
from nettk import storage
from solvers import SGD

EXPECTED = np.load(FOLDER / "results.npz")
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:fit took no step")


def assert_as_released(found, name):
    np.testing.assert_allclose(found, EXPECTED[name], rtol=1e-6, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("stop", STOPS)
def test_its_script_run_again_resumes_its_checkpoint(stop, tmp_path, capsys):
    path = shutil.copy(FOLDER / f"stopped-{stop}.h5", tmp_path)
    for _ in range(2):  # the second time, it has finished
        assert_as_released(first_release.two_stages(path).net(X), "ending")
    assert f"at step {stop}," in capsys.readouterr().err


@pytest.mark.parametrize("has_been_resumed", [False, True])
def test_callbacks_judge_by_the_epochs_that_it_trained(has_been_resumed, tmp_path):
    path, best = shutil.copy(FOLDER / "stopped-17.h5", tmp_path), tmp_path / "best.h5"
    if has_been_resumed:  # by a release up to 0.3.14, which counted from there
        with storage.read(path) as file:
            settings, arrays = file.settings, {name: x.read() for name, x in file.arrays.items()}
        settings["trainer"]["first_epochs"] = {"loss": 3}
        storage.write(path, settings, arrays)
    trainer = nt.Trainer.load(path, "numpy")
    assert np.argmin(trainer.history["loss"]) == 1 and trainer.epochs == 3
    best.write_text("the net after the second epoch")
    callbacks = [nt.EarlyStopping(2, "loss"), nt.KeepBest(best, "loss")]
    trainer.fit(X, Y[::-1], epochs=8, callbacks=callbacks, progress=False)
    assert trainer.epochs == 4 and best.read_bytes() == b"the net after the second epoch"


def test_a_later_release_with_more_options_and_classes_resumes_it_too(tmp_path):
    later = """
import dataclasses, sys, numpy as np, nettk as nt, solvers
for cls in (nt.Dense, nt.SoftmaxCrossEntropy, nt.schedules.Cosine, solvers.Adam, solvers.SGD, solvers.L2):
    cls.__annotations__.update(_=dataclasses.KW_ONLY, novelty=int)
    cls.novelty = 3
for name, base in (("GRU", nt.Layer), ("Muon", solvers.Solver)):
    type(name, (base,), {"__module__": base.__module__})
import first_release
np.save("ending.npy", first_release.two_stages(sys.argv[1]).net(first_release.X))
"""
    path = shutil.copy(FOLDER / f"stopped-{STOPS[-1]}.h5", tmp_path)
    shutil.copy(Path(first_release.__file__), tmp_path)
    run_python("-c", later, path, cwd=tmp_path)
    assert_as_released(np.load(tmp_path / "ending.npy"), "ending")


def test_a_users_classes_keep_their_names():
    net = nt.load(FOLDER / "own-classes.h5", "numpy")
    assert type(net["gru1"]) is first_release.GRU and type(net["body.plain1"]) is first_release.Plain
    assert_as_released(net(X), "ending")


def test_its_pickles_load_and_carry_on():
    things = pickle.loads((FOLDER / "things.pickle").read_bytes())
    assert things["trainer"].net is things["net"] and things["accumulating"].schedule is first_release.halving
    assert things["callbacks"][0].patience == 2 and "head.weight" in things["loaded"].loaded
    results = first_release.uses_of(things)
    assert {*results, "ending"} == set(EXPECTED)
    for name, found in results.items():
        assert_as_released(found, name)
    things["trainer"].fit(X, Y, epochs=4, validation=(X, Y), callbacks=things["callbacks"][0], progress=False)
    assert things["trainer"].epochs == 4


def test_a_subclass_keeps_the_attributes_that_it_assigns():
    trainer = first_release.trainer(first_release.OwnTrainer)
    trainer.fit(X, Y, epochs=1, progress=False)
    assert {trainer.loss, trainer.stage, trainer.finished, trainer.lr_factor, trainer.averaged} == {"mine"}


def test_a_subclass_may_keep_options_as_class_attributes():
    class Small(nt.Trainer):
        batch_size, accumulate = 4, 2

        def __init__(self, net):
            super().__init__(net, SGD(0.1), batch_size=self.batch_size, accumulate=self.accumulate)

    trainer = Small(first_release.trainer().net)
    trainer.fit(X, Y, epochs=1, progress=False)
    trainer.batch_size = 10
    assert trainer.fit(X, Y, epochs=2, progress=False)["steps"] == [5, 7]
    assert (trainer.batch_size, Small.batch_size) == (10, 4)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_trainers_solvers_can_be_copied(copied):
    (trainer := first_release.trainer()).step(X, Y)
    kept, moment = copied(trainer.solvers), trainer.solvers["head"].state["weight"]["m"].copy()
    trainer.step(X, Y)
    assert kept == dict(trainer.solvers)
    np.testing.assert_array_equal(kept["head"].state["weight"]["m"], moment)


def test_its_names_and_arguments_are_all_still_there():
    now = first_release.surface()
    for name, released in json.loads((FOLDER / "surface.json").read_text()).items():
        assert name in now
        if released is None:
            continue
        if released and released[0][0] == "trainer":  # a function that served as a method
            released[0][0] = "self"
        positional = [argument for argument, kind, _ in released if kind.startswith("POSITIONAL")]
        assert [argument for argument, *_ in now[name]][: len(positional)] == positional, name
        defaults = {argument: default for argument, _, default in now[name]}
        for argument, kind, default in released:
            if not kind.startswith("VAR"):
                assert argument in defaults, name
                assert default == defaults.pop(argument) or "_empty" in default, (name, argument)
        required = [x for x, kind, _ in now[name] if "_empty" in defaults.get(x, "") and "VAR" not in kind]
        assert not required, name


def test_a_subclass_may_wrap_an_option_in_a_property():
    class Auto(nt.Trainer):
        @property
        def batch_size(self):
            return super().batch_size

        @batch_size.setter
        def batch_size(self, size):
            nt.Trainer.batch_size.__set__(self, 10 if size == "auto" else size)

    trainer = Auto(first_release.trainer().net, SGD(0.1), batch_size="auto")
    assert trainer.fit(X, Y, epochs=1, progress=False)["steps"] == [4]
