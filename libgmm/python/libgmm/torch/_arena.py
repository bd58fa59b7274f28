# SPDX-License-Identifier: MIT
"""Arenas as PyTorch's MemPools, and their release. cudagraphs.py exports Arena."""

import weakref
from collections.abc import Callable

import torch

from .. import _abi as c
from .._checkpoint import Path
from .._context import Context, Handle
from .._errors import AddressError
from .._reclaim import reclaim
from ._allocator import Allocator
from ._convert import Device, context_for
from ._cudagraph_hooks import outside_captures
from ._cudagraph_operators import Extents
from ._load_file import load_file


def retry_on_address_error(reserve: Callable[[], object]) -> None:
    """Retries after reclaim(): PyTorch's cache may still hold a dropped arena's addresses."""
    try:
        reserve()
    except AddressError:
        reclaim()
        reserve()


class ArenaOwner:
    """Releases an arena or a file's graphs when it is destroyed, before the context can close.

    Any stream may be using their memory, so it first waits for the GPU, as cudaFree() does.
    """

    def __init__(self, context: Context, release: Callable[..., None], pointer: object) -> None:
        weakref.finalize(self, self._finalize, context.handle, release, pointer).atexit = False

    @staticmethod
    def _finalize(handle: Handle, release: Callable[[object], None], pointer: object) -> None:
        def wait_and_release() -> None:
            c.gmm_device_sync(handle)
            release(pointer)

        outside_captures(wait_and_release)


class Arena:
    """Device memory at addresses that another process can reserve again, as two MemPools.

    Build the model and warm it up in `static`. A graph file stores that pool's contents, except the
    weights, inputs and outputs. Capture into `workspace`, which is loaded as zeros. `base` and
    `capacity` are as in `struct gmm_arena_opts`.
    """

    def __init__(self, device: Device = "cuda", *, base: int = 0, capacity: int = 0) -> None:
        if not (0 <= base < 1 << 64 and 0 <= capacity < 1 << 64):
            raise ValueError(f"an arena cannot have {capacity} bytes at {base:#x}")
        self._context, handle = context_for(device), c.pointer()
        opts = c.gmm_arena_opts(base=base, capacity=capacity)
        retry_on_address_error(lambda: c.gmm_arena_create(self._context.handle, opts, handle))
        owner = ArenaOwner(self._context, c.gmm_arena_destroy, handle)
        self._static, self._workspace = (
            Allocator(
                self._context, c.gmm_alloc_opts(label=label, flags=flags, arena=handle), owner
            )
            for label, flags in ((b"the static pool", 0), (b"the workspace", c.Flag.ALLOC_SCRATCH))
        )
        self._pools: dict[Allocator, torch.cuda.MemPool] = {}
        # PyTorch aborts if a pool is destroyed during a capture.
        weakref.finalize(self, outside_captures, self._pools.clear).atexit = False

    def _pool(self, allocator: Allocator) -> torch.cuda.MemPool:
        # PyTorch 2.11 does not empty its cache for an allocation from a pool that is in use.
        outside_captures(torch.cuda.empty_cache)
        if allocator not in self._pools:
            self._pools[allocator] = allocator.mem_pool()
        return self._pools[allocator]

    @property
    def static(self) -> torch.cuda.MemPool:
        """The pool whose contents a graph file stores."""
        return self._pool(self._static)

    @property
    def workspace(self) -> torch.cuda.MemPool:
        """The pool that is loaded as zeros."""
        return self._pool(self._workspace)

    def _extents(self) -> Extents:
        return [
            (segment["address"], segment["total_size"])
            for pool in self._pools.values()
            for segment in torch.cuda.memory_snapshot(pool.id, include_traces=False)
        ]

    def load_file(
        self, filename: Path, *, dtype: torch.dtype | None = None
    ) -> dict[str, torch.Tensor]:
        """Reads a checkpoint straight into `static`. Call it outside any use of that pool."""
        device = torch.device(self._context.device)
        with torch.cuda.device(device), torch.cuda.use_mem_pool(self.static):
            return load_file(filename, device, dtype=dtype)
