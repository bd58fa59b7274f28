# SPDX-License-Identifier: MIT
"""The `progress=` argument of loads and saves.

The library's threads only store their counts, and a waiting Python thread reports them. Python code
must not run in the library's callback, since a finalizer there could call the library.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from . import _abi as c

Progress: TypeAlias = bool | Callable[[int, int], object] | None

POLL_SECONDS = 0.05

_STORE = ctypes.cast(c.gmm_py_store_progress, c.pointer)


def counts_of(opts: Any) -> c.gmm_py_progress:
    """Returns where the call that takes `opts` stores its progress, and can be told to stop."""
    if not hasattr(opts, "counts"):
        opts.counts = counts = c.gmm_py_progress()
        opts.progress, opts.progress_arg = _STORE, ctypes.addressof(counts)
        if meter := getattr(opts, "meter", None):
            meter.calls.append(counts)
    return opts.counts  # type: ignore[no-any-return]


class Meter:
    """Adds up the library calls of one load or save. Their options have it as `meter`."""

    def __init__(self, report: Callable[[int, int], object]) -> None:
        self.calls: list[c.gmm_py_progress] = []
        self._report, self._expected, self._streamed = report, 0, 0
        self._lock = threading.Lock()  # an asynchronous save is polled by two threads at first

    def _total(self) -> int:
        return max(self._expected, self._streamed + sum(call.total for call in self.calls))

    def expect(self, nbytes: int) -> None:
        """Announces what the next calls will read in all."""
        self._expected = self._total() + nbytes

    def advance(self, nbytes: int) -> None:
        """Counts a batch of a streaming load, which takes no callback."""
        self._streamed += nbytes
        self.poll()

    def poll(self, finished: bool = False) -> None:
        with self._lock:
            done, total = self._streamed + sum(call.done for call in self.calls), self._total()
            if total or finished:
                self._report(total if finished else min(done, total), total)


def _tqdm() -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError as cause:
        raise ImportError("progress=True needs tqdm; run \"pip install 'libgmm[tqdm]'\"") from cause
    return tqdm


def check_progress(progress: object) -> None:
    if progress is True:
        _tqdm()
    elif not (progress is None or progress is False or callable(progress)):
        raise TypeError(
            f"progress is {progress!r:.60}, and must be True, False or a function of (done, total)"
        )


@contextmanager
def _bar(verb: str, source: object) -> Iterator[Callable[[int, int], None]]:
    label = verb
    if isinstance(source, str | bytes | os.PathLike):
        # A URL's query may hold a credential.
        label += " " + os.path.basename(os.fsdecode(source).partition("?")[0].rstrip("/"))
    with _tqdm()(desc=label, unit="B", unit_scale=True, unit_divisor=1024) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report


@contextmanager
def metered(progress: Progress, verb: str, source: object) -> Iterator[Meter | None]:
    """Yields the meter that `progress` asks for, and reports completion unless the body raises."""
    check_progress(progress)
    if progress is None or progress is False:
        yield None
    elif progress is True:
        with _bar(verb, source) as report, metered(report, verb, source) as meter:
            yield meter
    else:
        yield (meter := Meter(progress))
        meter.poll(finished=True)
