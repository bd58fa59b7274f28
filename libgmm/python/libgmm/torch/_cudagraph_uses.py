# SPDX-License-Identifier: MIT
"""Records which storages a capture uses, and where.

Operators show their tensors to a dispatch mode. Kernels that are launched in another way, as
Triton's and those of compiled code are, show only addresses, which are read from the graph.
"""

import inspect
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .. import _abi as c
from .._context import Context
from ._cudagraph_operators import (
    Call,
    CaptureMode,
    Ranges,
    extent_of,
    has_subclass,
    operators_to_c,
    position,
    written_by,
)
from ._discard import all_tensors
from .ids import label_of

_NOT_THE_CALLER = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, c.__file__)) + (
    str(Path(os.__file__).with_name("contextlib.py")),
)
_BELOW_MODES = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}

# The owners of PyTorch's blocks, by address, as of the latest search.
_owners: "dict[int, tuple[weakref.ref[torch.UntypedStorage], str]]" = {}


def caller() -> str | None:
    """Returns the innermost line outside PyTorch and this package. Autograd's threads have none."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the address of a tensor's first byte, and the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _dense_parts(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        for part in _SPARSE_PARTS.get(value.layout, ()):
            yield from _dense_parts(getattr(value, part)())
        if value.is_nested:
            yield from _dense_parts(value.values())
        elif value.layout == torch.strided and value.numel() and not value._is_zerotensor():
            yield value


def _accessed(func: Any, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    """Leaves out what gives only a shape or a dtype, and host scalars, which go by value."""
    name = func.name() if getattr(func, "namespace", None) == "aten" else ""
    base = name.removeprefix("aten::").partition(".")[0]
    if base.endswith("_like") or base.startswith("new_"):
        args = args[1:]
    elif base.endswith("_as") or name == "aten::to.other":
        args = args[:1]
    copies = "copy" in base or base == "to"
    for value in tree_leaves((args, kwargs)):
        for tensor in _dense_parts(value):
            if tensor.is_cuda or tensor.is_cpu and (tensor.dim() or copies) and tensor.is_pinned():
                yield tensor


@dataclass
class Use:
    """A storage, its extent during the capture, and the first operator or kernel that used it."""

    storage: "weakref.ref[torch.UntypedStorage] | None"
    extent: tuple[int, int]
    label: str
    user: str
    line: str
    written_first: bool = False
    # Its storage is a view of memory that belongs to something else, as from DLPack.
    is_alias: bool = False
    in_pool: bool = False
    spans: set[tuple[int, int]] = field(default_factory=set)

    def current(self) -> torch.UntypedStorage | None:
        return self.storage() if self.storage else None


def _owner_at(address: int) -> tuple[torch.UntypedStorage, str] | None:
    reference, label = _owners.get(address, (None, ""))
    storage = reference() if reference else None
    return (storage, label) if storage is not None and storage.data_ptr() == address else None


def _search_for_owners() -> None:
    """PyTorch cannot say which storage owns a block, so this looks at every tensor in Python."""
    _owners.clear()
    with torch._C.DisableTorchFunction():
        for name, tensor in all_tensors():
            is_dense = tensor.layout == torch.strided and not has_subclass([type(tensor)])
            if is_dense and tensor.is_cuda and torch._C._has_storage(tensor):
                storage = tensor.untyped_storage()
                if storage.resizable() and not torch._C._functorch.is_functorch_wrapped_tensor(
                    tensor
                ):
                    label = repr(name) if name else f"a tensor {label_of(tensor)}"
                    _owners.setdefault(storage.data_ptr(), (weakref.ref(storage), label))


class UseRecorder(CaptureMode):
    """Records one capture, and keeps nothing alive."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._line = caller() or "an unknown line"
        self._uses: dict[tuple[int, tuple[int, int]], Use] = {}
        self._replaced: list[Use] = []
        # PyTorch takes these from a pool of the graph's, as it does device memory.
        self._pinned_here: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._aten_calls: list[Call] = []
        self._other_calls: list[Call] = []

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A custom operator may use tensors that it is not given, so the mode stays on inside."""
        if isinstance(func, torch._ops.OpOverload) and func.namespace != "aten":
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, torch.Tensor) and value.is_cuda:
                    keys = torch._C._dispatch_keys(value) & _BELOW_MODES
                    with self:
                        return func.redispatch(keys, *args, **kwargs)
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(types):
            return NotImplemented
        kwargs = kwargs or {}
        before = position(self._context) if self.capturing else None
        if before is None:
            return func(*args, **kwargs)
        result = self._run(func, args, kwargs)
        after = position(self._context)
        self._note_pinned(func, args, kwargs, result)
        is_aten = getattr(func, "namespace", None) == "aten"
        # Another operator may queue its work on a stream of its own, as collectives do.
        if after != before or not (is_aten or getattr(func, "namespace", None) == "prim"):
            written = {id(value) for value in written_by(func, args, kwargs)}
            for tensor in _accessed(func, args, kwargs):
                self._record(tensor, str(func), id(tensor) in written)
        if after and after != before and len(after) == 1:
            (self._aten_calls if is_aten else self._other_calls).append((before, after[0], []))
        return result

    def _note_pinned(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.is_cpu and result.is_pinned():
            given = (part for value in tree_leaves((args, kwargs)) for part in _dense_parts(value))
            storage = result.untyped_storage()
            is_new = all(tensor.untyped_storage() is not storage for tensor in given)
            if is_new or func is torch.ops.aten.lift_fresh.default:
                self._pinned_here.add(storage)

    def _record(self, tensor: torch.Tensor, operator: str, written: bool) -> None:
        storage = tensor.untyped_storage()
        key = storage._cdata, extent_of(storage)
        use = self._uses.get(key)
        if use is None or use.current() is not storage:
            self._replaced += [use] if use else []
            label, line = f"a tensor {label_of(tensor)}", caller() or self._line
            use = self._uses[key] = Use(
                weakref.ref(storage), key[1], label, operator, line, written
            )
            use.is_alias = tensor.is_cuda and not storage.resizable()
            use.in_pool = storage in self._pinned_here
        use.spans.add(span_of(tensor))

    def _pointers(self, cugraph: int) -> dict[int, tuple[str, bool]]:
        """Returns each address that no operator accounts for: its user, and if it is certain.

        A word in a struct may be padding. It counts only where no operator has shown its tensors.
        """
        found: dict[int, tuple[str, bool]] = {}

        def scan(calls: list[Call], in_structs: bool) -> None:
            def add(_: object, kernel: bytes | None, address: int, size: int) -> None:
                if (size > 8) == in_structs:
                    user = f"kernel {kernel.decode(errors='replace')}" if kernel else "a copy"
                    found.setdefault(address, (user, not in_structs))

            operators = operators_to_c(calls, [b""], [])
            handle = self._context.handle
            c.gmm_import_list_pointers(handle, cugraph, operators, c.pointer_fn(add), None)

        scan(self._aten_calls, in_structs=False)
        scan(self._aten_calls + self._other_calls, in_structs=True)
        return found

    def uses(self, cugraph: int, pools: list[tuple[int, int]]) -> list[Use]:
        """Returns what the finished capture used. `pools` are the graph's own."""
        segments = torch.cuda.memory_snapshot(include_traces=False)
        allocator = Ranges((each["address"], each["total_size"]) for each in segments)
        own = Ranges(
            (each["address"], each["total_size"])
            for each in segments
            if tuple(each["segment_pool_id"]) in pools
        )
        allocated = Ranges(
            (block["address"], block["size"])
            for each in segments
            for block in each["blocks"]
            if block["state"] == "active_allocated"
        )

        uses, unowned = [], []
        for use in (*self._replaced, *self._uses.values()):
            use.in_pool |= use.extent[0] in own
            if use.is_alias and use.extent[0] in allocator:
                unowned += [] if use.in_pool else [use]
            elif use.current() is not None or not (use.in_pool or use.is_alias):
                uses.append(use)
        # A kernel may also be given the end of a tensor.
        by_start = {use.extent[0]: use for use in uses if not use.in_pool}
        known = Ranges((start, use.extent[1] + 1) for start, use in by_start.items())
        for address, (user, is_certain) in self._pointers(cugraph).items():
            if extent := known.find(address):
                by_start[extent[0]].spans.add((address, address + 1))
            elif address in (allocator if is_certain else allocated) and address not in own:
                spans = {(address, address + 1)}
                unowned.append(Use(None, (address, 0), "a tensor", user, self._line, spans=spans))
        return uses + _with_owners(unowned, allocated)


def _with_owners(uses: list[Use], allocated: Ranges) -> list[Use]:
    """Gives each use the storage that owns its block. Drops those that only C++ refers to."""
    blocks = [allocated.find(min(use.spans)[0]) for use in uses]
    if any(block and not _owner_at(block[0]) for block in blocks):
        _search_for_owners()
    result = []
    for use, block in zip(uses, blocks, strict=True):
        if block is None:
            use.storage = None  # it was freed before the capture ended
        elif owner := _owner_at(block[0]):
            use.storage, use.extent, use.label = (
                weakref.ref(owner[0]),
                extent_of(owner[0]),
                owner[1],
            )
        else:
            continue
        result.append(use)
    return result
