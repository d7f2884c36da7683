from .classification import BinaryCrossEntropy, Hinge, SoftmaxCrossEntropy
from .embeddings import BarlowTwins, MetricLoss
from .loss import Loss
from .regression import Huber, MeanSquaredError
from .tolerant import EpsilonInsensitive, FocalLoss

__all__ = [
    "BarlowTwins",
    "MetricLoss",
    "EpsilonInsensitive",
    "FocalLoss",
    "BinaryCrossEntropy",
    "Hinge",
    "Huber",
    "Loss",
    "MeanSquaredError",
    "SoftmaxCrossEntropy",
]
