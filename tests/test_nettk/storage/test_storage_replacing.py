"""Atomic replacement, generations and the lock."""

import errno
import gc
import io
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
from support import posix_only

from nettk import storage
from nettk.storage import migrations, system, writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


def state(step):
    return {"step": step}, {"w": np.full(100, step)}


def step_of(path):
    with storage.read(path) as contents:
        return contents.settings["step"]


def folder(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def written(path, *steps):
    checkpoint = storage.Checkpoint(path)
    for step in steps:
        checkpoint.write(*state(step))
    return checkpoint


def damage(path):
    path.write_bytes(data := path.read_bytes()[:-1])
    return data


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


@contextmanager
def other_process(path, program):
    """Yield a process, and its first line, once it has run the program; kill it afterwards."""
    script = (
        f"import os, sys, time\nfrom nettk import storage\npath = sys.argv[1]\n{program}\nsys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-uc", script, path], stdin=-1, stdout=-1, text=True) as process:
        try:
            yield process, process.stdout.readline()
        finally:
            process.kill()


def test_replacing_serves_other_formats_and_long_names(tmp_path):
    with storage.replacing(path := tmp_path / ("n" * 251 + ".npz")) as file, file:
        np.savez(file, a=[1, 2])
        assert not path.exists()
    with np.load(path) as arrays:
        assert arrays["a"].tolist() == [1, 2]


def test_an_interrupt_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), storage.replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert folder(path) == {"run.h5": b"old"}


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_late_failure_keeps_the_old_file(path, monkeypatch, call):
    path.write_bytes(b"old")
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space.*run.h5"):
        storage.write(path, *state(1))
    assert folder(path) == {"run.h5": b"old"}


def test_no_single_failed_write_goes_unnoticed(path):
    class Flaky(io.FileIO):
        def write(self, data):
            return super().write(data) if next(writes) != failure else failing(errno.EIO)()

    open_before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    for failure in range(100):  # noqa: B007
        writes = iter(range(100))
        try:
            with Flaky(path, "w+") as file:
                writer.dump(file, {"step": 1}, ["a/w"], lambda key: np.ones(3), 1)
        except OSError:
            continue
        break
    assert next(writes) == failure > 5
    assert step_of(path) == 1
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) == open_before


@posix_only
def test_links_and_permissions_are_respected(path):
    (link := path.with_name("link.h5")).symlink_to(path.name)
    umask = os.umask(0o027)
    try:
        storage.write(link, *state(1))
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o604)
    written(link, 2)
    assert link.is_symlink() and step_of(path) == 2 and step_of(f"{path}.previous") == 1
    assert stat.S_IMODE(path.stat().st_mode) == 0o604


def test_what_cannot_be_replaced(path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="run.h5.+x.h5'"):
        storage.write(path / "x.h5", *state(1))
    with pytest.raises(IsADirectoryError):
        storage.write(path.parent, *state(1))
    if os.name == "posix":
        os.mkfifo(pipe := path.with_name("pipe"))
        with pytest.raises(OSError, match="regular"):
            storage.write(pipe, *state(1))
    path.touch(0o444)
    if os.access(path, os.W_OK):  # Root may write to anything.
        monkeypatch.setattr(os, "access", lambda *args: False)
    with pytest.raises(PermissionError, match="read-only"):
        storage.write(path, *state(1))


@posix_only
def test_readers_keep_the_old_contents_and_no_handle_stays_open(path):
    storage.write(path, *state(1))
    gc.collect()  # an earlier trainer may still hold its lock
    handles = len(os.listdir("/dev/fd"))
    with storage.read(path) as contents, h5py.File(path) as other:
        written(path, 2)
        assert contents.arrays["w"].read()[0] == other["w"][0] == 1
    assert step_of(path) == 2
    assert len(os.listdir("/dev/fd")) == handles


def test_a_save_outlasts_a_brief_reader(path):
    checkpoint = written(path, 1, 2)
    with open(path, "rb") as newest, open(f"{path}.previous", "rb") as previous:
        threading.Timer(0.1, previous.close).start()
        threading.Timer(0.3, newest.close).start()
        checkpoint.write(*state(3))
    assert (step_of(path), step_of(f"{path}.previous")) == (3, 2)


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses")
def test_a_reader_that_stays_fails_the_save_and_loses_nothing(path, monkeypatch):
    monkeypatch.setattr("nettk.storage.windows.PATIENCE", 0.1)
    checkpoint = written(path, 1)
    with open(path, "rb"), pytest.raises(PermissionError, match="has the file open, close it.*run.h5"):
        checkpoint.write(*state(2))
    assert step_of(path) == 1
    checkpoint.write(*state(3))
    assert folder(path).keys() == {"run.h5", "run.h5.previous"}


@posix_only
def test_the_drive_is_told_to_empty_its_cache_as_on_macos(path, monkeypatch):
    calls = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, command: calls.append((command, path.exists())))
    storage.write(path, *state(1))
    assert calls == [(51, False), (51, True)]  # the file before it is renamed, and its folder after
    monkeypatch.setattr("fcntl.fcntl", failing(errno.ENOTSUP))  # as on a network's drive
    storage.write(path, *state(2))
    monkeypatch.setattr("fcntl.fcntl", failing(errno.EIO))
    with pytest.raises(OSError, match="run.h5"):
        storage.write(path, *state(3))
    assert step_of(path) == 2


def test_a_temporary_file_is_swept_only_once_its_writer_is_dead(path):
    path.with_name(".nettk-mine.tmp").touch()
    with other_process(path, "saving = storage.replacing(path); saving.__enter__(); print()"):
        with storage.replacing(path.with_name("slow")):
            storage.write(path, *state(1))
        assert len(folder(path)) == 4
    storage.write(path, *state(2))
    assert folder(path).keys() == {".nettk-mine.tmp", "run.h5", "slow"}


@pytest.mark.parametrize("earlier", ["", "storage.write(path, {'step': 2}, {})"])
def test_saving_at_exit(path, earlier):
    program = (
        f"import atexit; atexit.register(storage.write, path, {{'step': 3}}, {{}})\n{earlier}\nsys.exit()"
    )
    with other_process(path, program) as (process, _):
        assert process.wait(60) == 0
        assert step_of(path) == 3


@pytest.mark.parametrize("plain_file_system", [False, True])
def test_damage_falls_back_and_is_never_overwritten(path, monkeypatch, plain_file_system):
    if plain_file_system:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
        if os.name == "posix":
            monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
    assert storage.Checkpoint(path).newest() is None
    assert written(path, 1, 2).newest() == path
    kept = {}
    for number in 1, 2:
        checkpoint = written(path, 10 + number)
        kept[f"run.h5.damaged-{number}"] = damage(path)
        with pytest.warns(RuntimeWarning, match=f"is damaged.*damaged-{number}.*previous checkpoint"):
            assert step_of(checkpoint.newest()) == 2
    assert folder(path) == kept | {"run.h5": path.read_bytes()}


@pytest.mark.parametrize("case", ["foreign", "newer", "both damaged", "started afresh"])
def test_what_has_no_fallback_is_left_alone(path, monkeypatch, case):
    checkpoint = written(path, 1, 2)
    if case == "foreign":
        path.write_text("my notes")
    elif case == "newer":
        with monkeypatch.context() as newer:
            newer.setattr(migrations, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
            storage.write(path, *state(3))
    elif case == "both damaged":
        damage(path), damage(path.with_name("run.h5.previous"))
    else:
        path.unlink()
        assert checkpoint.newest() is None
        checkpoint.write(*state(3))
        damage(path)
    before = folder(path)
    with pytest.raises(storage.FileFormatError, match="run.h5"):
        checkpoint.newest()
    assert folder(path) == before


def test_a_live_run_keeps_writers_out_until_it_is_killed(path, monkeypatch):
    monkeypatch.setattr(storage.checkpoint, "PATIENCE", 0.1)
    checkpoint = written(path, 1)
    with other_process(path, "run = storage.Checkpoint(path); run.claim(); print()"):
        with pytest.raises(RuntimeError, match="another process.*run.h5"):
            checkpoint.write(*state(2))
        assert step_of(checkpoint.newest()) == 1
    checkpoint.write(*state(3))
    assert folder(path).keys() == {"run.h5", "run.h5.previous"}


@posix_only
def test_a_live_run_keeps_writers_out_but_its_children_do_not(path, monkeypatch):
    monkeypatch.setattr(storage.checkpoint, "PATIENCE", 0.1)
    checkpoint = written(path, 1)
    program = """
run = storage.Checkpoint(path); run.claim()
if (first := os.fork()) == 0:
    run.release(); os._exit(0)
os.waitpid(first, 0)
if os.fork() == 0:
    print(os.getpid()); time.sleep(60); os._exit(0)
"""
    with other_process(path, program) as (process, child):
        try:
            for action in checkpoint.claim, lambda: checkpoint.write(*state(2)):
                with pytest.raises(RuntimeError, match="another process.*run.h5"):
                    action()
            assert step_of(checkpoint.newest()) == 1
            process.kill()
            process.wait()
            checkpoint.claim()
        finally:
            os.kill(int(child), signal.SIGKILL)
    checkpoint.release()
    assert folder(path).keys() == {"run.h5"}


def test_a_run_that_is_still_dying_does_not_keep_its_successor_out(path, monkeypatch):
    checkpoint = written(path, 1)
    with other_process(path, "run = storage.Checkpoint(path); run.claim(); print()") as (process, _):
        # It dies only once the successor has found the lock taken, and waits.
        monkeypatch.setattr(time, "sleep", lambda seconds: process.kill())
        checkpoint.write(*state(2))
        assert process.wait() != 0
    assert step_of(path) == 2


def test_a_second_object_takes_over_and_collection_releases(path):
    first, second = storage.Checkpoint(path), storage.Checkpoint(str(path))
    first.claim()
    second.claim()
    first.release()
    first.write(*state(1))
    del first
    with pytest.raises(BlockingIOError):
        system.open_locked(path.with_name("run.h5.lock"), 0)
    del second
    gc.collect()
    assert folder(path).keys() == {"run.h5"}
