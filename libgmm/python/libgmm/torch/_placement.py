# SPDX-License-Identifier: MIT
"""Puts a state's tensors where load()'s `device` or `map_location` says.

A function needs each storage on the CPU first. Everything else is loaded directly to its device.
"""

import errno
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .._checkpoint import Checkpoint
from .._errors import Error, error
from .._loading import Part
from .._reclaim import retry_on_oom
from .._state_reader import Request
from . import _convert as convert
from . import _streams
from ._load_file import read
from ._selection import torch_shape


def first_device(request: Request, saved_on: str) -> torch.device:
    """Returns the device that the bytes are read to."""
    where = request.map_location
    if callable(where):
        where = "cpu"
    elif isinstance(where, Mapping):
        where = where.get(saved_on)
    elif where is None and saved_on != "cpu":
        where = request.device
    where = saved_on if where is None else where
    return convert.as_device(where.decode() if isinstance(where, bytes) else where)


@contextmanager
def _suggesting_the_cpu() -> Iterator[None]:
    try:
        yield
    except Error as cause:
        if cause.errno != errno.ENODEV:
            raise
        raise error(cause.errno, f"{cause}; device='cpu' loads it without a GPU") from None


@retry_on_oom
def move(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    if device.type == "cuda":
        with _suggesting_the_cpu():
            convert.context_for(device)
    return (
        convert.as_bytes(storage).to(device).untyped_storage() if device.type != "cpu" else storage
    )


def relocate(storage: torch.UntypedStorage, saved_on: str, request: Request) -> Any:
    """Applies a `map_location` that is a function."""
    if not callable(request.map_location):
        return storage
    moved = request.map_location(storage, saved_on)
    if moved is None:
        moved = torch.serialization.default_restore_location(storage, saved_on)
    if not torch.is_storage(moved):
        raise TypeError(f"map_location returned {type(moved).__name__}, not a storage or None")
    return moved._untyped_storage if isinstance(moved, torch.TypedStorage) else moved


def device_for(request: Request, saved_on: str) -> torch.device:
    """Returns where a tensor without a storage of its own belongs."""
    if callable(request.map_location):
        return relocate(torch.UntypedStorage(0), saved_on, request).device
    return first_device(request, saved_on)


def read_entries(
    file: Checkpoint, saved_on: Mapping[str, str], request: Request
) -> dict[str, torch.Tensor]:
    """Loads each named tensor to its first_device(). For the meta device nothing is read."""
    devices = {tag: first_device(request, tag) for tag in set(saved_on.values())}
    places: dict[torch.device, list[Part]] = defaultdict(list)
    for name, tag in saved_on.items():
        places[devices[tag]].append(Part(name))
    tensors = {}
    for device, parts in places.items():
        if device.type == "meta":
            for entry in (file.entries[part.name] for part in parts):
                shape, dtype = torch_shape(entry.dtype, entry.shape), entry.dtype
                tensors[entry.name] = torch.empty(
                    shape, dtype=convert.torch_dtype(dtype), device=device
                )
            continue
        with _suggesting_the_cpu():
            tensors.update(read(file, parts, request.options, device, request.resizable))
    return tensors


def relocate_tensors(
    tensors: dict[str, torch.Tensor], saved_on: Mapping[str, str], request: Request
) -> dict[str, torch.Tensor]:
    """Passes each storage to relocate() once, so that ties and views survive."""
    if not callable(request.map_location):
        return tensors
    moved, result = {}, {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if storage._cdata not in moved:
            moved[storage._cdata] = relocate(storage, saved_on[name], request)
        storage = moved[storage._cdata]
        view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        result[name] = view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    _streams.wait_for(result.values())
    return result
