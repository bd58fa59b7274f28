# SPDX-License-Identifier: MIT
"""Arenas as PyTorch's MemPools, and their sleep. cudagraphs.py exports Arena."""

import ctypes
import errno
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields

import torch

from .. import _abi as c
from .._checkpoint import Path
from .._dtypes import DType
from .._errors import AddressError, Error, error
from .._progress import Progress
from .._reclaim import reclaim
from .._source import Source
from .._tensor import describe, make_list
from . import _access, _discard
from ._allocator import Allocator
from ._convert import Device, context_for, from_torch
from ._cudagraph_hooks import any_capture, outside_captures
from ._cudagraph_operators import Extents
from ._device_owner import DeviceOwner
from ._discard import Tensors
from ._load_file import load_file


def retry_on_address_error(reserve: Callable[[], object]) -> None:
    """Retries after reclaim(): PyTorch's cache may still hold a dropped arena's addresses."""
    try:
        reserve()
    except AddressError:
        reclaim()
        reserve()


@dataclass(frozen=True, kw_only=True)
class ArenaInfo:
    """As `struct gmm_arena_info`. The sizes are in bytes."""

    asleep: bool
    generation: int
    mapped: int
    backups: int
    copied: int
    in_checkpoint: int


def _is_in(address: int, extents: Extents) -> bool:
    return any(start <= address < start + size for start, size in extents)


def _forget_discarded(arena: "weakref.ref[Arena]", address: int, nbytes: int) -> None:
    if owner := arena():
        with suppress(Error):
            c.gmm_arena_declare(owner._handle, address, nbytes)


arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()


class Arena:
    """Device memory at addresses that another process can reserve again, as two MemPools.

    Build the model and warm it up in `static`. A graph file stores that pool's contents, except the
    weights, inputs and outputs. Capture into `workspace`, which is loaded as zeros. The options are
    as in `struct gmm_arena_opts`.

    The file keeps what the warm-up leaves in `static`, such as cuBLAS's workspace. For a smaller
    file, warm up in `workspace`, unless the warm-up creates something that the graph reads. Graphs
    that share `workspace` may overwrite each other's outputs.

    An arena is released once it, its graphs and its tensors are destroyed and PyTorch has emptied
    its cache. A load that needs the addresses empties that cache, as does each use of `static` or
    `workspace`. Releasing an arena or loaded graphs waits for the GPU, or for a capture's end.

    A process has room for eight of gmm's MemPool allocators on each GPU, and an arena takes two.
    """

    def __init__(
        self,
        device: Device = "cuda",
        *,
        base: int = 0,
        capacity: int = 0,
        exportable: bool = False,
        rdma: bool = False,
    ) -> None:
        if not (0 <= base < 1 << 64 and 0 <= capacity < 1 << 64):
            raise ValueError(f"an arena cannot have {capacity} bytes at {base:#x}")
        self._context, handle = context_for(device), c.pointer()
        if self._context.device == "host":
            raise error(errno.EOPNOTSUPP, "an arena needs a GPU, since PyTorch's MemPool does")
        flags = bool(exportable) * c.OpenFlags.EXPORTABLE | bool(rdma) * c.OpenFlags.RDMA
        opts = c.gmm_arena_opts(base=base, capacity=capacity, flags=flags)
        retry_on_address_error(lambda: c.gmm_arena_create(self._context.handle, opts, handle))
        owner = DeviceOwner(self._context, c.gmm_arena_destroy, handle)
        self._handle = handle
        _access.enable_checks(self._context)
        # What load_file() has read, by name: its address, its dtype and its elements.
        self._loaded: dict[str, tuple[int, DType, int]] = {}
        self._on_free: dict[tuple[int, int], weakref.finalize[..., torch.UntypedStorage]] = {}
        self._static, self._workspace = (
            Allocator(
                self._context, c.gmm_alloc_opts(label=label, flags=flags, arena=handle), owner
            )
            for label, flags in ((b"the static pool", 0), (b"the workspace", c.Flag.ALLOC_SCRATCH))
        )
        self._pools: dict[Allocator, torch.cuda.MemPool] = {}
        arenas.add(self)
        # PyTorch aborts if a pool is destroyed during a capture.
        weakref.finalize(self, outside_captures, self._pools.clear).atexit = False

    def _pool(self, allocator: Allocator) -> torch.cuda.MemPool:
        if self.info.asleep:
            raise error(errno.ENXIO, "the arena is asleep; wake it first")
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

    def _extents(self, *allocators: Allocator) -> Extents:
        """Returns the segments of these pools, or of both."""
        return [
            (segment["address"], segment["total_size"])
            for allocator, pool in self._pools.items()
            if allocator in allocators or not allocators
            for segment in torch.cuda.memory_snapshot(pool.id, include_traces=False)
        ]

    def load_file(
        self,
        filename: Source,
        *,
        variant: str | None = None,
        dtype: torch.dtype | None = None,
        saturate: bool = False,
        verify: bool = True,
        progress: Progress = False,
    ) -> dict[str, torch.Tensor]:
        """Reads a checkpoint straight into `static`. Call it outside any use of that pool.

        The options are those of libgmm.torch.load_file().
        """
        device = torch.device(self._context.device)
        with torch.cuda.device(device), torch.cuda.use_mem_pool(self.static):
            tensors = load_file(
                filename,
                device,
                variant=variant,
                dtype=dtype,
                saturate=saturate,
                verify=verify,
                progress=progress,
            )
        for name, tensor in tensors.items():
            if tensor.is_contiguous() and (view := from_torch(tensor)).extent:
                self._loaded[name] = view.address, view.dtype, view.extent * 8 // view.dtype.bits
        return tensors

    def _blocks(self) -> Extents:
        """Returns the allocations that PyTorch has made in the pools, and has not freed."""
        return [
            (block["address"], block["requested_size"])
            for pool in self._pools.values()
            for segment in torch.cuda.memory_snapshot(pool.id, include_traces=False)
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        ]

    def _vector_at(self, address: int, count: int, dtype: DType = DType.U8) -> c.gmm_tensor:
        id, offset = c.u64(), c.u64()
        c.gmm_lookup(self._context.handle, address, id, offset)
        return describe(id.value, offset.value, dtype, (count,), (1,))

    def _span_of(self, name: str, tensor: torch.Tensor, segments: Extents) -> tuple[int, int]:
        address, nbytes = from_torch(tensor).span
        if not _is_in(address, segments):
            raise ValueError(f"{name!r} is not in the arena")
        if nbytes > tensor.nbytes:
            raise ValueError(f"{name!r} is a view with gaps; name the whole tensor, or its rows")
        return address, nbytes

    def _sleep_opts(self, discard: bool | Tensors, checkpoint: Path | None) -> c.gmm_sleep_opts:
        blocks, segments = self._blocks(), self._extents()
        # Graphs can pass data to each other in blocks of their pool that PyTorch counts as free.
        workspace = self._extents(self._workspace)
        kept = blocks + ([] if discard is True else workspace)
        keep, names = [self._vector_at(*extent) for extent in kept], [""] * len(kept)
        ends = {address: address + nbytes for address, nbytes in blocks}
        for name, (address, dtype, count) in self._loaded.items() if checkpoint else ():
            if address + count * dtype.bits // 8 <= ends.get(address, 0):
                keep.append(self._vector_at(address, count, dtype))
                names.append(name)

        if isinstance(discard, bool):
            loaded = {address: name for name, (address, _, _) in self._loaded.items()}
            static = (address for address in ends if not _is_in(address, workspace))
            tensors = _discard.storages_in(static, loaded) if discard else []
        else:
            tensors = [(name, tensor) for name, tensor in _discard.named(discard) if tensor.numel()]
        spans = [self._span_of(name, tensor, segments) for name, tensor in tensors]
        for span, (_, tensor) in zip(spans, tensors, strict=True):
            if not tensor.untyped_storage().resizable():
                continue  # an alias, whose memory may outlive it
            if earlier := self._on_free.get(span):
                earlier.detach()
            forget = weakref.finalize(
                tensor.untyped_storage(), _forget_discarded, weakref.ref(self), *span
            )
            forget.atexit, self._on_free[span] = False, forget
        dropped = make_list(
            [self._vector_at(*span) for span in spans], [name for name, _ in tensors]
        )
        return c.gmm_sleep_opts(
            keep=ctypes.pointer(make_list(keep, names)),
            discard=ctypes.pointer(dropped),
            checkpoint=c.path(checkpoint) if checkpoint else None,
            rest=c.Contents.UNUSED,
        )

    def sleep(self, discard: bool | Tensors = False, *, checkpoint: Path | None = None) -> None:
        """Waits for the GPU, and gives the arena's memory back. Addresses and graphs stay valid.

        Contents are kept in host memory, except those in `discard`: modules and tensors without
        gaps, or a mapping of those tensors. True discards every storage in `static` that a Python
        tensor refers to, and keeps the others, such as cuBLAS's workspace, which nobody could
        refill. The free blocks of `static` are never copied. Those of `workspace` are, unless
        `discard` is True, since graphs may pass data in them.

        What load_file() has read, and still equals `checkpoint`, is not copied either, and wake()
        reads it from there. PyTorch's operators must not touch the arena until the wake.
        """
        if any_capture():
            raise error(errno.EBUSY, "a sleep waits for the GPU, which would end a graph's capture")
        c.gmm_arena_sleep(self._handle, self._sleep_opts(discard, checkpoint))

    def wake(self) -> None:
        """Brings all of the arena back; or raises, and it is still asleep with nothing lost."""
        c.gmm_arena_wake(self._handle)

    def check(self) -> None:
        """Raises StaleError if it is asleep, or naming what was discarded and not written since."""
        c.gmm_arena_check(self._handle)

    def declare(self, tensors: Tensors) -> None:
        """Allows reads of discarded tensors that are not wholly written, such as a KV cache."""
        segments = self._extents()
        for name, tensor in _discard.named(tensors):
            if tensor.numel():
                c.gmm_arena_declare(self._handle, *self._span_of(name, tensor, segments))

    def pin_backups(self, discard: bool | Tensors = False) -> None:
        """Pins now the host memory that sleep(discard) will need, which is most of its time."""
        c.gmm_arena_pin_backups(self._handle, self._sleep_opts(discard, None))

    def release_backups(self) -> None:
        """Gives that memory back. Otherwise it stays, and the next sleep copies only changes."""
        c.gmm_arena_release_backups(self._handle)

    @property
    def info(self) -> ArenaInfo:
        """Its state. Renew a registration, such as NCCL's, when `generation` changes."""
        info = c.gmm_arena_info()
        c.gmm_arena_query(self._handle, info)
        values = {field.name: getattr(info, field.name) for field in fields(ArenaInfo)}
        return ArenaInfo(**values | {"asleep": bool(info.asleep)})
