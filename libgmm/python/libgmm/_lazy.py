# SPDX-License-Identifier: MIT
"""Imports a framework on first use, so that only a state with its values needs it."""

import importlib
from typing import Any


def module(name: str) -> Any:
    return importlib.import_module(name, __package__)
