# SPDX-License-Identifier: MIT
"""Contexts, and the default one of each device."""

import errno
import os
import sys
import threading

from . import _abi as c
from ._errors import error
from ._reclaim import gpu_handles


class Handle:
    """A `struct gmm *`, to be passed to C as it is. It closes when its last holder has gone."""

    def __init__(self, opts: c.gmm_opts) -> None:
        self._as_parameter_ = c.pointer()
        c.gmm_open(opts, self._as_parameter_)

    def reclaim_device_pool(self) -> None:
        c.gmm_pool_reclaim(self, c.Place.DEVICE)

    def __del__(self) -> None:
        # At exit the memory goes back anyway, and the driver may be half gone.
        if not sys.is_finalizing():
            c.gmm_close(self._as_parameter_)


class Context:
    """A device, with its pools and threads.

    `device` is "host" (or "cpu"), "cuda" or "cuda:N". `module` demands gmm.ko if it is true and
    leaves it unused if it is false.
    """

    def __init__(
        self, device: str = "host", *, threads: int = 0, module: bool | None = None
    ) -> None:
        if module not in (None, True, False):
            raise TypeError(f"module is {module!r}, and must be True, False or None")
        flags = {None: 0, True: c.OpenFlags.REQUIRE_MODULE, False: c.OpenFlags.NO_MODULE}[module]
        name = c.encode("host" if device == "cpu" else device)
        # A framework makes CUDA copies of its own, which a kept registration could make stale.
        opts = c.gmm_opts(device=name, flags=flags, threads=threads, cache_bytes=1)
        self._handle: Handle | None = Handle(opts)
        info = c.gmm_info()
        c.gmm_query(self._handle, info)
        self.device: str = info.device.decode()
        self.model: str = info.model.decode(errors="replace")
        self.threads: int = info.threads
        self.module_abi: int = info.module_abi
        if self.device != "host":
            gpu_handles.add(self._handle)

    @property
    def handle(self) -> Handle:
        """What C calls take. Whatever needs the context in order to clean up keeps this."""
        if self._handle is None:
            raise error(errno.EBADF, "the context is closed")
        return self._handle

    @property
    def closed(self) -> bool:
        return self._handle is None

    def close(self) -> None:
        """Refuses further work. The memory goes back once the last tensor in it has died."""
        self._handle = None

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<libgmm.Context {self.device}{', closed' if self.closed else ''}>"


def place_of(context: Context) -> c.Place:
    """Returns the place of the context's own device."""
    return c.Place.HOST if context.device == "host" else c.Place.DEVICE


_defaults: dict[str, Context] = {}
_lock = threading.RLock()


def default_context(device: str = "host") -> Context:
    """This process's context for a device, opened at first need, and again after a fork."""
    device = {"cpu": "host", "cuda": "cuda:0"}.get(device, device)
    with _lock:
        context = _defaults.get(device)
        if context is None or context.closed:
            context = _defaults[device] = Context(device)
        return context


def _forget_defaults() -> None:
    global _lock
    _lock = threading.RLock()
    _defaults.clear()


os.register_at_fork(after_in_child=_forget_defaults)
