# SPDX-License-Identifier: MIT
"""Parses a pickle into a tree of data, and builds values from any part of that.

The unpickler never sees a real class or function. Each name becomes a subclass of Call, whose
instances only record what the pickle does to them.
"""

import pickle
from collections.abc import Callable, Iterator
from typing import IO, Any

from torch._utils import IMPORT_MAPPING, NAME_MAPPING

from .._state_types import Allowed, Contents, qualified_name

_SCALARS = type(None), bool, int, float, str, bytes, bytearray


class Call:
    """A call of the class or function `name`, and what was then put into its result."""

    name: str
    arguments: tuple[Any, ...]
    is_new: bool
    state: Any
    items: list[Any]
    pairs: dict[Any, Any]

    def __new__(cls, *arguments: Any) -> "Call":
        self = super().__new__(cls)
        self.arguments, self.is_new = arguments, True
        self.state, self.items, self.pairs = None, [], {}
        return self

    def __init__(self, *_: Any) -> None:
        self.is_new = False

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)


class Stored:
    """A storage, with the fields of its persistent id."""

    __slots__ = ("fields",)

    def __init__(self, fields: tuple[Any, ...]) -> None:
        self.fields = fields


class Parser(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], encoding: str) -> None:
        super().__init__(stream, encoding=encoding)
        self.stored: list[Stored] = []
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        # Protocol 2 has the names of Python 2.
        module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        name = f"{'torch._tensor' if module == 'torch.tensor' else module}.{name}"
        if name not in self._classes:
            self._classes[name] = type("Call", (Call,), {"name": name})
        return self._classes[name]

    def persistent_load(self, pid: Any) -> Any:
        kind, *fields = (each.decode() if type(each) is bytes else each for each in pid)
        if kind == "module":  # a class, with its source
            return fields[0]
        if kind != "storage":
            raise ValueError(f"{kind!r:.20} is not a kind of persistent id")
        self.stored.append(Stored(tuple(fields)))
        return self.stored[-1]


def walk(root: Any) -> Iterator[Any]:
    """Yields each node that is not a scalar once."""
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if type(node) in _SCALARS or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        if isinstance(node, Call):
            pending += node.arguments, node.state, node.items, node.pairs
        elif type(node) is dict:
            pending += [*node, *node.values()]
        elif type(node) in (list, tuple, set, frozenset):
            pending += node


class Builder:
    """Builds each node once, so that shared references and cycles survive."""

    def __init__(self, allowed: Allowed, storage_of: Callable[[Stored], Any]) -> None:
        self._allowed, self._storage_of = allowed, storage_of
        self._built: dict[int, Any] = {}

    def build(self, node: Any) -> Any:
        if type(node) in _SCALARS:
            return node
        if id(node) not in self._built:
            self._built[id(node)] = self._build(node)
        return self._built[id(node)]

    def _build(self, node: Any) -> Any:
        kind = type(node)
        if kind in (tuple, set, frozenset):
            return kind(map(self.build, node))
        if kind is list:
            items = self._built[id(node)] = []
            items += map(self.build, node)
            return items
        if kind is dict:
            pairs = self._built[id(node)] = {}
            pairs.update((self.build(key), self.build(value)) for key, value in node.items())
            return pairs
        if kind is Stored:
            return self._storage_of(node)
        if kind is type:
            return self._allowed.find(node.name)
        if not isinstance(node, Call):
            raise ValueError(f"{qualified_name(kind)} is not a value that torch.save() writes")

        def contents(value: object) -> Contents:
            if value is not None:
                self._built[id(node)] = value
            pairs = [(self.build(key), self.build(item)) for key, item in node.pairs.items()]
            return Contents(self.build(node.state), list(map(self.build, node.items)), pairs)

        arguments = tuple(map(self.build, node.arguments))
        return self._allowed.rebuild(node.name, node.is_new, arguments, contents)
