# SPDX-License-Identifier: MIT
"""Reclaims and retries when a GPU is full, since one allocator may cache what another needs."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The handles of the open contexts that have a GPU.
gpu_handles: "weakref.WeakSet[Any]" = weakref.WeakSet()


def reclaim() -> None:
    """Returns unused memory to the driver: from PyTorch's cache, and then from gmm's pools."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()
    for handle in list(gpu_handles):
        handle.reclaim_device_pool()


def out_of_memory() -> tuple[type[Exception], ...]:
    """Returns the exception types that mean out of memory. PyTorch's is a RuntimeError."""
    torch = sys.modules.get("torch")
    return (MemoryError, torch.cuda.OutOfMemoryError) if torch else (MemoryError,)


def retry_on_oom(call: Callable[P, T]) -> Callable[P, T]:
    """Wraps `call` to retry once after reclaim(). A failed call must have no side effects."""

    @functools.wraps(call)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return call(*args, **kwargs)
        except out_of_memory():
            pass  # the traceback keeps the call's allocations alive until this block ends
        reclaim()
        return call(*args, **kwargs)

    return retrying
