# SPDX-License-Identifier: MIT
"""PyTorch's pinned and device memory, from gmm's pools. "cuda" is the current GPU."""

import collections
import errno
import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .. import _abi as c
from .._context import Context
from .._errors import OutOfMemoryError, error
from .._storage import Storage
from .._tensor import dense_strides
from . import _access, _streams
from ._allocator import Allocator, close_slots
from ._convert import Device, bytes_of, context_for
from ._version_check import require_recent

__all__ = [
    "PoolInfo",
    "empty_cache",
    "empty_pinned",
    "last_error",
    "mem_pool",
    "pin",
    "pool_info",
    "set_limit",
]

require_recent()

# Once this much is quarantined, the next allocation waits for the GPUs and frees it.
_QUARANTINE_BYTES = 256 << 20


# PyTorch records the streams of a non_blocking copy only for its own pinned memory. So a freed
# tensor's storage waits here, until every GPU has finished the work queued before the free.
_quarantine: collections.deque[Storage] = collections.deque()
_quarantined_bytes = 0


def _add_to_quarantine(storage: Storage) -> None:
    global _quarantined_bytes
    _quarantine.append(storage)
    _quarantined_bytes += storage.nbytes


def _wait_for_gpus() -> bool:
    """Waits for every GPU in use. Returns False if that would invalidate this thread's capture."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    native: Any = torch._C  # whose stubs lack this call in some versions
    gpus = [torch.device("cuda", i) for i in range(count) if native._cuda_hasPrimaryContext(i)]
    if any(map(_streams.capturing, gpus)):
        return False
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return True


def _drain_quarantine() -> None:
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
            _add_to_quarantine(dead.pop())


def empty_pinned(
    shape: Sequence[int], dtype: torch.dtype | None = None, *, device: Device = "cuda"
) -> torch.Tensor:
    """`torch.empty(shape, pin_memory=True)` from the host pool of a GPU's context.

    PyTorch does not report which streams copy from memory that it did not allocate. So a freed
    tensor's memory is reused only after torch.cuda.synchronize() on each GPU in use, which an
    allocation calls once 256 MiB have accumulated or the pool is full. That call is deferred while
    this thread captures a CUDA graph, but would invalidate another thread's capture. Keep a tensor
    alive for as long as a CUDA graph copies from it. Where the driver registers no memory, a forked
    child cannot read these tensors.
    """
    dtype, context = dtype or torch.get_default_dtype(), context_for(device)
    if context.device == "host":
        raise ValueError(f"memory is pinned for a GPU, and {device} is not one")
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {list(shape)} has a negative size")
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if torch.cuda.is_available():
        torch.cuda.init()  # until then is_pinned() is false for everything

    if _quarantined_bytes >= _QUARANTINE_BYTES:
        _drain_quarantine()
    try:
        storage = Storage.alloc(context, nbytes, c.Place.HOST, "a pinned tensor")
    except OutOfMemoryError:
        _drain_quarantine()
        storage = Storage.alloc(context, nbytes, c.Place.HOST, "a pinned tensor")
    untyped = bytes_of(storage).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(untyped, 0, tuple(shape), dense_strides(shape))
    if torch.cuda.is_available() and not tensor.is_pinned():
        # Otherwise the pool would hand out the same unpinned memory again.
        del tensor, untyped, storage
        c.check(c.gmm_pool_reclaim(context.handle, c.Place.HOST))
        raise error(errno.ENOMEM, f"the driver will neither register nor allocate {nbytes} bytes")
    weakref.finalize(untyped, _add_to_quarantine, storage).atexit = False
    return tensor


def pin(tensor: torch.Tensor, *, device: Device = "cuda") -> torch.Tensor:
    """Returns a dense copy of a tensor in pinned memory. See empty_pinned()."""
    _access.check_operand(tensor)
    return empty_pinned(tensor.shape, tensor.dtype, device=device).copy_(tensor)


@functools.cache
def _default_allocator(context: Context) -> Allocator:
    return Allocator(context)


def mem_pool(device: Device = "cuda", **options: bool) -> torch.cuda.MemPool:
    """Returns a torch.cuda.MemPool whose segments come from gmm's device pool.

    It works during a capture too. A segment that PyTorch frees is reused once its own stream and
    the default stream have passed that point. So before you drop a pool, wait for graphs that were
    replayed on any other stream. The memory cannot be shared by CUDA IPC or accessed by another
    GPU's kernels, and `expandable_segments` must be off.

    On PyTorch 2.11, call torch.cuda.empty_cache() before you enter the pool, which cannot reclaim
    memory from that cache.
    """
    return _default_allocator(context_for(device)).mem_pool(**options)


def last_error(device: Device = "cuda") -> str:
    """Returns why an allocation for a mem_pool() last failed, or "". PyTorch gives no reason."""
    return _default_allocator(context_for(device)).last_error


def empty_cache(device: Device = "cuda") -> None:
    """Releases all unused memory in gmm's pools, once the queued work on it has finished.

    It also evicts the cached casts that are not in use. Call it after torch.cuda.empty_cache().
    """
    _drain_quarantine()
    _wait_for_gpus()  # a dropped pool's tensors may be in use on streams that gmm was not told of
    close_slots()
    for place in c.Place:
        c.check(c.gmm_pool_reclaim(context_for(device).handle, place))


@dataclass(frozen=True, kw_only=True)
class PoolInfo:
    """Sizes in bytes, as in `struct gmm_pool_info`."""

    limit: int
    reserved: int
    used: int
    pinned: int


def _place_named(place: str) -> c.Place:
    if place not in ("device", "host"):
        raise ValueError(f"place is {place!r}, and must be 'device' or 'host'")
    return c.Place[place.upper()]


def pool_info(device: Device = "cuda", *, place: Literal["device", "host"] = "device") -> PoolInfo:
    """Describes one of a device's two pools. Pinned tensors are in the "host" pool."""
    info = c.gmm_pool_info()
    c.gmm_pool_query(context_for(device).handle, _place_named(place), info)
    return PoolInfo(limit=info.limit, reserved=info.reserved, used=info.used, pinned=info.pinned)


def set_limit(
    nbytes: int, device: Device = "cuda", *, place: Literal["device", "host"] = "device"
) -> None:
    """Caps what one of a device's two pools reserves, arenas included. 0 restores the default."""
    if not 0 <= nbytes < 1 << 64:
        raise ValueError(f"a limit cannot be {nbytes} bytes")
    c.gmm_pool_set_limit(context_for(device).handle, _place_named(place), nbytes)
