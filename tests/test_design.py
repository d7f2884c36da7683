"""What docs/architecture.md promises of the code itself. `lint-imports` checks the direction of imports."""

import ast
import inspect
import pydoc
import re

import pytest
from support import ROOT, run_python

import nettk as nt
import solvers

PUBLIC = [getattr(module, name) for module in (nt, nt.schedules, solvers) for name in module.__all__]


def foreign_private_uses(source):
    """Each use of an attribute `_name` that the module does not define, on anything but `self`."""
    nodes, own = list(ast.walk(ast.parse(source))), {"_replace", "_fields"}  # which named tuples offer
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    on_self = [node for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")]
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
    return [x for x in attributes if re.match("_[^_]", x.attr) and x.attr not in own and x not in on_self]


def test_modules_leave_each_others_private_attributes_alone():
    assert len(foreign_private_uses("net._loads += self._count + other._x")) == 2
    sources = [path for package in ("nettk", "solvers") for path in (ROOT / package).rglob("*.py")]
    uses = [(path.name, use) for path in sources for use in foreign_private_uses(path.read_text())]
    assert not [(name, use.lineno) for name, use in uses if not isinstance(use.ctx, ast.Load)]
    assert len(uses) < 100


def test_no_test_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert set(re.findall(r"(?:from|import) (test_\w+)", path.read_text())) <= {path.stem}, path


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_help_shows_no_machinery(thing):
    assert not re.search("<function|<lambda>", pydoc.render_doc(thing))


def test_help_shows_the_real_arguments():
    assert str(inspect.signature(nt.Dense)).startswith(
        "(outputs: int, bias: bool = True, *, lazy: bool = False,"
    )
    assert list(inspect.signature(nt.ReLU).parameters) == ["name"]
    assert list(inspect.signature(solvers.SGD).parameters)[:3] == ["lr", "momentum", "dampening"]


def test_a_type_checker_sees_real_types_and_arguments(tmp_path):
    program = """
import nettk as nt, solvers
trainer = nt.Trainer(nt.Net([nt.Dense(2, False, lr_mult=2), nt.BatchNorm(0.1, 0.2)], 3), solvers.SGD(0.1, momentum=0))
reveal_type((trainer.net, trainer.history, trainer.steps, trainer.batch_size, trainer.net.input_shape))
nt.Dense(2, units=3)
solvers.Adam(0.1, (0.9, 0.99))
nt.schedules.Plateau(10, patients=3)
"""
    found = run_python(
        "-m",
        "mypy",
        "--config-file=",
        "--follow-imports=silent",
        "--ignore-missing-imports",
        "--cache-dir",
        tmp_path,
        "-c",
        program,
        cwd=ROOT,
        returncode=1,
    )
    assert set(re.findall(r":(\d): error", found)) == {"5", "6", "7"}
    assert "Net, dict[str, list[float]], int, int, tuple[int, ...] | Any]" in found.replace("builtins.", "")
