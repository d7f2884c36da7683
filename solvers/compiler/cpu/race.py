"""Chooses by the clock whether a short program is shared among threads.

What it costs to pass data between cores depends on the processor and on its load, so it is timed, not estimated.
The chunks are the same either way, and so are the results.
"""

from time import perf_counter

from ..backend import Program

LAP = 256  # steps, at least, that are timed together
FIRST_LAPS = 4  # before running alone is tried, so that a brief run pays nothing for the trial
LONGEST_STEP = 150e-6  # seconds, beyond which running alone is not tried
RISE = 1.1  # of a way's pace from one lap to the next, at most, so that one interruption decides nothing
HOPE = 0.995  # on the idle way's pace at each lap, so that it is tried again now and then


class Race:
    """A program that can run on one thread or on several. Each call goes the way that has taken less time a step."""

    def __init__(self, shared: Program, alone: Program) -> None:
        self._leader, self._other = shared, alone
        self._pace = self._other_pace = 0.0  # not yet known
        self._laps = 0  # since the leader took over
        self._steps, self._seconds = 0, 0.0  # of the lap under way

    def __call__(self, times: int) -> None:
        start = perf_counter()
        self._leader(times)
        self._seconds += perf_counter() - start
        self._steps = steps = self._steps + times
        if steps >= LAP:
            self._end_lap(self._seconds / steps)

    def _end_lap(self, pace: float) -> None:
        self._pace = min(pace, RISE * self._pace) if self._laps else pace
        self._laps, self._steps, self._seconds = self._laps + 1, 0, 0.0
        self._other_pace *= HOPE
        is_worth_trying = self._laps >= FIRST_LAPS and self._pace < LONGEST_STEP
        if self._other_pace < self._pace and (self._other_pace or is_worth_trying):
            self._leader, self._other, self._laps = self._other, self._leader, 0
            self._pace, self._other_pace = self._other_pace, self._pace
