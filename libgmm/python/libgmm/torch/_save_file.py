# SPDX-License-Identifier: MIT
"""Saves dicts of tensors.

gmm waits for PyTorch's work before it reads a GPU's memory, and has finished reading on return.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING

import torch

from .. import _abi as c
from .. import _saving
from .._checkpoint import Path
from .._dtypes import DType
from .._reclaim import retry_on_oom
from .._saving import SaveOptions
from .._tensor import Tensor, extent
from . import _access, _streams
from . import _convert as convert

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor to the CPU, and waits for the copy."""
    try:
        return retry_on_oom(tensor.detach().cpu)()
    except torch.cuda.OutOfMemoryError:
        pass
    # PyTorch first makes a dense copy on the device. Copying the whole extent avoids that.
    span = extent(DType.U8, tensor.shape, tensor.stride())
    raw = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    raw.set_(tensor.untyped_storage(), tensor.storage_offset(), (span,), (1,))
    copy = raw.cpu().as_strided(tensor.shape, tensor.stride())
    copy = copy.conj() if tensor.is_conj() else copy
    return copy.neg() if tensor.is_neg() else copy


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(
            f"{name!r} is {type(tensor).__name__}, not a tensor; libgmm.save() takes nested state"
        )
    if convert.is_plain(tensor):
        return tensor
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and has no data")
    if tensor.is_conj() or tensor.is_neg():
        return _plain(name, _to_cpu(tensor).resolve_conj().resolve_neg())
    raise ValueError(
        f"{name!r} is sparse, nested or a wrapper such as DTensor; make a dense tensor of it first"
    )


def prepare_save(tensors: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
    """Wraps tensors for one context. Those on any device but the first GPU go to the CPU."""
    if not isinstance(tensors, Mapping):
        raise ValueError(f"a dict of tensors is needed, not {type(tensors).__name__}")
    _streams.wait_for(tensors.values())
    _access.check(tensors.items(), c.Access.READ)
    gpu, result = None, {}
    copies: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
    for name, given in tensors.items():
        tensor = _plain(name, given)
        if gpu is None and tensor.is_cuda:
            gpu = tensor.device
        if not tensor.is_cpu and tensor.device != gpu:
            tie = tensor.device, convert.view_key(tensor)
            if tie not in copies:
                copies[tie] = tensor, _to_cpu(tensor)  # `tensor` prevents address reuse
            tensor = copies[tie][1]
        try:
            result[name] = convert.from_torch(tensor)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name!r}: {error}") from None
    return result


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Atomically replaces a file, or the shards in a directory.

    It accepts any strides, and at most 8 dimensions. Tied tensors are stored under every name, so
    that every reader sees them all, and gmm loads them into one storage again. The metadata gets
    `"format": "pt"` unless it has that key. The `options` are:

    - `shard_size`: Bytes, or a size such as "5GB". The path is then a directory.
    - `checksums=False`: Writes no checksums.
    - `durable=False`: Does not call fsync().
    - `keep_views=True`: Stores no data for a view of another tensor, and a tie only under the name
      that comes first. Only gmm reads the other names.
    - `snapshot_bytes`: The limit on memory for the snapshots of asynchronous saves.
    - `progress`: As for load_file().
    """
    _saving.save_file(prepare_save(tensors), filename, metadata, options)


def save_file_async(
    tensors: Mapping[str, torch.Tensor],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> Future[None]:
    """save_file() from a snapshot, in the background. The tensors may be changed on return.

    The result, the order of saves and their errors are as for libgmm.save_async().
    """
    return _saving.save_file_async(prepare_save(tensors), filename, metadata, options)


def save(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """Returns the bytes of a safetensors file. For a training state, see libgmm.save()."""
    if isinstance(metadata, str | os.PathLike):
        raise TypeError("this save() returns bytes; for a file, call save_file() or libgmm.save()")
    return _saving.save_bytes(prepare_save(tensors), metadata)
