# SPDX-License-Identifier: MIT
"""Reads ahead of a caller who takes a checkpoint's tensors in the order of their names or data.

As in the kernel's readahead, the first use of the newest window starts the next one. Windows are
paid for with credit that the caller earns by taking tensors, so what is read in vain is in
proportion to what is used. A window that fails is dropped: the caller then reads its tensors one
by one, and only those at fault raise.
"""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from . import _abi as c
from ._checkpoint import Checkpoint
from ._errors import Error
from ._framework import Framework
from ._loader import load_batches
from ._loading import Loaded, Options, Part, load

WINDOW_BYTES = 64 << 20
# The one before the caller's is kept for threads that are slightly out of order.
WINDOWS = 3
# Reading ahead starts after this many tensors in order, each at most _MAX_STEP after the last.
_RUN = 4
_MAX_STEP = 255
# The cost of a call that misses, and of one more tensor in a window, as bytes read in that time.
_CALL_COST = 256 << 10
_TENSOR_COST = 16 << 10
_HISTORY = 512

_NO_VERIFY = int(c.LoadFlags.NO_VERIFY)


class _Order:
    """An order in which the caller may be going through the names."""

    def __init__(self, names: list[str]) -> None:
        self.names, self.position = names, dict(zip(names, itertools.count()))

    def steps(self, names: Sequence[str]) -> list[int]:
        return [b - a for a, b in itertools.pairwise(map(self.position.__getitem__, names))]

    def predict(self, history: Sequence[str]) -> Iterator[str]:
        """Yields the names after the last. If the caller's skips repeat, it skips likewise."""
        steps = bytes(step if 0 < step <= _MAX_STEP else 1 for step in self.steps(history))
        period = b"\1"
        for length in 256, 64, 16, 8, 4, 2:
            if (at := steps.rfind(steps[-length:], 0, -1)) >= 0:
                period = steps[at + length :]
                break
        at = self.position[history[-1]]
        for step in itertools.cycle(period):
            at += step
            if at >= len(self.names):
                return
            yield self.names[at]


class _Window:
    """Tensors that are being loaded. Each is None until its batch has been received."""

    def __init__(self, names: list[str], batches: Generator[Loaded, None, None]) -> None:
        self.tensors: dict[str, Any] = dict.fromkeys(names)
        self.batches, self.used = batches, False

    def wait_for(self, name: str) -> None:
        try:
            for batch in self.batches:
                self.tensors.update(zip(batch.names, batch.capsules, strict=True))
                self.tensors.update(batch.tensors)
                if self.tensors[name] is not None:
                    return
        except (Error, MemoryError):
            pass


def _map_batch(
    file: Checkpoint, parts: list[Part], options: Options, codes: bytes
) -> Generator[Loaded, None, None]:
    yield load(file, parts, options, codes=codes, brief=True)


class ReadAhead:
    def __init__(self, file: Checkpoint, options: Options, framework: Framework) -> None:
        self._file, self._framework = file, framework
        self._options = replace(options, staging=True)
        self._closed = False
        # Set by _build_tables(), so that a caller who wants a few tensors does not pay for them.
        self._orders: list[_Order] = []
        self._indices: dict[str, int] = {}
        self._sizes: list[int] = []
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._windows: deque[_Window] = deque(maxlen=WINDOWS)
        self._history: deque[str] = deque(maxlen=_HISTORY)
        self._order: _Order | None = None
        self._credit = 0

    def close(self) -> None:
        """Frees what has been read ahead, and reads no more."""
        with self._lock:
            self._closed = True
            for window in self._windows:
                window.batches.close()
                window.tensors.clear()
            self._windows.clear()

    def take(self, name: str) -> Any:
        """Returns a capsule or a Tensor in host memory, or None if the caller must read it."""
        with self._lock:
            for window in self._windows:
                if name in window.tensors:
                    break
            else:
                self._miss(name)
                return None
            index = self._indices[name]
            self._history.append(name)
            self._credit += 2 * self._sizes[index] + _CALL_COST
            if window.tensors[name] is None:
                window.wait_for(name)
            tensor = window.tensors.pop(name)
            if not window.used:
                window.used = True
                if window is self._windows[-1]:
                    self._start_window(self._candidates())
        try:
            c.gmm_checkpoint_read(self._file.handle, index, 0, None, 0, _NO_VERIFY)
        except Error:
            return None  # the file has changed, which the caller's read will report
        return tensor

    def _build_tables(self) -> None:
        by_data, by_name = self._file.names, self._file.sorted_names
        self._sizes = c.gmm_py_entry_sizes(self._file.handle)
        orders = [_Order(by_data)] if by_data == by_name else [_Order(by_data), _Order(by_name)]
        self._indices, self._orders = orders[0].position, orders

    def _miss(self, name: str) -> None:
        if self._closed:
            return
        if name not in self._indices:
            self._file.index_of(name)  # raises for a wrong name
        self._history.append(name)
        if len(self._history) < _RUN:
            return
        if not self._orders:
            self._build_tables()
        run, shortest = [self._history[at] for at in range(-_RUN, 0)], None
        for order in self._orders:
            steps = order.steps(run)
            if 0 < min(steps) and max(steps) <= _MAX_STEP and sum(steps) < (shortest or 1 << 30):
                self._order, shortest = order, sum(steps)
        if shortest is None:
            return
        self._credit += max(self._sizes[self._indices[name]], 0) + _CALL_COST
        names = self._candidates()
        following = next(names, None)
        if following is not None and not any(following in w.tensors for w in self._windows):
            self._start_window(itertools.chain([following], names))

    def _candidates(self) -> Iterator[str]:
        """Yields the next names. A tie or a view is left out: it would share its base's memory."""
        assert self._order
        sizes, indices = self._sizes, self._indices
        for name in self._order.predict(list(self._history)):
            if 0 <= sizes[indices[name]] <= WINDOW_BYTES:
                yield name

    def _start_window(self, candidates: Iterator[str]) -> None:
        credit, names = min(self._credit, WINDOW_BYTES + _TENSOR_COST), []
        started = set[str]().union(*(window.tensors for window in self._windows))
        for name in candidates:
            if name not in started:
                cost = self._sizes[self._indices[name]] + _TENSOR_COST
                if cost > credit:
                    break
                credit -= cost
                names.append(name)
        self._credit = credit
        if not names:
            return
        if len(self._windows) == WINDOWS:
            self._windows.popleft()
        try:
            self._windows.append(_Window(names, self._load(list(map(Part, names)))))
        except (Error, MemoryError):
            self._credit = 0

    def _load(self, parts: list[Part]) -> Generator[Loaded, None, None]:
        file, options, codes = self._file, self._options, self._framework.codes
        first = file.entry(parts[0].name)
        # With nothing to verify or cast, a mapping reads only the pages that the caller touches.
        if options.backend == "mmap" and self._framework.on_host:
            if not (options.verify and first.checksums) and options.dtype in (None, first.dtype):
                return _map_batch(file, parts, options, codes)
        context = self._framework.staging_context()
        return load_batches(file, parts, options, 2 * WINDOW_BYTES, context, codes)


_instances: "weakref.WeakSet[ReadAhead]" = weakref.WeakSet()


def _reset_after_fork() -> None:
    """The child has none of the threads that were loading windows or holding a lock."""
    for instance in list(_instances):
        instance._reset()


os.register_at_fork(after_in_child=_reset_after_fork)
