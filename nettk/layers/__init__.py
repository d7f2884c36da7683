from .activations import ELU, GELU, Activation, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from .augmentation import RandomCrop, RandomFlip
from .containers import Concat, Multiply, Residual, Sequential
from .conv import Conv, ConvTranspose
from .dense import Dense
from .dropout import Dropout
from .embedding import Embedding
from .layer import Layer
from .normalization import BatchNorm, LayerNorm, Normalize, RMSNorm
from .pooling import AvgPool, GlobalAvgPool, MaxPool, Upsample
from .rectifiers import ClippedReLU, Mish, SmeLU
from .reshaping import Flatten, Reshape, Transpose
from .resizing import Resize
from .routing import From, Take
from .sample_norms import GroupNorm, L2Normalize
from .sequences import GRU, LSTM, Attention, Positions

__all__ = [
    "RandomCrop",
    "RandomFlip",
    "ClippedReLU",
    "Mish",
    "SmeLU",
    "Resize",
    "GroupNorm",
    "L2Normalize",
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "Activation",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "Multiply",
    "From",
    "Take",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool",
    "Normalize",
    "PReLU",
    "Positions",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Transpose",
    "Upsample",
]
