"""Ways in and out of other tools: ONNX out, dlib in."""

from .dlib import import_dlib, initialize_like_dlib
from .dlib_trainer import import_dlib_trainer
from .onnx import export_onnx

__all__ = ["export_onnx", "import_dlib", "import_dlib_trainer", "initialize_like_dlib"]
