# SPDX-License-Identifier: MIT
"""Carries out a load plan of torch.distributed.checkpoint, whatever the format."""

import errno
import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from .. import _abi as c
from .._checkpoint import Checkpoint, Entry
from .._errors import error
from .._loading import Options, Part
from .._tensor import overlapping
from . import _access, _streams
from . import _convert as convert
from ._load_file import copy_into, read, write_into
from ._load_into import _check_data
from ._selection import Request, torch_shape

Targets = list[tuple[ReadItem, torch.Tensor]]


class Stored(Protocol):
    """Where the items of a checkpoint are: the `storage_data` of its metadata."""

    @property
    def save(self) -> object:
        """Differs between two saves, as far as the format can tell."""

    def read(self, items: Sequence[ReadItem], planner: LoadPlanner) -> None: ...


def stored_at(item: ReadItem) -> MetadataIndex:
    index = item.storage_index
    return MetadataIndex(index.fqn) if item.type == LoadItemType.BYTE_IO else index


def pickled(value: object) -> io.BytesIO:
    """A planner accepts a value only as a pickle, and runs whatever that says."""
    data = io.BytesIO()
    torch.save(value, data)
    data.seek(0)
    return data


def _batches(items: Sequence[ReadItem], planner: LoadPlanner) -> list[Sequence[ReadItem]]:
    """All items are read at once, or singly if a custom planner may reuse one buffer for each."""
    default_hooks = all(
        getattr(type(planner), hook, None) is getattr(DefaultLoadPlanner, hook)
        for hook in ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")
    )
    return [items] if default_hooks else [[item] for item in items]


def read_tensors(
    items: Sequence[ReadItem], planner: LoadPlanner, fill: Callable[[Targets], None]
) -> None:
    """Has `fill` write the planner's tensors."""
    for batch in _batches(items, planner):
        targets = [(item, planner.resolve_tensor(item).detach()) for item in batch]
        _access.check(((item.dest_index.fqn, tensor) for item, tensor in targets), c.Access.WRITE)
        for item, tensor in targets:
            if tensor.shape != item.lengths:
                sizes = f"{list(item.lengths)}, and its destination {list(tensor.shape)}"
                raise ValueError(f"the part of {item.storage_index.fqn!r} is {sizes}")
        with _streams.synchronous(tensor for _, tensor in targets):
            fill(targets)
            for item, tensor in targets:
                planner.commit_tensor(item, tensor)


def is_dense(target: torch.Tensor, dtype: torch.dtype) -> bool:
    """Returns whether bytes of that dtype can be read straight into the target."""
    return bool(
        convert.is_plain(target)
        and (target.is_cpu or target.is_cuda)
        and target.is_contiguous()
        and target.dtype == dtype
    )


def apart(spans: dict[int, tuple[int, int]]) -> list[int]:
    """Returns the keys of spans that can be written at the same time."""
    return [group[0] for group in overlapping(spans)]


@contextmanager
def writing(targets: Targets) -> Iterator[None]:
    """Tells autograd of writes that PyTorch does not make itself."""
    try:
        yield
    finally:
        torch.autograd.graph.increment_version([t for _, t in targets if not t.is_inference()])


def _part_of(file: Checkpoint, entry: Entry, item: ReadItem) -> Part:
    """Returns the smallest part that covers the item. A load slices only one dimension."""
    shape = torch_shape(entry.dtype, entry.shape)
    ends = [start + n for start, n in zip(item.storage_offsets, item.lengths, strict=True)]
    if len(ends) != len(shape) or any(end > n for end, n in zip(ends, shape, strict=True)):
        message = f"{file.path}: {entry.name!r} is {list(shape)}, and should reach to {ends}"
        raise error(errno.EBADMSG, message)
    for dim, length in enumerate(item.lengths if entry.dtype.bits >= 8 else ()):
        if length != shape[dim]:
            return Part(entry.name, dim, ends[dim] - length, ends[dim])
    return Part(entry.name)


def _copy(
    file: Checkpoint, part: Part, item: ReadItem, target: torch.Tensor, options: Options
) -> None:
    data = read(file, [part], options)[part.name]
    for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        if dim != part.dim:
            data = data.narrow(dim, start, length)
    copy_into(target, data)


def fill_from(
    file: Checkpoint, name_of: Callable[[MetadataIndex], str], options: Options, targets: Targets
) -> None:
    """Fills the targets from a checkpoint, in which each chunk is a tensor."""
    requests, direct = [], {}
    for at, (item, target) in enumerate(targets):
        entry = file.entry(name_of(item.storage_index))
        requests.append(Request(entry, _part_of(file, entry, item)))
        if (
            is_dense(target, convert.torch_dtype(entry.dtype))
            and entry.strides is None
            and target.ndim <= c.MAX_DIMS
            and target.shape == requests[at].shapes()[1]
        ):
            direct[at] = convert.from_torch(target).span
    # PyTorch would not report an overflow in the casts that it makes.
    dtypes = (convert.FROM_TORCH.get(target.dtype) for _, target in targets)
    _check_data(file, zip(requests, dtypes, strict=True), Options(verify=False))

    # One load for each device takes all that share neither memory nor a part. The rest is copied.
    loads: dict[torch.device, dict[Part, torch.Tensor]] = defaultdict(dict)
    rest = set(range(len(targets)))
    for at in apart(direct):
        target = targets[at][1]
        if loads[target.device].setdefault(requests[at].part, target) is target:
            rest.remove(at)
    with writing(targets):
        for device, load in loads.items():
            write_into(file, load, device, options)
    for at in sorted(rest):
        _copy(file, requests[at].part, *targets[at], options)
