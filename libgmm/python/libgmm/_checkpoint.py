# SPDX-License-Identifier: MIT
"""An open checkpoint: its entries and metadata."""

import errno
import itertools
import os
import warnings
from ctypes import string_at
from functools import cached_property
from typing import NamedTuple

from . import _abi as c
from ._dtypes import DType
from ._errors import Error, NotFoundError, error
from ._source import CheckpointHandle, Source, name_of, resolve
from ._source import Path as Path


class Entry(NamedTuple):
    """One tensor. Its data is stored under the name `source`; only a partial view has `strides`."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    nbytes: int
    checksums: bool
    source: str
    offset: int
    strides: tuple[int, ...] | None
    aligned: bool  # to its elements, in the file
    crc: bool = False  # only verify() checks that
    source_index: int = 0


class Entries(dict[str, Entry]):
    """The tensors by name. Indexing also finds an unlisted base that some view has as `source`."""

    bases: dict[str, Entry]

    def __missing__(self, name: str) -> Entry:
        return self.bases[name]


_DTYPES: dict[int, DType] = {dtype: dtype for dtype in DType}
_CHECKSUMS = int(c.Flag.ENTRY_CHECKSUMS)
_CRC32 = int(c.Flag.ENTRY_CRC32)
_UNSUPPORTED_KEY = b"gmm.unsupported"
_NAMED_AT_MOST = 8


def _entry(
    name: str,
    dtype: int,
    shape: tuple[int, ...],
    nbytes: int,
    flags: int,
    view_of: str | None,
    offset: int,
    strides: tuple[int, ...] | None,
    aligned: int,
    source_index: int,
) -> Entry:
    source, checksums = name if view_of is None else view_of, bool(flags & _CHECKSUMS)
    rest = bool(aligned), bool(flags & _CRC32), source_index
    return Entry(name, _DTYPES[dtype], shape, nbytes, checksums, source, offset, strides, *rest)


class Checkpoint:
    """A file of safetensors or torch.save, an index of shards, or a directory with either."""

    _handle: CheckpointHandle | None
    _warned = False

    def __init__(self, source: Source, variant: str | None = None) -> None:
        if isinstance(source, bytes):
            source = os.fsdecode(source)
        self.source = resolve(source, variant)
        self.path = name_of(self.source)
        self._handle = CheckpointHandle(self.source)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Checkpoint":
        if isinstance(data, str | os.PathLike):
            raise TypeError(
                "this load() takes bytes; for a path, call load_file() or libgmm.load()"
            )
        self = cls.__new__(cls)
        self.path = "the bytes"
        self._handle = CheckpointHandle(
            data if isinstance(data, bytes) else bytes(memoryview(data))
        )
        return self

    @property
    def handle(self) -> CheckpointHandle:
        if self._handle is None:
            raise error(errno.EBADF, f"{self.path}: the file is closed")
        return self._handle

    def close(self) -> None:
        self._handle = None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("an open checkpoint cannot be copied or pickled; pass its path")

    def index_of(self, name: str) -> int:
        index = c.size()
        try:
            c.gmm_checkpoint_find(self.handle, c.encode(name), index)
        except NotFoundError:
            if base := self._entries.bases.get(name):
                return base.source_index
            raise
        return index.value

    def entry(self, name: str) -> Entry:
        fields = c.gmm_py_find_entry(self.handle, c.encode(name))
        # index_of() finds an unlisted base, or raises the library's error.
        return _entry(*(fields or c.gmm_py_entry(self.handle, self.index_of(name))))

    @cached_property
    def unsupported(self) -> list[str]:
        """A sentence for each tensor in a file of torch.save that gmm cannot represent."""
        key, value, length = c.text(), c.pointer(), c.size()
        try:
            c.gmm_checkpoint_metadata(self.handle, 0, key, value, length)
        except NotFoundError:
            return []
        if key.value != _UNSUPPORTED_KEY:
            return []
        return string_at(value, length.value).decode().split("\n")

    def _name_unsupported(self) -> str:
        more = len(self.unsupported) - _NAMED_AT_MOST
        named = "; ".join(self.unsupported[:_NAMED_AT_MOST]) + f"; and {more} more" * (more > 0)
        return f"{self.path}: gmm cannot represent all that it holds: {named}"

    def check_complete(self) -> None:
        """Raises if a load of every tensor would leave some out."""
        if self.unsupported:
            advice = "Load the other tensors by name, or the file with PyTorch"
            raise error(errno.EOPNOTSUPP, f"{self._name_unsupported()}. {advice}")

    def _warn_unsupported(self) -> None:
        if self.unsupported and not self._warned:
            self._warned = True
            warnings.warn(f"{self._name_unsupported()}. Those are left out", RuntimeWarning, 2)

    @cached_property
    def names(self) -> list[str]:
        """The entries' names in the order of their data, followed by the views."""
        self._warn_unsupported()
        names: list[str] = c.gmm_py_entry_names(self.handle)
        return names

    @cached_property
    def sorted_names(self) -> list[str]:
        return sorted(self.names)

    @cached_property
    def _entries(self) -> Entries:
        handle = self.handle
        names = enumerate(c.gmm_py_entry_names(handle))
        entries = Entries({name: _entry(*c.gmm_py_entry(handle, at)) for at, name in names})
        unlisted = {each.source_index for each in entries.values() if each.source not in entries}
        bases = (_entry(*c.gmm_py_entry(handle, at)) for at in sorted(unlisted))
        entries.bases = {base.name: base for base in bases}
        return entries

    @cached_property
    def entries(self) -> Entries:
        """The entries, in the order of `names`."""
        self._warn_unsupported()
        return self._entries

    def check_header(self) -> None:
        """Raises if the header is from release 1.0 and may be damaged, as a verified load does."""
        try:
            c.gmm_checkpoint_read(self.handle, 0, 0, None, 0, 0)
        except Error as failure:
            # The file may have no tensors, and one in a newer format can still be listed.
            if failure.errno not in (errno.ENOENT, errno.EOPNOTSUPP):
                raise

    def metadata(self) -> dict[str, str]:
        """Returns the metadata without gmm's own keys, so that it can be passed to a save."""
        handle, pairs = self.handle, {}
        key, value, length = c.text(), c.pointer(), c.size()
        for index in itertools.count():
            try:
                c.gmm_checkpoint_metadata(handle, index, key, value, length)
            except NotFoundError:
                break
            name = (key.value or b"").decode()
            if not name.startswith("gmm."):
                pairs[name] = string_at(value, length.value).decode()
        return pairs
