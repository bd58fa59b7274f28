# SPDX-License-Identifier: MIT
"""Asynchronous saves that have failed, and whose error has not been retrieved.

The next save raises such an error. Until then it is logged, and makes the exit status 1.
"""

import logging
import os
import sys
import threading

from . import _abi as c
from ._errors import Error, error

# The library uses the same prefix. Only that identifies the case: the errno is the failed save's.
EARLIER_PREFIX = "an earlier asynchronous save failed: "

# Each key identifies a save without keeping its future alive.
_failures: dict[object, Exception] = {}
_logged: set[object] = set()
_lock = threading.RLock()
_exit_watched = False


def add(key: object, failure: Exception) -> None:
    with _lock:
        _failures[key] = failure
        c.gmm_py_fail_at_exit(True)


def discard(key: object) -> None:
    with _lock:
        _failures.pop(key, None)
        _logged.discard(key)
        c.gmm_py_fail_at_exit(bool(_failures))


def discard_reported(reported: Error) -> None:
    """Discards the failure that the library has just reported from a later save."""
    for key, failure in _failures.copy().items():
        if str(reported).endswith(EARLIER_PREFIX + str(failure)):
            discard(key)
            return


def log(key: object) -> None:
    if (failure := _failures.get(key)) and key not in _logged:
        _logged.add(key)
        logging.getLogger("libgmm").error("a save failed and was never waited for: %s", failure)


def log_all() -> None:
    for key in _failures.copy():
        log(key)


def raise_oldest() -> None:
    with _lock:
        for key, failure in _failures.copy().items():
            discard(key)
            if isinstance(failure, Error) and failure.errno:
                raise error(failure.errno, EARLIER_PREFIX + str(failure)) from failure
            raise failure


def watch_exit() -> None:
    """Sets the exit status of a forked multiprocessing child, whose os._exit() runs no handler.

    The child joins its threads before it exits, so one of those calls this.
    """
    global _exit_watched
    processes = sys.modules.get("multiprocessing")
    if not processes or not processes.parent_process():
        return
    with _lock:
        if _exit_watched or not _failures or processes.get_start_method(True) == "spawn":
            return
        _exit_watched = True
    me = threading.current_thread()
    while others := [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t != me]:
        others[0].join()
    if _failures:
        log_all()
        try:
            sys.stdout.flush()
        finally:
            os._exit(1)


def _reset_after_fork() -> None:
    global _lock, _exit_watched
    _lock, _exit_watched = threading.RLock(), False
    _failures.clear()
    c.gmm_py_fail_at_exit(False)


os.register_at_fork(after_in_child=_reset_after_fork)
