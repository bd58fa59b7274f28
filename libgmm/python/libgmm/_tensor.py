# SPDX-License-Identifier: MIT
"""Tensors: the C structs, and views that keep their storage alive and support DLPack."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any, TypeVar

from . import _abi as c
from ._dtypes import BITS, DLPACK_CODES, DType
from ._storage import Storage

K = TypeVar("K")

DL_CPU, DL_CUDA = 1, 2


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def extent(dtype: int, shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the bytes from a view's first element to the end of its last."""
    if 0 in shape:
        return 0
    elements = 1 + sum(map(mul, shape, strides)) - sum(strides)
    return -(-elements * BITS[dtype] // 8)


def overlapping(spans: Mapping[K, tuple[int, int]]) -> Iterator[list[K]]:
    """Groups the keys of (address, size) spans that overlap. The longest at an address is first."""
    group: list[K] = []
    end = 0
    for key in sorted(spans, key=lambda key: (spans[key][0], -spans[key][1])):
        address, nbytes = spans[key]
        if not nbytes:
            yield [key]
            continue
        if group and address >= end:
            yield group
            group = []
        group.append(key)
        end = max(end, address + nbytes)
    if group:
        yield group


def describe(
    id: int, offset: int, dtype: int, shape: Sequence[int], strides: Sequence[int]
) -> c.gmm_tensor:
    """Returns a `struct gmm_tensor`. The offset is in bytes, and the strides in elements."""
    if len(shape) > c.MAX_DIMS:
        raise ValueError(
            f"a tensor has {len(shape)} dimensions, and gmm takes at most {c.MAX_DIMS}"
        )
    return c.gmm_tensor(id, offset, dtype, len(shape), tuple(shape), tuple(strides))


def make_list(tensors: Sequence[c.gmm_tensor], names: Sequence[str] | None = None) -> c.gmm_list:
    """Returns a `struct gmm_list` that keeps its arrays alive, but not the storage."""
    result = c.gmm_list(len(tensors), c.array(c.gmm_tensor, tensors))
    if names is not None:
        result.names = c.array(c.text, map(c.encode, names))
    return result


@dataclass(frozen=True, slots=True)
class Tensor:
    """A view of a storage. `offset` is in bytes, and `strides` in elements."""

    storage: Storage
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, storage: Storage, value: c.gmm_tensor) -> "Tensor":
        """Returns the view that a `struct gmm_tensor` describes."""
        shape, strides = value.shape[: value.ndim], value.strides[: value.ndim]
        return cls(storage, DType(value.dtype), tuple(shape), tuple(strides), value.offset)

    @property
    def address(self) -> int:
        return self.storage.address + self.offset

    @property
    def extent(self) -> int:
        return extent(self.dtype, self.shape, self.strides)

    @property
    def span(self) -> tuple[int, int]:
        return self.address, self.extent

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self.storage.device
        return (DL_CPU, 0) if device == "host" else (DL_CUDA, int(device.partition(":")[2]))

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Returns a capsule that keeps the storage alive. It does not wait for any stream."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("libgmm exports a tensor on its own device only, and never copies")
        if min(self.offset, 0, *self.shape, *self.strides) < 0 or (
            len(self.shape) != len(self.strides) or self.offset + self.extent > self.storage.nbytes
        ):
            raise BufferError("the view is not inside its storage")
        dims = c.i64 * len(self.shape)
        tensor = c.dl_tensor(self.address, *device, len(self.shape))
        tensor.code, tensor.bits, tensor.lanes = DLPACK_CODES[self.dtype], self.dtype.bits, 1
        tensor.shape, tensor.strides = dims(*self.shape), dims(*self.strides)
        versioned = max_version is not None and max_version[0] >= 1
        return c.gmm_py_export(self.storage, tensor, versioned)
