# SPDX-License-Identifier: MIT
"""Reads the URLs that the library does not know, such as gs:// and abfs://, through fsspec."""

import contextlib
import errno
import posixpath
import threading
from functools import partial
from typing import Any

from ._errors import error
from ._listing import choose
from ._source import name_of
from ._store import Reader, Store, changed

_DEPTH = 16
# What the file systems call a file's version, or else the time of its last change.
_STAMPS = "ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created"


def _stamp(info: dict[str, Any]) -> object:
    return info["size"], next((info[key] for key in _STAMPS if info.get(key)), None)


def _read(fs: Any, lock: Any, path: str, stamp: object, buffer: memoryview, offset: int) -> None:
    with lock:
        data = fs.cat_file(path, start=offset, end=offset + len(buffer))
        fs.invalidate_cache(posixpath.dirname(path))
        if len(data) != len(buffer) or _stamp(fs.info(path)) != stamp:
            raise changed(path)
    buffer[:] = data


class FsspecStore(Store):
    def __init__(self, url: str, variant: str | None) -> None:
        shown = name_of(url)
        try:
            from fsspec.core import url_to_fs
        except ImportError:
            raise ImportError(f"{shown}: this kind of URL needs fsspec; install it") from None
        fs, path = url_to_fs(url)
        if fs.isdir(path):
            inside = partial(posixpath.join, path)
            names = map(posixpath.basename, fs.ls(path, detail=False))
            name = choose(shown, names, variant, lambda name: fs.cat_file(inside(name)))
            path = inside(name)
        elif not fs.exists(path):
            raise error(errno.ENOENT, f"{shown}: there is no such file or directory")
        elif variant is not None:
            raise error(errno.EINVAL, f"{shown}: a variant needs a directory, and this is a file")
        self._fs, self._directory = fs, posixpath.dirname(path)
        # The others, such as FTP's, have one connection and are not thread-safe.
        self._lock = contextlib.nullcontext() if fs.async_impl else threading.Lock()
        super().__init__(name_of(fs.unstrip_protocol(path)), _DEPTH if fs.async_impl else 1)
        self._path = path

    def open(self, name: str) -> tuple[Reader, int] | None:
        beside = name[self.name.rfind("/") + 1 :].removeprefix("./")
        path = self._path if name == self.name else posixpath.join(self._directory, beside)
        try:
            with self._lock:
                self._fs.invalidate_cache(posixpath.dirname(path))
                info = self._fs.info(path)
        except FileNotFoundError:
            return None
        return partial(_read, self._fs, self._lock, path, _stamp(info)), info["size"]
