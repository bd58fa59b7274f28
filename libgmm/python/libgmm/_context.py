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
    """A `struct gmm *` that ctypes passes to C. It closes when the last reference is dropped."""

    def __init__(self, opts: c.gmm_opts) -> None:
        self._as_parameter_ = c.pointer()
        c.gmm_open(opts, self._as_parameter_)

    def reclaim_device_pool(self) -> None:
        c.gmm_pool_reclaim(self, c.Place.DEVICE)

    def __del__(self) -> None:
        # At exit the memory is released anyway, and the driver may be partly shut down.
        if not sys.is_finalizing():
            c.gmm_close(self._as_parameter_)


class Context:
    """A device, with its pools and threads, for load_tensors(). The end of a `with` closes it.

    `device` is "host" (or "cpu"), "cuda" or "cuda:N". `module=True` requires gmm.ko, and
    `module=False` leaves it unused. The attributes `device`, `model`, `threads` and `module_abi`
    are those of `struct gmm_info`.
    """

    def __init__(
        self, device: str = "host", *, threads: int = 0, module: bool | None = None
    ) -> None:
        if module not in (None, True, False):
            raise TypeError(f"module is {module!r}, and must be True, False or None")
        flags = {None: 0, True: c.OpenFlags.REQUIRE_MODULE, False: c.OpenFlags.NO_MODULE}[module]
        name = c.encode("host" if device == "cpu" else device)
        # No registration cache: a cached registration could make a framework's own copies stale.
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
        """The `struct gmm *`, for ctypes. Objects that need it for cleanup keep a reference."""
        if self._handle is None:
            raise error(errno.EBADF, "the context is closed")
        return self._handle

    @property
    def closed(self) -> bool:
        """Whether close() has been called."""
        return self._handle is None

    def close(self) -> None:
        """Refuses further work. The memory is released once its last tensor is destroyed."""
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
    """Returns this process's context for a device, opened on first use and again after a fork.

    A forked child, such as a DataLoader's worker, can keep using the parent's host tensors and open
    files.
    """
    device = {"cpu": "host", "cuda": "cuda:0"}.get(device, device)
    with _lock:
        context = _defaults.get(device)
        if context is None or context.closed:
            context = _defaults[device] = Context(device)
        return context


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _defaults.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
