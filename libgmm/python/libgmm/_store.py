# SPDX-License-Identifier: MIT
"""Serves the library's reads from Python objects."""

import atexit
import contextlib
import ctypes
import errno
import io
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import _abi as c
from ._errors import CallbackFailure, error

# Fills a buffer with the bytes at an offset.
Reader = Callable[[memoryview, int], None]

_EXIT_SECONDS = 10
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_OWN_FILES = io.BytesIO, io.FileIO, io.BufferedReader, io.BufferedRandom
# By the id of a file object, which each of its readers keeps alive.
_locks: "weakref.WeakValueDictionary[int, threading.Lock]" = weakref.WeakValueDictionary()
_busy: set[int] = set()  # the threads that are in a callback


def changed(name: str) -> Exception:
    return error(errno.EBADMSG, f"{name}: the file changed while it was being read")


def _callback(method: Any, failure: CallbackFailure) -> Callable[..., int]:
    """Refers to the store weakly, so that dropping that frees its file at once."""
    weak: Callable[[], Any] = weakref.WeakMethod(method)

    def call(_: object, *args: Any) -> int:
        _busy.add(threading.get_ident())
        try:
            weak()(*args)
            return 0
        except BaseException as exception:
            failure.exception = exception
            return -errno.ENOENT if isinstance(exception, FileNotFoundError) else -errno.EIO
        finally:
            _busy.discard(threading.get_ident())

    return call


class Store:
    """A `struct gmm_store`. The library opens `name`, and the shards beside that."""

    def __init__(self, name: str, depth: int) -> None:
        self.name, self.stop = name, c.integer()
        self._readers: dict[int, Reader] = {}
        failure = CallbackFailure()
        text = ctypes.create_string_buffer(failure.text.encode())
        self.callbacks = c.gmm_store(
            open=c.store_open(_callback(self._on_open, failure)),
            read=c.store_read(_callback(self._on_read, failure)),
            describe=c.store_describe(lambda _: ctypes.addressof(text)),
            stop=ctypes.pointer(self.stop),
            depth=depth,
            # On the main thread a KeyboardInterrupt could precede a callback's `try`, and be lost.
            flags=c.Flag.STORE_OWN_THREAD,
        )
        _stores.add(self)

    def open(self, name: str) -> tuple[Reader, int] | None:
        """Returns a file's reader and size, or None if a shard is missing."""
        raise NotImplementedError

    def _on_open(self, path: bytes, file: Any, size: Any) -> None:
        name = os.fsdecode(path)
        if not (opened := self.open(name)):
            message = f"{self.name}: its shard {name} is missing; copy that too"
            raise error(errno.ENOENT, message)
        reader, size[0] = opened
        self._readers[id(reader)], file[0] = reader, id(reader)

    def _on_read(self, file: int, address: int, size: int, offset: int) -> None:
        with memoryview((ctypes.c_char * size).from_address(address)).cast("B") as buffer:
            self._readers[file](buffer, offset)


def outside_callbacks(work: Callable[[], object]) -> None:
    """For a finalizer that waits for a load. The collector may run it inside that load's read."""
    if threading.get_ident() in _busy:
        threading.Thread(target=work, daemon=True).start()
    else:
        work()


class _FileReader:
    """Other readers and processes may share the file's position, so a plain file's is not used."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name, self._pid = file, name, os.getpid()
        self._lock = _locks.setdefault(id(file), threading.Lock())
        self._is_plain = type(file) in _OWN_FILES and type(getattr(file, "raw", file)) is io.FileIO
        with self._lock:
            self._start = file.tell()
            file.seek(0, os.SEEK_END)  # which flushes it too
            self.size = max(file.tell() - self._start, 0)
            file.seek(self._start)
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> object:
        if not isinstance(getattr(self._file, "raw", self._file), io.FileIO):
            return None
        stat = os.fstat(self._file.fileno())
        return stat.st_size, stat.st_mtime_ns

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        """Only io's own files get the library's memory, since others might keep the view."""
        if self._is_plain:
            return os.preadv(self._file.fileno(), [buffer], offset)
        if os.getpid() != self._pid and type(self._file) is not io.BytesIO:
            raise error(errno.ECHILD, f"{self._name}: it was opened before a fork; open it again")
        if self._file.tell() != offset:
            self._file.seek(offset)
        if type(self._file) in _OWN_FILES:
            return int(self._file.readinto(buffer) or 0)
        data = self._file.read(len(buffer)) or b""
        buffer[: len(data)] = data
        return len(data)

    def __call__(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            done = 0
            while done < len(buffer):
                with buffer[done:] as rest:
                    count = self._read_some(rest, self._start + offset + done)
                if not count:
                    raise changed(self._name)
                done += count
            if self._current_stamp() != self._stamp:
                raise changed(self._name)


class FileStore(Store):
    """A binary file object, from its current position on. One that cannot seek is read whole."""

    def __init__(self, file: Any) -> None:
        if not hasattr(file, "read"):
            kind = type(file).__name__
            raise TypeError(f"expected a path, a URL or a binary file object, and not {kind}")
        if isinstance(file, io.TextIOBase):
            raise TypeError("the file object is open for text; open it with mode 'rb'")
        super().__init__(self.name_of(file), depth=1)
        if not getattr(file, "seekable", lambda: hasattr(file, "seek"))():
            file = io.BytesIO(file.read())
        self._reader = _FileReader(file, self.name)

    @staticmethod
    def name_of(file: object) -> str:
        name = getattr(file, "name", None)
        return name if isinstance(name, str) and name and "://" not in name else "(file object)"

    def open(self, name: str) -> tuple[Reader, int]:
        if name != self.name:
            reason = "this is an index, and a file object has no shards beside it; pass its path"
            raise error(errno.EINVAL, f"{self.name}: {reason}")
        return self._reader, self._reader.size


@atexit.register
def _stop_callbacks() -> None:
    """A thread that enters Python during its shutdown never returns, and nor would its load."""
    for store in list(_stores):
        store.stop.value = 1
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(KeyboardInterrupt):
        while _stores and time.monotonic() < deadline:
            time.sleep(0.01)  # lets in a callback that is waiting for the GIL
            if not _busy:
                break


os.register_at_fork(after_in_child=_busy.clear)
