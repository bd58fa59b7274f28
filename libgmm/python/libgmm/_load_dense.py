# SPDX-License-Identifier: MIT
"""Loads into a framework's dense memory, at a cost of a few microseconds for each tensor."""

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from . import _abi as c
from ._checkpoint import Checkpoint
from ._context import Context
from ._dtypes import BITS, DType
from ._interrupt import SMALL_BYTES, interruptible
from ._loading import Options, Part
from ._tensor import dense_strides, describe

# What keeps the memory alive, its address, its dtype, and its shape as the checkpoint counts it.
Dense: TypeAlias = tuple[object, int, DType, tuple[int, ...]]

_WORDS = ctypes.sizeof(c.gmm_tensor) // ctypes.sizeof(c.u64)


@functools.lru_cache(maxsize=1024)
def _layout(dtype: DType, shape: tuple[int, ...]) -> tuple[bytes, int]:
    """Returns a dense `struct gmm_tensor` without an id, and the size of its data."""
    if len(shape) > c.MAX_DIMS:
        shape = (math.prod(shape[: 1 - c.MAX_DIMS]), *shape[1 - c.MAX_DIMS :])
    nbytes = math.prod(shape) * BITS[dtype] // 8
    return bytes(describe(0, 0, dtype, shape, dense_strides(shape))), nbytes


def load_dense(
    checkpoint: Checkpoint,
    parts: Sequence[Part],
    targets: Sequence[Dense],
    options: Options,
    context: Context,
) -> None:
    """Loads each part into its target, cast to its dtype. No target is empty or in use.

    It verifies as it writes. A caller that overwrites tensors verifies all of them beforehand.
    """
    if not parts:
        return
    handle, file = context.handle, checkpoint.handle
    layouts = [_layout(dtype, shape) for _, _, dtype, shape in targets]
    structs = bytearray().join([struct for struct, _ in layouts])
    tensors = c.gmm_list(len(parts), (c.gmm_tensor * len(parts)).from_buffer(structs))
    ids = memoryview(structs).cast("Q")[::_WORDS]
    opts = replace(options, dtype=None).to_c(parts)
    opts.dtypes = None
    opts.flags |= c.LoadFlags.CONVERT | c.LoadFlags.ONE_PASS

    def work() -> None:
        trusted, id = c.gmm_adopt_opts(flags=c.AdoptFlags.TRUSTED), c.u64()
        adopt, free, gmm = c.gmm_adopt, c.gmm_free, handle._as_parameter_
        trusted_ref, id_ref = ctypes.byref(trusted), ctypes.byref(id)
        try:
            for at, target in enumerate(targets):
                adopt(gmm, target[1], layouts[at][1], trusted_ref, id_ref)
                ids[at] = id.value
            c.gmm_checkpoint_load_into(handle, file, tensors, opts)
        finally:
            for each in filter(None, ids):
                c.check(free(gmm, each))

    interruptible(opts, work, sum(nbytes for _, nbytes in layouts) < SMALL_BYTES)
