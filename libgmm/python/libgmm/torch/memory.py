# SPDX-License-Identifier: MIT
"""PyTorch's pinned and device memory, from gmm's pools."""

import collections
import ctypes
import errno
import functools
import math
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _c as c
from ..context import Context
from ..errors import OutOfMemoryError, error
from ..storage import Place, Storage, gmm_alloc_opts
from ..tensor import dense_strides
from . import _streams
from ._cross import bytes_of, context_for
from ._files import Device

__all__ = ["Allocator", "PoolInfo", "empty_cache", "empty_pinned", "mem_pool", "pin", "pool_info"]

SHIM = c.beside("libgmm_torch.so")
# Dead pinned tensors may take this much before an allocation waits for the GPUs to get it back.
QUARANTINE_BYTES = 256 << 20


class gmm_pool_info(c.Sized):
    _fields_ = [
        ("size", c.size),
        ("limit", c.u64),
        ("reserved", c.u64),
        ("peak_reserved", c.u64),
        ("used", c.u64),
        ("peak_used", c.u64),
        ("pending", c.u64),
        ("largest_free", c.u64),
        ("pinned", c.u64),
    ]


_shim = ctypes.CDLL(str(SHIM))
gmm_torch_open = c.function("gmm_torch_open", c.integer, c.pointer, c.to(gmm_alloc_opts), dll=_shim)
gmm_torch_close = c.function("gmm_torch_close", c.integer, c.integer, c.integer, dll=_shim)
gmm_torch_error = c.function(
    "gmm_torch_error", c.integer, c.integer, c.integer, c.text, c.size, dll=_shim
)
gmm_pool_trim = c.call("gmm_pool_trim", c.pointer, c.u32, c.u64)
gmm_pool_query = c.call("gmm_pool_query", c.pointer, c.u32, c.to(gmm_pool_info))

# PyTorch notes the streams of a non_blocking copy only for its own pinned memory. So the storage of
# a dead tensor waits here, until every GPU has finished what was queued before the death.
_quarantine: collections.deque[Storage] = collections.deque()
_quarantined_bytes = 0


def _retire(storage: Storage) -> None:
    global _quarantined_bytes
    _quarantine.append(storage)
    _quarantined_bytes += storage.nbytes


def _wait_for_gpus() -> bool:
    """False if that would ruin this thread's capture."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    native: Any = torch._C  # whose stubs lack this call in some versions
    gpus = [torch.device("cuda", i) for i in range(count) if native._cuda_hasPrimaryContext(i)]
    if any(map(_streams.capturing, gpus)):
        return False
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return True


def _recycle() -> None:
    global _quarantined_bytes
    _quarantined_bytes, dead, safe = 0, [], False
    try:
        while True:
            dead.append(_quarantine.popleft())
    except IndexError:
        pass
    try:
        safe = not dead or _wait_for_gpus()
    finally:
        while dead and not safe:
            _retire(dead.pop())


def empty_pinned(
    shape: Sequence[int], dtype: torch.dtype | None = None, *, device: Device = "cuda"
) -> torch.Tensor:
    """`torch.empty(shape, pin_memory=True)` from the host pool of a GPU's context."""
    dtype, context = dtype or torch.get_default_dtype(), context_for(device)
    if context.device == "host":
        raise ValueError(f"memory is pinned for a GPU, and {device} is none")
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {list(shape)} has a negative size")
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if torch.cuda.is_available():
        torch.cuda.init()  # until then is_pinned() is false for everything

    if _quarantined_bytes >= QUARANTINE_BYTES:
        _recycle()
    try:
        storage = Storage.alloc(context, nbytes, Place.HOST, "a pinned tensor")
    except OutOfMemoryError:
        _recycle()
        storage = Storage.alloc(context, nbytes, Place.HOST, "a pinned tensor")
    untyped = bytes_of(storage).untyped_storage()
    weakref.finalize(untyped, _retire, storage).atexit = False
    return torch.empty(0, dtype=dtype, device="cpu").set_(
        untyped, 0, tuple(shape), dense_strides(shape)
    )


def pin(tensor: torch.Tensor, *, device: Device = "cuda") -> torch.Tensor:
    """A dense copy of a tensor in pinned memory."""
    return empty_pinned(tensor.shape, tensor.dtype, device=device).copy_(tensor)


# Slots whose Allocator has died, with all that they need until PyTorch has freed their segments.
_closing: collections.deque[tuple[int, int, object]] = collections.deque()


def _close_slots() -> None:
    for _ in range(len(_closing)):
        try:
            slot, ordinal, needs = _closing.popleft()
        except IndexError:
            break
        if gmm_torch_close(slot, ordinal):
            _closing.append((slot, ordinal, needs))


class Allocator:
    """One way to allocate from a GPU context's device pool, for any number of MemPools.

    It takes one of the device's few slots in libgmm_torch.so. `keep` is whatever `opts` points
    to, and lives until PyTorch has freed the last segment.
    """

    def __init__(
        self, context: Context, opts: gmm_alloc_opts | None = None, keep: object = None
    ) -> None:
        _close_slots()
        self.context = context
        self.slot: int = gmm_torch_open(context.handle, opts)
        if self.slot < 0:
            reasons = {errno.ENODEV: "it is no GPU", errno.EBUSY: "all of its slots are in use"}
            reason = reasons.get(-self.slot) or os.strerror(-self.slot)
            raise error(-self.slot, f"cannot make an allocator for {context.device}: {reason}")
        self._ordinal = int(context.device.partition(":")[2])
        self._needs = [context.handle, keep]
        closing = self.slot, self._ordinal, self._needs
        weakref.finalize(self, _closing.append, closing).atexit = False

    @functools.cached_property
    def _pluggable(self) -> Any:
        names = f"gmm_torch_alloc_{self.slot}", f"gmm_torch_free_{self.slot}"
        pluggable = torch.cuda.memory.CUDAPluggableAllocator(str(SHIM), *names).allocator()
        self._needs.append(pluggable)
        return pluggable

    def mem_pool(self, **options: bool) -> torch.cuda.MemPool:
        """A new pool on this device. `options` are those of torch.cuda.MemPool."""
        if not torch.cuda.is_available():
            raise error(errno.ENODEV, f"PyTorch {torch.__version__} cannot use CUDA here")
        torch.cuda.init()
        # A MemPool has its allocator on the device that is current when it is made.
        with torch.cuda.device(self._ordinal):
            pool = torch.cuda.MemPool(self._pluggable, **options)
        vars(pool)["gmm_allocator"] = self
        return pool

    @property
    def last_error(self) -> str:
        """Why gmm last refused memory. PyTorch itself can only say that it has run out."""
        text = ctypes.create_string_buffer(512)
        gmm_torch_error(self.slot, self._ordinal, text, len(text))
        return text.value.decode(errors="replace")


@functools.cache
def _default_allocator(context: Context) -> Allocator:
    return Allocator(context)


def mem_pool(device: Device = "cuda", **options: bool) -> torch.cuda.MemPool:
    """A torch.cuda.MemPool whose segments come from gmm's device pool."""
    return _default_allocator(context_for(device)).mem_pool(**options)


def empty_cache(device: Device = "cuda") -> None:
    """Waits for the GPUs if a pinned tensor has died, and gives back what gmm's pools can spare."""
    _recycle()
    _close_slots()
    for place in Place:
        gmm_pool_trim(context_for(device).handle, place, 0)


@dataclass(frozen=True)
class PoolInfo:
    """Bytes, as in `struct gmm_pool_info`."""

    limit: int
    reserved: int
    used: int
    pinned: int


def pool_info(device: Device = "cuda", place: Place = Place.DEVICE) -> PoolInfo:
    """Describes one of a device's two pools. Pinned tensors lie in that of Place.HOST."""
    info = gmm_pool_info()
    gmm_pool_query(context_for(device).handle, place, info)
    return PoolInfo(info.limit, info.reserved, info.used, info.pinned)


os.register_at_fork(after_in_child=_closing.clear)
