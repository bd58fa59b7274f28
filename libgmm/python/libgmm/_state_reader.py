# SPDX-License-Identifier: MIT
"""What the readers of libgmm.save()'s files and of torch.save()'s have in common.

A reader holds a state as a tree of nodes, which are only data. Nothing is constructed, and no
tensor is read, until a node is passed to read().
"""

import errno
import pickle
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from zipfile import BadZipFile

from ._checkpoint import Checkpoint
from ._errors import Error, error
from ._lazy import module
from ._loading import Options
from ._reclaim import out_of_memory
from ._state_encoder import KeyPath, format_keys

_DECODE_ERRORS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError),
    *(ValueError, EOFError, BadZipFile, pickle.UnpicklingError, struct.error, zlib.error),
)
_KEYS_SHOWN = 10


@dataclass(frozen=True)
class Request:
    """The arguments of load()."""

    options: Options
    device: Any = None
    map_location: Any = None
    resizable: bool = False
    encoding: str = "utf-8"

    def device_for(self, saved_on: str) -> Any:
        return module(".torch._placement").device_for(self, saved_on)


class Reader(Protocol):
    path: str
    root: Any

    @property
    def file(self) -> Checkpoint | None:
        """The checkpoint with its tensors, if the library can open it."""

    def children(self, node: Any) -> dict[Any, Any] | list[Any] | None:
        """Returns the nodes in a dict or a sequence, or None for any other node."""

    def entry_of(self, node: Any) -> str | None:
        """Returns the name in `file` of a node that is a plain tensor."""

    def read(self, node: Any) -> Any: ...


@contextmanager
def as_format_error(path: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except out_of_memory():
        raise
    except _DECODE_ERRORS as cause:
        message = f"{path}: its training state cannot be restored: {cause!r}"
        raise error(errno.EBADMSG, message) from cause


def key_path(key: object) -> KeyPath:
    if key is None:
        return ()
    return tuple(key) if isinstance(key, list | tuple) else (key,)


def _item(path: str, container: Any, where: KeyPath) -> Any:
    key = where[-1]
    if isinstance(container, Mapping):
        if key in container:
            return container[key]
        shown = ", ".join(f"{each!r:.60}" for each in list(container)[:_KEYS_SHOWN])
        found = f"has the keys {shown}" + ", ..." * (len(container) > _KEYS_SHOWN)
        found = found if container else "is empty"
    elif isinstance(container, Sequence) and not isinstance(container, str | bytes):
        if isinstance(key, int) and -len(container) <= key < len(container):
            return container[key]
        found = f"has {len(container)} items"
    else:
        found = f"is {type(container).__name__}"
    raise KeyError(f"{path} has no {format_keys(where)}: {format_keys(where[:-1])} {found}")


def descend(reader: Reader, where: KeyPath) -> tuple[Any, int]:
    """Follows keys for as long as that reads no tensor. Returns the node and the keys used."""
    node = reader.root
    for depth in range(len(where)):
        if (children := reader.children(node)) is None:
            return node, depth
        node = _item(reader.path, children, where[: depth + 1])
    return node, len(where)


def read_at(reader: Reader, where: KeyPath) -> Any:
    node, used = descend(reader, where)
    value = reader.read(node)
    for depth in range(used, len(where)):
        value = _item(reader.path, value, where[: depth + 1])
    return value
