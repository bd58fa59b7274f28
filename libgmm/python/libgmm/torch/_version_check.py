# SPDX-License-Identifier: MIT
"""Refuses, at import, a version of PyTorch that is too old."""

import re

import torch

# The oldest that loads and saves have been tested on.
_MIN_FOR_FILES = 2, 8
# On 2.8 a weak reference to a storage can crash Python, or miss that the storage was freed.
_MIN_FOR_IDS = 2, 11


def is_older_than(release: tuple[int, int]) -> bool:
    """A development build counts as the release that it leads to."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < release


def _require(what: str, oldest: tuple[int, int]) -> None:
    if is_older_than(oldest):
        raise ImportError(
            f"{what} PyTorch {oldest[0]}.{oldest[1]} or later, and this is {torch.__version__}; "
            "upgrade PyTorch"
        )


def require_recent() -> None:
    modules = "ids, casts, graphs, cudagraphs, memory and distributed"
    _require(f"libgmm.torch's {modules} need", _MIN_FOR_IDS)


_require("libgmm.torch needs", _MIN_FOR_FILES)
