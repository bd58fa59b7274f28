# SPDX-License-Identifier: MIT
"""Refuses a PyTorch that a module is not safe on."""

import re

import torch


def require(module: str, oldest: tuple[int, int]) -> None:
    """Development builds count as the release that they lead to."""
    found = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    if found < oldest:
        raise ImportError(
            f"{module} needs PyTorch {oldest[0]}.{oldest[1]} or later, and this is "
            f"{torch.__version__}; upgrade PyTorch",
            name=module,
        )
