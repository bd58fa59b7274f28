# SPDX-License-Identifier: MIT
"""Loads through the shared cache, as copy-on-write memory."""

import ctypes
import errno
import math
import mmap
import os
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeAlias, TypeVar

from . import _abi as c
from ._checkpoint import Checkpoint, Entry
from ._context import default_context
from ._errors import Error, error
from ._interrupt import interruptible
from ._loading import NO_CAPSULES, Loaded, Options, load, with_shape
from ._source import Source, path_for_cache
from ._storage import Storage
from ._tensor import Tensor

Shared: TypeAlias = bool | Literal["require"]
T = TypeVar("T")


def _info_of(tensors: c.gmm_list) -> c.gmm_shared_info:
    info = c.gmm_shared_info()
    c.gmm_shared_query(tensors, info)
    return info


def _map_privately(fd: int, info: c.gmm_shared_info) -> Storage:
    """Maps the entry copy-on-write. gmm must not adopt it: pinning its pages would copy them."""
    mapping = mmap.mmap(fd, info.bytes, access=mmap.ACCESS_COPY)
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + info.offset
    return Storage.foreign(mapping, start, info.bytes - info.offset)


def _export(tensors: c.gmm_list, codes: bytes) -> Loaded:
    info = _info_of(tensors)
    storage, names = _map_privately(info.fd, info), c.gmm_py_names(tensors)
    loaded = Loaded(names, c.gmm_py_export_list(storage, None, storage.address, tensors, codes), {})
    for index, name in loaded.without_capsule():
        loaded.tensors[name] = Tensor.of(storage, tensors.tensors[index])
    return loaded


def _attach(
    source: Source, options: Options, shared: Shared, use: Callable[[c.gmm_list], T]
) -> T | str:
    """Returns the result of `use` on the entry, or the reason why the cache cannot be used."""
    if shared not in (True, "require"):
        raise ValueError(
            f"shared is {shared!r}, and must be False, True or 'require'; "
            "libgmm.torch.load_file() also takes 'device'"
        )
    handle, opts, out = default_context().handle, options.to_c(), c.to(c.gmm_list)()

    def work() -> T:
        require = c.gmm_shared_opts(flags=c.Flag.SHARED_REQUIRE)
        c.gmm_shared_load(handle, path_for_cache(source), opts, require, out)
        try:
            return use(out.contents)
        finally:
            c.gmm_list_release(out)

    try:
        return interruptible(opts, work)
    except Error as failure:
        # A file that is changing looks damaged. If it really is, the ordinary load reports that.
        if shared == "require" or failure.errno == errno.EINVAL:
            raise
        return str(failure)


def warn_bypassed(reason: str) -> None:
    warnings.warn(f"loaded without the shared cache: {reason}", RuntimeWarning, stacklevel=4)


def load_shared(
    source: Source, options: Options, shared: Shared, codes: bytes = NO_CAPSULES
) -> Loaded:
    result = _attach(source, options, shared, lambda tensors: _export(tensors, codes))
    if isinstance(result, str):
        with Checkpoint(source) as file:
            loaded = load(file, None, options, codes=codes)
        warn_bypassed(result)
        return loaded
    if any(len(tensor.shape) == c.MAX_DIMS for tensor in result.tensors.values()):
        with Checkpoint(source) as file:
            for name, tensor in result.tensors.items():
                result.tensors[name] = with_shape(tensor, file.entry(name).shape)
    return result


class SharedEntry:
    """An open checkpoint's entry, from which tensors are taken one at a time.

    It is mapped twice. Each tensor of one mapping is given away once, and may then be written.
    The other mapping is only ever copied from.
    """

    def __init__(self, file: Checkpoint, tensors: c.gmm_list) -> None:
        self._originals = _export(tensors, NO_CAPSULES).tensors
        self._info = _info_of(tensors)
        self._fd = os.dup(self._info.fd)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._writable = _map_privately(self._fd, self._info)
        entries = file.entries
        self._unclaimed = {entry.source: True for entry in entries.values()}
        for name, tensor in self._originals.items():
            shape = entries[name].shape if name in entries else ()
            if len(shape) > c.MAX_DIMS and math.prod(shape) == math.prod(tensor.shape):
                self._originals[name] = with_shape(tensor, shape)
        # The cache opens the path again.
        shapes = {name: tensor.shape for name, tensor in self._originals.items()}
        if shapes != {name: entry.shape for name, entry in entries.items()}:
            raise error(errno.EBADMSG, f"{file.path}: it was replaced while it was being opened")

    def claim(self, entry: Entry) -> Tensor | None:
        """Returns the tensor to keep, unless an earlier call has returned its data."""
        if not self._unclaimed.pop(entry.source, False):
            return None
        return replace(self._originals[entry.name], storage=self._writable)

    def claim_all(self) -> dict[str, Tensor]:
        """Returns every tensor to keep, in a mapping of their own."""
        storage = _map_privately(self._fd, self._info)
        return {name: replace(tensor, storage=storage) for name, tensor in self._originals.items()}

    def original(self, entry: Entry) -> Tensor:
        """Returns the tensor, which must not be written or given away."""
        return self._originals[entry.name]


def open_shared(file: Checkpoint, options: Options, shared: Shared) -> SharedEntry | None:
    result = _attach(file.source, options, shared, lambda tensors: SharedEntry(file, tensors))
    if isinstance(result, str):
        warn_bypassed(result)
        return None
    return result
