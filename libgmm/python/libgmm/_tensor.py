# SPDX-License-Identifier: MIT
"""Tensors: C's plain values, and views that keep their storage alive and cross by DLPack."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any

from . import _abi as c
from ._dtypes import BITS, DLPACK_CODES, DType
from ._storage import Storage

MAX_DIMS = 8
DL_CPU, DL_CUDA = 1, 2


class gmm_tensor(c.Struct):
    _fields_ = [
        ("id", c.u64),
        ("offset", c.u64),
        ("dtype", c.u32),
        ("ndim", c.u32),
        ("shape", c.i64 * MAX_DIMS),
        ("strides", c.i64 * MAX_DIMS),
    ]


class gmm_list(c.Struct):
    _fields_ = [("count", c.size), ("tensors", c.to(gmm_tensor)), ("names", c.to(c.text))]


gmm_list_release = c.function("gmm_list_release", None, c.to(gmm_list))


class dl_tensor(c.Struct):
    _fields_ = [
        ("data", c.pointer),
        ("device_type", c.i32),
        ("device_id", c.i32),
        ("ndim", c.i32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", c.to(c.i64)),
        ("strides", c.to(c.i64)),
        ("byte_offset", c.u64),
    ]


gmm_py_export = c.function(
    "gmm_py_export", ctypes.py_object, ctypes.py_object, c.to(dl_tensor), c.integer, dll=c.bridge
)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def extent(dtype: int, shape: Sequence[int], strides: Sequence[int]) -> int:
    """Bytes from a view's first element to the end of its last."""
    if 0 in shape:
        return 0
    elements = 1 + sum(map(mul, shape, strides)) - sum(strides)
    return -(-elements * BITS[dtype] // 8)


def describe(
    id: int, offset: int, dtype: int, shape: Sequence[int], strides: Sequence[int]
) -> gmm_tensor:
    """A `struct gmm_tensor`. The offset counts bytes, and the strides elements."""
    if len(shape) > MAX_DIMS:
        raise ValueError(f"a tensor has {len(shape)} dimensions, and gmm takes {MAX_DIMS}")
    return gmm_tensor(id, offset, dtype, len(shape), tuple(shape), tuple(strides))


def make_list(tensors: Sequence[gmm_tensor], names: Sequence[str] | None = None) -> gmm_list:
    """A `struct gmm_list` that keeps its arrays alive, though not the storage."""
    result = gmm_list(len(tensors), (gmm_tensor * len(tensors))(*tensors))
    if names is not None:
        result.names = (c.text * len(names))(*map(c.encode, names))
    return result


def dlpack_device(device: str) -> tuple[int, int]:
    return (DL_CPU, 0) if device == "host" else (DL_CUDA, int(device.partition(":")[2]))


@dataclass(frozen=True, slots=True)
class Tensor:
    """A view of a storage. `offset` counts bytes, and `strides` elements."""

    storage: Storage
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, storage: Storage, value: gmm_tensor) -> "Tensor":
        """The view that a `struct gmm_tensor` describes."""
        shape, strides = value.shape[: value.ndim], value.strides[: value.ndim]
        return cls(storage, DType(value.dtype), tuple(shape), tuple(strides), value.offset)

    @property
    def address(self) -> int:
        return self.storage.address + self.offset

    @property
    def extent(self) -> int:
        return extent(self.dtype, self.shape, self.strides)

    def describe(self) -> gmm_tensor:
        return describe(self.storage.id, self.offset, self.dtype, self.shape, self.strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self.storage.device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule that keeps the storage alive. It waits for no stream."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("libgmm lends a tensor where it is, and makes no copy")
        if min(self.offset, 0, *self.shape, *self.strides) < 0 or (
            len(self.shape) != len(self.strides) or self.offset + self.extent > self.storage.nbytes
        ):
            raise BufferError("the view does not lie inside its storage")
        dims = c.i64 * len(self.shape)
        tensor = dl_tensor(self.address, *device, len(self.shape))
        tensor.code, tensor.bits, tensor.lanes = DLPACK_CODES[self.dtype], self.dtype.bits, 1
        tensor.shape, tensor.strides = dims(*self.shape), dims(*self.strides)
        return gmm_py_export(self.storage, tensor, max_version is not None and max_version[0] >= 1)
