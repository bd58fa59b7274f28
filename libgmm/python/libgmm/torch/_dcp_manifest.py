# SPDX-License-Identifier: MIT
"""gmm's format of a distributed checkpoint: the manifest, and the ranks' files that it names."""

import errno
import io
import pathlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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
from torch.distributed.checkpoint.planner import LoadPlanner, ReadItem

from .. import _state
from .._checkpoint import Checkpoint
from .._errors import error
from .._loading import Options
from .._manifest import MANIFEST
from .._state_decoder import check_version
from ._dcp_read import fill_from, pickled, read_tensors, stored_at

VERSION = 1
RANK_FILE = re.compile(r"(tensors|values)-[0-9]+-[0-9a-f]{32}\.safetensors")
# In the metadata of a rank's file: the name that it was saved under.
OWN_NAME = "rank_file"


def chunk_name(index: MetadataIndex) -> str:
    return f"{index.fqn}@{','.join(map(str, index.offset or ()))}"


@dataclass
class RankFiles:
    directory: pathlib.Path
    names: dict[MetadataIndex, str]
    options: Options

    @property
    def save(self) -> object:
        return min(self.names.values(), default=None)

    def open(self, name: str) -> Checkpoint:
        file = Checkpoint(self.directory / name)
        if (saved_as := file.metadata().get(OWN_NAME, name)) != name:
            raise error(
                errno.EBADMSG,
                f"{file.path}: it was saved as {saved_as!r:.200}, so it is another rank's or "
                "another save's file",
            )
        return file

    def values(self, name: str) -> dict[str, Any]:
        with self.open(name) as file:
            stored = _state.load(file.path, verify=self.options.verify)
        return {
            fqn: io.BytesIO(each["stream"]) if "stream" in each else each["value"]
            for fqn, each in stored.items()
        }

    def read(self, items: Sequence[ReadItem], planner: LoadPlanner) -> None:
        by_file: dict[str, list[ReadItem]] = defaultdict(list)
        for item in items:
            by_file[self.names[stored_at(item)]].append(item)
        for name, wanted in by_file.items():
            if name.startswith("values"):
                values = self.values(name)
                for item in wanted:
                    planner.load_bytes(item, pickled(values[item.storage_index.fqn]))
            else:
                with self.open(name) as file:
                    fill = partial(fill_from, file, chunk_name, self.options)
                    read_tensors(wanted, planner, fill)


def manifest_of(metadata: Metadata, files: dict[MetadataIndex, str]) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for fqn, item in metadata.state_dict_metadata.items():
        if isinstance(item, TensorStorageMetadata):
            chunks = [
                [list(chunk.offsets), list(chunk.sizes), files[MetadataIndex(fqn, chunk.offsets)]]
                for chunk in item.chunks
            ]
            items[fqn] = {"dtype": item.properties.dtype, "size": list(item.size), "chunks": chunks}
        else:
            items[fqn] = {"file": files[MetadataIndex(fqn)]}
    return {"version": VERSION, "items": items, "planner_data": metadata.planner_data}


def _metadata_of(manifest: Any, files: RankFiles) -> Metadata:
    items: dict[str, Any] = {}
    for fqn, item in manifest["items"].items():
        if "file" in item:
            items[fqn] = BytesStorageMetadata()
            files.names[MetadataIndex(fqn)] = item["file"]
            continue
        chunks = []
        for offsets, sizes, file in item["chunks"]:
            chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            files.names[MetadataIndex(fqn, offsets)] = file
        properties = TensorProperties(item["dtype"])
        items[fqn] = TensorStorageMetadata(properties, torch.Size(item["size"]), chunks)
    for file in set(files.names.values()):
        if not RANK_FILE.fullmatch(file):
            raise ValueError(f"it names the file {file!r}")
    return Metadata(items, manifest["planner_data"], files)


def read_manifest(directory: pathlib.Path, options: Options) -> Metadata:
    """Returns metadata whose `storage_data` is a RankFiles."""
    path = directory / MANIFEST
    manifest = _state.load(path)
    try:
        check_version(path, manifest["version"], VERSION)
        return _metadata_of(manifest, RankFiles(directory, {}, options))
    except (AttributeError, LookupError, TypeError, ValueError) as cause:
        raise error(errno.EBADMSG, f"{path}: it is not a valid manifest: {cause!r}") from cause
