# SPDX-License-Identifier: MIT
"""Where a checkpoint is, and the C library's handle of it."""

import ctypes
import errno
import os
from typing import TypeAlias

from . import _abi as c
from ._errors import Error

Path: TypeAlias = str | os.PathLike[str]
# What a load takes.
Source: TypeAlias = Path

_URL_MAX = 1 << 14


def resolve(source: Source, variant: str | None = None) -> Source:
    """Returns a source that needs no variant. Resolving that again changes nothing."""
    if variant is None:
        return source
    found = ctypes.create_string_buffer(_URL_MAX)
    c.gmm_checkpoint_locate(c.path(source), c.encode(variant), found, len(found))
    return os.fsdecode(found.value)


def name_of(source: Source) -> str:
    """Returns how messages name it."""
    return os.fsdecode(source)


class CheckpointHandle:
    """A `struct gmm_checkpoint *`, closed when the last reference to this object is dropped."""

    def __init__(self, source: Source | bytes) -> None:
        self._as_parameter_ = c.pointer()
        self._source, self._close = source, c.gmm_checkpoint_close
        if isinstance(source, bytes):
            c.gmm_checkpoint_open_memory(source, len(source), self._as_parameter_)
            return
        while True:
            try:
                c.gmm_checkpoint_open(c.path(source), self._as_parameter_)
                return
            except Error as failure:
                # A signal interrupted the wait for a lease, and its handler did not raise.
                if failure.errno != errno.EINTR:
                    raise

    def __del__(self) -> None:
        self._close(self._as_parameter_)
