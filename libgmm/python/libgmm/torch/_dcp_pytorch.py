# SPDX-License-Identifier: MIT
"""PyTorch's format of a distributed checkpoint: a pickle that locates each item in a data file."""

import errno
import io
import pathlib
import pickle
import re
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from .._errors import error
from ._dcp_archive import Extent, FileRange, fill_from_archives
from ._dcp_read import Targets, pickled, read_tensors, stored_at

METADATA = ".metadata"
ANY_METADATA = re.compile(r"(__[0-9]+)?\.metadata")
DATA_FILE = re.compile(r"__[0-9]+_[0-9]+\.distcp")

# The packages of the classes that the metadata is made of.
_RECORD_PACKAGES = ("torch.distributed.", "torch.serialization.", "pathlib.")
# weights_only=True lacks these, and a stream is how a state holds bytes of its own.
_PLAIN_TYPES: list[Any] = [io.BytesIO, bytes, frozenset]


class _Record:
    """Stands for an object in a pickle, and only keeps what that was given."""

    state: Any = None

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if f"{module}.".startswith(_RECORD_PACKAGES):
            # A class of its own, since a pickle can set the attributes of a class.
            return type(name, (_Record,), {})
        raise pickle.UnpicklingError(f"it needs {module}.{name}, and gmm runs no code from a file")


def _plain(value: Any) -> Any:
    """Returns a planner's data, which must not hold stand-ins."""
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_plain, value))
    if isinstance(value, _Record | type):
        raise ValueError(f"its planner's data holds an object of {type(value).__name__}")
    return value


def _item_of(record: _Record) -> Any:
    if type(record).__name__ == "BytesStorageMetadata":
        return BytesStorageMetadata()
    fields = record.state
    chunks = [
        ChunkStorageMetadata(torch.Size(each.state["offsets"]), torch.Size(each.state["sizes"]))
        for each in fields["chunks"]
    ]
    if not isinstance(dtype := fields["properties"].state[0], torch.dtype):
        raise TypeError("a tensor has no dtype")
    return TensorStorageMetadata(TensorProperties(dtype), torch.Size(fields["size"]), chunks)


def _extent_of(directory: pathlib.Path, fields: dict[str, Any]) -> Extent:
    name = pathlib.PurePath(fields["relative_path"])
    if name.is_absolute() or ".." in name.parts:
        raise ValueError(f"it names the file {str(name)!r}, which is outside its directory")
    if transforms := fields.get("transform_descriptors"):
        raise ValueError(f"its data has been through {', '.join(transforms)}")
    offset, length = fields["offset"], fields["length"]
    if min(offset.__index__(), length.__index__()) < 0:
        raise ValueError("an item has a negative offset or length")
    return Extent(directory / name, offset, length)


@dataclass
class _DataFiles:
    extents: dict[MetadataIndex, Extent]
    save: object
    verify: bool
    weights_only: bool

    def value(self, fqn: str, file: io.FileIO) -> io.BytesIO:
        extent = self.extents[MetadataIndex(fqn)]
        data = io.BytesIO(FileRange(file, extent).read())
        if not self.weights_only:
            return data
        allowed = torch.serialization.get_safe_globals()
        try:
            with torch.serialization.safe_globals([t for t in _PLAIN_TYPES if t not in allowed]):
                return pickled(torch.load(data, weights_only=True))
        except Exception as cause:
            found = re.search(r"GLOBAL (\S+)", str(cause))
            raise error(
                errno.EBADMSG,
                f"{extent.path}: the item {fqn!r} "
                + (f"needs {found[1]}" if found else "is damaged, or is not plain data")
                + "; if you trust the checkpoint, pass weights_only=False to StorageReader",
            ) from cause

    def read(self, items: Sequence[ReadItem], planner: LoadPlanner) -> None:
        by_file: dict[pathlib.Path, list[ReadItem]] = defaultdict(list)
        for item in sorted(items, key=lambda item: self.extents[stored_at(item)].offset):
            by_file[self.extents[stored_at(item)].path].append(item)
        for path, wanted in by_file.items():
            with io.FileIO(path) as file:
                self.read_file(file, wanted, planner)

    def read_file(self, file: io.FileIO, items: Sequence[ReadItem], planner: LoadPlanner) -> None:
        def fill(targets: Targets) -> None:
            fill_from_archives(file, self.extents, targets, self.verify)

        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, self.value(item.storage_index.fqn, file))
        read_tensors([item for item in items if item.type == LoadItemType.TENSOR], planner, fill)


def read_pytorch_metadata(directory: pathlib.Path, verify: bool, weights_only: bool) -> Metadata:
    path = directory / METADATA
    data = io.BytesIO(path.read_bytes())
    try:
        fields = _MetadataUnpickler(data).load().state
        items = {fqn: _item_of(each) for fqn, each in fields["state_dict_metadata"].items()}
        extents = {
            MetadataIndex(at.state["fqn"], at.state.get("offset")): _extent_of(directory, to.state)
            for at, to in fields["storage_data"].items()
        }
        save = fields.get("storage_meta") and str(fields["storage_meta"].state["save_id"])
        files = _DataFiles(extents, save, verify, weights_only)
        return Metadata(items, _plain(fields.get("planner_data")), files)
    except Exception as cause:  # unpickling damaged bytes can raise anything
        raise error(
            errno.EBADMSG,
            f"{path}: gmm cannot read it: {cause}; if it is not damaged and you trust it, use "
            "FileSystemReader",
        ) from cause
