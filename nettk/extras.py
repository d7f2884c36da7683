from importlib import import_module
from typing import Any


def require(module: str, extra: str, package: str | None = None) -> Any:
    """Import an optional dependency, or say how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(
            f'this needs {package}: run `pip install {package}`, or `pip install ".[{extra}]"` in nettk\'s folder'
        ) from error
