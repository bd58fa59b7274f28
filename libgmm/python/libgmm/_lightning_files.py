# SPDX-License-Identifier: MIT
"""Saves, links and loads of Lightning's checkpoints, in the order of the calls."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from . import _durable, _save_locks, _save_queue, _state
from ._errors import error
from ._open_state import is_safetensors
from ._saving import SaveOptions, warn
from ._state_encoder import NEEDS_PICKLE

# ModelCheckpoint(save_last=True) saves twice in a row.
_IN_FLIGHT = 2


def local_path(path: object) -> str | None:
    """Returns the absolute path, or None for a URL or a file object."""
    if not isinstance(path, str | os.PathLike):
        return None
    protocol, _ = fsspec.core.split_protocol(name := os.fspath(path))
    if protocol not in (None, "file", "local"):
        return None
    return os.path.abspath(str(LocalFileSystem._strip_protocol(name)))


def is_distributed() -> bool:
    distributed = torch.distributed
    initialized = distributed.is_available() and distributed.is_initialized()
    return bool(initialized and distributed.get_world_size() > 1)


def _submit(path: str, exists: bool, **step: Any) -> None:
    """Queues a step that changes `path`. The other ranks' loads wait for it too."""
    if is_distributed():
        try:
            step["cleanup"] = _save_locks.hold(os.path.dirname(path))
        except OSError as failure:
            _save_queue.submit(**step)
            _save_queue.wait()
            warn(f"{path!r}: the save was synchronous, since other ranks cannot wait: {failure}")
            return
    _save_queue.submit(exists={path: exists}, **step)


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Yields the name of a file to create, and renames that to `path`."""
    directory = os.path.dirname(path)
    temporary = os.path.join(directory, f".gmm-{uuid.uuid4().hex}.new")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
    _durable.sync(directory)


def save_with_torch(checkpoint: object, path: str, reason: str) -> None:
    warn(f"a checkpoint is written by torch.save(), synchronously: {reason}")
    _save_queue.wait()
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with _replacing(path) as temporary:
        torch.save(checkpoint, temporary)
        _durable.sync(temporary)


def save(checkpoint: object, path: str, options: SaveOptions) -> None:
    _save_queue.make_room(path, _IN_FLIGHT)
    if os.path.isdir(path):
        raise error(errno.EISDIR, f"cannot save {path}: it is a directory; name a file")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        saving = _state.save_async(checkpoint, path, **options)
    except NEEDS_PICKLE as cause:
        save_with_torch(checkpoint, path, str(cause))
    else:
        _submit(path, True, saves=[saving])


def remove(path: str, action: Callable[[str], None]) -> None:
    _save_queue.check()
    _save_queue.submit(partial(action, path), exists={path: False})


def link(target: str, path: str) -> None:
    """Points `path` at `target` once that has been written."""

    def action() -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        with _replacing(path) as temporary:
            try:
                os.symlink(os.path.relpath(target, os.path.dirname(path)), temporary)
            except OSError:  # as Lightning does on a file system without links
                shutil.copy(target, temporary)
                _durable.sync(temporary)

    if target != path:
        _submit(path, True, action=action)


def wait_for(source: object) -> None:
    """Waits for this process's saves, and for those of other ranks beside `source`."""
    _save_queue.wait()
    if path := local_path(source):
        _save_locks.wait(os.path.dirname(path))


def is_from_gmm(source: Any) -> bool:
    """Returns False for what cannot be read, so that Lightning's own load reports that."""
    with suppress(OSError, ImportError):
        if isinstance(source, str | os.PathLike):
            files, path = fsspec.core.url_to_fs(os.fspath(source))
            with files.open(path, "rb") as file:
                return is_safetensors(file)
        return is_safetensors(source)
    return False


def load(source: Any, map_location: Any) -> Any:
    read = partial(_state.load, map_location=map_location, resizable=True)
    if not isinstance(source, str | os.PathLike):
        return read(source)
    if path := local_path(source):
        return read(path)
    files, path = fsspec.core.url_to_fs(os.fspath(source))
    with files.open(path, "rb") as file:
        return read(file)
