"""The one place where old files are brought up to date.

To change the layout, raise `FORMAT_VERSION` and add a step to `FORMAT_STEPS`. To change what a class
saves, raise its version and add a step to `CLASS_STEPS`. A step is listed under the version that it
reads, and edits its arguments in place into the next version.
"""

from collections.abc import Callable
from typing import Any

from .errors import FileFormatError

FORMAT_VERSION = 9


def _keep_old_choice(settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """A run that has chosen its own solvers goes on under the rules that it began with."""
    if isinstance(trainer := settings.get("trainer"), dict) and "choice" in trainer:
        trainer["choice_edition"] = 1


def _lengthen_choice(settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """An outlook has gained two entries since format 2, and a reach one."""
    if isinstance(trainer := settings.get("trainer"), dict) and "choice" in trainer:
        outlook = trainer["choice"][0]
        outlook += [None, False][len(outlook) - 4 :]
        for reach in trainer.get("reaches", {}).values():
            reach.append(1)


def _lengthen_choice_again(settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """An outlook has gained the balance of its labels, and a reach whether the inputs are offset."""
    if isinstance(trainer := settings.get("trainer"), dict) and "choice" in trainer:
        trainer["choice"][0].append(1)
        for reach in trainer.get("reaches", {}).values():
            reach.append(False)


def _add_spreads(settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """A reach has gained the spread of the inputs."""
    if isinstance(trainer := settings.get("trainer"), dict):
        for reach in trainer.get("reaches", {}).values():
            reach.append(1)


def _add_early_stop(settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """An outlook has gained whether the fit may stop early."""
    if isinstance(trainer := settings.get("trainer"), dict) and "choice" in trainer:
        trainer["choice"][0].append(False)


# version -> step(settings, arrays)
FORMAT_STEPS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {
    1: lambda settings, arrays: None,  # version 2 only added keys and options, which all have defaults
    2: lambda settings, arrays: None,  # and so did version 3
    3: _keep_old_choice,
    4: lambda settings, arrays: None,  # version 5 only added options of WhitenedAdam
    5: _lengthen_choice,
    6: _lengthen_choice_again,
    7: _add_spreads,
    8: _add_early_stop,
}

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
