"""What a run remembers of the script that made it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from solvers.checks import checked

from ..storage import Record
from .progress import saved_fields


@dataclass
class LatestFit:
    """Where the run's latest fit began, how far it was to go, and what the script had changed before it."""

    epochs: int  # done in its stage when it began
    steps: int
    target: tuple[int | None, int | None]  # its `epochs` and `steps`
    settings: Mapping[str, str]  # those changed between fits, then or earlier, as they were last set

    def is_after(self, epochs: int | None, steps: int | None) -> bool:
        return (epochs is not None and epochs <= self.epochs) or (steps is not None and steps <= self.steps)


class Provenance:
    """A run's first settings, its stages and its latest fit, against which its script is held when run again."""

    def __init__(self) -> None:
        self.began: dict[str, str] = {}  # its settings at the start
        self.latest_fit: LatestFit | None = None
        self.stages: tuple[str, ...] = ()  # the names of those that it has entered, in order
        self.stage_edits: Mapping[str, str] | None = None  # made in the last of them, once it has trained
        self.unnamed_fit: LatestFit | None = None  # the latest before the first of them

    def begin_stage(self, name: str) -> None:
        if not self.stages:
            self.unnamed_fit = self.latest_fit
        self.stages, self.stage_edits, self.latest_fit = (*self.stages, name), None, None

    def save(self, record: Record) -> None:
        record.settings.update(began=self.began, stage=self.latest_fit and asdict(self.latest_fit))
        if self.stages:
            record.settings.update(stages=list(self.stages), stage_edits=self.stage_edits)
        if self.unnamed_fit:
            record.settings["unnamed_fit"] = asdict(self.unnamed_fit)

    def restore(self, record: Record) -> None:
        self.began = checked("began", Mapping[str, str], record.settings["began"])
        self.latest_fit, self.unnamed_fit = (
            None if fit is None else LatestFit(**saved_fields(LatestFit, fit))
            for fit in (record.settings["stage"], record.settings.get("unnamed_fit"))
        )
        self.stages = checked("stages", Sequence[str], record.settings.get("stages", ()))
        self.stage_edits = checked(
            "stage_edits", Mapping[str, str] | None, record.settings.get("stage_edits")
        )
