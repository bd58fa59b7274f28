# SPDX-License-Identifier: MIT
"""Lends a framework's tensors to the library for the length of one call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from . import _abi as c
from ._context import Context, default_context
from ._storage import AdoptFlags, gmm_adopt, gmm_adopt_opts, gmm_alloc, gmm_free
from ._tensor import MAX_DIMS, Tensor, describe, gmm_list, make_list


def context_of(tensors: Mapping[str, Tensor]) -> Context:
    """The default context that reaches them all. Only tensors on a GPU start CUDA."""
    gpus = {tensor.storage.device for tensor in tensors.values()} - {"host"}
    if len(gpus) > 1:
        raise ValueError(f"the tensors are on several GPUs: {', '.join(sorted(gpus))}")
    return default_context(gpus.pop() if gpus else "host")


@contextmanager
def lent(context: Context, tensors: Mapping[str, Tensor], writable: bool) -> Iterator[gmm_list]:
    """The library finds ties by address, so each tensor may have an id of its own."""
    handle, id = context.handle, c.u64()
    opts = gmm_adopt_opts(flags=AdoptFlags.TRUSTED | (0 if writable else AdoptFlags.READONLY))
    ids: list[int] = []
    values = []
    try:
        for name, tensor in tensors.items():
            if len(tensor.shape) > MAX_DIMS:
                raise ValueError(f"{name!r} has more than {MAX_DIMS} dimensions; reshape it")
            if nbytes := tensor.extent:
                gmm_adopt(handle, tensor.address, nbytes, opts, id)
            else:
                gmm_alloc(handle, 0, None, id)
            ids.append(id.value)
            values.append(describe(id.value, 0, tensor.dtype, tensor.shape, tensor.strides))
        yield make_list(values, list(tensors))
    finally:
        for each in ids:
            gmm_free(handle, each)
