import os

from solvers.compiler.cpu import jit


def test_the_cache_drops_what_has_gone_unused_the_longest(monkeypatch, tmp_path):
    monkeypatch.setenv("NETTK_CACHE", str(tmp_path))
    monkeypatch.setattr(jit, "MOST_ENTRIES", jit.PRUNING_PERIOD + 3)
    names = [f"k{number:032x}" for number in range(8)]
    for age, name in enumerate(["notes.txt", *names]):
        (tmp_path / name).write_bytes(jit._seal(name, b"code") + b"code")
        os.utime(tmp_path / name, (age, age))
    assert jit._cached(names[1]) == b"code"
    monkeypatch.setattr(jit, "_compilations", iter([1]))
    jit._compile(new := "k" + "f" * 32, "define void @main() { ret void }", jit.this_host())
    assert sorted(os.listdir(tmp_path)) == [names[1], *names[6:], new, "notes.txt"]
