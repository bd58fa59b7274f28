# SPDX-License-Identifier: MIT
"""Tracks PyTorch's captures by wrapping the methods of CUDAGraph, since 2.11 has no hooks."""

import collections
import contextlib
import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .._errors import Error
from ._allocator import shim
from ._convert import context_for
from ._cudagraph_operators import CaptureMode, OperatorRecorder

# For each graph that keeps its CUgraph, the operators of its latest capture.
_operators: "weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, OperatorRecorder | None]"
_operators = weakref.WeakKeyDictionary()

# No capture can begin while this is held. A finalizer may take it again on the same thread.
_lock = threading.RLock()
# Those that have been passed to a capture.
used_pools: set[tuple[int, int]] = set()
_in_progress: set[int] = set()
_deferred: collections.deque[Callable[[], None]] = collections.deque()


def operators_of(graph: torch.cuda.CUDAGraph) -> OperatorRecorder | None:
    """Returns the operators of a graph's capture, or None if the graph predates install()."""
    return _operators.get(graph)


def skip_operators(graph: torch.cuda.CUDAGraph) -> None:
    """For a graph that keeps its CUgraph, but will not be imported."""
    _operators.pop(graph, None)


def pool_of(pool: Any = None, *_: object, **__: object) -> tuple[int, int] | None:
    """Returns the id of the pool in the arguments of capture_begin()."""
    return None if pool is None else tuple(getattr(pool, "id", pool))


def prepare_modes() -> None:
    """Imports what a dispatch mode would import during the capture."""
    importlib.import_module("torch._dynamo")


def any_capture() -> bool:
    return bool(_in_progress)


def outside_captures(work: Callable[[], None]) -> None:
    """Runs `work`, which would invalidate a capture, now or else when the last capture ends."""
    _deferred.append(work)
    _run_deferred()


def _run_deferred() -> None:
    with _lock:
        while _deferred and not _in_progress:
            _deferred.popleft()()


def _set_capturing(graph: object, capturing: bool) -> None:
    with _lock:
        if capturing != (id(graph) in _in_progress):
            _in_progress.symmetric_difference_update({id(graph)})
            shim.count_captures(1 if capturing else -1)
    _run_deferred()


def _new(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    graph = original(cls, *args, **kwargs)
    if args[0] if args else kwargs.get("keep_graph"):
        _operators[graph] = None
    return graph


def _capture_begin(original: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    context = None
    # The other backend makes graphs that allocate, which cannot be saved.
    if graph in _operators and torch.cuda.get_allocator_backend() == "native":
        prepare_modes()
        with contextlib.suppress(Error):  # import_graph() will raise it
            context = context_for("cuda")
    segments = torch.cuda.memory_snapshot(include_traces=False) if context else []
    was_capturing = id(graph) in _in_progress
    _set_capturing(graph, True)
    try:
        original(graph, *args, **kwargs)
    except BaseException:
        _set_capturing(graph, was_capturing)
        raise
    if pool := pool_of(*args, **kwargs):
        used_pools.add(pool)
    if context:
        recorder = OperatorRecorder(context, segments, pool)
        _operators[graph] = recorder.__enter__()


def _capture_end(original: Callable[..., None], graph: Any) -> None:
    if operators := _operators.get(graph):
        operators.finish()
    _leave_modes()
    try:
        original(graph)
    finally:
        _set_capturing(graph, False)
        _leave_modes()  # PyTorch's own, for check_input_liveness, was above them


def _leave_modes() -> None:
    """Captures may end out of order, or on another thread. A mode that is left does nothing."""
    while isinstance(mode := _get_current_dispatch_mode(), CaptureMode) and not mode.capturing:
        mode.__exit__(None, None, None)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(torch.cuda.CUDAGraph, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(torch.cuda.CUDAGraph, name, staticmethod(method) if name == "__new__" else method)


def install() -> None:
    _wrap("__new__", _new)
    _wrap("capture_begin", _capture_begin)
    _wrap("capture_end", _capture_end)
    if hasattr(torch.cuda.CUDAGraph, "capture_end_post"):  # the second half, which 2.11 lacks
        _wrap("capture_end_post", _capture_end)


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _deferred.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
