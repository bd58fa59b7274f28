# SPDX-License-Identifier: MIT
"""Reads a state that torch.save() wrote.

The library loads each storage that it has as a whole tensor. The others, such as those of quantised
tensors, are read here.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import IO, Any, NamedTuple

import torch

from .._checkpoint import Checkpoint
from .._state_encoder import KeyPath
from .._state_reader import Request, as_format_error
from .._state_types import Allowed
from .._storage import Storage
from .._tensor import dense_strides
from . import _convert as convert
from . import _placement, _streams
from ._pickle_tree import Builder, Call, Stored, walk
from ._pickled_file import LegacyContainer, ZipContainer
from ._state_types import storage_of, typed

_TENSORS = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_PARAMETERS = "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"


class _Fields(NamedTuple):
    """A persistent id. Only the oldest files have a `view`: its key, offset and size."""

    dtype: torch.dtype
    key: str
    saved_on: str
    nbytes: int
    view: tuple[str, int, int] | None


def _tensor_call(node: Any) -> Call | None:
    """Returns the call that makes a plain tensor, or a parameter's data."""
    if isinstance(node, Call) and node.name in _PARAMETERS and node.arguments:
        node = node.arguments[0]
    return node if isinstance(node, Call) and node.name in _TENSORS else None


class PickledReader:
    """A Reader whose nodes are those of _pickle_tree."""

    def __init__(
        self,
        path: str,
        stream: IO[bytes],
        is_zip: bool,
        open_checkpoint: Callable[[], Checkpoint | None],
        request: Request,
    ) -> None:
        self.path, self._open_checkpoint = path, open_checkpoint
        if request.device is not None:
            request = replace(request, device=None, map_location=request.device)
        self._request, self._allowed = request, Allowed(self.path, request.device_for)
        self.container: ZipContainer | LegacyContainer
        with as_format_error(self.path):
            if is_zip:
                verify = request.options.verify
                self.container = ZipContainer(stream, self.path, request.encoding, verify)
            else:
                self.container = LegacyContainer(
                    stream, request.encoding, lambda stored: self._fields(stored).dtype.itemsize
                )
        self.root = self.container.root

    @cached_property
    def file(self) -> Checkpoint | None:
        if file := self._open_checkpoint():
            file._warned = True  # of the tensors that it leaves out, since those are read here
        return file

    def _fields(self, stored: Stored) -> _Fields:
        kind, key, saved_on, count, *view = stored.fields
        kind = self._allowed.find(kind.name)
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if type(count) is not int or count < 0 or type(saved_on) is not str:
            raise ValueError(f"the storage {key!r:.20} has no valid size and device")
        return _Fields(dtype, key, saved_on, count * dtype.itemsize, view[0] if view else None)

    def children(self, node: Any) -> dict[Any, Any] | list[Any] | None:
        if isinstance(node, Call):
            return self.children(node.pairs) or node.items or None
        if type(node) is dict:
            return {self.read(key): value for key, value in node.items()}
        return list(node) if type(node) in (list, tuple) else None

    def _plain_tensors(self) -> Iterator[tuple[str, Call]]:
        """Yields tensors with the names that the library gives them."""
        pending: list[tuple[KeyPath, Any]] = [((), self.root)]
        seen = set()
        while pending:
            where, node = pending.pop()
            if call := _tensor_call(node):
                yield ".".join(map(str, where)), call
            elif id(node) not in seen:
                seen.add(id(node))
                if isinstance(node, Call):
                    node = node.pairs or node.items or node.state
                if type(node) in (dict, list, tuple):
                    pairs = node.items() if type(node) is dict else enumerate(node)
                    pending += [((*where, k), v) for k, v in pairs if type(k) in (str, int)]

    @cached_property
    def _entries(self) -> dict[int, str]:
        """The library's name for each plain tensor, by the id of its call."""
        named = list(self._plain_tensors())
        counts = Counter(name for name, _ in named)
        entries = self.file.entries if self.file else {}
        return {id(call): name for name, call in named if counts[name] == 1 and name in entries}

    def entry_of(self, node: Any) -> str | None:
        return self._entries.get(id(_tensor_call(node)))

    def _whole_entry(self, call: Call) -> str | None:
        """Returns the name of the stored tensor that is all of this tensor's storage."""
        if not self.file or id(call) not in self._entries or self.container.is_big_endian:
            return None
        stored, offset, shape, strides = call.arguments[:4]
        fields, entry = self._fields(stored), self.file.entries[self._entries[id(call)]]
        steps = zip(shape, strides, entry.strides or dense_strides(entry.shape), strict=False)
        agrees = entry.shape == tuple(shape) and all(size == 1 or a == b for size, a, b in steps)
        base = self.file.entries[entry.source]
        is_whole = base.nbytes == fields.nbytes and entry.offset == offset and not fields.view
        return base.name if agrees and is_whole else None

    def _read_here(self, fields: _Fields) -> torch.UntypedStorage:
        device = _placement.first_device(self._request, fields.saved_on)
        if device.type == "meta":
            return torch.UntypedStorage(fields.nbytes, device=device)
        storage = torch.UntypedStorage(fields.nbytes)
        buffer = Storage.foreign(storage, storage.data_ptr(), fields.nbytes).buffer()
        with as_format_error(self.path):
            self.container.read(fields.key, buffer)
        if self.container.is_big_endian != (sys.byteorder == "big"):
            storage.byteswap(fields.dtype)
        return _placement.move(storage, device)

    def _storages(self, nodes: Iterable[Any]) -> dict[str, torch.UntypedStorage]:
        needed: dict[str, _Fields] = {}
        names: dict[str, str] = {}
        with as_format_error(self.path):
            for node in nodes:
                if type(node) is Stored:
                    fields = self._fields(node)
                    if fields.nbytes != self.container.size_of(fields.key):
                        raise ValueError(f"the storage {fields.key!r} is not of its stated size")
                    needed[fields.key] = fields
                elif (call := _tensor_call(node)) and (name := self._whole_entry(call)):
                    names[name] = self._fields(call.arguments[0]).key
        storages = {}
        if names and self.file:
            entries = self.file.entries
            ordered = sorted(names, key=lambda name: entries[name].source_index)
            saved_on = {name: needed[names[name]].saved_on for name in ordered}
            for name, tensor in _placement.read_entries(self.file, saved_on, self._request).items():
                storages[names[name]] = storage_of(tensor, alignment=tensor.element_size())
        for key, fields in needed.items():
            storage = storages[key] if key in storages else self._read_here(fields)
            storages[key] = _placement.relocate(storage, fields.saved_on, self._request)
        _streams.wait_for(map(convert.as_bytes, storages.values()))
        return storages

    def read(self, node: Any) -> Any:
        if not (nodes := list(walk(node))):
            return node
        # A name that is not allowed fails before any tensor is read.
        for each in nodes:
            if isinstance(each, Call) and not self._allowed.builder(each.name):
                self._allowed.find(each.name)
        storages = self._storages(nodes)

        def typed_storage(stored: Stored) -> torch.TypedStorage:
            dtype, key, _, _, view = self._fields(stored)
            if view is None:
                return typed(storages[key], dtype)
            start, size = (count * dtype.itemsize for count in view[1:])
            return typed(storages[key][start : start + size], dtype)

        with as_format_error(self.path):
            return Builder(self._allowed, typed_storage).build(node)
