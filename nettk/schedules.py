"""Factors on every solver's rate, by step. A trainer also takes any function from the step to a factor."""

from .run.plateau import Plateau
from .run.schedules import Cosine, Exponential, Linear, OneCycle, Schedule, Step, Table

__all__ = ["Cosine", "Exponential", "Linear", "OneCycle", "Plateau", "Schedule", "Step", "Table"]
