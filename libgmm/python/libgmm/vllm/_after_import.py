# SPDX-License-Identifier: MIT
"""Runs a function once something else has imported a module.

vLLM's registry of loaders imports over a thousand modules, and on some platforms initialises CUDA.
A process that does not need it must not pay for that, nor lose its ability to fork.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Hook:
    """A finder for one module, and then its loader. Both leave the work to the usual ones."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._finding = name, action, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with the module, at once if it has been imported already."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Hook(name, action))
