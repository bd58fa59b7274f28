# SPDX-License-Identifier: MIT
"""torch.distributed: each rank loads its own slices, and checkpoints go through gmm."""

import operator
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from .._checkpoint import Checkpoint, Entry
from .._source import Source
from . import _selection as selection
from ._convert import Device
from ._dcp import StorageReader, StorageWriter
from ._dcp_export import convert_to_pytorch
from ._group import rank_and_size
from ._group_load import load_with_group
from ._load_file import options_for, read
from ._version_check import require_recent

__all__ = ["StorageReader", "StorageWriter", "convert_to_pytorch", "load_slices"]

require_recent()


def _shard(entry: Entry, dim: int | None, rank: int, ranks: int) -> tuple[slice, ...] | None:
    if dim is None:
        return None
    if not -len(entry.shape) <= dim < len(entry.shape):
        raise ValueError(f"{entry.name!r} is {list(entry.shape)}, and has no dimension {dim}")
    each = -(-selection.torch_shape(entry.dtype, entry.shape)[dim] // ranks)
    return (*[slice(None)] * (dim % len(entry.shape)), slice(rank * each, (rank + 1) * each))


def _position(
    group: "dist.ProcessGroup | None", rank: int | None, world_size: int | None
) -> tuple[int, int]:
    if rank is None and world_size is None:
        return rank_and_size(group)
    if group is not None:
        raise ValueError("give either a group, or a rank and a world_size")
    if rank is None or world_size is None:
        raise ValueError("rank and world_size must be given together")
    if not 0 <= operator.index(rank) < operator.index(world_size):
        raise ValueError(f"rank is {rank}, and must be from 0 to below world_size, {world_size}")
    return rank, world_size


def load_slices(
    filename: Source,
    dims: Mapping[str, int | None] | Callable[[str], int | None],
    device: Device = "cpu",
    *,
    variant: str | None = None,
    group: "dist.ProcessGroup | None" = None,
    rank: int | None = None,
    world_size: int | None = None,
    dtype: torch.dtype | None = None,
    saturate: bool = False,
    verify: bool = True,
    buffered: bool = False,
    direct: bool = False,
) -> dict[str, torch.Tensor]:
    """Like load_file(), but loads only this rank's slice of tensors that have a dim in `dims`.

    `dims` is a mapping or a function of the name, and the slices are those of DTensor's Shard(dim).
    With `group`, every rank of it must make this call, and they share the reading as in
    stream_tensors().

    Otherwise the ranks do not communicate, so each may load what it likes, or nothing. `rank` and
    `world_size` default to those of the default group; with both, torch.distributed need not be
    initialised. A rank that loads alone reads only the chunks of 256 KiB that its slices touch,
    which for an inner dimension is usually all of them.
    """

    def prepare() -> selection.Job:
        position = _position(group, rank, world_size)
        options = options_for(
            dtype, saturate=saturate, verify=verify, buffered=buffered, direct=direct
        )
        file = Checkpoint(filename, variant)
        dim_of = selection.lookup("dims", dims, file.entries, file.path)
        chosen = [(entry, dim_of(name)) for name, entry in file.entries.items()]
        slices = {entry.name: _shard(entry, dim, *position) for entry, dim in chosen}
        requests = selection.select_tensors(file, None, slices, None, options)
        agreed = [index and len(index) for index in slices.values()]
        return selection.Job(file, requests, options, selection.resolve_device(device), 0, agreed)

    if group is not None:
        return dict(filter(None, load_with_group(prepare, group, device)))
    job = prepare()
    with job.file:
        return read(job.file, [each.part for each in job.requests], job.options, job.device)
