# SPDX-License-Identifier: MIT
"""Plug-ins for vLLM, which calls register() as it starts. See Documentation/vllm.rst.

`libgmm.vllm.Worker` and `libgmm.vllm.CheckedWorker` are for --worker-cls. They exist only where
vLLM is installed, so they are not in `__all__`.
"""

import functools
import importlib
import logging
from types import ModuleType
from typing import Any

from ._after_import import after_import
from ._interfaces import require

__all__ = ["register"]

_NAME = "gmm"
# What vLLM asks this module for by name: the module that defines it, and the part that it is.
_CLASSES = {
    "CheckedWorker": ("_checked_worker", "checked graphs"),
    "Loader": ("_loader", "loader"),
    "SleepBackend": ("_sleep", "sleep-mode backend"),
    "TransferEngine": ("_transfer", "weight-transfer engine"),
    "Worker": ("_worker", "worker"),
}


def __getattr__(name: str) -> Any:
    """Checks vLLM's interface and imports a part, which happens only once an option names it."""
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, part = _CLASSES[name]
    require(part)
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def _add_loader(module: Any) -> None:
    class LazyLoader(module.BaseModelLoader):  # type: ignore[misc]
        """This registry takes a class, where the others take a name to import later."""

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return __getattr__("Loader")(*args, **kwargs)

    module.register_model_loader(_NAME)(LazyLoader)


def _add_sleep_backend(module: Any) -> None:
    module.SleepModeBackendFactory.register_backend(_NAME, __name__, "SleepBackend")


def _add_transfer_engine(module: Any) -> None:
    module.WeightTransferEngineFactory.register_engine(_NAME, __name__, "TransferEngine")


_REGISTRIES = {
    "vllm.model_executor.model_loader": _add_loader,
    "vllm.device_allocator.sleep_mode_backend": _add_sleep_backend,
    "vllm.distributed.weight_transfer.factory": _add_transfer_engine,
}


def _add_to(registry: ModuleType) -> None:
    """Never raises, or vLLM would not start. It then rejects that option itself."""
    try:
        _REGISTRIES[registry.__name__](registry)
    except Exception:
        logging.getLogger("vllm.gmm").debug("cannot add to %s", registry.__name__, exc_info=True)


@functools.cache
def register() -> None:
    """Adds "gmm" to vLLM's load formats, sleep-mode backends and weight-transfer engines.

    It imports nothing of vLLM: each registry gets the name once vLLM has imported it.
    """
    for name in _REGISTRIES:
        after_import(name, _add_to)
