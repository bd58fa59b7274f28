# SPDX-License-Identifier: MIT
"""Loads dicts of tensors.

Tensors for a GPU come from PyTorch's allocator, since only that knows when its streams have
finished with freed memory. gmm waits for PyTorch's work before it writes a GPU's memory, and has
finished writing on return.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from .. import _loading
from .._checkpoint import Checkpoint, Entry
from .._dtypes import DLPACK_CODES, DType
from .._load_dense import load_dense
from .._loading import Options, Part
from .._progress import Progress, metered
from .._reclaim import retry_on_oom
from .._shared_cache import Shared, load_shared
from .._source import Source, resolve
from . import _convert as convert
from . import _streams
from ._convert import Device, as_device

# The dtypes that every supported PyTorch imports through DLPack.
_CODES = _loading.export_codes({dtype: code for dtype, code in DLPACK_CODES.items() if code <= 6})
# torch.from_dlpack() without its check of the argument, which doubles the time.
_from_capsule = getattr(torch._C, "_from_dlpack", torch.from_dlpack)


def options_for(dtype: torch.dtype | None, **options: Any) -> Options:
    """`options` are the other fields of Options."""
    return Options(None if dtype is None else convert.gmm_dtype(dtype), **options)


def write_into(
    file: Checkpoint, tensors: Mapping[Part, torch.Tensor], device: torch.device, options: Options
) -> None:
    """Loads into contiguous tensors of the right shapes, all on `device`."""
    tensors = {part: tensor for part, tensor in tensors.items() if tensor.numel()}
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    views = map(convert.from_torch, tensors.values())
    targets = [(view, view.address, view.dtype, view.shape) for view in views]
    load_dense(file, list(tensors), targets, options, convert.context_for(device))


@retry_on_oom
def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies with PyTorch, for targets that gmm cannot write. It waits for no other stream."""
    with torch.inference_mode(target.is_inference()):
        target.detach().copy_(source)


def _unlisted_ranges(file: Checkpoint, entries: Sequence[Entry]) -> dict[str, Part]:
    """Returns the range that the entries span of each unlisted base, which may hold a model."""
    ranges: dict[str, Part] = {}
    for entry in entries:
        if entry.strides is None or entry.source not in file.entries.bases:
            continue
        steps = zip(entry.shape, entry.strides, strict=True)
        start, stop = entry.offset, entry.offset + 1 + sum((n - 1) * step for n, step in steps)
        if known := ranges.get(entry.source):
            start, stop = min(start, known.start), max(stop, known.stop)
        ranges[entry.source] = Part(entry.source, 0, start, stop)
    return ranges


@retry_on_oom
def _read_allocated(
    file: Checkpoint, parts: Sequence[Part] | None, options: Options, device: torch.device
) -> dict[str, torch.Tensor]:
    """Loads into memory from PyTorch's allocator."""
    convert.context_for(device)  # raises gmm's own error if it cannot use the GPU
    if options.verify:
        file.check_header()
    if parts is None:
        file.check_complete()
    buffers: dict[Part, torch.Tensor] = {}
    result = {}
    find = file.entries.__getitem__ if parts is None else file.entry
    wanted = [(p, find(p.name)) for p in (map(Part, file.entries) if parts is None else parts)]
    ranges = _unlisted_ranges(file, [entry for _, entry in wanted])
    for part, entry in wanted:
        if entry.strides is None:
            source = Part(entry.source, *part[1:])
        else:
            source = ranges.get(entry.source, Part(entry.source))._replace(dtype=part.dtype)
        if source not in buffers:
            shape = source.shape_in(entry.shape if source == part else find(source.name).shape)
            shape = convert.packed_shape(shape) if entry.dtype == DType.F4 else shape
            dtype = convert.torch_dtype(part.dtype or options.loaded_as(file, entry))
            buffers[source] = torch.empty(shape, dtype=dtype, device=device)
        tensor = buffers[source]
        if entry.strides is not None:
            if entry.dtype == DType.F4:
                raise ValueError(f"{part.name!r} is a view of F4, which only loads to the CPU")
            tensor = tensor.as_strided(entry.shape, entry.strides, entry.offset - source.start)
            if part.dim is not None:
                tensor = tensor.narrow(part.dim, part.start, part.stop - part.start)
        result[part.name] = tensor.detach()
    write_into(file, buffers, device, options)
    return result


@retry_on_oom
def _move(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Copies each storage once, so that ties and views survive."""
    copies: dict[int, torch.UntypedStorage] = {}
    result = {}
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage()
        if memory.data_ptr() not in copies:
            whole = convert.as_bytes(memory).to(device, copy=True)
            copies[memory.data_ptr()] = whole.untyped_storage()
        result[name] = torch.empty(0, dtype=tensor.dtype, device=device).set_(
            copies[memory.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
    _streams.wait_for(result.values())
    return result


def _wrap(loaded: _loading.Loaded) -> dict[str, torch.Tensor]:
    made = [capsule and _from_capsule(capsule) for capsule in loaded.capsules]
    tensors = dict(zip(loaded.names, made, strict=True))
    tensors.update(convert.all_to_torch(loaded.tensors))
    return tensors


def read(
    file: Checkpoint,
    parts: Sequence[Part] | None,
    options: Options,
    device: Device = "cpu",
    resizable: bool = False,
) -> dict[str, torch.Tensor]:
    device = as_device(device)
    if device.type == "cuda" or (resizable and device.type == "cpu"):
        return _read_allocated(file, parts, options, device)
    tensors = _wrap(_loading.load(file, parts, options, codes=_CODES))
    return tensors if device.type == "cpu" else _move(tensors, device)


def load_file(
    filename: Source,
    device: Device = "cpu",
    *,
    backend: str = "pread",
    variant: str | None = None,
    dtype: torch.dtype | None = None,
    saturate: bool = False,
    verify: bool = True,
    buffered: bool = False,
    direct: bool = False,
    shared: Shared | Literal["device"] = False,
    resizable: bool = False,
    progress: Progress = False,
) -> dict[str, torch.Tensor]:
    """Loads a file, an index of shards or a directory.

    - `backend`: "pread" makes a private copy. "mmap" maps the file copy-on-write, but still copies
      a tensor that is cast, is not aligned to its elements in the file, or is for a GPU or
      `resizable`, and any while the process has used half of `vm.max_map_count`. Tensors that are
      loaded or read ahead together share one mapping.
    - `variant`: Such as "fp16", for model.fp16.safetensors.
    - `dtype`: Casts the floating tensors as they are read. With `saturate`, a value that overflows
      is clamped instead of raising an error.
    - `verify`: False ignores the checksums.
    - `buffered`: Always leaves a cold file in the page cache. By default that is done if the
      checkpoint fits in the available memory.
    - `direct`: Reads a cold file with direct I/O, and leaves the page cache as it is. It excludes
      `buffered` and "mmap".
    - `shared`: True goes through the shared cache, and warns if it cannot; "require" raises
      instead. The tensors are copy-on-write: a write changes neither the cache nor another load.
      "device" attaches a read-only device entry.
    - `resizable`: Takes the memory from PyTorch's allocator, which is slower, so that the tensors
      can grow. Otherwise, as after a load by safetensors, resize_() of a CPU tensor raises "not
      resizable" once PyTorch has changed the shape, so do not use that tensor again.
    - `progress`: True shows a bar on standard error, and needs tqdm: `pip install 'libgmm[tqdm]'`.
      A function gets the bytes done and their total, about every 50 ms and once on success, when
      the two are equal. Neither decreases, and the total grows if a load takes several passes. A
      load in place also counts what it verifies first. The function runs on the calling thread, or
      for an asynchronous save on a background one. If it raises, the call stops as on Ctrl-C.

    In every load, a binary file object is read from its current position to its end, and is left
    open at some position. It is called from other threads, one at a time, and the load raises its
    exceptions. One that cannot seek is read into memory first.
    """
    options = options_for(
        dtype, saturate=saturate, verify=verify, buffered=buffered, direct=direct, backend=backend
    )
    device, source = as_device(device), resolve(filename, variant)
    with metered(progress, "Loading", filename) as meter:
        return _load_file(source, device, replace(options, meter=meter), shared, resizable)


def _load_file(
    filename: Source,
    device: torch.device,
    options: Options,
    shared: Shared | Literal["device"],
    resizable: bool,
) -> dict[str, torch.Tensor]:
    if shared == "device":
        if device.type != "cuda" or resizable:
            raise ValueError(
                "shared='device' needs a CUDA device, and its tensors are not resizable"
            )
        from ._device_entry import load_device_entry  # it needs a later PyTorch than the rest

        if (attached := load_device_entry(filename, options, device)) is not None:
            return attached
    elif shared:
        tensors = _wrap(load_shared(filename, options, shared, _CODES))
        return _move(tensors, device) if resizable or device.type != "cpu" else tensors
    with Checkpoint(filename) as file:
        return read(file, None, options, device, resizable)


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Loads the tensors of a file in bytes. For a training state, see libgmm.load()."""
    with Checkpoint.from_bytes(data) as file:
        return read(file, None, Options())
