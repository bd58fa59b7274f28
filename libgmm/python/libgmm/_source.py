# SPDX-License-Identifier: MIT
"""Where a checkpoint is, and the C library's handle of it."""

import ctypes
import errno
import io
import os
import re
from typing import IO, TypeAlias

from . import _abi as c
from ._errors import Error, error
from ._interrupt import abandonable
from ._store import FileStore, Store

Path: TypeAlias = str | os.PathLike[str]
# What a load takes. A string may be a URL. Only resolve() makes a Store.
Source: TypeAlias = Path | IO[bytes] | io.RawIOBase | io.BufferedIOBase | Store

_URL_MAX = 1 << 14
_LIBRARY_SCHEMES = "http", "https", "s3"


def _scheme(source: Path) -> str | None:
    """Of a URL, or of a chain of them as fsspec writes it."""
    text = os.fsdecode(source)
    found = "://" in text and re.match(r"(\w+::)*[A-Za-z0-9+-]+(?=://)", text)
    return found[0].lower() if found else None


def locate(path: Path, variant: str | None) -> str:
    """Returns the file or the index that the library chooses in a directory."""
    found = ctypes.create_string_buffer(_URL_MAX)
    wanted = None if variant is None else c.encode(variant)
    c.gmm_checkpoint_locate(c.path(path), wanted, found, len(found))
    return os.fsdecode(found.value)


def resolve(source: Source, variant: str | None = None) -> Path | Store:
    """Returns a source that needs no variant. Resolving that again changes nothing.

    A file object's checkpoint starts at the position that the object has now.
    """
    if not isinstance(source, str | bytes | os.PathLike):
        if variant is not None:
            raise error(errno.EINVAL, "a variant needs a directory, and this is a file object")
        return source if isinstance(source, Store) else FileStore(source)
    path, scheme = source, _scheme(source)
    if scheme == "hf":
        from ._hub import download

        return download(os.fsdecode(path), variant)
    if scheme and scheme not in _LIBRARY_SCHEMES:
        from ._fsspec import FsspecStore

        return FsspecStore(os.fsdecode(path), variant)
    if variant is None:
        return path
    return abandonable(lambda: locate(path, variant)) if scheme else locate(path, variant)


def name_of(source: Source) -> str:
    """Returns how messages name it, which is without any credentials."""
    if not isinstance(source, str | bytes | os.PathLike):
        return source.name if isinstance(source, Store) else FileStore.name_of(source)
    if not _scheme(source):
        return os.fsdecode(source)
    shown = ctypes.create_string_buffer(_URL_MAX)
    links = re.split(r"::(?=[A-Za-z0-9+-]+://)", os.fsdecode(source))
    return "::".join(os.fsdecode(c.gmm_redact(c.path(link), shown, _URL_MAX)) for link in links)


def path_for_cache(source: Source) -> bytes:
    """Returns the path or the URL for gmm_shared_load(), or raises if there is none."""
    found = resolve(source) if isinstance(source, str | bytes | os.PathLike) else None
    if found is None or isinstance(found, Store):
        reason = "only a path, or an https://, http:// or s3:// URL, can have an entry"
        raise error(errno.EOPNOTSUPP, f"{name_of(source)}: {reason}")
    return c.path(found)


class CheckpointHandle:
    """A `struct gmm_checkpoint *`, closed when the last reference to this object is dropped."""

    def __init__(self, source: Source | bytes) -> None:
        self._as_parameter_ = c.pointer()
        self._close = c.gmm_checkpoint_close
        self._source = found = source if isinstance(source, bytes) else resolve(source)
        if isinstance(found, bytes):
            c.gmm_checkpoint_open_memory(found, len(found), self._as_parameter_)
        elif isinstance(found, Store) or _scheme(found):
            abandonable(lambda: self._open(found))
        else:
            self._open(found)

    def _open(self, source: Path | Store) -> None:
        if isinstance(source, Store):
            c.gmm_checkpoint_open_store(source.callbacks, c.path(source.name), self._as_parameter_)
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
