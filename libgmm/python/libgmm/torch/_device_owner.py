# SPDX-License-Identifier: MIT
"""The release of gmm's device memory that PyTorch's tensors point into."""

import weakref
from collections.abc import Callable

from .. import _abi as c
from .._context import Context, Handle
from ._cudagraph_hooks import outside_captures


class DeviceOwner:
    """Releases a C object with device memory when it is destroyed, before the context can close.

    Any stream may be using that memory, so it first waits for the GPU, as cudaFree() does.
    """

    def __init__(self, context: Context, release: Callable[..., None], pointer: object) -> None:
        weakref.finalize(self, self._finalize, context.handle, release, pointer).atexit = False

    @staticmethod
    def _finalize(handle: Handle, release: Callable[[object], None], pointer: object) -> None:
        def wait_and_release() -> None:
            c.gmm_device_sync(handle)
            release(pointer)

        outside_captures(wait_and_release)
