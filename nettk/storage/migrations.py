"""The one place where old files are brought up to date.

To change the layout, raise `FORMAT_VERSION` and add a step to `FORMAT_STEPS`. To change what a class
saves, raise its version and add a step to `CLASS_STEPS`. A step is listed under the version that it
reads, and edits its arguments in place into the next version.
"""

from collections.abc import Callable
from typing import Any

from .errors import FileFormatError

FORMAT_VERSION = 15


def _complete_choice(settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """A run that has chosen its own solvers keeps its rules, and what it knows gains the entries that came later.

    It leaves a complete choice alone, since a pickle from before format 9 does not say which format it has.
    """
    if isinstance(trainer := settings.get("trainer"), dict) and "choice" in trainer:
        trainer.setdefault("choice_edition", 1)
        outlook = trainer["choice"][0]
        outlook += [None, False, 1, False, 0][len(outlook) - 4 :]
        for reach in trainer.get("reaches", {}).values():
            reach += [1, False, 1, 1][len(reach) - 2 :]


# version -> step(settings, arrays). Up to 15, each other change only added keys and options that have defaults.
FORMAT_STEPS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = dict.fromkeys(
    range(1, 15), _complete_choice
)

# (class name, version) -> step(object), for objects such as {"class": "Adam", "version": 1, "lr": 0.1}
CLASS_STEPS: dict[tuple[str, int], Callable[[dict[str, Any]], None]] = {}


def refuse_newer(name: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise FileFormatError(
            f"{name} has format version {version}, but this release of nettk reads up to version "
            f"{FORMAT_VERSION}; upgrade nettk to open it"
        )


def migrate(version: int, settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    for old in range(version, FORMAT_VERSION):
        FORMAT_STEPS[old](settings, arrays)
    if CLASS_STEPS:
        _migrate_objects(settings)


def _migrate_objects(node: Any) -> None:
    if isinstance(node, dict):
        if isinstance(node.get("class"), str) and type(node.get("version")) is int:
            while step := CLASS_STEPS.get((node["class"], node["version"])):
                step(node)
                node["version"] += 1
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _migrate_objects(child)
