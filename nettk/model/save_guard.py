"""Keeps a net's `save` from replacing a file that its run still needs."""

import os
from dataclasses import dataclass, field

from solvers.checks import warn

from ..storage import AnyPath


@dataclass
class SaveGuard:
    """What a net's trainers have told it of their files."""

    checkpoints: set[str] = field(default_factory=set)  # their real paths
    is_ahead_of_script: bool = False  # whether a run has resumed at a later point than its script has come to

    def refuse_checkpoint(self, path: AnyPath) -> None:
        if os.path.realpath(path) in self.checkpoints and os.path.exists(path):
            raise ValueError(
                f"{path} is the checkpoint of this net's trainer, whose state a model file would replace; "
                "save to another path, or leave it, as nt.load reads a checkpoint too"
            )

    def is_repeated(self, path: AnyPath) -> bool:
        """Whether saving would replace an earlier stage's result with a later stage's net. It warns of either risk."""
        if self.is_ahead_of_script:
            outcome = "is left as it is" if os.path.exists(path) else "gets that later net"
            warn(
                f"the run has resumed at a later point than this save, so {path} {outcome}; "
                "put each fit, with the saves after it, under `if trainer.stage(name):`"
            )
        return self.is_ahead_of_script and os.path.exists(path)
