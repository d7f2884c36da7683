"""Damaged, foreign, newer and forged files."""

import os
import shutil
import struct
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support import ROOT, need

from nettk import storage
from nettk.storage import migrations, rules, survey

NOW = migrations.FORMAT_VERSION
WEIGHT = np.arange(1000.0, 1100.0)


@pytest.fixture
def path(tmp_path):
    storage.write(path := tmp_path / "model.h5", {"rate": 0.25}, {"a\x1b/weight": WEIGHT, "b": np.ones(100)})
    return path


def assert_refused(path, words):
    """With no help from the seal, and by both readers."""
    before = path.read_bytes()
    with pytest.raises(storage.FileFormatError, match=f"model.h5.*{words}"), storage.read(path, verify=False):
        pass
    with pytest.raises(storage.FileFormatError, match=f"model.h5.*{words}"):
        storage.reseal(path)
    assert path.read_bytes() == before


def virtual(file):
    layout = h5py.VirtualLayout((4,), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
    file.create_virtual_dataset("x", layout)


def twelve_bits(file):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple((0,)))


def put(name, value):
    def edit(file):
        file.pop(name, None)
        file[name] = value(file) if callable(value) else value

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (put("x", h5py.ExternalLink("other.h5", "/")), "'x'.*external link"),
        (put("settings", h5py.SoftLink("/b")), "'settings'.*soft"),
        (put("x", lambda file: file["b"]), "second link"),
        (put("x/loop", lambda file: file["/"]), "'x/loop'.*second link"),
        (lambda file: file.create_dataset("x", (4,), "u1", external=[("other", 0, 4)]), "other files"),
        (virtual, "other files"),
        (lambda file: file.create_dataset("x", (2**28,), "f4"), "'x'.*does not hold"),
        (lambda file: file.create_dataset("x", (2**28,), "f4", compression="gzip"), "unpack to over"),
        (lambda file: file.create_dataset("x", (1,), "f4", maxshape=(None,), chunks=(2**28,)), "unpack to"),
        (put("x", np.zeros((0, 2**25, 2**25))), "over the limit"),
        (put("x", h5py.Empty("f4")), "does not hold"),
        (put("x", "text"), "'x' is of type"),
        (put("x", np.zeros(2, "i4,f4")), "standard type"),
        (twelve_bits, "standard type"),
        (put("x", np.dtype("f4")), "neither a group nor an array"),
        (lambda file: file.create_group("g/" * 33), "limit of 32"),
        (lambda file: file["b"].attrs.create("note", "text"), "'b'.*attribute"),
        (lambda file: file["b"].attrs.create("large", np.zeros(10_000)), "'b'.*attribute"),
        (lambda file: file.attrs.create("note", 1), "attribute"),
        (lambda file: file.attrs.create("format_version", "1"), "not a nettk file"),
        (lambda file: file.attrs.create("format_version", NOW + 1), f"version {NOW + 1}.*version {NOW}"),
        (lambda file: file.pop("settings"), "no settings"),
        (put("settings", np.ones(2)), "no settings"),
        (put("settings", "{"), "not JSON"),
        (put("settings", "[]"), "not a JSON object"),
        (put("settings", r'["\\",' * 100_000), "limit of 200"),
    ],
)
def test_structures_that_we_never_write(path, edit, words):
    with h5py.File(path, "r+") as file:
        edit(file)
    assert_refused(path, words)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"chunks": (2,)}, "does not hold"), ({"data": np.ones(4), "compression": "lzf"}, "filters other than")],
)
def test_chunks_that_cannot_be_unpacked(path, options, words):
    with h5py.File(path, "r+") as file:
        file.create_dataset("x", (4,), "f4", **options)
    with pytest.raises(storage.FileFormatError, match="'x' is not stored contig"), storage.read(path, False):
        pass
    with pytest.raises(storage.FileFormatError, match=f"'x'.*{words}"):
        storage.reseal(path)


def test_two_arrays_on_the_same_bytes(path):
    with h5py.File(path) as file:
        first, second = (
            struct.pack("<QQ", file[k].id.get_offset() - 512, 800) for k in ("a\x1b/weight", "b")
        )
    path.write_bytes(path.read_bytes().replace(second, first))
    assert_refused(path, "overlap")


@pytest.mark.parametrize(("limit", "value"), [("MAX_OBJECTS", 4), ("MAX_SETTINGS_BYTES", 10)])
def test_limits_bind_the_writer_as_they_do_the_reader(path, monkeypatch, limit, value):
    with storage.read(path) as contents:
        state = contents.settings, {key: array.read() for key, array in contents.arrays.items()}
    monkeypatch.setattr(rules, limit, value)
    assert_refused(path, f"limit of {value}")
    with pytest.raises(ValueError, match=f"limit of {value}"):
        storage.write(path, *state)


def test_one_long_name_over_many_objects(path, monkeypatch):
    monkeypatch.setattr(survey, "SPARE_NAME_BYTES", 0)
    with h5py.File(path, "r+") as file:
        file.create_group("n" * 50_000).update({str(i): i for i in range(100)})
    assert_refused(path, "paths add up")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (WEIGHT.tobytes(), r"'a\\x1b/weight' changed"),
        (b"0.25", "'settings' changed"),
        (b"OHDR", "its structure changed"),
        (b"%d\nsize" % NOW, "seal is unreadable"),
        (b"nettk", "seal is unreadable"),
    ],
    ids=range(5),
)
def test_damage_is_named(path, target, words):
    data = bytearray(path.read_bytes())
    data[data.index(target)] ^= 2
    path.write_bytes(data)
    with pytest.raises(storage.DamagedFileError, match=f"model.h5.*{words}"):
        storage.verify(path)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("size", [0, 5, 100, 512, 530, 1000, -1])
def test_truncation(path, size, verify):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(storage.DamagedFileError), storage.read(path, verify):
        pass


def test_truncation_while_open(path):
    storage.write(path, {}, {"w": np.ones(100_000)})
    with storage.read(path) as contents, pytest.raises(storage.DamagedFileError, match="cut short"):
        os.truncate(path, 100_000)
        contents.arrays["w"].read()


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: p.write_text("hello"),
        lambda p: h5py.File(p, "w").close(),
        os.mkdir,
        getattr(os, "mkfifo", os.mkdir),
    ],
)
def test_foreign_and_missing_files(tmp_path, make, verify):
    with pytest.raises(FileNotFoundError), storage.read(path := tmp_path / "other.h5", verify):
        pass
    make(path)
    with pytest.raises(storage.FileFormatError, match="other.h5.*not a nettk") as caught:
        storage.read(path, verify).__enter__()
    assert not isinstance(caught.value, storage.DamagedFileError)


def test_a_newer_file_names_both_versions(path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(migrations, "FORMAT_VERSION", NOW + 1)
        storage.write(path, {}, {})
    with pytest.raises(storage.FileFormatError, match=f"model.h5.*version {NOW + 1}.*version {NOW};"):
        storage.verify(path)


def test_a_share_of_the_trials():
    need(shutil.which("h5dump"), "h5dump and h5repack are not installed (Debian: hdf5-tools)")
    need(sys.platform == "linux", "the trials cap memory through /proc")
    trials = [
        "flips",
        "truncations",
        "full-disk",
        "kills",
        "forged-objects",
        "forged-bytes",
        "forged-repacked",
        "h5dump",
    ]
    command = [sys.executable, ROOT / "benchmarks/storage_trials.py", "--share", "0.02", *trials]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(": ok "), result.stderr) == (0, len(trials), ""), result
