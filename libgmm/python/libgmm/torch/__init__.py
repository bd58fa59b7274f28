# SPDX-License-Identifier: MIT
"""The functions of safetensors.torch, implemented with gmm.

`safe_open` is that of `libgmm`. For code that imports it from safetensors, `_getdtype` is here too.
"""

from .._safe_open import safe_open
from . import _version_check  # noqa: F401 (it checks PyTorch's version, so it comes first)
from ._load_file import load, load_file
from ._load_into import load_into
from ._models import load_model, save_model
from ._save_file import save, save_file, save_file_async
from ._storage_info import _getdtype as _getdtype
from ._storage_info import storage_ptr, storage_size
from ._stream_tensors import stream_tensors

__all__ = [
    "load",
    "load_file",
    "load_into",
    "load_model",
    "safe_open",
    "save",
    "save_file",
    "save_file_async",
    "save_model",
    "storage_ptr",
    "storage_size",
    "stream_tensors",
]
