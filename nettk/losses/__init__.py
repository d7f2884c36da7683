from .classification import BinaryCrossEntropy, Hinge, SoftmaxCrossEntropy
from .loss import Loss
from .regression import Huber, MeanSquaredError

__all__ = ["BinaryCrossEntropy", "Hinge", "Huber", "Loss", "MeanSquaredError", "SoftmaxCrossEntropy"]
