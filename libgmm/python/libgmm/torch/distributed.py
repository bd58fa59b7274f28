# SPDX-License-Identifier: MIT
"""torch.distributed: each rank loads its own slices, and checkpoints go through gmm."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from .._checkpoint import Checkpoint, Entry, Path
from .._loading import Part
from ._convert import Device
from ._dcp import StorageReader, StorageWriter
from ._load_file import options_for, read
from ._version_check import require_recent

__all__ = ["StorageReader", "StorageWriter", "load_slices"]

require_recent()


def _part(entry: Entry, dim: int | None, rank: int, ranks: int) -> Part:
    if dim is None:
        return Part(entry.name)
    if not -len(entry.shape) <= dim < len(entry.shape):
        raise ValueError(f"{entry.name!r} is {list(entry.shape)}, and has no dimension {dim}")
    size = entry.shape[dim]
    each = -(-size // ranks)
    start, stop = min(rank * each, size), min((rank + 1) * each, size)
    return Part(entry.name, dim % len(entry.shape), start, stop)


def load_slices(
    filename: Path,
    dims: Mapping[str, int | None] | Callable[[str], int | None],
    device: Device = "cpu",
    *,
    group: "dist.ProcessGroup | None" = None,
    dtype: torch.dtype | None = None,
    saturate: bool = False,
    verify: bool = True,
    buffered: bool = False,
) -> dict[str, torch.Tensor]:
    """Like load_file(), but loads only this rank's slice of tensors that have a dim in `dims`.

    The slices are those of DTensor's Shard(dim). The ranks do not communicate.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not in the group")
    with Checkpoint(filename) as file:
        if isinstance(dims, Mapping):
            for name in dims:
                file.entry(name)  # or a misspelt name would load its tensor whole
            dims = dims.get
        parts = [_part(entry, dims(name), rank, ranks) for name, entry in file.entries.items()]
        return read(
            file,
            parts,
            options_for(dtype, saturate=saturate, verify=verify, buffered=buffered),
            device,
        )
