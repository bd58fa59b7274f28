# SPDX-License-Identifier: MIT
"""Reads the bytes that an index covers, for an index that no single Part expresses."""

import ctypes
import mmap

from . import _abi as c
from ._checkpoint import Checkpoint, Entry
from ._dtypes import DType
from ._framework import Framework
from ._index import Ranges, Selection, cover, merge
from ._interrupt import SMALL_BYTES
from ._storage import Storage
from ._tensor import Tensor, dense_strides

_CHUNK = 256 << 10  # what one checksum covers
_GAP = 4096  # reading this many bytes costs less than another call
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def array_shape(entry: Entry) -> tuple[int, ...] | None:
    """Returns the shape that a framework indexes, or None if its elements are not whole bytes."""
    if entry.dtype.bits >= 8:
        return entry.shape
    if (
        entry.dtype == DType.F4
        and entry.strides is None
        and entry.shape
        and entry.shape[-1] % 2 == 0
    ):
        return (*entry.shape[:-1], entry.shape[-1] // 2)
    return None


def _ranges(
    framework: Framework, entry: Entry, source: Entry, picked: Selection, verify: bool
) -> Ranges:
    """Returns the ranges of the source's data to read: whole chunks if they are verified."""
    width, unit = max(entry.dtype.bits // 8, 1), _CHUNK if verify and source.checksums else 1
    strides = [stride * width for stride in entry.strides or dense_strides(picked.shape)]
    ranges = []
    for start, end in cover(framework, picked, strides, width, max(_GAP, unit - 1)):
        start, end = start + entry.offset * width, end + entry.offset * width
        ranges.append((start - start % unit, min(end + -end % unit, source.nbytes)))
    return merge(ranges, 0)


def verify_cover(framework: Framework, file: Checkpoint, entry: Entry, picked: Selection) -> None:
    """Checks the checksums of the chunks that have selected elements."""
    handle, index, byte = file.handle, file.index_of(entry.source), c.u8()
    for start, end in _ranges(framework, entry, file.entry(entry.source), picked, True):
        for at in range(start, end, _CHUNK):
            c.gmm_checkpoint_read(handle, index, at, ctypes.byref(byte), 1, 0)


def read_cover(
    framework: Framework, file: Checkpoint, entry: Entry, picked: Selection, verify: bool
) -> Tensor:
    """Returns the tensor with only its selected elements valid. The others take no memory."""
    handle, index, source = file.handle, file.index_of(entry.source), file.entry(entry.source)
    memory = mmap.mmap(-1, source.nbytes or 1, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    try:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    except OSError:
        pass  # the kernel has no huge pages
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    flags = 0 if verify else int(c.LoadFlags.NO_VERIFY)
    for start, end in _ranges(framework, entry, source, picked, verify):
        # Ctrl-C takes effect between calls.
        for at in range(start, end, SMALL_BYTES):
            c.gmm_checkpoint_read(
                handle, index, at, address + at, min(end - at, SMALL_BYTES), flags
            )
    storage = Storage.foreign(memory, address, source.nbytes)
    strides = entry.strides or dense_strides(entry.shape)
    return Tensor(storage, entry.dtype, entry.shape, strides, entry.offset * entry.dtype.bits // 8)
