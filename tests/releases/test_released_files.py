"""Files of every released version still load and carry on, and no layout changes without its version."""

from collections import defaultdict

import numpy as np
import pytest
from support import released_files
from support.released_files import RELEASED

import nettk as nt
import solvers
from nettk import storage
from nettk.net.model_file import outline
from nettk.storage.survey import Survey
from solvers.options import Configurable
from solvers.registry import saved_name

SETS = sorted(RELEASED.iterdir(), key=lambda folder: int(folder.name))
ADVICE = (
    "raise the version of what changed, add a step to nettk/storage/migrations.py, "
    "and write the next set with `python -m support.released_files` in tests/"
)
KEYED_BY_USERS = ("/trainer/solvers", "/trainer/began", "/trainer/stage/settings", "/trainer/history")
KEYED_BY_USERS += ("/trainer/first_epochs", "/trainer/stage_edits", "/trainer/progress/epoch_heads")
NAMED_BY_USERS = ("options/", "log/series/", "log/latest/", "rollback/good/", "rollback/recent/")
NAMED_BY_USERS += ("pending/gradients/", "pending/statistics/", "best/")


def assert_same(found, expected):
    assert found.shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.npz")), ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_outputs_and_the_next_step(path):
    expected = dict(np.load(path))
    x, y = released_files.popped(expected, "x"), released_files.popped(expected, "y")
    for file in path.parent.glob(f"{path.stem}.*h5"):
        for name, outputs in released_files.flattened({"outputs": nt.load(file, "numpy")(x)}).items():
            assert_same(outputs, expected[name])
    found = released_files.results(nt.Trainer.load(path.with_suffix(".h5"), "numpy"), x, y)
    assert found.keys() == expected.keys()
    for name in expected:
        assert_same(found[name], expected[name])


def layout(folder):
    """{(class or "format", version): the names of what it writes}."""
    names = defaultdict(set)
    for path in folder.glob("*.h5"):
        with open(path, "rb") as file:
            survey = Survey(file)  # which, unlike `read`, migrates nothing
        whole = "format", survey.version
        for owner, name in [*keys_in(survey.settings, "", None), *arrays_in(survey)]:
            names[(owner["class"], owner["version"]) if owner else whole].add(name)
    return names


def keys_in(value, where, owner):
    if isinstance(value, dict) and "class" in value:
        where, owner = "", value
    for item in value if isinstance(value, list) else ():
        yield from keys_in(item, where, owner)
    for key, item in value.items() if isinstance(value, dict) else ():
        here = f"{where}/{'*' if where in KEYED_BY_USERS else key}"
        yield (None, key) if key in ("array", "same_as") else (owner, here)
        yield from keys_in(item, here, owner)


def arrays_in(survey):
    layers, trainer = outline(survey.settings["net"]["layers"]), survey.settings.get("trainer")
    for key, array in survey.datasets.items():
        folder, *parts = key.split("/")
        owner, name = None, next(filter(key.startswith, NAMED_BY_USERS), key)
        if folder == "layers":
            owner, name = layers[parts[0]], parts[1]
        elif folder == "solvers":
            owner, name = trainer["solvers"].get(parts[0]) or trainer["rules"][0][1], parts[2]
        yield owner, ("array", name, array.dtype.kind, array.shape[-1] if folder == "log" else None)


@pytest.fixture(scope="module")
def now(tmp_path_factory):
    released_files.write(folder := tmp_path_factory.mktemp("sets") / "now")
    return layout(folder)


def test_the_next_set_covers_every_class(now):
    public = [getattr(module, name) for module in (nt, solvers, nt.schedules) for name in module.__all__]
    classes = {x for x in public if isinstance(x, type) and issubclass(x, Configurable)}
    classes -= {nt.Layer, nt.Activation, nt.Loss, solvers.Solver, nt.schedules.Schedule}
    wanted = {(saved_name(cls), cls.version) for cls in classes} | {("format", storage.FORMAT_VERSION)}
    assert now.keys() == wanted, "add it to tests/support/released_files.py"


@pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)
def test_no_layout_changes_without_its_version(folder, now):
    """A class may gain options with a new format, since older releases refuse that by its number."""
    released = layout(folder)
    compare = set.symmetric_difference if ("format", storage.FORMAT_VERSION) in released else set.difference
    changes = {owner: compare(names, now[owner]) for owner, names in released.items() if owner in now}
    assert not {owner: names for owner, names in changes.items() if names}, ADVICE


def test_a_set_is_never_rewritten(tmp_path):
    with pytest.raises(FileExistsError):
        released_files.write(tmp_path)
