# SPDX-License-Identifier: MIT
"""The allocator that PyTorch's MemPools call, through libgmm_torch.so."""

import collections
import ctypes
import errno
import functools
import os
import weakref
from typing import Any

import torch

from .. import _abi as c
from .._context import Context
from .._errors import error

shim = c.TorchShim()

# Slots whose Allocator was destroyed, and what they need until PyTorch has freed their segments.
_closing: collections.deque[tuple[int, int, object]] = collections.deque()


def close_slots() -> None:
    for _ in range(len(_closing)):
        try:
            slot, ordinal, resources = _closing.popleft()
        except IndexError:
            break
        if shim.close(slot, ordinal):
            _closing.append((slot, ordinal, resources))


def _retire(slot: int, ordinal: int, resources: object, _keep: object, pid: int) -> None:
    if pid == os.getpid():
        shim.retire(slot, ordinal)
        _closing.append((slot, ordinal, resources))


class Allocator:
    """Allocates from a GPU context's device pool with one set of options, for any MemPools.

    It takes one of the device's few slots in libgmm_torch.so. `keep` is whatever `opts` points to,
    and is kept alive as long as this allocator.
    """

    def __init__(
        self, context: Context, opts: c.gmm_alloc_opts | None = None, keep: object = None
    ) -> None:
        close_slots()
        self.slot: int = shim.open(context.handle, opts)
        if self.slot < 0:
            reasons = {errno.ENODEV: "it is not a GPU", errno.EBUSY: "all of its slots are in use"}
            reason = reasons.get(-self.slot) or os.strerror(-self.slot)
            raise error(-self.slot, f"cannot make an allocator for {context.device}: {reason}")
        self._ordinal = int(context.device.partition(":")[2])
        self._resources: list[object] = [context.handle]
        retiring = self.slot, self._ordinal, self._resources, keep, os.getpid()
        weakref.finalize(self, _retire, *retiring).atexit = False

    @functools.cached_property
    def _pluggable(self) -> Any:
        names = f"gmm_torch_alloc_{self.slot}", f"gmm_torch_free_{self.slot}"
        pluggable = torch.cuda.memory.CUDAPluggableAllocator(shim.path, *names).allocator()
        self._resources.append(pluggable)
        return pluggable

    def mem_pool(self, **options: bool) -> torch.cuda.MemPool:
        """Returns a new pool on this device. `options` are those of torch.cuda.MemPool."""
        if not torch.cuda.is_available():
            raise error(errno.ENODEV, f"PyTorch {torch.__version__} cannot use CUDA here")
        torch.cuda.init()
        # A MemPool uses its allocator only on the device that is current at its creation.
        with torch.cuda.device(self._ordinal):
            pool = torch.cuda.MemPool(self._pluggable, **options)
        vars(pool)["_gmm_allocator"] = self  # which the pool must not outlive
        return pool

    @property
    def last_error(self) -> str:
        """The library's message for the latest allocation that failed."""
        text = ctypes.create_string_buffer(512)
        shim.error(self.slot, self._ordinal, text, len(text))
        return text.value.decode(errors="replace")


os.register_at_fork(after_in_child=_closing.clear)
