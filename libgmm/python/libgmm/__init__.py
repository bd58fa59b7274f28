# SPDX-License-Identifier: MIT
"""gmm for Python. `libgmm.torch` and `libgmm.numpy` replace safetensors' modules.

The public API is the `__all__` of each module whose name has no leading underscore. Those names are
stable across releases, with their parameters and their members. A member with a leading underscore
is private, and so is the constructor of a class that only the package instantiates.

The import fails unless the library is the release that `__version__` names.
"""

from ._context import Context, default_context
from ._enable import disable, enable
from ._errors import Error, FormatError, StaleError
from ._loading import load_tensors
from ._safe_open import safe_open
from ._state import load, save, save_async
from ._state_types import register_type
from ._verify import verify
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
    "disable",
    "enable",
    "load",
    "load_tensors",
    "register_type",
    "safe_open",
    "save",
    "save_async",
    "verify",
]
