# SPDX-License-Identifier: MIT
"""Records the tensors that each PyTorch operator receives in a CUDAGraph(keep_graph=True) capture.

PyTorch's kernels take structs with room for many tensors or dimensions, and the unused part is
uninitialised stack. An operator's real arguments tell a true pointer from such garbage.
"""

import bisect
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import _abi as c
from .._context import Context

# Parts of the mangled names of PyTorch's own kernels; the first is namespace `at`. Those of cuBLAS
# and cuDNN also use workspaces, which no operator is given.
_KERNELS = b"N2at", b"at_cuda_detail", b"pytorch_flash", b"PyTorchMemEffAttention"


# Pairs of an address and a size.
Extents = list[tuple[int, int]]
# As `struct gmm_operator`: the nodes before a call, its last node, and its memory.
Call = tuple[list[int], int, Extents]


def position(context: Context) -> list[int] | None:
    """Returns the last nodes of the current stream's capture, or None if there is no capture."""
    stream = torch.cuda.current_stream(context.device).cuda_stream
    nodes, count = c.to(c.pointer)(), c.size()
    if context.closed or c.gmm_import_position(context.handle, stream, nodes, count):
        return None
    return [nodes[i] for i in range(count.value)]


def operators_to_c(
    calls: list[Call], kernels: Iterable[bytes], temporaries: Extents
) -> c.gmm_operators:
    each = [
        c.gmm_operator(
            c.array(c.pointer, before), len(before), last, c.array(c.gmm_extent, used), len(used)
        )
        for before, last, used in calls
    ]
    return c.gmm_operators(
        c.array(c.gmm_operator, each),
        len(each),
        c.array(c.text, [*kernels, None]),
        c.array(c.gmm_extent, temporaries),
        len(temporaries),
    )


def extent_of(storage: torch.UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.nbytes()


def _storages(values: list[Any]) -> list[torch.UntypedStorage]:
    return [value.untyped_storage() for value in values if isinstance(value, torch.Tensor)]


def _has_hidden_memory(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, torch.ScriptObject | torch.UntypedStorage)
    return bool(
        value.layout != torch.strided
        or value.is_nested
        or value.is_quantized
        or value._is_zerotensor()
        or not (value.is_cuda or value.is_cpu)
    )


def _takes_only_tensors(func: Any) -> bool:
    """False for extensions, which may have private memory, and for users of a generator's state."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    return torch.Tag.nondeterministic_seeded not in func.tags or "attention" in func.name()


def written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    if not isinstance(func, torch._ops.OpOverload):
        return []
    formals = func._schema.arguments
    values = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    # Batch norms update their statistics, and their schemas do not say so.
    names = [each.name for each in formals if each.is_write or each.name.startswith("running_")]
    return list(tree_leaves([values.get(name) for name in names]))


class Ranges:
    """Disjoint extents, for look-ups by address."""

    def __init__(self, extents: Iterable[tuple[int, int]]) -> None:
        self._sorted = sorted(extents)

    def find(self, address: int) -> tuple[int, int] | None:
        at = bisect.bisect_right(self._sorted, address, key=lambda extent: extent[0])
        return self._sorted[at - 1] if at and address < sum(self._sorted[at - 1]) else None

    def __contains__(self, address: int) -> bool:
        return self.find(address) is not None


def allocated_blocks(segments: Iterable[dict[str, Any]]) -> set[tuple[int, int]]:
    return {
        (block["address"], block["size"])
        for each in segments
        for block in each["blocks"]
        if block["state"] == "active_allocated"
    }


def ranges_of(segments: Iterable[dict[str, Any]]) -> Ranges:
    return Ranges((each["address"], each["total_size"]) for each in segments)


class Operand(NamedTuple):
    """A storage from before the capture that an operator used, and its extent at that time."""

    storage: "weakref.ref[torch.UntypedStorage]"
    extent: tuple[int, int]
    operator: str
    written: bool
    # Once it is freed, PyTorch may reuse its memory, and not only for graphs of the same pool.
    must_live: bool

    def hold(self) -> torch.UntypedStorage | None:
        """Returns the storage, or None if it was freed or has moved."""
        storage = self.storage()
        return storage if storage is not None and extent_of(storage) == self.extent else None

    def is_in(self, extents: Extents) -> bool:
        return any(start <= self.extent[0] < start + size for start, size in extents)


class CaptureMode(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """A mode that is entered when a capture begins. It does nothing once `capturing` is false."""

    supports_higher_order_operators = True
    capturing = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled. Its own kernels belong to no operator."""
        return True


def has_subclass(types: Iterable[Any]) -> bool:
    """A mode leaves such a call to the subclass, which dispatches again with plain tensors."""
    return any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types)


class OperatorRecorder(CaptureMode):
    """Records one capture into `pool`. `segments` is the memory snapshot from its start."""

    def __init__(
        self, context: Context, segments: list[dict[str, Any]], pool: tuple[int, int] | None
    ) -> None:
        super().__init__()
        self._context = context
        own = [each for each in segments if pool and tuple(each["segment_pool_id"]) == tuple(pool)]
        self._in_own_pool = ranges_of(own)
        self._allocated_before = Ranges(allocated_blocks(segments))
        self._calls: list[Call] = []
        self._allocated: set[int] = set()
        self._held: dict[tuple[int, int], torch.UntypedStorage] = {}
        self.operands: dict[tuple[int, int], Operand] = {}
        self.has_generator = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(types):
            return NotImplemented
        before = position(self._context) if self.capturing else None
        result = func(*args, **kwargs or {})
        if before is not None:
            self._record_call(func, args, kwargs or {}, tree_leaves(result), before)
        return result

    def _record_call(
        self, func: Any, args: Any, kwargs: Any, returned: list[Any], before: list[int]
    ) -> None:
        arguments = tree_leaves((args, kwargs))
        if any(map(_has_hidden_memory, arguments + returned)):
            return
        inputs = {*map(extent_of, _storages(arguments))}
        outputs = {*map(extent_of, _storages(returned))}
        if is_bounded := _takes_only_tensors(func):
            self._allocated.update(address for address, _ in outputs - inputs)
        after = position(self._context)
        if not after or after == before:
            return
        self.has_generator |= any(isinstance(value, torch.Generator) for value in arguments)
        written = {*map(extent_of, _storages(written_by(func, args, kwargs)))}
        for storage in _storages(arguments):
            self._record_operand(storage, str(func), extent_of(storage) in written)
        if len(after) == 1 and is_bounded:
            self._calls.append((before, after[0], [*inputs | outputs]))

    def _record_operand(self, storage: torch.UntypedStorage, operator: str, written: bool) -> None:
        extent = address, _ = extent_of(storage)
        # One that cannot be resized is a view of memory that belongs to something else.
        allocated = storage.is_cuda and storage.resizable()
        if not (address in self._allocated_before if allocated else written):
            return
        shared = address in self._in_own_pool
        if written or extent not in self.operands:
            must_live = allocated and not shared
            self.operands[extent] = Operand(
                weakref.ref(storage), extent, operator, written, must_live
            )
        if not shared:
            self._held[extent] = storage

    def finish(self) -> None:
        """Stops recording, and keeps alive only operands that were dropped, like an old cache."""
        self.capturing = False
        use_count = torch._C._storage_Use_Count
        self._held = {key: each for key, each in self._held.items() if use_count(each._cdata) == 1}

    def pool_extents(self, pool: tuple[int, int]) -> Extents:
        """Returns the segments of the graph's pool, and of any other that the capture used."""
        index, allocated = torch.device(self._context.device).index, sorted(self._allocated)
        segments = [
            (tuple(each["segment_pool_id"]), each["address"], each["total_size"])
            for each in torch.cuda.memory_snapshot(include_traces=False)
            if each["device"] == index
        ]
        pools = {tuple(pool)} | {
            id
            for id, start, size in segments
            if bisect.bisect_left(allocated, start) < bisect.bisect_left(allocated, start + size)
        }
        return [(start, size) for id, start, size in segments if id in pools]

    def to_c(self, temporaries: Extents) -> c.gmm_operators:
        return operators_to_c(self._calls, _KERNELS, temporaries)
