"""Small neural networks with a solver for each layer. The public names are those in __all__."""

from . import _solvers_check  # noqa: F401, I001  (first: the rest import `solvers`)
from solvers import NonFiniteError

from . import _old_modules, layers, losses, ops, schedules  # noqa: F401
from ._version import __version__ as __version__
from .data.images import ImageFolder
from .interop import export_onnx, import_dlib, import_dlib_trainer, initialize_like_dlib
from .layers import *  # noqa: F403
from .losses import *  # noqa: F403
from .net import Net, load
from .storage import FileFormatError
from .threads import get_threads, set_threads
from .tools.layer_check import check_layer, check_loss
from .training.callbacks import Callback, EarlyStopping, KeepBest
from .training.trainer import Trainer

__all__ = ["Net", "Trainer", "Callback", "EarlyStopping", "KeepBest", "ImageFolder", "ops", "schedules"]
__all__ += ["load", "export_onnx", "check_layer", "check_loss", "get_threads", "set_threads"]
__all__ += ["import_dlib", "import_dlib_trainer", "initialize_like_dlib"]
__all__ += ["FileFormatError", "NonFiniteError"]
__all__ += layers.__all__
__all__ += losses.__all__
