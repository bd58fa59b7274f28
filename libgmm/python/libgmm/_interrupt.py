# SPDX-License-Identifier: MIT
"""Long calls that answer Ctrl-C.

Python runs a signal's handler in the main thread, between bytecodes. So the call is made by
another thread, and when a handler raises, the library is told through its progress callback.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from . import _abi as c

T = TypeVar("T")

_CANCELLED = ctypes.cast(c.gmm_py_cancelled, c.pointer)

# Less than this is over too soon to be worth a thread.
BRIEF_BYTES = 4 << 20


def interruptible(opts: Any, work: Callable[[], T], brief: bool = False) -> T:
    """Does `work`, which passes `opts` to the library.

    A second Ctrl-C does not wait for the work to stop. So it must itself hold all that the
    library uses, and its result must clean up after itself.
    """
    if brief or threading.current_thread() is not threading.main_thread():
        return work()

    opts.stop = stop = c.integer()
    opts.progress, opts.progress_arg = _CANCELLED, ctypes.addressof(stop)
    results: list[T] = []
    errors: list[BaseException] = []
    running, finished = threading.Lock(), threading.Event()

    def run() -> None:
        with running:
            try:
                if not stop:
                    results.append(work())
            except BaseException as error:
                errors.append(error)
        finished.set()

    try:
        try:
            threading.Thread(target=run, name="libgmm", daemon=True).start()
        except RuntimeError as error:
            # There is none at exit or at the limit of threads. Any other error is a handler's.
            if "new thread" not in str(error):
                raise
            return work()
        # A signal that another thread has received does not end the wait.
        while not finished.wait(0.05):
            pass
    except BaseException:
        stop.value = 1
        with running:
            results.clear()
            errors.clear()
        raise
    if errors:
        raise errors.pop()
    return results.pop()
