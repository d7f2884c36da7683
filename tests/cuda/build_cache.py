"""Compilers' results on disk, by content, shared safely among processes."""

import hashlib
import os
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".cuda_cache"


def cached(make, suffix, *inputs):
    """The file that `make(path)` writes for these inputs."""
    path = FOLDER / (hashlib.sha256(repr(inputs).encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        make(draft)
        draft.replace(path)
    return path
