# SPDX-License-Identifier: MIT
"""Storage: memory with an id, which lives as long as something refers to it."""

import ctypes

from . import _abi as c
from ._context import Context


class Storage:
    """Owns an id, and frees it when this object is destroyed.

    If there is an `owner`, that frees the id instead, and is kept alive. `device` is where the
    memory is: "host" or "cuda:N".
    """

    __slots__ = ("_owner", "handle", "id", "address", "nbytes", "device", "__weakref__")

    def __init__(self, context: Context, id: int, owner: object = None) -> None:
        self.handle = handle = context.handle
        self._owner = c.gmm_py_own_id(handle, handle, id, False) if owner is None else owner
        address, info = c.pointer(), c.gmm_storage_info()
        c.gmm_address(handle, id, address)
        c.gmm_storage_query(handle, id, info)
        self.id = id
        self.address: int = address.value or 0
        self.nbytes: int = info.bytes
        self.device = context.device if info.place == c.Place.DEVICE else "host"

    @classmethod
    def alloc(
        cls, context: Context, nbytes: int, place: c.Place = c.Place.HOST, label: str | None = None
    ) -> "Storage":
        """Allocates uninitialised memory from the context's pool."""
        if not 0 <= nbytes < 1 << 63:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        id = c.u64()
        opts = c.gmm_alloc_opts(place=place, label=c.encode(label) if label else None)
        c.gmm_alloc(context.handle, nbytes, opts, id)
        return cls(context, id.value)

    @classmethod
    def foreign(cls, owner: object, address: int, nbytes: int, device: str = "host") -> "Storage":
        """Wraps memory that `owner` keeps alive. The result has the id 0."""
        self = cls.__new__(cls)
        self._owner, self.id = owner, 0
        self.address, self.nbytes, self.device = address, nbytes, device
        return self

    def buffer(self) -> memoryview:
        """Returns host storage as a buffer, without a copy. The buffer keeps it alive."""
        if self.device != "host":
            raise BufferError(f"the storage is on {self.device}; use DLPack")
        if not self.nbytes:
            return memoryview(bytearray())
        array = (ctypes.c_ubyte * self.nbytes).from_address(self.address)
        array.owner = self  # type: ignore[attr-defined]
        return memoryview(array).cast("B")

    def __reduce__(self) -> str:
        raise TypeError("an id means nothing in another process, so a Storage cannot be copied")
