# SPDX-License-Identifier: MIT
"""Reads ahead of a caller who takes a checkpoint's tensors in the order of their names or data.

As in the kernel's readahead, the first use of the newest window starts the next one. Windows are
paid for with credit that the caller earns by taking tensors, so what is read in vain is in
proportion to what is used. A window that fails is dropped: the caller then reads its tensors one
by one, and only those at fault raise.
"""

import bisect
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from . import _abi as c
from ._checkpoint import Checkpoint
from ._errors import Error
from ._framework import Framework
from ._loader import load_batches
from ._loading import Loaded, Options, WholeParts, load
from ._map_count import may_map

WINDOW_BYTES = 64 << 20
# The one before the caller's is kept for threads that are slightly out of order.
_WINDOWS = 3
_WINDOW_TENSORS = 2048
# Reading ahead starts after this many tensors in order, each at most _MAX_STEP after the last.
_RUN = 4
_MAX_STEP = 255
_HISTORY = 512
# A call that misses takes as long as reading this many bytes.
_CALL_COST = 64 << 10
# Limits a window by its credit even if its tensors are tiny or only mapped.
_TENSOR_COST = 1 << 10
# The credit for each byte that the caller takes from a window.
_REWARD = 2
# A copy holds what the file had when it was opened, so a change need not be noticed at once, and
# an fstat() for each small tensor would add a fifth to its time.
_CHECK_INTERVAL = 50e-6

_NO_VERIFY = int(c.LoadFlags.NO_VERIFY)


class _Order:
    """An order in which the caller may be going through the names."""

    def __init__(self, names: list[str], sizes: list[int]) -> None:
        self.names, self.position = names, dict(zip(names, itertools.count()))
        # The bytes to read; negative for a tie or a view, which would share its base's memory.
        self.sizes = sizes

    def steps(self, names: Sequence[str]) -> list[int]:
        return [b - a for a, b in itertools.pairwise(map(self.position.__getitem__, names))]

    def predict(self, history: Sequence[str], beyond: int, count: int) -> list[int]:
        """Returns up to `count` likely next positions past `beyond` that can be read ahead.

        If the caller's skips repeat, it skips likewise.
        """
        steps = bytes([step if 0 < step <= _MAX_STEP else 1 for step in self.steps(history)])
        period, last = b"\1", self.position[history[-1]]
        for length in 256, 64, 16, 8, 4, 2:
            if (at := steps.rfind(steps[-length:], 0, -1)) >= 0:
                period = steps[at + length :]
                break
        positions = itertools.accumulate(itertools.cycle(period), initial=last)
        ahead = itertools.dropwhile(max(last, beyond).__ge__, positions)
        inside, sizes = itertools.takewhile(len(self.names).__gt__, ahead), self.sizes
        return [at for at in itertools.islice(inside, count) if 0 <= sizes[at] <= WINDOW_BYTES]


@dataclass
class _Window:
    names: list[str]
    pending: set[str]  # those whose batch has not been received
    batches: Generator[Loaded, None, None]


class ReadAhead:
    def __init__(self, file: Checkpoint, options: Options, framework: Framework) -> None:
        self._file, self._framework = file, framework
        self._options = replace(options, staging=True)
        self._check_interval = 0.0 if options.backend == "mmap" else _CHECK_INTERVAL
        self._next_check = 0.0
        self._closed = self._lazy = False
        # Set by _build_tables(), so that a caller who wants a few tensors does not pay for them.
        self._orders: list[_Order] = []
        self._indices: dict[str, int] = {}
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        # take() pops from _ready and appends to _taken without the lock, which guards the rest.
        self._ready: dict[str, Any] = {}
        self._taken: list[str] = []  # since the last _account()
        self._lock = threading.Lock()
        self._windows: deque[_Window] = deque()
        self._history: deque[str] = deque(maxlen=_HISTORY)
        self._order: _Order | None = None
        self._credit = 0

    def close(self) -> None:
        """Frees what has been read ahead, and reads no more."""
        with self._lock:
            self._closed = True
            self._windows.clear()
            self._ready.clear()

    def take(self, name: str) -> Any:
        """Returns a capsule or a Tensor in host memory, or None if the caller must read it."""
        tensor = self._ready.pop(name, None)
        if tensor is not None:
            self._taken.append(name)
        elif (tensor := self._wait_for(name)) is None:
            return None
        if monotonic() >= self._next_check:
            try:
                c.gmm_checkpoint_read(
                    self._file.handle, self._indices[name], 0, None, 0, _NO_VERIFY
                )
            except Error:
                return None  # the file has changed, which the caller's own read reports
            self._next_check = monotonic() + self._check_interval
        return tensor

    def _wait_for(self, name: str) -> Any:
        with self._lock:
            window = next((each for each in self._windows if name in each.pending), None)
            is_first = window and len(window.pending) == len(window.names)
            while window and name in window.pending:
                self._receive(window)
            tensor = self._ready.pop(name, None)
            if tensor is None:
                self._miss(name)
                return None
            self._taken.append(name)
            if is_first and window is self._windows[-1]:
                self._account()
                self._start_window(after=window.names[-1])
            return tensor

    def _receive(self, window: _Window) -> None:
        try:
            batch = next(window.batches)
        except (Error, MemoryError, StopIteration):
            window.pending.clear()
            self._credit = 0
            return
        self._ready.update(zip(batch.names, batch.capsules, strict=True))
        self._ready.update(batch.tensors)
        window.pending.difference_update(batch.names)

    def _size_of(self, name: str) -> int:
        return max(self._orders[0].sizes[self._indices[name]], 0)

    def _account(self) -> None:
        count = len(self._taken)
        recent = self._taken[max(count - _HISTORY, 0) : count]
        del self._taken[:count]
        self._history.extend(recent)
        self._credit += _CALL_COST * count
        if self._credit < WINDOW_BYTES:
            self._credit += _REWARD * sum(map(self._size_of, recent))

    def _build_tables(self) -> None:
        file, opts = self._file, self._options.to_c()
        first = file.entry(self._history[0])
        self._lazy = self._framework.on_host and self._options.maps_lazily(first)
        opts.flags |= self._lazy * c.LoadFlags.MAP
        by_data = _Order(file.names, c.gmm_py_entry_sizes(file.handle, opts))
        self._indices, self._orders = by_data.position, [by_data]
        if (names := self._file.sorted_names) != by_data.names:
            self._orders.append(_Order(names, [by_data.sizes[self._indices[n]] for n in names]))

    def _miss(self, name: str) -> None:
        if self._closed:
            return
        if name not in self._indices:
            self._file.index_of(name)  # raises for a wrong name
        if self._taken:
            self._account()
        self._history.append(name)
        if len(self._history) < _RUN:
            return
        if not self._orders:
            self._build_tables()
        run = [self._history[at] for at in range(-_RUN, 0)]
        steps = {order: order.steps(run) for order in self._orders}
        fits = [order for order, each in steps.items() if min(each) > 0 and max(each) <= _MAX_STEP]
        if not fits:
            return
        order = self._order = min(fits, key=lambda order: sum(steps[order]))
        self._credit += self._size_of(name) + _CALL_COST
        following = order.predict(list(self._history), 0, _RUN)
        if not following or not self._is_started(order.names[following[0]]):
            self._start_window()

    def _is_started(self, name: str) -> bool:
        return name in self._ready or any(name in window.pending for window in self._windows)

    def _start_window(self, after: str | None = None) -> None:
        """Starts to load what the credit pays for: past `after`, or else past the caller."""
        order, credit = self._order, min(self._credit, WINDOW_BYTES)
        assert order
        if self._options.backend == "mmap" and not may_map():
            return
        beyond, count = 0 if after is None else order.position[after], credit // _TENSOR_COST + 1
        positions = order.predict(list(self._history), beyond, min(count, _WINDOW_TENSORS))
        totals = [0, *itertools.accumulate(map(order.sizes.__getitem__, positions))]
        count = bisect.bisect_right(totals, credit) - 1
        names, self._credit = [order.names[at] for at in positions[:count]], credit - totals[count]
        if after is None:
            names = list(itertools.filterfalse(self._is_started, names))
        if not names:
            return
        if len(self._windows) == _WINDOWS:
            for name in self._ready.keys() & self._windows.popleft().names:
                self._ready.pop(name, None)
        try:
            self._windows.append(_Window(names, set(names), self._load(WholeParts(names))))
        except (Error, MemoryError):
            self._credit = 0

    def _load(self, parts: WholeParts) -> Generator[Loaded, None, None]:
        file, options, codes = self._file, self._options, self._framework.codes
        if self._lazy:
            # A streaming load would read every page, and the caller may touch only some.
            return (load(file, each, options, codes=codes, brief=True) for each in [parts])
        context = self._framework.staging_context()
        return load_batches(file, parts, options, 2 * WINDOW_BYTES, context, codes)


_instances: "weakref.WeakSet[ReadAhead]" = weakref.WeakSet()


def _reset_after_fork() -> None:
    """The child has none of the threads that were loading windows or holding a lock."""
    for instance in list(_instances):
        instance._reset()


os.register_at_fork(after_in_child=_reset_after_fork)
