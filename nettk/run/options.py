"""The options of a trainer that are plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from solvers.checks import BelowOne, Count, NonNegative, Positive, Whole, checked
from solvers.options import Edits

from ..model.selectors import Layers, decode_selector, encode_selector, matching, select_with_params
from ..runtime.step import Clips
from ..storage import Record

OnNonFinite = Literal["raise", "skip", "rollback"]
ClipNorm = float | Mapping[Any, float] | None


@dataclass
class Options:
    """Each field is checked as it is set, saved with the run, and an attribute of `Trainer`."""

    batch_size: Count = 128
    accumulate: Count = 1
    loss_scale: Positive | None = None
    on_nonfinite: OnNonFinite = "raise"
    seed: Whole = 0
    checkpoint_every: Count | None = None
    lr_scale: NonNegative = 1.0
    average: BelowOne | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, checked(name, OPTIONS[name], value))
        if name != "lr_scale":  # which is read afresh for each update
            Edits.count += 1

    @property
    def update_size(self) -> int:
        """The samples that go into one update."""
        return self.batch_size * self.accumulate

    def save(self, record: Record) -> None:
        record.settings.update(vars(self))

    def restore(self, record: Record) -> None:
        for name in OPTIONS:
            setattr(self, name, ({"average": None} | record.settings)[name])


OPTIONS = {field.name: field.type for field in fields(Options)}


class Clipping:
    """Bounds on the norms of groups of gradients."""

    def __init__(self) -> None:
        self.rules: list[tuple[Any, float]] = []  # an encoded selector, and its layers' bound

    @property
    def bounds(self) -> float | dict[Any, float] | None:
        """The rules as a user gives them."""
        if [selector for selector, _ in self.rules] in ([], ["*"]):
            return self.rules[0][1] if self.rules else None
        return {decode_selector(selector): bound for selector, bound in self.rules}

    def set(self, bounds: ClipNorm, layers: Layers) -> None:
        for selector in bounds if isinstance(bounds, Mapping) else ():
            select_with_params(layers, selector)
        rules = bounds.items() if isinstance(bounds, Mapping) else [] if bounds is None else [("*", bounds)]
        self._keep([(encode_selector(selector), bound) for selector, bound in rules])

    def _keep(self, rules: Sequence[Sequence[Any]]) -> None:
        self.rules = [(selector, checked("clip_norm", Positive, bound)) for selector, bound in rules]
        Edits.count += 1

    def groups(self, layers: Layers, names: Sequence[str]) -> Clips:
        """The bounds on these parameters. Each belongs to the last selector that matches it."""
        owners = {}
        for number, (selector, _) in enumerate(self.rules):
            paths = matching(layers, selector)
            owners.update({k: number for k, name in enumerate(names) if name.rpartition(".")[0] in paths})
        return [
            ([k for k in owners if owners[k] == number], self.rules[number][1])
            for number in sorted(set(owners.values()))
        ]

    def save(self, record: Record) -> None:
        record.settings["clip_norm"] = [list(rule) for rule in self.rules]

    def restore(self, record: Record) -> None:
        self._keep(record.settings["clip_norm"])
        for selector, _ in self.rules:
            decode_selector(selector)
