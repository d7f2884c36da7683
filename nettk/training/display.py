"""Shows a fit's progress: a bar in a terminal or notebook, and a few plain lines anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from math import nan
from time import monotonic
from typing import Any

from ..tables import printable

LINES = 10  # to a fit, where there is no terminal
LONGEST_SILENCE = 300  # seconds


class Display:
    """The bar has two lines, itself and the latest epoch's scores, so that 80 columns hold both."""

    def __init__(self, steps: int, total: int | None, is_on: bool) -> None:
        self.first, self.total, self.is_on = steps, total, is_on
        self.has_bar = is_on and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self.bars: list[Any] = []
        self.start = self.shown = monotonic()
        self.steps, self.epoch, self.samples, self.lines = steps, 0, 0, 0
        self.loss = self.weight = self.rate = 0.0
        self.scores, self.is_current = "", True

    def advance(self, steps: int, epoch: int, samples: int, loss: float, weight: float, rate: float) -> None:
        self.steps, self.epoch, self.rate, self.is_current = steps, epoch, rate, False
        self.samples, self.loss, self.weight = self.samples + samples, self.loss + loss, self.weight + weight
        waited = monotonic() - self.shown
        share = LINES * (steps - self.first) // max(1, self.total - self.first) if self.total else 0
        is_due = waited > 0.1 if self.has_bar else self.lines < share < LINES or waited > LONGEST_SILENCE
        if is_due and steps != self.total:  # the last line waits for the last scores
            self.lines = share
            self._show()

    def scored(self, scores: Mapping[str, float]) -> None:
        self.scores = ", ".join(f"{printable(name)} {value:.4g}" for name, value in scores.items())

    def _show(self) -> None:
        self.shown, self.is_current = monotonic(), True
        speed = self.samples / max(self.shown - self.start, 1e-9)
        loss = self.loss / self.weight if self.weight else nan
        figures = f"loss {loss:.3g}, lr {self.rate:.2g}, {speed:,.0f} samples/s"
        self.loss = self.weight = 0.0
        if self.has_bar:
            return self._draw(figures)
        step = f"{self.steps}/{self.total}" if self.total else self.steps
        print(f"epoch {self.epoch}, step {step}: {self._with_scores(figures)}", file=sys.stderr)

    def _with_scores(self, figures: str) -> str:
        return f"{figures}, {self.scores}" if self.scores else figures

    def _draw(self, figures: str) -> None:
        from tqdm import tqdm

        if not self.bars:  # only now, after any word about compiling
            layout = (
                "{desc} {percentage:3.0f}%|{bar}| {remaining}{postfix}" if self.total else "{desc}{postfix}"
            )
            self.bars.append(
                tqdm(total=self.total, initial=self.steps, bar_format=layout, dynamic_ncols=True)
            )
        bar = self.bars[0]
        bar.n, bar.total = self.steps, self.total
        bar.set_description_str(f"epoch {self.epoch}", refresh=False)
        if not sys.stderr.isatty():  # a notebook has room, but cannot move its cursor up
            figures = self._with_scores(figures)
        elif self.scores:
            self.bars[1:] = self.bars[1:] or [tqdm(bar_format="{desc}", dynamic_ncols=True)]
            self.bars[1].set_description_str(self.scores)
        bar.set_postfix_str(figures)

    def close(self) -> None:
        if self.is_on and not self.is_current:
            self._show()
        for bar in self.bars:
            bar.close()
