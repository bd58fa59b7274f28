# SPDX-License-Identifier: MIT
"""Tensors that are views of one private mapping of their file, as the reference's are.

The library parses the header and verifies the data in that mapping. Its own mapped loads differ in
two ways that the reference's callers would notice: they copy a tensor that is not aligned in the
file, as all of GPT-2's are, and they hold a descriptor for as long as a tensor lives.

A caller may write to what it has been given. So each chunk is verified once, before it is first
handed out, and never again.
"""

import ctypes
import errno
import os
from contextlib import suppress
from functools import partial
from typing import IO, Any

import torch

from .. import _abi as c
from .. import _index
from .._checkpoint import Checkpoint, Entry
from .._context import default_context
from .._dtypes import NAMES, DType
from .._errors import Error, FormatError, error
from .._interrupt import interruptible
from .._loading import Options, WholeParts
from .._source import CheckpointHandle
from .._sparse_read import _CHUNK as CHUNK
from .._sparse_read import array_shape
from .._tensor import extent
from .stored import StoredFile

_OPTIONS = Options()
# Less is verified too soon for Ctrl-C to need to stop it.
_BRIEF_BYTES = 64 << 20


def _map(file: IO[bytes]) -> torch.UntypedStorage:
    size = os.fstat(file.fileno()).st_size
    if not size:
        raise error(errno.EBADMSG, f"{file.name}: the file is empty")
    # By now another save may have been renamed over the path.
    return torch.UntypedStorage.from_file(f"/proc/self/fd/{file.fileno()}", False, size)


def _in_file(path: str, failure: Error) -> Error:
    """The library has no name for a file in memory."""
    return error(failure.errno or 0, f"{path}: {str(failure).removeprefix('(memory): ')}")


class _Handle(CheckpointHandle):
    def __init__(self, mapping: torch.UntypedStorage) -> None:
        self._as_parameter_, self._close = c.pointer(), c.gmm_checkpoint_close
        self._mapping = mapping
        c.gmm_checkpoint_open_memory(mapping.data_ptr(), mapping.nbytes(), self._as_parameter_)


class _Checkpoint(Checkpoint):
    def __init__(self, path: str, mapping: torch.UntypedStorage) -> None:
        self.source = self.path = path
        try:
            self._handle = _Handle(mapping)
        except Error as failure:
            raise _in_file(path, failure) from None


class MappedReader:
    def __init__(
        self, file: IO[bytes], head: bytes, verify: bool, device: torch.device | None
    ) -> None:
        """With a `device`, the results are copied to it."""
        self._mapping, self._verify, self._device = _map(file), verify, device
        self.file = _Checkpoint(file.name, self._mapping)
        self.stored = StoredFile(self.file, head, verify)
        # The library verifies a copy by its original, so that is what the copy's mapping shows.
        self._copies = {name: _map(file) for name in self.stored.copies}
        # For each tensor that has been touched, by its index: 1 for each chunk that is verified.
        self._verified: dict[int, bytearray] = {}

    def close(self) -> None:
        """The mapping lasts until its last tensor and slice are destroyed."""

    def _chunks(self, entry: Entry) -> bytearray:
        return self._verified.setdefault(entry.source_index, bytearray(-(-entry.nbytes // CHUNK)))

    def _verify_range(self, entry: Entry, start: int, end: int) -> None:
        verified, byte = self._chunks(entry), ctypes.byref(c.u8())
        for at in range(start // CHUNK, -(-end // CHUNK)):
            try:
                if not verified[at]:
                    c.gmm_checkpoint_read(
                        self.file.handle, entry.source_index, at * CHUNK, byte, 1, 0
                    )
                    verified[at] = 1
            except Error as failure:
                # Unless another thread has meanwhile verified the chunk, and then written to it.
                if not verified[at]:
                    raise _in_file(self.file.path, failure) from None

    def _verify_whole(self, entries: list[Entry]) -> None:
        entries = [each for each in entries if each.checksums and self._verify]
        new = {each.source: each for each in entries if 1 not in self._chunks(each)}
        if (nbytes := sum(each.nbytes for each in new.values())) > CHUNK:
            opts = _OPTIONS.to_c(WholeParts(list(new)))
            work = partial(
                c.gmm_checkpoint_verify, default_context().handle, self.file.handle, opts
            )
            # The loop below tells damage from another thread's write.
            with suppress(FormatError):
                interruptible(opts, work, nbytes < _BRIEF_BYTES)
                for chunks in map(self._chunks, new.values()):
                    chunks[:] = b"\1" * len(chunks)
        for each in entries:
            if 0 in self._chunks(each):
                self._verify_range(each, 0, each.nbytes)

    def _view(self, entry: Entry) -> torch.Tensor:
        """Returns a tensor with a storage of its own, and reads none of it."""
        dtype, shape = getattr(torch, NAMES.get(entry.dtype, ""), None), array_shape(entry)
        if dtype is None or shape is None:
            what = f"{entry.name!r}, which is {entry.dtype.name} of shape {list(entry.shape)}"
            raise error(errno.EOPNOTSUPP, f"{self.file.path}: PyTorch cannot represent {what}")
        start = self.stored.entry_at(entry.source_index).file_offset
        storage = self._copies.get(entry.name, self._mapping)[start : start + entry.nbytes]
        # Under DeepSpeed's zero.Init(), torch.empty() casts a floating-point result.
        empty = torch.empty(0, dtype=torch.uint8, device="cpu").new_empty(0, dtype=dtype)
        return empty.set_(storage, 0, shape)

    def _deliver(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._device is None else tensor.to(self._device)

    def tensor(self, name: str) -> torch.Tensor:
        return self.slice(self.file.entry(name), ...)

    def tensors(self) -> dict[str, torch.Tensor]:
        entries = list(map(self.file.entry, self.stored.names))
        self._verify_whole(entries)
        return {each.name: self._deliver(self._view(each)) for each in entries}

    def slice(self, entry: Entry, index: Any) -> torch.Tensor:
        whole = self._view(entry)
        part = whole if index is ... else whole[index]
        if self._verify and entry.checksums:
            width = part.element_size()
            nbytes = extent(DType.U8, part.shape, part.stride()) * width
            if nbytes == entry.nbytes or not _index.is_view(index):
                self._verify_whole([entry])
            elif nbytes:
                start = part.storage_offset() * width
                self._verify_range(entry, start, start + nbytes)
        return self._deliver(part)
