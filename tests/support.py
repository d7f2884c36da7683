"""Helpers that several test files share."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"


def need(condition, why):
    """Skip where something outside Python is missing, except in CI, which must have it all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())
