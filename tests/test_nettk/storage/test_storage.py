"""Writing and reading, checked against h5py and the HDF5 tools."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter
from collections.abc import Mapping

import h5py
import numpy as np
import pytest
from support import ROOT, need

from nettk import storage
from nettk.storage import migrations, rules, slabs

SETTINGS = {"z": [1, 2.5, None, True], "a": {"class": "层", "seed": 2**100, "text": '\0"[\\\ud800'}}
RNG = np.random.default_rng(0)
ARRAYS = {
    "layers/body.conv1/weight": RNG.random((3, 3, 4, 5), np.float32).transpose(3, 2, 0, 1),
    "layers/голова 层/weight": RNG.random((7, 6)).T,
    "layers/../reversed": np.arange(10)[::-2],
    "layers/" + "long" * 20_000 + "/broadcast": np.broadcast_to(np.float32(np.nan), (2, 3)),
    "step": np.array(2**62),
    "empty": np.zeros((0, 3), np.float32),
    "big-endian": np.arange(4, dtype=">f4"),
    **{f"types/{dtype}": np.arange(3).astype(dtype) for dtype in sorted(rules.DTYPES, key=str)},
}


@pytest.fixture
def path(tmp_path):
    storage.write(path := tmp_path / "model.h5", SETTINGS, ARRAYS)
    return path


def assert_holds(path, settings, arrays, verify=True):
    with storage.read(path, verify) as contents:
        assert json.dumps(contents.settings) == json.dumps(settings)
        assert list(contents.arrays) == sorted(arrays)
        for key, array in arrays.items():
            native = array.astype(array.dtype.newbyteorder("="))
            np.testing.assert_array_equal(contents.arrays[key].read(), native, strict=True)


def test_round_trip(path):
    assert_holds(path, SETTINGS, ARRAYS)


def test_h5py_reads_it(path):
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == storage.FORMAT_VERSION
        assert isinstance(file.attrs["format_version"], np.integer)
        assert json.loads(file["settings"][()].decode("ascii")) == SETTINGS
        for key, array in ARRAYS.items():
            assert file[key].dtype == array.dtype.newbyteorder("<")
            np.testing.assert_array_equal(file[key][()], array)


def test_the_seal_can_be_checked_by_hand(path):
    data = path.read_bytes()
    assert f"size {len(data)}\nsha256 {hashlib.sha256(data[512:]).hexdigest()}\n" in data[:512].decode(
        "ascii"
    )


def test_the_same_state_gives_the_same_bytes(path):
    before = path.read_bytes()
    storage.write(path, SETTINGS, {key: array.copy() for key, array in reversed(ARRAYS.items())})
    assert path.read_bytes() == before
    with h5py.File(path) as file:
        assert not any(h5py.h5g.get_objinfo(file[name].id).mtime for name in ("/", "layers", "step"))


@pytest.mark.parametrize("seed", range(8))
def test_any_strides_in_any_number_of_slabs(path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(slabs, "SLAB_BYTES", int(rng.choice([16, 100, 1000])))
    monkeypatch.setattr(slabs, "TILE_ELEMENTS", 7)
    axes = 1 + seed % 4
    array = rng.random(rng.integers(1, 12, axes)).transpose(rng.permutation(axes))
    storage.write(path, {}, {"w": array})
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["w"], array)
    room = np.zeros((*array.shape[::-1], 2))
    with storage.read(path) as contents:
        contents.arrays["w"].read_into(room[..., 0].T)
    np.testing.assert_array_equal(room[..., 0].T, array)
    assert not room[..., 1].any()


def test_no_second_copy(path):
    array = np.ones((4000, 2500), np.float32).T
    tracemalloc.start()
    storage.write(path, {}, {"w": array})
    with storage.read(path) as contents:
        contents.arrays["w"].read_into(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4


@pytest.mark.parametrize("out", [np.zeros((2, 3), "i8"), np.zeros(1, "i8"), np.zeros(3, "i1")])
def test_read_into_never_broadcasts_or_wraps(path, out):
    with (
        storage.read(path) as contents,
        pytest.raises(storage.FileFormatError, match=r"int64.*\(3,\).*needed"),
    ):
        contents.arrays["types/int64"].read_into(out)
    assert not out.any()


def test_a_lazy_mapping_is_asked_once_for_each(path):
    asked = Counter()

    class Lazy(Mapping):
        __iter__, __len__ = ARRAYS.__iter__, ARRAYS.__len__

        def __getitem__(self, key):
            asked[key] += 1
            return ARRAYS[key]

    storage.write(path, SETTINGS, Lazy())
    assert asked == Counter(list(ARRAYS))


def test_many_layers_with_long_names_and_a_long_history(path):
    names = [f"{'层.block' * 40}{i}" for i in range(2000)]
    arrays = {
        f"{top}/{name}/w": np.array([i]) for i, name in enumerate(names) for top in ("layers", "solvers")
    }
    settings = {"loss": RNG.random(100_000).tolist(), "layers": names}
    storage.write(path, settings, arrays)
    assert_holds(path, settings, arrays)


def nested(depth):
    return {"a": nested(depth - 1)} if depth > 1 else {"brackets in text": "[" * 1000}


def test_the_deepest_that_is_written_is_read(path):
    state = nested(rules.MAX_SETTINGS_DEPTH), {"/".join("g" * rules.MAX_GROUP_DEPTH): np.ones(1)}
    storage.write(path, *state)
    assert_holds(path, *state)


@pytest.mark.parametrize(
    ("settings", "arrays", "error", "words"),
    [
        *[
            ({}, {key: np.ones(1)}, ValueError, "valid name")
            for key in ("", "/a", "a/", "./a", "a\0", "\ud800")
        ],
        *[({}, {key: np.ones(1)}, ValueError, "is taken") for key in ("settings", "checksums/a")],
        ({}, {"a/b": np.ones(1), "a": np.ones(1)}, ValueError, "'a' is taken"),
        ({}, {"g/" * 32 + "a": np.ones(1)}, ValueError, "limit of 32"),
        ({}, {1: np.ones(1)}, TypeError, "string"),
        ({}, {"a": [1.0]}, TypeError, "'a'.*list"),
        ({}, {"a": np.ma.masked_all(2)}, TypeError, "MaskedArray"),
        ({}, {"a": np.array(["text"])}, TypeError, "'a' is of type"),
        ({"f": print}, {}, TypeError, "JSON"),
        ([], {}, TypeError, "dict"),
        (nested(201), {}, ValueError, "limit of 200"),
    ],
)
def test_bad_input_changes_nothing(path, settings, arrays, error, words):
    before = path.read_bytes()
    with pytest.raises(error, match=words):
        storage.write(path, settings, arrays)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_reseal_after_h5py(path, libver):
    added = {f"new/{i}": RNG.random((9, 7)).astype(">f4") for i in range(10)}
    with h5py.File(path, "r+", libver=libver) as file:
        del file["settings"], file["empty"]
        file["settings"] = '{"edited": "é"}'
        file["step"][()] = 5
        file.create_group("new", track_order=True)
        file.update(added)
    with pytest.raises(storage.DamagedFileError, match="reseal"):
        storage.verify(path)
    arrays = {key: array for key, array in ARRAYS.items() if key != "empty"} | added | {"step": np.array(5)}
    assert_holds(path, {"edited": "é"}, arrays, verify=False)
    storage.reseal(path)
    assert_holds(path, {"edited": "é"}, arrays)


def test_reseal_unpacks_ragged_filtered_chunks(path):
    array = RNG.random((50, 41))
    with h5py.File(path, "r+") as file:
        file.create_dataset("x", data=array, chunks=(3, 4), compression="gzip", shuffle=True, fletcher32=True)
    storage.reseal(path)
    assert_holds(path, SETTINGS, ARRAYS | {"x": array})


@pytest.mark.parametrize("options", ["", "-L", "-m 1 -f SHUF -f GZIP=6", "-m 1 -l COMPA"])
def test_reseal_after_h5repack_restores_every_byte(path, options):
    need(shutil.which("h5repack"), "h5repack is not installed (Debian: hdf5-tools)")
    arrays = {key: array for key, array in ARRAYS.items() if len(key) < 100}
    storage.write(path, SETTINGS, arrays | {f"many/{i}": RNG.random((4, 50)) for i in range(300)})
    subprocess.run(["h5repack", *options.split(), path, packed := path.with_name("packed.h5")], check=True)
    with pytest.raises(storage.DamagedFileError):
        storage.verify(packed)
    storage.reseal(packed)
    assert packed.read_bytes() == path.read_bytes()


def test_migrations_run_in_order_and_everywhere(path, monkeypatch):
    def adam(version, **options):
        return {"class": "Adam", "version": version, **options}

    others = [{"class": "SGD", "version": 1}, {"class": ["Adam"], "version": 1}]
    storage.write(path, {"old": [{"deep": adam(1, rate=1)}, adam(2, lr=5), *others]}, {"w": np.ones(2)})
    before = path.read_bytes()

    def rename(settings, arrays):
        settings["new"], arrays["v"] = settings.pop("old"), arrays.pop("w")

    monkeypatch.setattr(migrations, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
    monkeypatch.setitem(migrations.FORMAT_STEPS, storage.FORMAT_VERSION, rename)
    monkeypatch.setitem(migrations.CLASS_STEPS, ("Adam", 1), lambda o: o.update(lr=o.pop("rate")))
    monkeypatch.setitem(migrations.CLASS_STEPS, ("Adam", 2), lambda o: o.update(lr=o["lr"] * 2))
    assert_holds(path, {"new": [{"deep": adam(3, lr=2)}, adam(3, lr=10), *others]}, {"v": np.ones(2)})
    storage.reseal(path)
    assert path.read_bytes() == before

    storage.write(path, {"solver": adam(1)}, {})
    with pytest.raises(storage.FileFormatError, match="model.h5.*rate"):
        storage.verify(path)


def test_reading_imports_neither_h5py_nor_the_rest_of_the_project(path):
    program = f"""
import sys
sys.path.insert(0, {str(ROOT / "nettk")!r})
import storage
storage.verify({str(path)!r})
assert not {{"h5py", "nettk", "solvers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
