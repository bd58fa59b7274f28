# SPDX-License-Identifier: MIT
"""safetensors.torch's calls, through gmm."""

from .._safe_open import safe_open
from . import _version_check  # noqa: F401 (it checks PyTorch's)
from ._load_file import load, load_file, save, save_file, save_file_async
from ._models import load_into, load_model, save_model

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
]
