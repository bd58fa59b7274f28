# SPDX-License-Identifier: MIT
"""Loads through the shared cache, as copy-on-write memory."""

import ctypes
import errno
import mmap
import warnings
from typing import Literal, TypeAlias

from . import _abi as c
from ._checkpoint import Checkpoint, Path
from ._context import default_context
from ._errors import Error
from ._interrupt import interruptible
from ._loading import NO_CAPSULES, Loaded, Options, load, with_shape
from ._storage import Storage
from ._tensor import Tensor

Shared: TypeAlias = bool | Literal["require"]


def _map_privately(tensors: c.gmm_list, codes: bytes) -> Loaded:
    """Maps the entry copy-on-write. gmm must not adopt it: pinning its pages would copy them."""
    info = c.gmm_shared_info()
    c.gmm_shared_query(tensors, info)
    mapping = mmap.mmap(info.fd, info.bytes, access=mmap.ACCESS_COPY)
    start = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + info.offset
    storage = Storage.foreign(mapping, start, info.bytes - info.offset)
    names = c.gmm_py_names(tensors)
    loaded = Loaded(names, c.gmm_py_export_list(mapping, None, start, tensors, codes), {})
    for index, name in loaded.without_capsule():
        loaded.tensors[name] = Tensor.of(storage, tensors.tensors[index])
    return loaded


def _attach(path: Path, options: Options, codes: bytes) -> Loaded:
    handle, opts, out = default_context().handle, options.to_c(), c.to(c.gmm_list)()

    def work() -> Loaded:
        require = c.gmm_shared_opts(flags=c.Flag.SHARED_REQUIRE)
        c.gmm_shared_load(handle, c.path(path), opts, require, out)
        try:
            return _map_privately(out.contents, codes)
        finally:
            c.gmm_list_release(out)

    loaded = interruptible(opts, work)
    if any(len(tensor.shape) == c.MAX_DIMS for tensor in loaded.tensors.values()):
        with Checkpoint(path) as file:
            for name, tensor in loaded.tensors.items():
                loaded.tensors[name] = with_shape(tensor, file.entry(name).shape)
    return loaded


def load_shared(path: Path, options: Options, shared: Shared, codes: bytes = NO_CAPSULES) -> Loaded:
    if shared not in (True, "require"):
        raise ValueError(f"shared is {shared!r}, and must be False, True or 'require'")
    try:
        return _attach(path, options, codes)
    except Error as error:
        # A file that is changing looks damaged. If it really is, the ordinary load reports that.
        if shared == "require" or error.errno == errno.EINVAL:
            raise
        reason = str(error)
    with Checkpoint(path) as file:
        loaded = load(file, None, options, codes=codes)
    warnings.warn(f"loaded without the shared cache: {reason}", RuntimeWarning, stacklevel=3)
    return loaded
