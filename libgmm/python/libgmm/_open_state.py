# SPDX-License-Identifier: MIT
"""Opens a saved state with the reader for its format."""

import ctypes
import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

from . import _abi as c
from . import _store
from ._checkpoint import Checkpoint
from ._errors import Error, InvalidError
from ._lazy import module
from ._manifest import as_state
from ._source import Path, Source, _scheme, locate, name_of, resolve
from ._state_decoder import StateReader
from ._state_encoder import STRUCTURE
from ._state_reader import Reader, Request
from ._store import FileStore, Store

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_BUFFER_BYTES = 64 << 10


class _Stream(io.RawIOBase):
    """Reads a store's file. A read fails if the file has changed since it was opened."""

    def __init__(self, read: _store.Reader, size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        if count:
            self._read(memoryview(buffer)[:count], self._position)
        self._position += count
        return count

    def head(self) -> bytes:
        head = bytearray(min(self._size, 32))
        if head:
            self._read(memoryview(head), 0)
        return bytes(head)


class _File(NamedTuple):
    name: str
    stream: _Stream
    # Returns the library's view of the same bytes, if it has one.
    checkpoint: Callable[[], Checkpoint | None]


def torch_format(head: bytes) -> str | None:
    if head[8:9] == b"{":  # safetensors, whose first bytes can be anything
        return None
    if head.startswith(b"PK\3\4"):
        return "zip"
    return "legacy" if head.startswith(b"\x80") and _LEGACY_MAGIC in head else None


def is_safetensors(file: IO[bytes]) -> bool:
    """Returns whether that format starts at the file's position, which is left unchanged."""
    start = file.tell()
    head = file.read(9)
    file.seek(start)
    return head[8:] == b"{"


def _try_checkpoint(source: Source) -> Checkpoint | None:
    """Returns None for a valid pickle that the library refuses, such as a compressed one."""
    try:
        return Checkpoint(source)
    except Error as failure:
        if failure.errno not in (errno.EOPNOTSUPP, errno.EBADMSG):
            raise
        return None


def _in_store(store: Store) -> _File | None:
    opened = store.open(store.name)
    return opened and _File(store.name, _Stream(*opened), lambda: _try_checkpoint(store))


def _at_url(checkpoint: Checkpoint) -> _File | None:
    """Returns None if there are several files."""
    handle, length = checkpoint.handle, c.u64()

    def read(buffer: memoryview, offset: int) -> None:
        array = (ctypes.c_char * len(buffer)).from_buffer(buffer)
        c.gmm_checkpoint_read_file(handle, offset, array, len(buffer), None)

    try:
        c.gmm_checkpoint_read_file(handle, 0, None, 0, length)
    except InvalidError:
        return None
    return _File(checkpoint.path, _Stream(read, length.value), lambda: checkpoint)


def _local(path: Path, stack: ExitStack) -> _File | None:
    """Returns None where opening a checkpoint will give the better error."""
    with suppress(OSError):
        path = locate(path, None) if os.path.isdir(path) else path
        if not os.path.isfile(path):
            return None
        file = stack.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115

        def checkpoint() -> Checkpoint | None:
            opened = _try_checkpoint(path)
            # Another save may have been renamed over the one whose pickle has been read.
            return opened if os.path.samestat(os.stat(path), os.fstat(file.fileno())) else None

        store = FileStore(file)
        return _File(name_of(path), _Stream(*store.open(store.name)), checkpoint)
    return None


@contextmanager
def open_state(
    given: Source, variant: str | None, request: Request
) -> Iterator[Reader | Checkpoint]:
    """Yields a reader, or the checkpoint itself if it has only tensors and no structure."""
    source = resolve(given, variant)
    stream: Any = given
    start = stream.tell() if isinstance(given, io.IOBase) and given.seekable() else None
    with ExitStack() as stack:
        checkpoint = None
        if isinstance(source, Store):
            file = _in_store(source)
        elif _scheme(source):
            file = _at_url(checkpoint := stack.enter_context(Checkpoint(source)))
        else:
            file = _local(source, stack)
        if file and (kind := torch_format(file.stream.head())):
            buffered = io.BufferedReader(file.stream, _BUFFER_BYTES)
            pickled = module(".torch._pickled_state").PickledReader(
                file.name, buffered, kind == "zip", file.checkpoint, request
            )
            yield pickled
            file.stream.head()  # raises if the pickle and the tensors may be from two saves
            if start is not None:
                stream.seek(start + pickled.container.end)  # where the next state may be
            return
        checkpoint = checkpoint or stack.enter_context(Checkpoint(as_state(source, stack)))
        if request.options.verify:
            checkpoint.check_header()
        yield StateReader(checkpoint, request) if STRUCTURE in checkpoint.names else checkpoint
