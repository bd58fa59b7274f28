# SPDX-License-Identifier: MIT
"""Saves, for any framework."""

import ctypes
import errno
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TypedDict, TypeVar

from . import _abi as c
from . import _failed_saves
from ._borrow import context_of, lent
from ._checkpoint import Path
from ._context import Context
from ._errors import Error, error
from ._interrupt import interruptible
from ._tensor import Tensor

T = TypeVar("T")


_WARNINGS = {
    c.SaveCaveats.NOT_ATOMIC: "the mount refuses rename, so the save was not atomic",
    c.SaveCaveats.BLOCKING: "there was no room for a snapshot, so the save was synchronous",
}


class SaveOptions(TypedDict, total=False):
    """The keyword arguments that every call which saves to a path takes."""

    shard_size: int | str | None
    checksums: bool
    durable: bool
    keep_views: bool
    snapshot_bytes: int | str | None


def _size(size: int | str | None) -> int:
    result = c.u64()
    if size is not None:
        c.gmm_parse_size(c.encode(str(size)), result)
    return result.value


def _options(
    metadata: Mapping[str, str] | None,
    shard_size: int | str | None = None,
    checksums: bool = True,
    durable: bool = True,
    keep_views: bool = False,
    snapshot_bytes: int | str | None = None,
) -> c.gmm_save_opts:
    strings = [c.encode(string) for pair in (metadata or {}).items() for string in pair]
    flags = (not checksums) * c.SaveFlags.NO_CHECKSUMS | (not durable) * c.SaveFlags.NO_SYNC
    return c.gmm_save_opts(
        metadata=c.array(c.text, [*strings, None]),
        flags=flags | keep_views * c.SaveFlags.KEEP_VIEWS,
        shard_size=_size(shard_size),
        snapshot_bytes=_size(snapshot_bytes),
        caveats=ctypes.pointer(c.u32()),
    )


def _warn(path: Path, opts: c.gmm_save_opts) -> None:
    for caveat, text in _WARNINGS.items():
        if opts.caveats[0] & caveat:
            warnings.warn(f"{os.fsdecode(path)!r}: {text}", RuntimeWarning, stacklevel=4)


class Saving(Future[None]):
    """A save in the background. `result()` waits for it, and raises its error.

    The interpreter waits for it at exit. An error that nobody has asked for fails the next save,
    or else makes the exit status 1.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._pid = os.getpid()
        self._key = object()
        weakref.finalize(self, _failed_saves.log, self._key)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._pid != os.getpid():
            raise error(errno.ECHILD, "the save belongs to the parent of this forked process")
        failure = super().exception(timeout)
        _failed_saves.discard(self._key)
        return failure

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def _follow(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except Exception as failure:
            # Ctrl-C cancels the save whose call it interrupts, and must not fail the next one.
            if getattr(failure, "errno", None) != errno.ECANCELED:
                _failed_saves.add(self._key, failure)
            self.set_exception(failure.with_traceback(None))
        else:
            self.set_result(None)
        finally:
            del _pending[self]


_pending: dict[Saving, tuple[Context, str]] = {}
os.register_at_fork(after_in_child=_pending.clear)


def _place(path: Path) -> str:
    return os.path.abspath(os.fsdecode(c.path(path)))


def pending_at(path: Path) -> list[Saving]:
    return [saving for saving, (_, place) in _pending.copy().items() if place == _place(path)]


def _lend(
    tensors: Mapping[str, Tensor], opts: c.gmm_save_opts, use: Callable[[Context, c.gmm_list], T]
) -> T:
    context = context_of(tensors)

    def work() -> T:
        with lent(context, tensors, writable=False) as values:
            return use(context, values)

    return interruptible(opts, work)


def _save_in_turn(
    tensors: Mapping[str, Tensor],
    opts: c.gmm_save_opts,
    use: Callable[[Context, c.gmm_list], T],
    after: str | None = None,
) -> T:
    """Saves behind those to the place `after`, unless an earlier one has failed unobserved."""
    context = context_of(tensors)
    # The library keeps saves in order only within a context.
    wait([s for s, (its, place) in _pending.copy().items() if its is not context or place == after])
    _failed_saves.raise_oldest()
    try:
        return _lend(tensors, opts, use)
    except Error as failure:
        # The library has seen that failure before the thread that follows its save.
        if _failed_saves.EARLIER in str(failure):
            wait(_pending.copy())
            _failed_saves.discard_reported(failure)
        raise


def save_file(
    tensors: Mapping[str, Tensor],
    path: Path,
    metadata: Mapping[str, str] | None,
    options: SaveOptions,
    flags: int = 0,
) -> None:
    opts = _options(metadata, **options)
    opts.flags |= flags

    def write(context: Context, values: c.gmm_list) -> None:
        c.gmm_save(context.handle, c.path(path), values, opts)

    _save_in_turn(tensors, opts, write, after=_place(path))
    _warn(path, opts)


def save_bytes(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> bytes:
    opts = _options(metadata)

    def write(context: Context, values: c.gmm_list) -> bytes:
        size = c.size()
        c.gmm_save_memory(context.handle, values, opts, None, size)
        data = bytes(size.value)  # which nobody else has yet, so that it may be written
        c.gmm_save_memory(context.handle, values, opts, data, size)
        return data

    return _lend(tensors, opts, write)


def _in_background(saving: Saving, finish: Callable[[], None]) -> None:
    """In a thread that the interpreter waits for; or at once, if it is too late for that."""

    def follow() -> None:
        saving._follow(finish)
        _failed_saves.watch_exit()

    if threading.main_thread().is_alive():
        try:
            threading.Thread(target=follow, name="libgmm-saving", daemon=False).start()
            return
        except RuntimeError:
            pass
    saving._follow(finish)
    # At exit its finalizer may never run.
    _failed_saves.log(saving._key)


def save_file_async(
    tensors: Mapping[str, Tensor],
    path: Path,
    metadata: Mapping[str, str] | None,
    options: SaveOptions,
) -> Saving:
    opts, place = _options(metadata, **options), _place(path)

    def start(context: Context, values: c.gmm_list) -> Saving:
        handle, stream, token, saving = context.handle, c.pointer(), c.pointer(), Saving()
        c.gmm_stream_create(handle, None, stream)
        try:
            c.gmm_save_async(stream, c.path(path), values, opts, token)
        finally:
            c.gmm_stream_destroy(stream)

        def finish(keep: object = handle) -> None:
            c.gmm_saving_wait(token)
            _warn(path, opts)

        _pending[saving] = context, place
        _in_background(saving, finish)
        return saving

    return _save_in_turn(tensors, opts, start)
