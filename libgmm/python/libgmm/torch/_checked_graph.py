# SPDX-License-Identifier: MIT
"""A torch.cuda.CUDAGraph that refuses to replay on a tensor that is no longer there."""

import collections
import errno
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import _abi as c
from .._errors import StaleError, error
from . import _cudagraph_hooks
from ._arena import Arena, arenas
from ._convert import context_for, view_key
from ._cudagraph_operators import Ranges, extent_of, has_subclass
from ._cudagraph_uses import Use, UseRecorder, span_of
from ._snapshot import Snapshot, Step, layout

_MOST_REPORTED = 8
_Path = tuple[Step, ...]


def _through(container: str, key: str) -> _Path:
    return Step(c.ProbeKind.ATTRIBUTE, container), Step(c.ProbeKind.ITEM, key)


def _plain_parts(name: str, path: _Path, tensor: Any) -> Iterator[tuple[str, _Path, torch.Tensor]]:
    if hasattr(tensor, "__tensor_flatten__"):
        for key in tensor.__tensor_flatten__()[0]:
            step = Step(c.ProbeKind.ATTRIBUTE, key)
            yield from _plain_parts(f"{name}.{key}", (*path, step), step.follow(tensor))
    elif _is_dense(tensor):
        yield name, path, tensor


def _is_dense(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and not has_subclass([type(tensor)])
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, _Path, torch.Tensor]]:
    """Yields the parameters and buffers under each of their names, with the way to each."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        names = prefix.split(".") if prefix else []
        path = tuple(step for name in names for step in _through("_modules", name))
        for container in "_parameters", "_buffers":
            for key, tensor in getattr(owner, container).items():
                name = ".".join([*names, key])
                yield from _plain_parts(name, (*path, *_through(container, key)), tensor)


class _Member(NamedTuple):
    """A parameter or buffer of the module that the capture used, and the view that it was."""

    name: str
    path: _Path
    view: tuple[object, ...]
    use: Use

    def is_same(self, module: torch.nn.Module) -> bool:
        found: Any = module
        for step in self.path:
            found = step.follow(found)
        return _is_dense(found) and view_key(found) == self.view


def _report(label: str, use: Use, event: str) -> str:
    return f"{label}, which {use.user} uses at {use.line}, {event}"


class _Capture:
    """What one capture needs to stay as it was."""

    def __init__(self, uses: list[Use], module: torch.nn.Module | None, pool: object) -> None:
        self._module = weakref.ref(module) if module is not None else lambda: None
        self._members = [*self._find_members(module, uses)] if module is not None else []
        self._uses = [use for use in uses if not use.in_pool]
        self._arenas = [arena for arena in arenas if self._is_in(arena, pool)]
        self._snapshot: Snapshot | None = None
        self._has_module = False

    @staticmethod
    def _find_members(module: torch.nn.Module, uses: list[Use]) -> Iterator[_Member]:
        by_storage = collections.defaultdict(list)
        for use in uses:
            if (storage := use.current()) is not None:
                by_storage[storage._cdata].append(use)
        for name, path, tensor in _tensors_of(module):
            start, end = span_of(tensor) if tensor.numel() else (0, 0)
            for use in by_storage.get(tensor.untyped_storage()._cdata, ()):
                if any(start < last and first < end for first, last in use.spans):
                    if use.in_pool and path[-2].key == "_buffers":
                        break  # a result of the capture, which the next eager call replaces
                    use.in_pool = False
                    if not use.label.startswith("'"):
                        use.label = repr(name)
                    yield _Member(name, path, view_key(tensor), use)
                    break

    def _is_in(self, arena: Arena, pool: object) -> bool:
        segments = Ranges(arena._extents())
        uses_pool = any(each.id == pool for each in arena._pools.values())
        return uses_pool or any(use.extent[0] in segments for use in self._uses)

    def _faults(self, module: torch.nn.Module | None) -> list[str]:
        faults, reported = [], set()
        for member in self._members if module is not None else ():
            if not member.is_same(module):
                faults.append(_report(repr(member.name), member.use, "was replaced in the module"))
                reported.add(id(member.use))
        for use in (each for each in self._uses if id(each) not in reported):
            if (storage := use.current()) is None:
                faults.append(_report(use.label, use, "was freed"))
            elif extent_of(storage) != use.extent:
                faults.append(_report(use.label, use, "was reallocated, as by resize_()"))
        return faults

    def _check_exactly(self, module: torch.nn.Module | None) -> None:
        self._snapshot = None
        storages = [use.current() for use in self._uses]
        if faults := self._faults(module):
            if len(faults) > _MOST_REPORTED:
                faults[_MOST_REPORTED:] = [f"and {len(faults) - _MOST_REPORTED} more"]
            del storages  # the traceback would keep them alive
            raise error(
                errno.ESTALE, f"cannot replay the graph: {'; '.join(faults)}; capture again"
            )
        snapshot = Snapshot(storages)
        for member in self._members if module is not None else ():
            snapshot.add_tensor(module, member.path)
        self._snapshot, self._has_module = snapshot, module is not None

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
        module, snapshot = self._module(), self._snapshot
        if not (snapshot and self._has_module == (module is not None) and snapshot.is_unchanged()):
            self._check_exactly(module)
        for arena in self._arenas:
            self._check_arena(arena)


class CheckedGraph(torch.cuda.CUDAGraph):  # type: ignore[misc, unused-ignore]
    """A CUDAGraph whose replay() raises StaleError if a tensor that it uses was freed or has moved.

    With `module`, it also raises if one of its parameters or buffers was replaced. It keeps neither
    the tensors nor the module alive. Other options are those of torch.cuda.CUDAGraph.
    """

    def __new__(
        cls, keep_graph: bool = False, *, module: torch.nn.Module | None = None, **options: Any
    ) -> Any:
        return super().__new__(cls, True, **options)

    def __init__(
        self, keep_graph: bool = False, *, module: torch.nn.Module | None = None, **options: Any
    ) -> None:
        # The CUgraph is always kept, because the kernels' arguments are read from it.
        super().__init__(True, **options)
        if not isinstance(module, torch.nn.Module | None):
            raise TypeError(f"module is {type(module).__name__}, where a torch.nn.Module is needed")
        if not keep_graph:
            _cudagraph_hooks.skip_operators(self)
        self._instantiates = not keep_graph
        self._module = weakref.ref(module) if module is not None else lambda: None
        self._recorder: UseRecorder | None = None
        self._capture: _Capture | None = None

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise error(errno.EOPNOTSUPP, f"CheckedGraph needs PyTorch's allocator, not {backend}")
        layout()
        recorder = UseRecorder(context_for("cuda"))
        _cudagraph_hooks.prepare_modes()
        # First, so that the mode of import_graph() is above it and sees each custom operator.
        recorder.__enter__()
        try:
            super().capture_begin(*args, **kwargs)
        except BaseException:
            recorder.__exit__(None, None, None)
            raise
        self._capture, self._recorder = None, recorder

    def capture_end(self) -> None:
        recorder = self._recorder
        if recorder:
            recorder.capturing = False
        super().capture_end()
        if recorder:
            pools = self.pools() if hasattr(self, "pools") else [self.pool()]
            uses = recorder.uses(self.raw_cuda_graph(), [*map(tuple, pools)])
            self._capture, self._recorder = _Capture(uses, self._module(), self.pool()), None
            if self._instantiates:
                self.instantiate()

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
