"""Shows a fit's progress: a bar in a terminal or notebook, and a few plain lines anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from time import monotonic

from ..tables import printable

LINES = 10  # to a fit, where there is no terminal
LONGEST_SILENCE = 300  # seconds


class Display:
    def __init__(self, steps: int, total: int | None, is_on: bool) -> None:
        self.first, self.total, self.is_on, self.bar = steps, total, is_on, None
        self.start = self.shown = monotonic()
        self.steps, self.samples, self.lines, self.is_current = steps, 0, 0, True
        self.loss = self.weight = self.rate = 0.0
        self.epoch, self.scores = 0, ""
        if is_on and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            layout = (
                "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}" if total else "{desc}{postfix}"
            )
            self.bar = tqdm(total=total, initial=steps, bar_format=layout, dynamic_ncols=True)

    def advance(self, steps: int, epoch: int, samples: int, loss: float, weight: float, rate: float) -> None:
        self.steps, self.epoch, self.rate, self.is_current = steps, epoch, rate, False
        self.samples, self.loss, self.weight = self.samples + samples, self.loss + loss, self.weight + weight
        waited = monotonic() - self.shown
        share = LINES * (steps - self.first) // max(1, self.total - self.first) if self.total else 0
        if waited > 0.1 if self.bar is not None else self.lines < share < LINES or waited > LONGEST_SILENCE:
            self.lines = share
            self._show()

    def scored(self, scores: Mapping[str, float]) -> None:
        self.scores = "".join(f", {printable(name)} {value:.4g}" for name, value in scores.items())

    def _show(self) -> None:
        if not self.is_on or self.is_current:
            return
        self.shown, self.is_current = monotonic(), True
        speed = self.samples / max(self.shown - self.start, 1e-9)
        loss = self.loss / self.weight if self.weight else float("nan")
        figures = f"loss {loss:.4g}, lr {self.rate:.3g}, {speed:,.0f} samples/s{self.scores}"
        self.loss = self.weight = 0.0
        if self.bar is None:
            print(
                f"epoch {self.epoch}, step {self.steps}{f'/{self.total}' * bool(self.total)}: {figures}",
                file=sys.stderr,
            )
        else:
            self.bar.n = self.steps
            self.bar.set_description_str(f"epoch {self.epoch}", refresh=False)
            self.bar.set_postfix_str(figures)

    def close(self) -> None:
        self._show()
        if self.bar is not None:
            self.bar.close()
