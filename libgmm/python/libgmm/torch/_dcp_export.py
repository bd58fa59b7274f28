# SPDX-License-Identifier: MIT
"""Rewrites gmm's distributed checkpoint with PyTorch's writer."""

import errno
import io
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from .._checkpoint import Path
from .._errors import error
from .._loading import Part
from .._source import name_of
from ._dcp import StorageReader
from ._dcp_manifest import RankFiles, chunk_name
from ._dcp_read import pickled
from ._load_file import read

# PyTorch's writer keeps the tensors of a file until it has finished that file.
_FILE_BYTES = 1 << 30


class _RankFile:
    """The one method of a planner that a writer calls."""

    def __init__(self, files: RankFiles, name: str) -> None:
        self.file, self.options = files.open(name), files.options
        self.values = files.values(name) if name.startswith("values") else {}

    def resolve_data(self, item: WriteItem) -> torch.Tensor | io.BytesIO:
        if item.tensor_data is None:
            return pickled(self.values[item.index.fqn])
        name, expected = chunk_name(item.index), item.tensor_data
        tensor = read(self.file, [Part(name)], self.options)[name]
        if (tensor.dtype, tensor.shape) != (expected.properties.dtype, expected.chunk.sizes):
            message = f"its chunk {name!r} does not have the dtype and shape in the manifest"
            raise error(errno.EBADMSG, f"{self.file.path}: {message}")
        return tensor


def _items(metadata: Metadata) -> Iterator[WriteItem]:
    for fqn, item in metadata.state_dict_metadata.items():
        if not isinstance(item, TensorStorageMetadata):
            yield WriteItem(MetadataIndex(fqn), WriteItemType.BYTE_IO)
            continue
        for at, chunk in enumerate(item.chunks):
            index = MetadataIndex(fqn, chunk.offsets, at)
            data = TensorWriteData(chunk, item.properties, item.size)
            yield WriteItem(index, WriteItemType.SHARD, tensor_data=data)


def _plans(metadata: Metadata) -> Iterator[tuple[str, SavePlan]]:
    """Yields a plan for each file to write, with the name of the file that has its items."""
    by_file = defaultdict(list)
    for item in _items(metadata):
        by_file[metadata.storage_data.names[item.index]].append(item)
    for name, items in by_file.items():
        first = total = 0
        for at, item in enumerate(items):
            data = item.tensor_data
            nbytes = data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0
            if total and total + nbytes > _FILE_BYTES:
                yield name, SavePlan(items[first:at])
                first, total = at, 0
            total += nbytes
        yield name, SavePlan(items[first:])


def convert_to_pytorch(source: Path, destination: Path, *, verify: bool = True) -> None:
    """Copies StorageWriter's checkpoint to a new directory, in the format of FileSystemWriter.

    It takes one process and no process group, keeps the shards as they are, and holds about 1 GiB
    at a time, or one shard if that is larger.
    """
    for path in source, destination:
        if "://" in os.fspath(path):
            raise ValueError(f"{name_of(path)!r} is a URL; both must be on a mounted file system")
    metadata = StorageReader(source, verify=verify).read_metadata()
    if not isinstance(files := metadata.storage_data, RankFiles):
        raise error(errno.EINVAL, f"{os.fspath(source)}: StorageWriter did not save it")
    if os.path.lexists(destination) and os.listdir(destination):
        raise error(
            errno.EEXIST, f"{os.fspath(destination)}: it is not empty; name a new directory"
        )

    writer = FileSystemWriter(destination, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    os.makedirs(destination, exist_ok=True)
    planned, results = list(_plans(metadata)), []
    plans = writer.prepare_global_plan([writer.prepare_local_plan(plan) for _, plan in planned])
    for (name, _), plan in zip(planned, plans, strict=True):
        planner: Any = _RankFile(files, name)
        results.append(writer.write_data(plan, planner).wait())
    writer.finish(Metadata(metadata.state_dict_metadata, metadata.planner_data), results)
