"""An option's annotation may name a type that cannot be looked up, as Python 3.14 lets any program do."""

import sys

import pytest

import nettk as nt

SOURCE = """
class Stretched(nt.Activation):
    factor: OnlyForTypeCheckers = 2.0

    def function(self, x):
        return self.factor * x
"""


@pytest.mark.parametrize("future", ["from __future__ import annotations", ""], ids=["strings", "deferred"])
def test_such_an_option_is_used_and_saved(future, tmp_path):
    if not future and sys.version_info < (3, 14):
        pytest.skip("annotations are deferred from Python 3.14 on")
    exec(future + SOURCE, names := {"nt": nt, "__name__": __name__})
    nt.Net([names["Stretched"](factor=3.0)], 1, device="numpy").save(tmp_path / "net.h5")
    assert nt.load(tmp_path / "net.h5", "numpy")([[2.0]]) == [[6.0]]
