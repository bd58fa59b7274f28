# SPDX-License-Identifier: MIT
"""The storage backend for torch.distributed.checkpoint (DCP).

A checkpoint is a directory. Each rank writes files under names that no save has used, and the
coordinator then commits by replacing the manifest. No file is a pickle.

If the directory also has PyTorch's metadata, it holds PyTorch's checkpoint, since PyTorch's writer
does not remove the manifest. So a save over such a checkpoint commits by removing that metadata.
"""

import contextlib
import errno
import fcntl
import io
import os
import pathlib
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .. import _abi as c
from .. import _state
from .._checkpoint import Checkpoint, Path
from .._errors import error
from .._loading import Options, Part
from .._tensor import overlapping
from . import _access, _streams
from . import _convert as convert
from ._load_file import copy_into, read, write_into
from ._load_into import check_casts
from ._save_file import save_file

T = TypeVar("T")

MANIFEST = "manifest.safetensors"
VERSION = 1
_RANK_FILE = re.compile(r"(tensors|values)-[0-9]+-[0-9a-f]{32}\.safetensors")
_PYTORCH_METADATA = re.compile(r"(__[0-9]+)?\.metadata")
_PYTORCH_DATA = re.compile(r"__[0-9]+_[0-9]+\.distcp")
_LOCK_TIMEOUT = 30.0


def _completed_future(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future


def _chunk_name(index: MetadataIndex) -> str:
    return f"{index.fqn}@{','.join(map(str, index.offset or ()))}"


def _names_like(pattern: re.Pattern[str], directory: pathlib.Path) -> set[str]:
    try:
        return set(filter(pattern.fullmatch, os.listdir(directory)))
    except FileNotFoundError:
        return set()


class _DirectoryStorage:
    def __init__(self, path: Path) -> None:
        self.path = pathlib.Path(path)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id:
            self.path = pathlib.Path(checkpoint_id)

    @property
    def checkpoint_id(self) -> Path:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def prepare_local_plan(self, plan: T) -> T:
        return plan

    def prepare_global_plan(self, plans: list[T]) -> list[T]:
        return plans


class StorageWriter(_DirectoryStorage, storage.StorageWriter):  # type: ignore[misc, unused-ignore]
    """Atomically replaces the checkpoint in a directory that all ranks share."""

    def __init__(self, path: Path, *, checksums: bool = True, durable: bool = True) -> None:
        if not self.validate_checkpoint_id(path):
            raise ValueError(f"{path!r} is a URL, and gmm saves to a mounted file system")
        super().__init__(path)
        self._checksums, self._durable, self._rank = checksums, durable, 0
        self._earlier: set[str] = set()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("with use_collectives=False no rank can commit the whole checkpoint")
        self._rank = kwargs.get("rank", 0)
        if is_coordinator:
            # Files that come later may be those of a save that will supersede this one.
            self._earlier = _names_like(_RANK_FILE, self.path)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "Future[list[WriteResult]]":
        # The name is not in the plan, which a planner may keep from one save to the next.
        suffix = f"{self._rank}-{uuid.uuid4().hex}.safetensors"
        tensors, values, results = {}, {}, []
        # A planner may compute the data that it returns from the state.
        _streams.wait_for(getattr(planner, "state_dict", {}).values())
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, torch.Tensor):
                tensors[_chunk_name(item.index)] = data.detach()
                results.append(WriteResult(item.index, data.nbytes, f"tensors-{suffix}"))
            else:
                values[item.index.fqn] = _value_of(item.index.fqn, data)
                results.append(WriteResult(item.index, len(data.getbuffer()), f"values-{suffix}"))

        self.path.mkdir(parents=True, exist_ok=True)
        options: Any = {"checksums": self._checksums, "durable": self._durable}
        if values:
            _state.save(values, self.path / f"values-{suffix}", **options)
        if tensors:
            save_file(tensors, self.path / f"tensors-{suffix}", **options)
        return _completed_future(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files = {result.index: result.storage_data for rank in results for result in rank}
        manifest = _manifest_of(metadata, files)
        needed = set(files.values())
        with _locked(self.path) as exclusive:
            for name in sorted(needed):
                _check_present(self.path / name)
            superseded = _committed_files(self.path)
            if exclusive:  # or an earlier save might still commit its files
                superseded |= self._earlier
            _state.save(manifest, self.path / MANIFEST, durable=self._durable)
            superseded |= _remove_pytorch_metadata(self.path, self._durable)
            for name in superseded - needed:
                with contextlib.suppress(OSError):
                    os.unlink(self.path / name)


def _committed_files(directory: pathlib.Path) -> set[str]:
    """Returns the files that the manifest names; none if it is missing or damaged."""
    try:
        return set(_metadata_of(_state.load(directory / MANIFEST)).storage_data.values())
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return set()


def _remove_pytorch_metadata(directory: pathlib.Path, durable: bool) -> set[str]:
    """Removes the metadata of PyTorch's own checkpoint, if any, and returns its data files."""
    names = _names_like(_PYTORCH_METADATA, directory)
    if not names:
        return set()
    # ".metadata" goes last, since PyTorch falls back on a rank's own.
    for name in sorted(names, reverse=True):
        (directory / name).unlink(missing_ok=True)
    if durable:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        except OSError as failure:
            if failure.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        finally:
            os.close(descriptor)
    return _names_like(_PYTORCH_DATA, directory)


def _value_of(fqn: str, data: io.BytesIO) -> dict[str, Any]:
    """Unpickles a value that the planner has just pickled in this process."""
    try:
        value = torch.load(io.BytesIO(data.getvalue()), weights_only=False)
    except Exception as cause:
        raise TypeError(f"the planner's bytes for {fqn!r} are not from torch.save()") from cause
    return {"stream": value.getvalue()} if type(value) is io.BytesIO else {"value": value}


def _check_present(path: pathlib.Path) -> None:
    # Listing the directory makes NFS look again at what other machines have put there.
    if not path.exists() and path.name not in os.listdir(path.parent):
        raise error(
            errno.ENOENT,
            f"{path}: the coordinator cannot see it, so nothing was committed; all ranks must "
            "share the directory, and only one save may use it at a time",
        )


def _lock(descriptor: int, directory: pathlib.Path) -> bool:
    """Locks the directory. Returns False if the mount does not support locks."""
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise error(
                    errno.EEXIST,
                    f"{directory}: another process has kept it locked for {_LOCK_TIMEOUT:g} s, so "
                    "nothing was committed; resume or end it, or save to another directory",
                ) from None
        except OSError:
            return False
        time.sleep(0.02)


@contextlib.contextmanager
def _locked(directory: pathlib.Path) -> Iterator[bool]:
    """Keeps one save from deleting the files that another is about to commit."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield _lock(descriptor, directory)
    finally:
        # A child that was forked meanwhile has the descriptor too.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _manifest_of(metadata: Metadata, files: dict[MetadataIndex, str]) -> dict[str, Any]:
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


def _metadata_of(manifest: Any) -> Metadata:
    items: dict[str, Any] = {}
    files = {}
    for fqn, item in manifest["items"].items():
        if "file" in item:
            items[fqn] = BytesStorageMetadata()
            files[MetadataIndex(fqn)] = item["file"]
            continue
        chunks = []
        for offsets, sizes, file in item["chunks"]:
            chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            files[MetadataIndex(fqn, offsets)] = file
        properties = TensorProperties(item["dtype"])
        items[fqn] = TensorStorageMetadata(properties, torch.Size(item["size"]), chunks)
    for file in set(files.values()):
        if not _RANK_FILE.fullmatch(file):
            raise ValueError(f"it names the file {file!r}")
    return Metadata(items, manifest["planner_data"], files)


class StorageReader(_DirectoryStorage, storage.StorageReader):  # type: ignore[misc, unused-ignore]
    """Reads what StorageWriter has written, on any number of ranks and with any sharding."""

    def __init__(self, path: Path, *, verify: bool = True, buffered: bool = False) -> None:
        super().__init__(path)
        self._options = Options(verify=verify, buffered=buffered)
        self._files: dict[MetadataIndex, str] = {}

    def read_metadata(self) -> Metadata:  # type: ignore[override, unused-ignore]
        path = self.path / MANIFEST
        if theirs := _names_like(_PYTORCH_METADATA, self.path):
            message = f"{self.path}: PyTorch's own writer saved it; use FileSystemReader"
            if path.exists():
                message = (
                    f"{self.path}: PyTorch's writer has saved here too, and its checkpoint may be "
                    f"the later one; use FileSystemReader, or remove {min(theirs)} to load gmm's"
                )
            raise error(errno.EBADMSG, message)
        manifest = _state.load(path)
        try:
            _state.check_version(path, manifest["version"], VERSION)
            return _metadata_of(manifest)
        except (AttributeError, LookupError, TypeError, ValueError) as cause:
            raise error(errno.EBADMSG, f"{path}: it is not a valid manifest: {cause!r}") from cause

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._files = metadata.storage_data

    def prepare_local_plan(self, plan: Any) -> Any:
        """Tells the coordinator which save this rank has seen."""
        plan.storage_data = min(self._files.values(), default=None)
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise error(errno.ESTALE, f"{self.path}: the ranks see different saves; load it again")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "Future[None]":
        by_file: dict[str, list[ReadItem]] = defaultdict(list)
        for item in plan.items:
            by_file[self._files[_stored_at(item)]].append(item)
        for name, items in by_file.items():
            if name.startswith("values"):
                _read_values(self.path / name, items, planner, self._options)
            else:
                with Checkpoint(self.path / name) as file:
                    _read_tensors(file, items, planner, self._options)
        return _completed_future(None)


def _stored_at(item: ReadItem) -> MetadataIndex:
    index = item.storage_index
    return MetadataIndex(index.fqn) if item.type == LoadItemType.BYTE_IO else index


def _read_values(path: Path, items: list[ReadItem], planner: LoadPlanner, options: Options) -> None:
    """Loads plain values, and pickles them here, since the planner accepts only pickles."""
    values = _state.load(path, verify=options.verify)
    for item in items:
        stored, data = values[item.storage_index.fqn], io.BytesIO()
        torch.save(io.BytesIO(stored["stream"]) if "stream" in stored else stored["value"], data)
        data.seek(0)
        planner.load_bytes(item, data)


def _part_of(file: Checkpoint, item: ReadItem) -> tuple[Part, tuple[int, ...]]:
    """Returns the smallest part that covers the item, and its shape. A load slices only one dim."""
    entry = file.entry(_chunk_name(item.storage_index))
    part, shape = Part(entry.name), entry.shape
    if entry.dtype.bits < 8:
        return part, convert.packed_shape(shape)
    for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        if length != shape[dim]:
            part = Part(entry.name, dim, start, start + length)
            break
    return part, part.shape_in(shape)


def _can_load_directly(
    file: Checkpoint, part: Part, shape: tuple[int, ...], target: torch.Tensor
) -> bool:
    return bool(
        convert.is_plain(target)
        and (target.is_cpu or target.is_cuda)
        and target.is_contiguous()
        and target.ndim <= c.MAX_DIMS
        and target.shape == shape
        and target.dtype == convert.torch_dtype(file.entry(part.name).dtype)
    )


def _copy(file: Checkpoint, item: ReadItem, target: torch.Tensor, options: Options) -> None:
    part, _ = _part_of(file, item)
    data = read(file, [part], options)[part.name]
    for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        if dim != part.dim:
            data = data.narrow(dim, start, length)
    copy_into(target, data)


def _read_batch(
    file: Checkpoint, items: list[ReadItem], planner: LoadPlanner, options: Options
) -> None:
    targets = [planner.resolve_tensor(item).detach() for item in items]
    _access.check(
        zip((item.dest_index.fqn for item in items), targets, strict=True), c.Access.WRITE
    )
    direct = {}
    for at, (item, target) in enumerate(zip(items, targets, strict=True)):
        if target.shape != item.lengths:
            sizes = f"{list(item.lengths)}, and its destination {list(target.shape)}"
            raise ValueError(f"the part of {item.storage_index.fqn!r} is {sizes}")
        if _can_load_directly(file, *_part_of(file, item), target):
            direct[at] = convert.from_torch(target).span

    chunks = (_chunk_name(item.storage_index) for item in items)
    check_casts(file, dict(zip(chunks, targets, strict=True)))

    # One load for each device takes all that share neither memory nor a part. The rest is copied.
    loads: dict[torch.device, dict[Part, torch.Tensor]] = defaultdict(dict)
    rest = set(range(len(items)))
    for at in (group[0] for group in overlapping(direct)):
        part, load = _part_of(file, items[at])[0], loads[targets[at].device]
        if load.setdefault(part, targets[at]) is targets[at]:
            rest.remove(at)
    try:
        for device, load in loads.items():
            write_into(file, load, device, options)
    finally:
        torch.autograd.graph.increment_version([t for t in targets if not t.is_inference()])
    with _streams.synchronous(targets):
        for at in sorted(rest):
            _copy(file, items[at], targets[at], options)
        for item, target in zip(items, targets, strict=True):
            planner.commit_tensor(item, target)


def _read_tensors(
    file: Checkpoint, items: list[ReadItem], planner: LoadPlanner, options: Options
) -> None:
    """Reads all items at once, or singly if a custom planner may reuse one buffer for each."""
    default_hooks = all(
        getattr(type(planner), hook, None) is getattr(DefaultLoadPlanner, hook)
        for hook in ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")
    )
    for batch in [items] if default_hooks else ([item] for item in items):
        _read_batch(file, batch, planner, options)
