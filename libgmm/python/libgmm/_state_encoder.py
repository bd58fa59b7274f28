# SPDX-License-Identifier: MIT
"""Turns a training state into tensors, one of which is its structure as JSON.

Documentation/formats.rst lists the tags.
"""

import copyreg
import enum
import json
import math
import sys
from collections import Counter, OrderedDict
from typing import Any

from . import _abi as c
from . import _dtypes, _state_types
from ._context import default_context
from ._dtypes import DType
from ._lazy import module
from ._saving import warn
from ._state_types import Allowed, qualified_name
from ._storage import Storage
from ._tensor import Tensor

STRUCTURE = "libgmm.state"
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}

# Starts the names of the pieces of a sparse or quantised tensor, so that no load casts them.
_PIECES = "libgmm.pieces."

KeyPath = tuple[object, ...]


class _Unsupported(TypeError):
    """A value's type is not allowed."""


class _Cycle(ValueError):
    """A value contains itself."""


# What flatten() raises for a state that torch.save() may be able to write.
NEEDS_PICKLE = _Unsupported, _Cycle


def format_keys(where: KeyPath) -> str:
    return "state" + "".join(f"[{key!r}]" for key in where)


def _tensor_of(data: bytes) -> Tensor:
    storage = Storage.alloc(default_context(), len(data))
    storage.buffer()[:] = data
    return Tensor(storage, DType.U8, (len(data),), (1,))


def _unsupported(value: Any, where: KeyPath, needed: Any = None) -> _Unsupported:
    name = qualified_name(value if hasattr(value, "__qualname__") else type(value))
    return _Unsupported(
        f"{format_keys(where)} is {name}, which cannot be saved without pickle; pass "
        f"{qualified_name(needed) if hasattr(needed, '__qualname__') else 'that'} to "
        "libgmm.register_type(), or turn it into dicts, lists, numbers, strings and tensors"
    )


def _reduce(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return type(value), (value.value,)  # some releases of Python go through getattr()
    reducer = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(4)


class _Encoder:
    def __init__(self) -> None:
        self.version = 1
        self.names = dict.fromkeys([STRUCTURE, "__metadata__"])
        self.prefix = ""
        self.tensors: dict[str, Tensor] = {}
        self.torch_tensors: dict[str, Any] = {}
        self.storages: dict[int, tuple[object, Any]] = {}
        self.ancestors: set[int] = set()
        self.allowed = Allowed()

    def name(self, where: KeyPath) -> str:
        """Returns a unique, readable tensor name. A load takes it from the structure."""
        stem = ".".join(map(str, where)).encode(errors="replace").decode().replace("\0", "?")
        stem = self.prefix + stem
        name = stem or "state"
        while name in self.names:
            name = f"{stem}#{len(self.names)}" if name == stem else name + "#"
        self.names[name] = None
        return name

    def since_2(self, *node: Any) -> list[Any]:
        self.version = 2
        return list(node)

    def encode(self, value: Any, where: KeyPath) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if kind is complex:
            return ["complex", self.encode(value.real, where), self.encode(value.imag, where)]
        if kind is bytes:
            name = self.name(where)
            self.tensors[name] = _tensor_of(value)
            return ["bytes", name]
        if id(value) in self.ancestors:
            raise _Cycle(f"{format_keys(where)} contains itself")
        self.ancestors.add(id(value))
        try:
            if kind in SEQUENCES.values() or kind in DICTS.values():
                return self.container(value, where)
            if converter := _state_types.converters.get(kind):
                state = self.encode(converter.to_state(value), where)
                return self.since_2("registered", converter.name, state)
            node = self.from_numpy(value, where) or self.from_torch(value, where)
            return node or self.reduced(value, where)
        finally:
            self.ancestors.remove(id(value))

    def container(self, value: Any, where: KeyPath) -> list[Any]:
        tag = type(value).__name__
        if tag in SEQUENCES:
            return [tag, [self.encode(item, (*where, at)) for at, item in enumerate(value)]]
        pairs = [[self.encode(k, where), self.encode(v, (*where, k))] for k, v in value.items()]
        # A model's state_dict() keeps its modules' versions in `_metadata`.
        node = [tag, pairs, self.encode(getattr(value, "_metadata", None), (*where, "_metadata"))]
        others = {k: v for k, v in getattr(value, "__dict__", {}).items() if k != "_metadata"}
        return self.with_attributes(node, others, where)

    def with_attributes(self, node: list[Any], attributes: Any, where: KeyPath) -> list[Any]:
        """Libraries hang functions on parameters, which must not keep those from being saved."""
        pairs = []
        tables: Any = self.names, self.tensors, self.torch_tensors, self.storages
        for key, value in attributes.items():
            version, sizes = self.version, list(map(len, tables))
            try:
                pairs.append([self.encode(key, where), self.encode(value, (*where, key))])
            except (_Unsupported, _Cycle) as cause:
                warn(f"the attribute {key!r} of {format_keys(where)} is not saved: {cause}")
                self.version = version
                for table, size in zip(tables, sizes, strict=True):
                    while len(table) > size:
                        table.popitem()
        return self.since_2("attributes", node, ["dict", pairs, None]) if pairs else node

    def from_numpy(self, value: Any, where: KeyPath) -> list[Any] | None:
        numpy = sys.modules.get("numpy")
        if not numpy or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
            return None
        if value.dtype.name not in _dtypes.NAMES.values() or value.ndim > c.MAX_DIMS:
            return None
        name = self.name(where)
        self.tensors[name] = module(".numpy").from_numpy(name, value)
        return ["numpy.ndarray" if type(value) is numpy.ndarray else "numpy.scalar", name]

    def from_torch(self, value: Any, where: KeyPath) -> list[Any] | None:
        torch, kind = sys.modules.get("torch"), type(value)
        if not torch:
            return None
        if kind is torch.Size:
            return ["torch.Size", list(value)]
        if kind in (torch.dtype, torch.device):
            return [f"torch.{kind.__name__}", str(value).removeprefix("torch.")]
        if kind is torch.UntypedStorage:
            # The functions that rebuild tensors take only typed storages.
            return self.storage(value, torch.uint8 if self.prefix else None, where)
        if isinstance(value, torch.TypedStorage):
            return self.storage(value._untyped_storage, value.dtype, where)
        if not isinstance(value, torch.Tensor):
            return None
        is_plain = kind in (torch.Tensor, torch.nn.Parameter)
        if is_plain and module(".torch._state_types").is_storable(value):
            name = self.name(where)
            self.torch_tensors[name] = value
            order = module(".torch._state_layout").dim_order(value)
            node = [f"torch.{kind.__name__}", name, value.requires_grad, order]
            return self.with_attributes(node, vars(value), where)
        outer, self.prefix = self.prefix, _PIECES
        try:
            return self.reduced(value, where)
        finally:
            self.prefix = outer

    def storage(self, storage: Any, dtype: Any, where: KeyPath) -> list[Any]:
        """Stores a storage once, however many tensors name it."""
        if storage._cdata not in self.storages:
            data = self.encode(module(".torch._convert").as_bytes(storage), where)
            self.storages[storage._cdata] = storage, data
        data = self.storages[storage._cdata][1]
        return self.since_2("torch.Storage", data, self.encode(dtype, where))

    def reduced(self, value: Any, where: KeyPath) -> list[Any]:
        """Takes an object apart by pickle's protocol, provided that a load may rebuild it."""
        if name := self.allowed.name_of(value):
            return self.since_2("global", name)
        try:
            recipe = _reduce(value)
        except TypeError as cause:
            raise _unsupported(value, where) from cause
        if isinstance(recipe, str) or any(recipe[5:]):
            raise _unsupported(value, where)
        function, arguments, state, items, pairs = recipe[:5] + (None,) * (5 - len(recipe))
        if is_new := getattr(function, "__name__", "") == "__newobj__":
            function, *arguments = arguments
        name = qualified_name(function) if hasattr(function, "__qualname__") else ""
        if not self.allowed.builder(name):
            if not (name := self.allowed.name_of(function)):
                raise _unsupported(value, where, None if function is type(value) else function)
            is_filled = not (state is None and items is None and pairs is None)
            is_tensor = name == "torch._tensor._rebuild_from_type_v2"
            if (is_filled or is_tensor) and not self.allowed.name_of(type(value)):
                raise _unsupported(value, where)
        parts = tuple(arguments), state, list(items or ()), dict(pairs or ())
        return self.since_2("object", name, is_new, *(self.encode(part, where) for part in parts))


def flatten(state: object) -> dict[str, Tensor]:
    encoder = _Encoder()
    root = encoder.encode(state, ())
    tensors = encoder.tensors
    devices = {name: str(tensor.device) for name, tensor in encoder.torch_tensors.items()}
    structure = {"version": encoder.version, "devices": devices, "state": root}
    if devices:
        tensors |= module(".torch._save_file").prepare_save(encoder.torch_tensors)
        if aliases := list(module(".torch._state_layout").find_aliases(encoder.torch_tensors)):
            structure["aliases"] = aliases
    # Once escaped, two surrogates would be read back as one character.
    text = json.dumps(structure, ensure_ascii=False).encode(errors="surrogatepass")
    return tensors | {STRUCTURE: _tensor_of(text)}
