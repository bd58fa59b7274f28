# SPDX-License-Identifier: MIT
"""gmm for Python. `libgmm.torch` and `libgmm.numpy` stand in for safetensors' modules.

What is public is in the `__all__` of a module whose name has no leading underscore.
"""

from ._context import Context, default_context
from ._errors import Error, FormatError, StaleError
from ._loading import load_tensors
from ._safe_open import safe_open
from ._state import load, save, save_async
from ._version import __version__

SafetensorError = Error

__all__ = [
    "Context",
    "Error",
    "FormatError",
    "SafetensorError",
    "StaleError",
    "__version__",
    "default_context",
    "load",
    "load_tensors",
    "safe_open",
    "save",
    "save_async",
]
