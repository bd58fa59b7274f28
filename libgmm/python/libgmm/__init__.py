# SPDX-License-Identifier: MIT
"""gmm for Python. `libgmm.torch` and `libgmm.numpy` stand in for safetensors' modules."""

from ._safe_open import safe_open
from .checkpoint import Checkpoint
from .context import Context, default_context
from .dtypes import DType
from .errors import Error, FormatError, StaleError
from .loading import load_tensors
from .saving import Saving
from .state import load, save, save_async
from .storage import Place, Storage
from .tensor import Tensor

__version__ = "1.0.0"

SafetensorError = Error

__all__ = [
    "Checkpoint",
    "Context",
    "DType",
    "Error",
    "FormatError",
    "Place",
    "SafetensorError",
    "Saving",
    "StaleError",
    "Storage",
    "Tensor",
    "default_context",
    "load",
    "load_tensors",
    "safe_open",
    "save",
    "save_async",
]
