# SPDX-License-Identifier: MIT
"""gmm for Python. `libgmm.torch` and `libgmm.numpy` stand in for safetensors' modules."""

from .context import Context, default_context
from .dtypes import DType
from .errors import Error, FormatError, StaleError
from .storage import Place, Storage
from .tensor import Tensor

__all__ = [
    "Context",
    "DType",
    "Error",
    "FormatError",
    "Place",
    "StaleError",
    "Storage",
    "Tensor",
    "default_context",
]
