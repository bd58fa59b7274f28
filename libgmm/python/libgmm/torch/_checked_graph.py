# SPDX-License-Identifier: MIT
"""A torch.cuda.CUDAGraph that refuses to replay on a tensor that is no longer there."""

import bisect
import errno
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _abi as c
from .._errors import StaleError, error
from . import _cudagraph_hooks
from ._arena import Arena, arenas
from ._convert import context_for
from ._cudagraph_operators import Ranges, extent_of
from ._cudagraph_uses import Use, UseRecorder, span_of
from ._module_members import Member, members_of
from ._snapshot import Snapshot, layout

_MOST_REPORTED = 8
_Members = list[tuple[Member, torch.Tensor]]


def _report(label: str, use: Use, event: str) -> str:
    return f"{label}, which {use.user} uses at {use.line}, {event}"


def _used_members(members: _Members, uses: list[Use]) -> Iterator[tuple[Member, Use]]:
    """Yields the members that overlap a use. That gets the member's name, and must stay alive."""
    live = (use for use in uses if use.is_unclaimed or use.current() is not None)
    spans = sorted(((*span, use) for use in live for span in use.spans), key=lambda s: s[0])
    reach = [*itertools.accumulate((end for _, end, _ in spans), max)]
    for member, tensor in members:
        start, end = span_of(tensor)
        first = bisect.bisect_right(reach, start)
        if first == len(spans) or spans[first][0] >= end:
            continue
        use = spans[first][2]
        if use.is_result and member.is_buffer:
            continue  # the next eager call replaces it
        if use.is_unclaimed:
            storage = tensor.untyped_storage()
            use.storage, use.extent = weakref.ref(storage), extent_of(storage)
        use.in_pool = use.is_unclaimed = False
        if not use.label.startswith("'"):
            use.label = repr(member.name)
        yield member, use


class _Capture:
    """What one capture needs to stay as it was."""

    def __init__(self, uses: list[Use], members: _Members, pool: object) -> None:
        self._members = [*_used_members(members, uses)]
        self._uses = [use for use in uses if not (use.in_pool or use.is_unclaimed)]
        self._arenas = [arena for arena in arenas if self._is_in(arena, pool)]
        # With the members that it does not cover.
        self._snapshot: tuple[Snapshot, list[Member]] | None = None

    def _is_in(self, arena: Arena, pool: object) -> bool:
        segments = Ranges(arena._extents())
        uses_pool = any(each.id == pool for each in arena._pools.values())
        return uses_pool or any(use.extent[0] in segments for use in self._uses)

    def _faults(self) -> list[str]:
        faults, reported = [], set()
        for member, use in self._members:
            if member.is_replaced():
                faults.append(_report(repr(member.name), use, "was replaced in the module"))
                reported.add(id(use))
        for use in (each for each in self._uses if id(each) not in reported):
            if (storage := use.current()) is None:
                faults.append(_report(use.label, use, "was freed"))
            elif extent_of(storage) != use.extent:
                faults.append(_report(use.label, use, "was reallocated, as by resize_()"))
        return faults

    def _take_snapshot(self) -> tuple[Snapshot, list[Member]]:
        snapshot, others = Snapshot(), []
        for use in self._uses:
            if (storage := use.current()) is not None:
                snapshot.add_storage(storage)
        for member, _ in self._members:
            if (start := member.from_root()) and not snapshot.add_tensor(*start):
                others.append(member)
        return snapshot, others

    def _check_exactly(self) -> None:
        """The snapshot comes first, so that another thread's change cannot become part of it."""
        self._snapshot, snapshot = None, self._take_snapshot()
        if faults := self._faults():
            if len(faults) > _MOST_REPORTED:
                faults[_MOST_REPORTED:] = [f"and {len(faults) - _MOST_REPORTED} more"]
            raise error(
                errno.ESTALE, f"cannot replay the graph: {'; '.join(faults)}; capture again"
            )
        if snapshot[0].is_unchanged():
            self._snapshot = snapshot

    def _check_arena(self, arena: Arena) -> None:
        try:
            arena.check()
        except StaleError as failure:
            if failure.errno != errno.ENODATA:
                raise
            # What was discarded and not written since may be nothing that this graph reads.
            for use in (each for each in self._uses if not each.written_first):
                for start, end in use.spans:
                    c.gmm_check_access(arena._context.handle, start, end - start, c.Access.READ)

    def check(self) -> None:
        snapshot, others = self._snapshot or (None, ())
        if not snapshot or not snapshot.is_unchanged() or any(map(Member.is_replaced, others)):
            self._check_exactly()
        for arena in self._arenas:
            self._check_arena(arena)


class CheckedGraph(torch.cuda.CUDAGraph):  # type: ignore[misc, unused-ignore]
    """A CUDAGraph whose replay() raises StaleError if a tensor that it uses was freed or has moved.

    With `module`, it also raises if one of its parameters or buffers was replaced. Once captured,
    it keeps neither the tensors nor the module alive. Other arguments are those of CUDAGraph.
    """

    def __new__(
        cls, keep_graph: bool = False, *args: Any, module: object = None, **options: Any
    ) -> Any:
        return super().__new__(cls, True, *args, **options)

    def __init__(
        self,
        keep_graph: bool = False,
        *args: Any,
        module: torch.nn.Module | None = None,
        **options: Any,
    ) -> None:
        # The CUgraph is always kept, because the kernels' arguments are read from it.
        super().__init__(True, *args, **options)
        if not isinstance(module, torch.nn.Module | None):
            raise TypeError(f"module is {type(module).__name__}, where a torch.nn.Module is needed")
        if not keep_graph:
            _cudagraph_hooks.skip_operators(self)
        self._instantiates = not keep_graph
        self._module = None if module is None else weakref.ref(module)
        self._module_to_capture = module
        self._recorder: UseRecorder | None = None
        self._capture: _Capture | None = None

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise error(errno.EOPNOTSUPP, f"CheckedGraph needs PyTorch's allocator, not {backend}")
        self._module_to_capture = self._module() if self._module else None
        if self._module and self._module_to_capture is None:
            raise error(errno.ESTALE, "the graph's module is gone; make another CheckedGraph")
        layout()
        recorder = UseRecorder(context_for("cuda"), _cudagraph_hooks.pool_of(*args, **kwargs))
        _cudagraph_hooks.prepare_modes()
        # First, so that the mode of import_graph() is above it and sees each custom operator.
        recorder.__enter__()
        try:
            super().capture_begin(*args, **kwargs)
        except BaseException:
            recorder.__exit__(None, None, None)
            raise
        self._capture, self._recorder = None, recorder

    def _end(self, end_capture: Callable[[], None]) -> None:
        if self._recorder:
            self._recorder.capturing = False
        end_capture()
        if recorder := self._recorder:
            module, self._module_to_capture = self._module_to_capture, None
            members = [] if module is None else [*members_of(module)]
            named = [(member.name, tensor) for member, tensor in members]
            pools = self.pools() if hasattr(self, "pools") else [self.pool()]
            uses = recorder.uses(self.raw_cuda_graph(), [*map(tuple, pools)], named)
            self._capture, self._recorder = _Capture(uses, members, self.pool()), None
            if self._instantiates:
                self.instantiate()

    def capture_end(self) -> None:
        self._end(super().capture_end)

    def capture_end_post(self) -> None:
        self._end(super().capture_end_post)

    def check(self) -> None:
        """Raises StaleError if replay() would."""
        if self._capture:
            self._capture.check()
        elif self._recorder:
            raise error(
                errno.ESTALE, "cannot replay the graph: its capture has failed or not ended"
            )

    def replay(self) -> None:
        self.check()
        super().replay()

    def reset(self) -> None:
        super().reset()
        self._capture = self._recorder = None
