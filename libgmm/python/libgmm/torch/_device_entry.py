# SPDX-License-Identifier: MIT
"""Attaches the shared cache's entries on a GPU."""

import errno

import torch

from .. import _abi as c
from .._checkpoint import Checkpoint
from .._errors import Error
from .._interrupt import interruptible
from .._loading import Options, with_shape
from .._reclaim import retry_on_oom
from .._shared_cache import warn_bypassed
from .._source import Source, path_for_cache
from .._storage import Storage
from .._tensor import Tensor
from . import _access
from . import _convert as convert
from ._device_owner import DeviceOwner


@retry_on_oom
def _attach(source: Source, options: Options, device: torch.device) -> dict[str, Tensor]:
    context, opts, out = convert.context_for(device), options.to_c(), c.to(c.gmm_list)()

    def work() -> DeviceOwner:
        shared = c.gmm_shared_opts(flags=c.Flag.SHARED_REQUIRE | c.Flag.SHARED_DEVICE)
        c.gmm_shared_load(context.handle, path_for_cache(source), opts, shared, out)
        return DeviceOwner(context, c.gmm_list_release, out)

    owner, tensors = interruptible(opts, work), out.contents
    _access.enable_checks(context)
    if not tensors.count:
        return {}
    storage = Storage(context, tensors.tensors[0].id, owner)
    return {
        name: Tensor.of(storage, tensors.tensors[i])
        for i, name in enumerate(c.gmm_py_names(tensors))
    }


def load_device_entry(
    source: Source, options: Options, device: torch.device
) -> dict[str, torch.Tensor] | None:
    """Returns read-only tensors, which hold the entry; or warns that it cannot be used."""
    try:
        tensors = _attach(source, options, device)
    except Error as failure:
        # An ordinary load reports these, or would fail in the same way.
        if failure.errno in (errno.EINVAL, errno.ENOENT, errno.ERANGE):
            raise
        warn_bypassed(str(failure))
        return None
    if any(len(tensor.shape) == c.MAX_DIMS for tensor in tensors.values()):
        with Checkpoint(source) as file:
            tensors = {name: with_shape(t, file.entry(name).shape) for name, t in tensors.items()}
    return convert.all_to_torch(tensors)
