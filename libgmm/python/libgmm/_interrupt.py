# SPDX-License-Identifier: MIT
"""Lets Ctrl-C interrupt long calls.

Python runs signal handlers on the main thread, between bytecodes. So another thread makes the call,
and when a handler raises, the progress callback tells the library to stop. Meanwhile the calling
thread reports the progress.
"""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from ._progress import POLL_SECONDS, counts_of

T = TypeVar("T")

# A smaller transfer finishes too soon to be worth a thread.
SMALL_BYTES = 4 << 20


def interruptible(opts: Any, work: Callable[[], T], small: bool = False, wait: bool = True) -> T:
    """Runs `work`, which passes `opts` to the library, and returns its result.

    A second Ctrl-C does not wait for the work to stop, nor does the first without `wait`. So `work`
    must itself keep alive everything that the library uses, and its result must free its own
    resources.
    """
    meter = getattr(opts, "meter", None)
    if not meter and (small or threading.current_thread() is not threading.main_thread()):
        return work()
    counts = counts_of(opts)
    if small:
        return work()

    results: list[T] = []
    errors: list[BaseException] = []
    running, finished = threading.Lock(), threading.Event()

    def run() -> None:
        with running:
            try:
                if not counts.stop:
                    results.append(work())
            except BaseException as error:
                errors.append(error)
        finished.set()

    try:
        try:
            threading.Thread(target=run, name="libgmm", daemon=True).start()
        except RuntimeError as error:
            # No thread starts at exit or at the thread limit. Other errors are a signal handler's.
            if "new thread" not in str(error):
                raise
            return work()
        # Poll, since a signal that is delivered to another thread does not end the wait.
        while not finished.wait(POLL_SECONDS):
            if meter:
                meter.poll()
    except BaseException:
        counts.stop = 1
        if wait:
            with running:
                results.clear()
                errors.clear()
        raise
    if errors:
        raise errors.pop()
    return results.pop()


def abandonable(work: Callable[[], T]) -> T:
    """As interruptible(), for a call that cannot be cancelled. Ctrl-C leaves it running."""
    return interruptible(SimpleNamespace(), work, wait=False)
