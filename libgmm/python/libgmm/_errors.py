# SPDX-License-Identifier: MIT
"""The library's errors, as exceptions."""

import errno
import re
import weakref


class Error(OSError):
    """A call failed. `errno` is the error code, and the text is the library's message.

    It is an OSError, and is also called `SafetensorError`. ENOENT is a FileNotFoundError too,
    EINVAL a ValueError, EACCES and EPERM a PermissionError, and ENOMEM a MemoryError. An argument
    that the package itself rejects raises a plain TypeError or ValueError, and names or shapes that
    do not fit a model raise RuntimeError, as in PyTorch.
    """

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class StaleError(Error):
    """An id is no longer valid (ESTALE), or its storage asleep (ENXIO) or discarded (ENODATA)."""


class FormatError(Error, ValueError):
    """A file is truncated, damaged or in another format (EBADMSG)."""


class InvalidError(Error, ValueError):
    """An argument is wrong (EINVAL)."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such file or tensor (ENOENT)."""


class AccessError(Error, PermissionError):
    """Permission was denied (EACCES, EPERM)."""


class OutOfMemoryError(Error, MemoryError):
    """Memory has run out (ENOMEM)."""


class AddressError(Error):
    """An arena's address range cannot be reserved (EADDRNOTAVAIL)."""


class DeviceError(Error):
    """A file of imported graphs is for another GPU model or driver (EXDEV, from loading it)."""


class SelfTestError(Error):
    """A graph file fails its self-test (EILSEQ)."""


_CLASSES: dict[int, type[Error]] = {
    errno.ESTALE: StaleError,
    errno.ENXIO: StaleError,
    errno.ENODATA: StaleError,
    errno.EBADMSG: FormatError,
    errno.EINVAL: InvalidError,
    errno.ENOENT: NotFoundError,
    errno.EACCES: AccessError,
    errno.EPERM: AccessError,
    errno.ENOMEM: OutOfMemoryError,
    errno.EADDRNOTAVAIL: AddressError,
    errno.EILSEQ: SelfTestError,
}


def error(code: int, message: str) -> Error:
    """Returns the exception for a positive errno."""
    return _CLASSES.get(code, Error)(code, message)


class CallbackFailure:
    """Carries a callback's exception past the library, whose message then has `text` in it."""

    def __init__(self) -> None:
        self.exception: BaseException | None = None
        self.text = f"exception {id(self):#x} was raised in Python"
        _failures[self.text] = self


_failures: "weakref.WeakValueDictionary[str, CallbackFailure]" = weakref.WeakValueDictionary()


def raised_by_callback(message: str) -> BaseException | None:
    """Returns the exception that caused the library's error, if one did."""
    found = _failures and re.search(r"exception 0x\w+ was raised in Python", message)
    failure = _failures.get(found[0]) if found else None
    return failure.exception if failure else None
