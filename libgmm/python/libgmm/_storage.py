# SPDX-License-Identifier: MIT
"""Storage: bytes with an id, which live as long as something refers to them."""

import ctypes
import enum

from . import _abi as c
from ._context import Context
from ._reclaim import reclaiming


@c.enum("GMM_")
class Place(enum.IntEnum):
    HOST = 0
    DEVICE = 1


@c.enum("GMM_ADOPT_")
class AdoptFlags(enum.IntFlag):
    READONLY = 1
    STRICT = 2
    TRUSTED = 4


class gmm_alloc_opts(c.Sized):
    _fields_ = [
        ("size", c.size),
        ("label", c.text),
        ("origin", c.text),
        ("place", c.u32),
        ("flags", c.u32),
        ("stream", c.pointer),
        ("arena", c.pointer),
    ]


class gmm_adopt_opts(c.Sized):
    _fields_ = [
        ("size", c.size),
        ("label", c.text),
        ("origin", c.text),
        ("flags", c.u32),
        ("reserved", c.u32),
    ]


class gmm_storage_info(c.Sized):
    _fields_ = [
        ("size", c.size),
        ("bytes", c.u64),
        ("version", c.u64),
        ("place", c.u32),
        ("guarantee", c.u32),
    ]


gmm_alloc = reclaiming(c.call("gmm_alloc", c.pointer, c.size, c.to(gmm_alloc_opts), c.to(c.u64)))
gmm_adopt = c.call("gmm_adopt", c.pointer, c.pointer, c.size, c.to(gmm_adopt_opts), c.to(c.u64))
gmm_free = c.call("gmm_free", c.pointer, c.u64)
gmm_check = c.call("gmm_check", c.pointer, c.u64)
gmm_touch = c.call("gmm_touch", c.pointer, c.u64)
gmm_address = c.call("gmm_address", c.pointer, c.u64, c.to(c.pointer))
gmm_storage_query = c.call("gmm_storage_query", c.pointer, c.u64, c.to(gmm_storage_info))
gmm_py_claim = c.function(
    "gmm_py_claim", ctypes.py_object, ctypes.py_object, c.pointer, c.u64, c.integer, dll=c.bridge
)


class Storage:
    """The holder of an id, which is freed when this object dies.

    With an `owner`, that answers for the id instead, and is kept alive. `device` is where the
    bytes are: "host" or "cuda:N".
    """

    __slots__ = ("_owner", "handle", "id", "address", "nbytes", "device", "__weakref__")

    def __init__(self, context: Context, id: int, owner: object = None) -> None:
        self.handle = handle = context.handle
        self._owner = gmm_py_claim(handle, handle, id, False) if owner is None else owner
        address, info = c.pointer(), gmm_storage_info()
        gmm_address(handle, id, address)
        gmm_storage_query(handle, id, info)
        self.id = id
        self.address: int = address.value or 0
        self.nbytes: int = info.bytes
        self.device = context.device if info.place == Place.DEVICE else "host"

    @classmethod
    def alloc(
        cls, context: Context, nbytes: int, place: Place = Place.HOST, label: str | None = None
    ) -> "Storage":
        """New bytes from the context's pool, not cleared."""
        if not 0 <= nbytes < 1 << 63:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        id = c.u64()
        opts = gmm_alloc_opts(place=place, label=c.encode(label) if label else None)
        gmm_alloc(context.handle, nbytes, opts, id)
        return cls(context, id.value)

    @classmethod
    def foreign(cls, owner: object, address: int, nbytes: int, device: str = "host") -> "Storage":
        """Memory that `owner` keeps alive. Its id is 0."""
        self = cls.__new__(cls)
        self._owner, self.id = owner, 0
        self.address, self.nbytes, self.device = address, nbytes, device
        return self

    def buffer(self) -> memoryview:
        """The bytes of host storage, without a copy. The view keeps them alive."""
        if self.device != "host":
            raise BufferError(f"the storage is on {self.device}; use DLPack")
        if not self.nbytes:
            return memoryview(bytearray())
        array = (ctypes.c_ubyte * self.nbytes).from_address(self.address)
        array.owner = self  # type: ignore[attr-defined]
        return memoryview(array).cast("B")

    def __reduce__(self) -> str:
        raise TypeError("an id means nothing in another process, so a Storage is not copied")
