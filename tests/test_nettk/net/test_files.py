"""Model files and checkpoints as a whole. The container beneath them is tried in test_storage*.py."""

import gc
import json
import os
import runpy
import shutil
import struct
import subprocess
import sys
import time
import tracemalloc

import h5py
import numpy as np
import pytest
from support import ROOT, need, posix_only
from support.released_files import BATCH, RUNS, begun

import nettk as nt
import solvers
from nettk import storage
from nettk.storage import migrations, system


@pytest.fixture(scope="module")
def saved():
    return begun("images")[0]


@pytest.fixture
def path(saved, tmp_path):
    saved.save(tmp_path / "run.h5")
    return tmp_path / "run.h5"


def edit(path, change):
    with storage.read(path) as file:
        settings, arrays = file.settings, {key: array.read() for key, array in file.arrays.items()}
    change(settings, arrays)
    storage.write(path, settings, arrays)


def resumed(path):
    return RUNS["images"](batch_size=BATCH, checkpoint=path)


WAYS = [lambda path: nt.load(path, "numpy"), lambda path: nt.Trainer.load(path, "numpy"), resumed]


def test_a_reader_written_from_the_manual(tmp_path):
    """With h5py and NumPy alone."""
    twice, x = nt.Dense(3, name="twice"), np.float32([[1, -2, 3]])
    layers = [nt.Normalize([1, 2, 3], 2), nt.Residual([twice], [nt.Tanh(), twice], name="体")]
    (net := nt.Net(layers, 3, device="numpy")).save(tmp_path / "net.h5")

    with h5py.File(tmp_path / "net.h5") as file:
        assert file.attrs["format_version"] == 15
        normalize, residual = json.loads(file["settings"][()])["net"]["layers"]
        (dense,), (tanh, again) = residual["layers"], residual["shortcut"]
        assert (tanh["class"], again) == ("Tanh", {"same_as": f"{residual['name']}.{dense['name']}"})
        weight, bias = (file[f"layers/{again['same_as']}/{name}"][()] for name in ("weight", "bias"))
        y = (x - file[normalize["mean"]["array"]][()]) / normalize["std"]
    np.testing.assert_allclose(net(x), y @ weight.T + np.tanh(y) @ weight.T + 2 * bias, atol=1e-6)


def test_h5dump_reads_a_checkpoint(path):
    need(shutil.which("h5dump"), "h5dump is not installed (Debian: hdf5-tools)")
    dumped = subprocess.run(["h5dump", path], capture_output=True, check=True).stdout
    assert b"running_mean" in dumped and b"SoftmaxCrossEntropy" in dumped


def head(settings):
    return settings["net"]["layers"][-1]


@pytest.mark.parametrize("way", WAYS, ids=["load", "Trainer.load", "resume"])
@pytest.mark.parametrize(
    "change, words",
    [
        (lambda s, a: head(s).update(version=7), "Dense .* version 7, .* version 1; upgrade"),
        (lambda s, a: head(s).update({"class": "Undefined"}), "'Undefined'.* define or import it"),
        (lambda s, a: s["net"]["layers"][1].update(size=[2**20 + 1, 2**20], padding=2**19), "stem/weight"),
        (lambda s, a: head(s).update(bias=False), "'layers/head/bias' has shape .* no layer has"),
        (lambda s, a: a.pop("layers/head/bias"), r"'layers/head/bias' is missing, .* needs \(3,\)"),
        (lambda s, a: a.update({"layers/head/bias": np.zeros(1)}), r"head/bias' has shape \(1,\), .* \(3,\)"),
        (lambda s, a: a.update({"layers/head/bias": np.zeros(3, bool)}), "head.bias is bool"),
        (lambda s, a: s["net"].update(frozen=["\x1b[2J"]), r"lacks '\\x1b\[2J'"),
    ],
)
def test_a_refusal_says_why_and_leaves_the_file(path, way, change, words):
    edit(path, change)
    before = path.read_bytes()
    with pytest.raises(nt.FileFormatError, match=f"run.h5 .*{words}"):
        way(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("way", WAYS)
def test_a_newer_format_names_both_versions(saved, path, way, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "FORMAT_VERSION", 16)
        saved.save(path)
    with pytest.raises(nt.FileFormatError, match="version 16, .* version 15"):
        way(path)


def test_an_older_class_is_migrated(path, monkeypatch):
    monkeypatch.setattr(nt.Dense, "version", 2)
    monkeypatch.setitem(migrations.CLASS_STEPS, ("Dense", 1), lambda layer: layer.update(lr_mult=0.125))
    assert nt.Trainer.load(path, "numpy").net["head"].lr_mult == 0.125


def test_damage_is_refused_unless_the_seal_is_waived(path):
    with h5py.File(path, "r+") as file:
        file["layers/head/bias"][0] = 7
    with pytest.raises(nt.FileFormatError, match="'layers/head/bias' changed"):
        nt.load(path, "numpy")
    assert nt.load(path, "numpy", verify=False)["head"].params["bias"].value[0] == 7


def test_a_damaged_checkpoint_gives_way_and_the_run_ends_the_same(path):
    unbroken, x, y = begun("images")
    unbroken.fit(x, y, steps=9, progress=False)
    resumed(path).fit(x, y, steps=6, progress=False)
    path.write_bytes(damaged := path.read_bytes()[:-1])
    with pytest.warns(RuntimeWarning, match="damaged-1"):
        trainer = resumed(path)
    assert trainer.steps == 4
    trainer.fit(x, y, steps=9, progress=False)
    np.testing.assert_equal(trainer.net.state_dict(), unbroken.net.state_dict())
    assert path.with_name("run.h5.damaged-1").read_bytes() == damaged


def test_another_architecture_is_refused_with_the_difference(tmp_path):
    def trainer(outputs):
        net = nt.Net([nt.Dense(outputs, name="head")], 2, nt.Huber(), device="numpy")
        return nt.Trainer(net, solvers.SGD(), checkpoint=tmp_path / "run.h5")

    trainer(10).save(tmp_path / "run.h5")
    with pytest.raises(ValueError, match="'head': outputs was 10 and is now 2"):
        trainer(2)


def test_a_second_run_is_refused_but_may_read(tmp_path):
    script = "import sys, nettk as nt; t = nt.Trainer.load(sys.argv[1], 'numpy'); print(t.steps); t.step([[1]], [1])"
    net, path = nt.Net([nt.Dense(1)], 1, nt.Huber(), device="numpy"), tmp_path / "run.h5"
    trainer = nt.Trainer(net, solvers.SGD(), checkpoint=path, checkpoint_every=1)
    trainer.step([[1]], [1])
    other = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, cwd=ROOT)
    assert other.stdout == "1\n" and "another process is training" in other.stderr


def test_what_a_run_wrote_while_another_waited_for_its_lock_is_kept(tmp_path, monkeypatch):
    net, path = nt.Net([nt.Dense(1)], 1, nt.Huber(), device="numpy"), tmp_path / "run.h5"
    waiting, ending = nt.Trainer(net, solvers.SGD(), checkpoint=path), nt.Trainer(net, solvers.SGD())
    ending.step([[1]], [1])
    ending.save(tmp_path / "last.h5")
    lock = system.open_locked(name := tmp_path / "run.h5.lock", os.O_CREAT)
    monkeypatch.setattr(
        time, "sleep", lambda _: (os.replace(tmp_path / "last.h5", path), system.remove_locked(lock, name))
    )
    with pytest.raises(RuntimeError, match="another trainer has written"):
        waiting.save(path)
    assert nt.Trainer.load(path, "numpy").steps == 1


@posix_only
def test_saving_under_a_reader_and_no_handle_stays_open(path):
    gc.collect()  # an earlier trainer may still hold its lock
    net, handles = nt.load(path, "numpy"), len(os.listdir("/dev/fd"))
    with h5py.File(path) as reader:
        net["head"].params["bias"].value = 7
        net.save(path)
        assert reader["layers/head/bias"][0] != 7
    assert nt.load(path, "numpy")["head"].params["bias"].value[0] == 7
    assert len(os.listdir("/dev/fd")) == handles


def test_many_layers_with_long_names_a_long_history_and_any_script(path):
    layers = [
        nt.PReLU(name=f"{'層' * 100}{k}") if k % 20 == 0 else nt.ReLU(name=f"{'層' * 100}{k}")
        for k in range(2000)
    ]
    net = nt.Net(layers, 2, type("Потеря", (nt.SoftmaxCrossEntropy,), {})(), device="numpy")
    net.classes = ["قط", "犬\0\n🐕"]
    trainer = nt.Trainer(net, solvers.SGD())
    trainer.history["loss"] += np.random.default_rng(0).random(100_000).tolist()
    trainer.save(path)
    loaded = nt.Trainer.load(path, "numpy")
    assert list(loaded.net.select("*")) == [layer.name for layer in layers]
    assert type(loaded.net.loss) is type(net.loss)
    assert (loaded.history, loaded.net.classes) == (trainer.history, net.classes)


def test_no_second_copy_of_a_net(path):
    net = nt.Net([nt.Dense(1000) for _ in range(5)], 1000, device="numpy")
    for action in net.save, lambda path: nt.load(path, "numpy"):
        tracemalloc.start()
        _ = action(path)
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak - held < 10e6  # half of the weights


def test_an_idx_header_alone_takes_no_memory(tmp_path):
    read_idx = runpy.run_path(ROOT / "examples" / "fashion_mnist.py")["read_idx"]
    (tmp_path / "images").write_bytes(struct.pack(">4I", 0x803, 1024, 1024, 1024))
    tracemalloc.start()
    with pytest.raises(ValueError, match="does not match its shape"):
        read_idx(tmp_path / "images", 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize(
    "arguments",
    ["--share 0.04 kills", "--share 0.003 flips truncations full-disk settings arrays xml idx", "blow-ups"],
)
def test_a_share_of_the_trials(arguments):
    need(sys.platform == "linux", "the trials cap memory through /proc")
    command = [sys.executable, ROOT / "benchmarks" / "file_trials.py", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
