"""Pickles name classes and functions by their modules, so the modules of release 0.1.0 must still be found."""

import sys

from .net import weights
from .run import plateau, schedules
from .training import trainer
from .tuning import multipliers, range_test, report

sys.modules.update(
    {
        "nettk.weights": weights,
        "nettk.training.plateau": plateau,
        "nettk.training.range_test": range_test,
        "nettk.training.report": report,
        "nettk.training.run_file": trainer,
        "nettk.training.schedules": schedules,
        "nettk.training.tuning": multipliers,
    }
)
