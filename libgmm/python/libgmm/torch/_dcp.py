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
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .. import _durable, _state
from .._checkpoint import Path
from .._errors import error
from .._loading import Options
from .._manifest import MANIFEST
from .._source import name_of
from . import _streams
from ._dcp_manifest import OWN_NAME, RANK_FILE, chunk_name, manifest_of, read_manifest
from ._dcp_model import read_model
from ._dcp_pytorch import ANY_METADATA, DATA_FILE, METADATA, read_pytorch_metadata
from ._dcp_read import Stored
from ._save_file import save_file

T = TypeVar("T")

_LOCK_TIMEOUT = 30.0


def _completed_future(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future


def _names_like(pattern: re.Pattern[str], directory: pathlib.Path) -> set[str]:
    try:
        return set(filter(pattern.fullmatch, os.listdir(directory)))
    except (FileNotFoundError, NotADirectoryError):
        return set()


class _DirectoryStorage:
    def __init__(self, path: Path) -> None:
        # A pathlib.Path would drop one of the slashes in a URL.
        self.path, self._given = pathlib.Path(path), path

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id:
            self.path, self._given = pathlib.Path(checkpoint_id), checkpoint_id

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
    """Atomically replaces the checkpoint in a directory that all ranks share.

    The ranks write under new names, and the coordinator then replaces the manifest and deletes the
    files of earlier and of failed saves. Until then the directory holds both versions. If the ranks
    do not share it, or another save is using it, the save fails and commits nothing.
    `use_collectives=False` is not supported. An item that libgmm.save() cannot store fails the
    save, with its name.
    """

    def __init__(self, path: Path, *, checksums: bool = True, durable: bool = True) -> None:
        if not self.validate_checkpoint_id(path):
            raise ValueError(f"{name_of(path)!r} is a URL, and gmm saves to a mounted file system")
        super().__init__(path)
        self._checksums, self._durable, self._rank = checksums, durable, 0
        self._earlier: set[str] = set()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("with use_collectives=False no rank can commit the whole checkpoint")
        self._rank = kwargs.get("rank", 0)
        if is_coordinator:
            # Files that come later may be those of a save that will supersede this one.
            self._earlier = _names_like(RANK_FILE, self.path)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> "Future[list[WriteResult]]":
        # The name is not in the plan, which a planner may keep from one save to the next.
        suffix = f"{self._rank}-{uuid.uuid4().hex}.safetensors"
        tensors, values, results = {}, {}, []
        # A planner may compute the data that it returns from the state.
        _streams.wait_for(getattr(planner, "state_dict", {}).values())
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, torch.Tensor):
                tensors[chunk_name(item.index)] = data.detach()
                results.append(WriteResult(item.index, data.nbytes, f"tensors-{suffix}"))
            else:
                values[item.index.fqn] = _value_of(item.index.fqn, data)
                results.append(WriteResult(item.index, len(data.getbuffer()), f"values-{suffix}"))

        self.path.mkdir(parents=True, exist_ok=True)
        options: Any = {"checksums": self._checksums, "durable": self._durable}
        if values:
            name = f"values-{suffix}"
            _state.save(values, self.path / name, metadata={OWN_NAME: name}, **options)
        if tensors:
            name = f"tensors-{suffix}"
            save_file(tensors, self.path / name, {OWN_NAME: name}, **options)
        return _completed_future(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files = {result.index: result.storage_data for rank in results for result in rank}
        manifest = manifest_of(metadata, files)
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
        return set(read_manifest(directory, Options()).storage_data.names.values())
    except OSError:
        return set()


def _remove_pytorch_metadata(directory: pathlib.Path, durable: bool) -> set[str]:
    """Removes the metadata of PyTorch's own checkpoint, if any, and returns its data files."""
    names = _names_like(ANY_METADATA, directory)
    if not names:
        return set()
    # ".metadata" goes last, since PyTorch falls back on a rank's own.
    for name in sorted(names, reverse=True):
        (directory / name).unlink(missing_ok=True)
    if durable:
        _durable.sync(directory)
    return _names_like(DATA_FILE, directory)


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


class StorageReader(_DirectoryStorage, storage.StorageReader):  # type: ignore[misc, unused-ignore]
    """Restores gmm's checkpoint, PyTorch's or a model's weights, with any ranks and sharding.

    A model is anything else that load_file() opens. At a URL, gmm's distributed checkpoint counts
    as one too, and so has only its tensors. These are for a model:

    - `key`: The key of the state that its names go under, such as "model".
    - `variant`: As for load_file().
    - `ties`: A dict of names that stand for one tensor, of which the weights have only one. For
      transformers, pass `model.all_tied_weights_keys`. Ties that gmm saved need none. Nor does
      lm_head.weight, if config.json sets `tie_word_embeddings` and one name ends in
      embed_tokens.weight, wte.weight or word_embeddings.weight.

    PyTorch's checkpoint is a local directory of FileSystemWriter, with .metadata and .distcp files.
    With `weights_only`, no code runs from its pickles, and the items that are not tensors may hold
    BytesIO and what `torch.load(weights_only=True)` accepts. For other types call
    torch.serialization.add_safe_globals(), or pass False if you trust the files. A shard's CRC is
    verified if the rank reads all of it in one piece, as it does into CPU tensors of the same dtype
    and sharding.

    These need FileSystemReader, and fail with a message that says so: compressed data, another byte
    order, a save with `use_collectives=False`, and a planner that keeps its own classes in the
    metadata.
    """

    _stored: Stored
    _failure: Exception | None = None

    def __init__(
        self,
        path: Path,
        *,
        key: str | None = None,
        variant: str | None = None,
        ties: Mapping[str, str] | None = None,
        weights_only: bool = True,
        verify: bool = True,
        buffered: bool = False,
    ) -> None:
        super().__init__(path)
        self._options = Options(verify=verify, buffered=buffered)
        self._model, self._weights_only = (key, variant, ties), weights_only

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # After a failure dcp.load() asks for the rank's own metadata, and 2.11 then drops the
        # error. It reports one from set_up_storage_reader(), which comes next.
        if "rank" in kwargs and self._failure:
            return Metadata({}, storage_data=self._failure)
        self._failure = None
        try:
            return self._read_metadata()
        except Exception as failure:
            self._failure = failure
            raise

    def _read_metadata(self) -> Metadata:
        theirs, ours = _names_like(ANY_METADATA, self.path), os.path.lexists(self.path / MANIFEST)
        if not (theirs or ours):
            _check_finished(self.path)
            return read_model(self._given, *self._model, self._options)
        if any(each is not None for each in self._model):
            raise ValueError(
                f"{self.path} is a distributed checkpoint; key, variant and ties are for a model"
            )
        if not theirs:
            return read_manifest(self.path, self._options)
        if ours:
            raise error(
                errno.EBADMSG,
                f"{self.path}: PyTorch's writer has saved here too, and its checkpoint may be the "
                f"later one; use FileSystemReader, or remove {min(theirs)} to load gmm's",
            )
        if METADATA not in theirs:
            message = f"{self.path}: it was saved with use_collectives=False; use FileSystemReader"
            raise error(errno.EOPNOTSUPP, message)
        return read_pytorch_metadata(self.path, self._options.verify, self._weights_only)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(metadata.storage_data, Exception):
            raise metadata.storage_data
        self._stored = metadata.storage_data

    def prepare_local_plan(self, plan: Any) -> Any:
        """Tells the coordinator which save this rank has seen."""
        plan.storage_data = self._stored.save
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise error(errno.ESTALE, f"{self.path}: the ranks see different saves; load it again")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> "Future[None]":
        self._stored.read(plan.items, planner)
        return _completed_future(None)


def _check_finished(directory: pathlib.Path) -> None:
    """Keeps the files of a save that never committed from passing for a model."""
    for pattern, missing in (RANK_FILE, MANIFEST), (DATA_FILE, METADATA):
        if names := _names_like(pattern, directory):
            raise error(
                errno.ENOENT,
                f"{directory}: it has {min(names)} but no {missing}, so its save did not finish",
            )
