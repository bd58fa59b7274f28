# SPDX-License-Identifier: MIT
"""Makes the other ranks of a job wait for the saves that one rank has in flight in a directory.

Each save holds a POSIX lock on a hidden file, which a forked DataLoader worker does not inherit.
Closing any descriptor of that file drops the lock, so a process waits for its own saves first.
"""

import fcntl
import glob
import os
import uuid
from collections.abc import Callable
from contextlib import suppress


def hold(directory: str) -> Callable[[], None]:
    """Takes a lock, and returns the function that releases it."""
    path = os.path.join(directory, f".gmm-{uuid.uuid4().hex}.saving")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def release() -> None:
        with suppress(OSError):
            os.unlink(path)
        os.close(descriptor)

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    except BaseException:
        release()
        raise
    return release


def wait(directory: str) -> None:
    """Waits for the locks that are held now, and removes those of killed processes."""
    for path in glob.glob(os.path.join(glob.escape(directory), ".gmm-*.saving")):
        with suppress(FileNotFoundError, PermissionError), open(path, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH)
            with suppress(OSError):
                os.unlink(path)
