# SPDX-License-Identifier: MIT
"""Loads and verifies tensors, independently of any framework."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from . import _abi as c
from ._checkpoint import Checkpoint, Entry
from ._context import Context, default_context, place_of
from ._dtypes import DType
from ._interrupt import SMALL_BYTES, interruptible
from ._map_count import may_map
from ._progress import Meter, Progress, metered
from ._source import Source
from ._storage import Storage
from ._tensor import Tensor, dense_strides

# The dtypes that gmm can cast to, ordered by their largest finite value.
CASTABLE = (DType.F8_E4M3, DType.F8_E5M2, DType.F16, DType.BF16, DType.F32, DType.F64)


class Part(NamedTuple):
    """A tensor of a checkpoint, or with `dim` its slice `start:stop` along that dimension.

    With `dtype` it is cast to that, even if it is exempt from the options' dtype.
    """

    name: str
    dim: int | None = None
    start: int = 0
    stop: int = 0
    dtype: DType | None = None

    def shape_in(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        if self.dim is None:
            return whole
        return tuple(self.stop - self.start if d == self.dim else n for d, n in enumerate(whole))


class WholeParts(Sequence[Part]):
    """Whole tensors by name. Making a Part for each would add a tenth to a small tensor's time."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, at: Any) -> Any:
        return WholeParts(self.names[at]) if isinstance(at, slice) else Part(self.names[at])


def _named_parts(names: list[str]) -> Any:
    """Returns an array of `struct gmm_part` for whole tensors, with no ctypes call for each."""
    try:
        joined = "\0".join(names)
    except TypeError:
        joined = None
    if joined is None or joined.count("\0") >= len(names):
        joined = b"\0".join(map(c.encode, names)).decode()  # raises for the name at fault
    array = (c.gmm_part * len(names))()
    array.names = encoded = joined.encode()  # type: ignore[attr-defined]
    c.gmm_py_name_parts(array, len(names), encoded)
    return array


def _set_parts(opts: c.gmm_load_opts, parts: Sequence[Part]) -> None:
    opts.nr_parts = len(parts)
    if isinstance(parts, WholeParts):
        opts.parts = opts.array = _named_parts(parts.names)
        return
    opts.parts = opts.array = array = _named_parts([part.name for part in parts])
    for at, part in enumerate(parts):
        if part.dim is not None:
            each = array[at]
            each.sliced, each.dim, each.start, each.stop = True, part.dim, part.start, part.stop
    if any(part.dtype for part in parts):
        opts.dtypes = c.array(c.u32, (part.dtype or 0 for part in parts))


@dataclass(frozen=True)
class Options:
    dtype: DType | None = None
    saturate: bool = False
    verify: bool = True
    buffered: bool = False
    direct: bool = False
    backend: str = "pread"
    # For read-ahead: new storage is in host memory, and the caller has asked may_map().
    staging: bool = False
    meter: Meter | None = None

    def __post_init__(self) -> None:
        if self.backend not in ("mmap", "pread"):
            raise ValueError(f"backend is {self.backend!r}, and must be 'mmap' or 'pread'")
        if self.direct and (self.buffered or self.backend == "mmap"):
            raise ValueError("direct=True excludes buffered=True and backend='mmap'")
        if self.dtype and self.dtype not in CASTABLE:
            raise ValueError(f"gmm does not cast to {self.dtype.name}")

    @cached_property
    def _flags(self) -> int:
        flags = self.saturate * c.LoadFlags.SATURATE + self.buffered * c.LoadFlags.BUFFERED
        return flags + (not self.verify) * c.LoadFlags.NO_VERIFY + self.direct * c.LoadFlags.DIRECT

    def to_c(self, parts: Sequence[Part] | None = None) -> c.gmm_load_opts:
        opts = c.gmm_load_opts(flags=self._flags, dtype=self.dtype or 0)
        if self.meter:
            opts.meter = self.meter
        if parts is not None:
            _set_parts(opts, parts)
        return opts

    def for_new_storage(self, parts: Sequence[Part] | None, context: Context) -> c.gmm_load_opts:
        opts = self.to_c(parts)
        opts.place = c.Place.HOST if self.staging else place_of(context)
        if self.backend == "mmap" and context.device == "host" and (self.staging or may_map()):
            opts.flags += c.LoadFlags.MAP
        return opts

    def maps_lazily(self, entry: Entry) -> bool:
        """Returns whether a load to the host maps the entry and reads none of it."""
        unread = not (self.verify and entry.checksums) and self.dtype in (None, entry.dtype)
        return self.backend == "mmap" and unread and entry.aligned

    def loaded_as(self, checkpoint: Checkpoint, entry: Entry) -> DType:
        """Returns the dtype after load(). Quantised tensors and training state are not cast."""
        if not self.dtype or self.dtype == entry.dtype:
            return entry.dtype
        exemption = c.u32()
        c.gmm_checkpoint_exemption(checkpoint.handle, checkpoint.index_of(entry.name), exemption)
        return entry.dtype if exemption.value else self.dtype


def _is_small(checkpoint: Checkpoint, parts: Sequence[Part] | None) -> bool:
    if parts is None or len(parts) != 1:
        return False
    part, entry = parts[0], checkpoint.entry(parts[0].name)
    if entry.strides is not None:
        return False
    if part.dim == 0 and entry.shape:
        return entry.nbytes * (part.stop - part.start) <= SMALL_BYTES * entry.shape[0]
    return entry.nbytes < SMALL_BYTES


def with_shape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undoes the library's merging of dimensions beyond MAX_DIMS."""
    if len(shape) <= c.MAX_DIMS:
        return tensor
    return replace(tensor, shape=shape, strides=dense_strides(shape))


def export_codes(codes: Mapping[int, int]) -> bytes:
    """Builds load()'s `codes` from the DLPack type codes of the dtypes to be exported."""
    return bytes(codes.get(dtype, 255) for dtype in range(256))


NO_CAPSULES = export_codes({})


class Loaded(NamedTuple):
    names: list[str]
    capsules: list[Any]  # one for each name; None where there is no capsule
    tensors: dict[str, Tensor]  # those without a capsule

    def without_capsule(self) -> list[tuple[int, str]]:
        if all(self.capsules):
            return []
        return [(at, name) for at, name in enumerate(self.names) if not self.capsules[at]]


def _own(context: Context, id: int) -> object:
    handle, info = context.handle, c.gmm_storage_info(place=c.Place.HOST)
    if context.device != "host":
        c.gmm_storage_query(handle, id, info)
    return c.gmm_py_own_id(handle, handle, id, info.place == c.Place.HOST)


def take(
    checkpoint: Checkpoint,
    parts: Sequence[Part] | None,
    context: Context,
    tensors: c.gmm_list,
    codes: bytes,
) -> Loaded:
    """Takes ownership of the ids in a list that was loaded from `parts`.

    `codes` enables a fast path for host tensors: a tensor is returned as a DLPack capsule if its
    dtype has a code there and it shares its storage with no other.
    """
    handle = context.handle
    names = parts.names if isinstance(parts, WholeParts) else c.gmm_py_names(tensors)
    loaded = Loaded(names, c.gmm_py_export_list(handle, handle, None, tensors, codes), {})
    storages: dict[int, Storage] = {}
    for index, name in loaded.without_capsule():
        value = tensors.tensors[index]
        if value.id not in storages:
            storages[value.id] = Storage(context, value.id, _own(context, value.id))
        tensor = Tensor.of(storages[value.id], value)
        if value.ndim == c.MAX_DIMS:
            part = parts[index] if parts else Part(name)
            tensor = with_shape(tensor, part.shape_in(checkpoint.entry(name).shape))
        loaded.tensors[name] = tensor
    # Releasing a list frees the ids that are still in it.
    ctypes.memset(tensors.tensors, 0, tensors.count * ctypes.sizeof(c.gmm_tensor))
    return loaded


def load(
    checkpoint: Checkpoint,
    parts: Sequence[Part] | None,
    options: Options,
    context: Context | None = None,
    codes: bytes = NO_CAPSULES,
    brief: bool = False,
) -> Loaded:
    """Loads into new storage on the context's device. For `codes`, see take().

    With `brief`, the caller knows that the load is too short for Ctrl-C to need to stop it.
    """
    context = context or default_context()
    handle, file = context.handle, checkpoint.handle
    opts = options.for_new_storage(parts, context)

    def work() -> Loaded:
        out = c.to(c.gmm_list)()
        try:
            c.gmm_checkpoint_load(handle, file, opts, out)
            return take(checkpoint, parts, context, out.contents, codes)
        finally:
            c.gmm_list_release(out)

    return interruptible(opts, work, brief or _is_small(checkpoint, parts))


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


def load_tensors(
    filename: Source,
    context: Context | None = None,
    *,
    variant: str | None = None,
    dtype: str | None = None,
    progress: Progress = False,
) -> dict[str, SupportsDLPack]:
    """Loads onto a context's device, by default the host, for any framework that takes DLPack.

    `dtype` casts the floating tensors. It is spelt as in safetensors, such as "BF16", in any case.
    Finish your GPU work on a tensor before its last view is destroyed.
    """
    if not isinstance(context, Context | None):
        raise TypeError(f"context is {context!r}, and must be a libgmm.Context or None")
    cast = None if dtype is None else DType.__members__.get(str(dtype).upper())
    if dtype is not None and cast is None:
        raise ValueError(f"dtype is {dtype!r}, and must be a name such as 'BF16'")
    with Checkpoint(filename, variant) as file, metered(progress, "Loading", filename) as meter:
        return {**load(file, None, Options(cast, meter=meter), context).tensors}
