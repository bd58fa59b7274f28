# SPDX-License-Identifier: MIT
"""Reads parts of the chunks in PyTorch's data files, each of which is an archive of torch.save().

torch.load() describes a chunk on the meta device, which reads none of its data.
"""

import ctypes
import errno
import io
import os
import pathlib
import struct
import sys
import zipfile
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import ReadItem

from .._dtypes import DType
from .._errors import Error, error
from .._tensor import extent
from . import _convert as convert
from ._dcp_read import Targets, apart, is_dense, writing
from ._load_file import copy_into

# The most that is read at once for a target that PyTorch copies into.
_SLAB_BYTES = 16 << 20
# Reading this many bytes is cheaper than another call.
_GAP_BYTES = 64 << 10
_THREADS = 8
# A zip file's local header ends with the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")


class Extent(NamedTuple):
    path: pathlib.Path
    offset: int
    length: int


class FileRange(io.RawIOBase):
    """Part of a file, as a file. Threads may call read_at() at the same time."""

    def __init__(self, file: io.FileIO, part: Extent) -> None:
        self.file, self.part, self.position = file, part, 0
        if part.offset + part.length > os.fstat(file.fileno()).st_size:
            raise self.truncated()

    def truncated(self) -> Error:
        return error(errno.EBADMSG, f"{self.part.path}: it is truncated; copy it again")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self.position, self.part.length)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self.position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.part.length - self.position, 0)]
        self.read_at(view, self.position)
        self.position += len(view)
        return len(view)

    def read_at(self, view: memoryview, offset: int) -> None:
        while len(view):
            if not (count := os.preadv(self.file.fileno(), [view], self.part.offset + offset)):
                raise self.truncated()
            view, offset = view[count:], offset + count


class _Chunk(NamedTuple):
    name: str
    archive: FileRange
    layout: torch.Tensor  # on the meta device
    start: int  # of its storage, in the archive
    size: int
    crc: int  # 0 if it has none, or is not to be verified

    def read(self, address: int, first: int, nbytes: int) -> None:
        """Reads from element `first` of the storage on. A CRC covers only the whole storage."""
        view = memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")
        self.archive.read_at(view, self.start + first * self.layout.element_size())
        if self.crc and nbytes == self.size and zlib.crc32(view) != self.crc:
            path = self.archive.part.path
            raise error(errno.EBADMSG, f"{path}: {self.name!r} does not match its checksum")


def _elements(layout: torch.Tensor) -> int:
    """Returns how many it spans."""
    return extent(DType.U8, layout.shape, layout.stride())


def _describe(name: str, archive: FileRange, verify: bool) -> _Chunk:
    with zipfile.ZipFile(archive) as contents:
        records = {each.filename.partition("/")[2]: each for each in contents.infolist()}
        if verify and records["data.pkl"].CRC:
            contents.read(records["data.pkl"])  # checks its CRC, which PyTorch does not
    archive.seek(0)
    layout = torch.load(archive, "meta", weights_only=True)  # type: ignore[arg-type, unused-ignore]
    storages = [record for key, record in records.items() if key.startswith("data/")]
    if type(layout) not in (torch.Tensor, torch.nn.Parameter) or len(storages) != 1:
        raise ValueError(f"it is a {type(layout).__name__} with {len(storages)} storages")
    record, header = storages[0], bytearray(_LOCAL_HEADER.size)
    # The record holds "little" or "big".
    if "byteorder" in records and records["byteorder"].file_size != len(sys.byteorder):
        raise ValueError("it is in another byte order")
    if record.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it is compressed")
    archive.read_at(memoryview(header), record.header_offset)
    start = record.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
    needed = (layout.storage_offset() + _elements(layout)) * layout.element_size()
    if (layout.numel() and needed > record.file_size) or (
        start + record.file_size > archive.part.length
    ):
        raise ValueError("it reaches outside its data")
    return _Chunk(name, archive, layout.detach(), start, record.file_size, record.CRC * verify)


def _open(
    file: io.FileIO, part: Extent, item: ReadItem, verify: bool
) -> tuple[_Chunk, torch.Tensor]:
    """Returns the item's chunk, and the layout of the item in that."""
    name, archive = item.storage_index.fqn, FileRange(file, part)
    try:
        chunk = _describe(name, archive, verify)
        if chunk.layout.ndim != len(item.lengths):
            raise ValueError(f"it is {list(chunk.layout.shape)}")
        layout = chunk.layout
        for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            layout = layout.narrow(dim, start, length)
    except Exception as cause:  # as for any damaged pickle
        raise error(
            errno.EBADMSG,
            f"{part.path}: gmm cannot read a chunk of {name!r}: {cause}; if it is not damaged, "
            "use FileSystemReader",
        ) from cause
    return chunk, layout


def _check_fits(chunk: _Chunk, data: torch.Tensor, dtype: torch.dtype) -> None:
    """Raises on overflow, which PyTorch does not report."""
    if dtype == data.dtype or data.is_complex() or not dtype.is_floating_point:
        return
    largest = torch.finfo(dtype).max
    if data.is_floating_point() and torch.finfo(data.dtype).max <= largest:
        return
    wide = data.double().abs().nan_to_num(0, 0)
    # Up to half a step above the largest value rounds down to it.
    step = torch.finfo(dtype).eps * 2.0 ** (int(largest).bit_length() - 1)
    if (found := float(wide.max())) >= largest + step / 2:
        message = f"tensor {chunk.name!r} holds {found:g}, which overflows {dtype}"
        raise error(errno.ERANGE, f"{chunk.archive.part.path}: {message}")


def _copy(chunk: _Chunk, layout: torch.Tensor, target: torch.Tensor) -> None:
    """Halves the outermost dimension until a part is small, and has no large gaps."""
    width, span = layout.element_size(), _elements(layout)
    dims = [dim for dim, size in enumerate(layout.shape) if size > 1]
    if dims:
        dim = max(dims, key=layout.stride)
        gap = layout.stride(dim) - _elements(layout.narrow(dim, 0, 1))
        if span * width > _SLAB_BYTES or gap * width > _GAP_BYTES:
            for halves in zip(layout.chunk(2, dim), target.chunk(2, dim), strict=True):
                _copy(chunk, *halves)
            return
    slab = torch.empty(span, dtype=layout.dtype, device="cpu")
    chunk.read(slab.data_ptr(), int(layout.storage_offset()), slab.nbytes)
    data = slab.as_strided(layout.shape, layout.stride())
    data = data.conj() if layout.is_conj() else data
    data = data.neg() if layout.is_neg() else data
    _check_fits(chunk, data, target.dtype)
    copy_into(target, data)


def fill_from_archives(
    file: io.FileIO, extents: Mapping[MetadataIndex, Extent], targets: Targets, verify: bool
) -> None:
    targets = [(item, target) for item, target in targets if target.numel()]
    sources = [_open(file, extents[item.storage_index], item, verify) for item, _ in targets]
    spans = {
        at: convert.from_torch(target.view(-1).view(torch.uint8)).span
        for at, ((_, layout), (_, target)) in enumerate(zip(sources, targets, strict=True))
        if is_dense(target, layout.dtype)
        and target.is_cpu
        and layout.is_contiguous()
        and not (layout.is_conj() or layout.is_neg())
    }

    def read_in_place(at: int) -> None:
        (chunk, layout), (address, nbytes) = sources[at], spans[at]
        chunk.read(address, int(layout.storage_offset()), nbytes)

    direct = apart(spans)
    with writing(targets), ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(read_in_place, direct))
    for at in sorted(set(range(len(targets))) - set(direct)):
        _copy(*sources[at], targets[at][1])
