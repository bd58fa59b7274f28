# SPDX-License-Identifier: MIT
"""Synchronous and asynchronous saves, independently of any framework."""

import atexit
import ctypes
import errno
import inspect
import io
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, TypedDict, TypeVar

from . import _abi as c
from . import _failed_saves
from ._borrow import borrowed, context_of
from ._checkpoint import Path
from ._context import Context
from ._errors import Error, error
from ._interrupt import interruptible
from ._progress import POLL_SECONDS, Progress, counts_of, metered
from ._tensor import Tensor

T = TypeVar("T")

_WRITE_BYTES = 16 << 20

_WARNINGS = {
    c.SaveCaveats.NOT_ATOMIC: "the mount does not support rename, so the save was not atomic",
    c.SaveCaveats.BLOCKING: "there was no room for a snapshot, so the save was synchronous",
}


class SaveOptions(TypedDict, total=False):
    """The keyword arguments that every call which saves to a path takes."""

    shard_size: int | str | None
    checksums: bool
    durable: bool
    keep_views: bool
    snapshot_bytes: int | str | None
    progress: Progress


def _parse_size(size: int | str | None) -> int:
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
    progress: Progress = False,
) -> c.gmm_save_opts:
    """The caller sets `meter` from `progress`, for as long as the save takes."""
    strings = [c.encode(string) for pair in (metadata or {}).items() for string in pair]
    flags = (not checksums) * c.SaveFlags.NO_CHECKSUMS | (not durable) * c.SaveFlags.NO_SYNC
    return c.gmm_save_opts(
        metadata=c.array(c.text, [*strings, None]),
        flags=flags | keep_views * c.SaveFlags.KEEP_VIEWS,
        shard_size=_parse_size(shard_size),
        snapshot_bytes=_parse_size(snapshot_bytes),
        caveats=ctypes.pointer(c.u32()),
    )


def warn(message: str) -> None:
    """Warns at the line that called the package."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _warn(path: Path, opts: c.gmm_save_opts) -> None:
    for caveat, text in _WARNINGS.items():
        if opts.caveats[0] & caveat:
            warn(f"{os.fsdecode(path)!r}: {text}")


class AsyncSave(Future[None]):
    """An asynchronous save. `result()` waits for it, and raises its error.

    The interpreter waits for it at exit. An error that is never retrieved fails the next save, or
    else makes the exit status 1.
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

    def _complete(self, finish: Callable[[], None]) -> None:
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
            _pending.pop(self, None)


_pending: dict[AsyncSave, tuple[Context, str]] = {}
os.register_at_fork(after_in_child=_pending.clear)


def _absolute(path: Path) -> str:
    return os.path.abspath(os.fsdecode(c.path(path)))


def pending_at(path: Path) -> list[AsyncSave]:
    return [saving for saving, (_, target) in _pending.copy().items() if target == _absolute(path)]


def _with_borrowed(
    tensors: Mapping[str, Tensor], opts: c.gmm_save_opts, use: Callable[[Context, c.gmm_list], T]
) -> T:
    context = context_of(tensors)

    def work() -> T:
        with borrowed(context, tensors) as values:
            return use(context, values)

    return interruptible(opts, work)


def _save_in_order(
    tensors: Mapping[str, Tensor],
    opts: c.gmm_save_opts,
    use: Callable[[Context, c.gmm_list], T],
    after: str | None = None,
) -> T:
    """Saves after the pending saves to the path `after`. Raises an unretrieved earlier failure."""
    context = context_of(tensors)
    # The library keeps saves in order only within a context.
    wait([s for s, (other, at) in _pending.copy().items() if other is not context or at == after])
    _failed_saves.raise_oldest()
    try:
        return _with_borrowed(tensors, opts, use)
    except Error as failure:
        # The library reported an earlier failure before that save's thread had recorded it.
        if _failed_saves.EARLIER_PREFIX in str(failure):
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

    with metered(options.get("progress"), "Saving", path) as opts.meter:
        _save_in_order(tensors, opts, write, after=_absolute(path))
    _warn(path, opts)


def _to_bytes(opts: c.gmm_save_opts, context: Context, values: c.gmm_list) -> bytes:
    size = c.size()
    c.gmm_save_memory(context.handle, values, opts, None, size)
    data = bytes(size.value)  # not shared yet, so it is safe to write into
    c.gmm_save_memory(context.handle, values, opts, data, size)
    return data


def save_bytes(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None) -> bytes:
    opts = _options(metadata)
    return _with_borrowed(tensors, opts, partial(_to_bytes, opts))


def save_stream(
    tensors: Mapping[str, Tensor],
    stream: IO[bytes],
    metadata: Mapping[str, str] | None,
    options: SaveOptions,
) -> None:
    """Writes the file at the stream's position, once all of it is in memory."""
    if not hasattr(stream, "write") or isinstance(stream, io.TextIOBase):
        raise TypeError(f"a path or a binary file object is needed, not {type(stream).__name__}")
    if options.get("shard_size"):
        raise ValueError("shard_size needs a directory, not a file object")
    opts = _options(metadata, **options)
    with metered(options.get("progress"), "Saving", stream) as opts.meter:
        rest = memoryview(_save_in_order(tensors, opts, partial(_to_bytes, opts)))
    while rest:
        chunk = rest[:_WRITE_BYTES]
        written = stream.write(chunk)
        # Only a raw stream writes less than it is given. Others need not return a count.
        if not isinstance(stream, io.RawIOBase):
            written = len(chunk)
        elif not written:
            raise error(errno.EAGAIN, "the file object takes no more bytes without blocking")
        rest = rest[written:]
    if hasattr(stream, "flush"):
        stream.flush()


# One for each thread of _in_background(), until it has finished its save.
_unfinished: set[threading.Event] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


@atexit.register
def _finish_saves() -> None:
    """Ctrl-C ends the interpreter's wait for its threads, but the saves go on, and may fail."""
    for finished in _unfinished.copy():
        finished.wait()
    _failed_saves.log_all()


def _in_background(saving: AsyncSave, finish: Callable[[], None]) -> None:
    """Runs `finish` on a thread that the interpreter joins at exit, or here if none can start."""
    finished = threading.Event()

    def run() -> None:
        _unfinished.add(finished)
        try:
            saving._complete(finish)
        finally:
            _unfinished.discard(finished)
            finished.set()
        _failed_saves.watch_exit()

    if threading.main_thread().is_alive():
        try:
            threading.Thread(target=run, name="libgmm-saving", daemon=False).start()
            return
        except RuntimeError:
            pass
    saving._complete(finish)
    # At exit its finalizer may never run.
    _failed_saves.log(saving._key)


def _wait(token: c.pointer, opts: c.gmm_save_opts) -> None:
    """Waits for an asynchronous save. An error in reporting its progress cancels it."""
    try:
        while opts.meter and c.gmm_saving_poll(token) == -errno.EAGAIN:
            opts.meter.poll()
            time.sleep(POLL_SECONDS)
    except BaseException:
        counts_of(opts).stop = 1
        with suppress(Error):
            c.gmm_saving_wait(token)
        raise
    c.gmm_saving_wait(token)


def save_file_async(
    tensors: Mapping[str, Tensor],
    path: Path,
    metadata: Mapping[str, str] | None,
    options: SaveOptions,
) -> AsyncSave:
    opts, target = _options(metadata, **options), _absolute(path)

    def start(context: Context, values: c.gmm_list) -> AsyncSave:
        handle, stream, token, saving = context.handle, c.pointer(), c.pointer(), AsyncSave()
        c.gmm_stream_create(handle, None, stream)
        try:
            c.gmm_save_async(stream, c.path(path), values, opts, token)
        finally:
            c.gmm_stream_destroy(stream)

        reporting = stack.pop_all()

        def finish(keep: object = handle) -> None:
            with reporting:
                _wait(token, opts)
            _warn(path, opts)

        _pending[saving] = context, target
        _in_background(saving, finish)
        return saving

    with ExitStack() as stack:
        opts.meter = stack.enter_context(metered(options.get("progress"), "Saving", path))
        return _save_in_order(tensors, opts, start)
