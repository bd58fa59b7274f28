# SPDX-License-Identifier: MIT
"""Refuses, at import, a PyTorch that a module is not safe on."""

import re

import torch

# The oldest that loads and saves have been tested on.
_FOR_FILES = 2, 8
# On 2.8 a weak reference to a storage can crash Python, or miss that storage's death.
_FOR_THE_REST = 2, 11


def _require(what: str, oldest: tuple[int, int]) -> None:
    """A development build counts as the release that it leads to."""
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < oldest:
        raise ImportError(
            f"{what} PyTorch {oldest[0]}.{oldest[1]} or later, and this is {torch.__version__}; "
            "upgrade PyTorch"
        )


def require_recent() -> None:
    _require(
        "libgmm.torch's ids, casts, graphs, cudagraphs, memory and distributed need", _FOR_THE_REST
    )


_require("libgmm.torch needs", _FOR_FILES)
