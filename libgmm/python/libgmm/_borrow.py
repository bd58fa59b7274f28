# SPDX-License-Identifier: MIT
"""Borrows a framework's tensors: the library adopts their memory for the length of one call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from . import _abi as c
from ._context import Context, default_context
from ._tensor import Tensor, describe, make_list


def context_of(tensors: Mapping[str, Tensor]) -> Context:
    """Returns the default context that can access all the tensors. Only GPU tensors start CUDA."""
    gpus = {tensor.storage.device for tensor in tensors.values()} - {"host"}
    if len(gpus) > 1:
        raise ValueError(f"the tensors are on several GPUs: {', '.join(sorted(gpus))}")
    return default_context(gpus.pop() if gpus else "host")


@contextmanager
def borrowed(context: Context, tensors: Mapping[str, Tensor]) -> Iterator[c.gmm_list]:
    """Yields the tensors as a gmm_list. Each gets its own id: the library finds ties by address."""
    handle, id = context.handle, c.u64()
    opts = c.gmm_adopt_opts(flags=c.AdoptFlags.TRUSTED | c.AdoptFlags.READONLY)
    ids: list[int] = []
    values = []
    try:
        for name, tensor in tensors.items():
            if len(tensor.shape) > c.MAX_DIMS:
                raise ValueError(f"{name!r} has more than {c.MAX_DIMS} dimensions; reshape it")
            if nbytes := tensor.extent:
                c.gmm_adopt(handle, tensor.address, nbytes, opts, id)
            else:
                c.gmm_alloc(handle, 0, None, id)
            ids.append(id.value)
            values.append(describe(id.value, 0, tensor.dtype, tensor.shape, tensor.strides))
        yield make_list(values, list(tensors))
    finally:
        for each in ids:
            c.check(c.gmm_free(handle, each))
