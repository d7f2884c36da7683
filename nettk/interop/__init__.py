"""Ways in and out of other tools: ONNX out, dlib in."""

from .dlib import import_dlib
from .onnx import export_onnx

__all__ = ["export_onnx", "import_dlib"]
