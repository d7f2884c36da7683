"""Small neural networks with a solver for each layer. The public names are those in __all__."""

from . import _solvers_check  # noqa: F401, I001  (first: the rest import `solvers`)
from solvers import NonFiniteError

from . import schedules
from .layer_check import check_layer
from .interop import export_onnx, import_dlib
from .layers import (
    ELU,
    GELU,
    Activation,
    AvgPool,
    BatchNorm,
    Concat,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalAvgPool,
    Layer,
    LayerNorm,
    LeakyReLU,
    MaxPool,
    Normalize,
    PReLU,
    RMSNorm,
    ReLU,
    Reshape,
    Residual,
    Sequential,
    SiLU,
    Sigmoid,
    Softmax,
    Tanh,
    Transpose,
    Upsample,
)
from .losses import BinaryCrossEntropy, Hinge, Huber, Loss, MeanSquaredError, SoftmaxCrossEntropy
from .net import Net, load
from .storage import FileFormatError
from .training.callbacks import Callback, EarlyStopping, KeepBest
from .training.trainer import Trainer
from .threads import get_threads, set_threads

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "AvgPool",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Callback",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "ELU",
    "EarlyStopping",
    "Embedding",
    "FileFormatError",
    "Flatten",
    "GELU",
    "GlobalAvgPool",
    "Hinge",
    "Huber",
    "KeepBest",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Loss",
    "MaxPool",
    "MeanSquaredError",
    "Net",
    "NonFiniteError",
    "Normalize",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropy",
    "Tanh",
    "Trainer",
    "Transpose",
    "Upsample",
    "check_layer",
    "export_onnx",
    "get_threads",
    "import_dlib",
    "load",
    "schedules",
    "set_threads",
]
