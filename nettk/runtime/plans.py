"""The plans that a net has of its own, apart from any trainer's."""

from functools import cached_property

from ..model.model import Model
from .gradients import TrainingPasses
from .inference import Inference


class Plans:
    """A net's plans for inference and gradients. They are made on demand, and hold for one structure of the model."""

    def __init__(self, model: Model) -> None:
        self.model, self.structure = model, model.structure
        self.inference = Inference(model)

    @cached_property
    def training(self) -> TrainingPasses:
        return TrainingPasses(self.model)

    def current(self) -> "Plans":
        """These plans, or fresh ones if they have gone stale."""
        return self if self.structure is self.model.structure else Plans(self.model)
