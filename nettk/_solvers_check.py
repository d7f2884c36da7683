"""`solvers` is a common file name. If someone else's hides ours, say so rather than fail obscurely."""

import sys
from importlib.util import find_spec
from pathlib import Path

_spec = None if "solvers" in sys.modules else find_spec("solvers")
_origin = _spec.origin if _spec else getattr(sys.modules.get("solvers"), "__file__", None)
if _origin and not (Path(_origin).name == "__init__.py" and Path(_origin).with_name("presets.py").exists()):
    raise ImportError(f"{_origin} hides the `solvers` package that comes with nettk; rename or move it")
