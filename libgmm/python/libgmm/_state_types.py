# SPDX-License-Identifier: MIT
"""The classes and functions that a saved state may name, and how objects are rebuilt from them.

A file supplies only names and data. A name is looked up in these tables, and is never imported.
Whatever find() returns can end up being called with arguments from the file, so it must be safe
with any.
"""

import argparse
import errno
import pathlib
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from ._errors import Error
from ._lazy import module

T = TypeVar("T", bound=Callable[..., Any])


class UnregisteredError(Error, pickle.UnpicklingError):
    """A file names a class or a function that the program has not allowed (EPERM)."""


class Converter(NamedTuple):
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


class Contents(NamedTuple):
    """What pickle's protocol gives an object after creating it."""

    state: Any
    items: Sequence[Any]
    pairs: Iterable[tuple[Any, Any]]


def qualified_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _latin1(text: str, encoding: str) -> bytes:
    """Stands in for codecs.encode(), through which pickle's protocol 2 stores bytes."""
    if encoding != "latin1":
        raise ValueError(f"bytes are stored as {encoding!r:.20}")
    return text.encode("latin1")


_BUILTINS = bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset
_CONTAINERS = OrderedDict, Counter, defaultdict, deque, argparse.Namespace, SimpleNamespace
_PATHS = {
    "WindowsPath": pathlib.PureWindowsPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "PosixPath": pathlib.PosixPath,
    "PurePosixPath": pathlib.PurePosixPath,
}
# A save writes the last name of each. Python 3.13 has its paths in pathlib._local.
_STANDARD: dict[str, Any] = {
    **{qualified_name(kind): kind for kind in (*_BUILTINS, *_CONTAINERS)},
    **{f"pathlib{at}.{name}": kind for at in ("._local", "") for name, kind in _PATHS.items()},
    "_codecs.encode": _latin1,
}

_PICKLING_HOOKS = (
    "__reduce",
    "__getstate__",
    "__setstate__",
    "__getnewargs",
    "__class__",
    "__dict__",
)

_registered: dict[str, Any] = {}
converters: dict[Any, Converter] = {}


def register_type(
    cls: T,
    to_state: Callable[[Any], Any] | None = None,
    from_state: Callable[[Any], Any] | None = None,
    *,
    name: str | None = None,
) -> T:
    """Lets save() and load() take a class's instances, and returns the class. Call it before both.

    `to_state` turns one into values that can be saved, and `from_state` turns those back. Without
    them, and in a file from torch.save(), it is rebuilt by pickle's protocol. So a file can call
    the class, its `__setstate__` and `from_state` with any values: register only what is safe with
    those.

    Files call the class by `name`, or else by its module and name. To rename a class, register it
    under the old name and then under the new one.
    """
    if not callable(cls) or not hasattr(cls, "__qualname__"):
        raise TypeError(f"{cls!r:.60} is not a class or a function")
    if (to_state is None) != (from_state is None):
        raise TypeError("pass both to_state and from_state, or neither")
    name = qualified_name(cls) if name is None else name
    if name in _STANDARD or cls in _STANDARD.values():
        if to_state is None and _STANDARD.get(name) is cls:
            return cls
        raise ValueError(f"{name} is saved by libgmm itself, and cannot be redefined")
    _registered.pop(name, None)
    _registered[name] = cls
    if to_state and from_state:
        converters[cls] = Converter(name, to_state, from_state)
    return cls


def plain_state(state: Any) -> Any:
    """Refuses attributes such as `__reduce_ex__`, by which a later pickling would import code."""
    for part in state if type(state) is tuple else (state,):
        for name in part if isinstance(part, dict) else ():
            if isinstance(name, str) and name.startswith(_PICKLING_HOOKS):
                raise ValueError(f"an object may not have its own attribute {name!r}")
    return state


def _set_state(value: Any, state: Any) -> None:
    plain_state(state)
    if hasattr(type(value), "__setstate__"):
        type(value).__setstate__(value, state)
        return
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, each in (slots or {}).items():
        setattr(value, name, each)


class Allowed:
    """What one save or load may name. `device_for` maps the devices that are only arguments."""

    def __init__(self, path: str = "", device_for: Callable[[str], Any] = str) -> None:
        self._path, self._device_for = path, device_for

    @cached_property
    def _own(self) -> dict[str, Any]:
        """The program's, including those that it has given to PyTorch."""
        in_torch = module(".torch._state_types").safe_globals() if "torch" in sys.modules else {}
        return in_torch | _registered

    @cached_property
    def _torch(self) -> dict[str, Any]:
        return dict(module(".torch._state_types").ALLOWED)

    @cached_property
    def _checked(self) -> dict[str, Any]:
        return dict(module(".torch._state_types").checked(self._device_for))

    @cached_property
    def _names(self) -> dict[int, str]:
        numpy = module("._numpy_types").ALLOWED if "numpy" in sys.modules else {}
        tables = self._own, numpy, self._torch if "torch" in sys.modules else {}, _STANDARD
        return {id(each): name for table in tables for name, each in table.items()}

    def name_of(self, value: object) -> str | None:
        """Returns the name of an allowed class, function or constant."""
        return self._names.get(id(value))

    def builder(self, name: str) -> Callable[[Any, Any], Any] | None:
        """Returns the function that makes one of NumPy's objects from its arguments and state."""
        return module("._numpy_types").BUILDERS.get(name) if name.startswith("numpy.") else None

    def find(self, name: str) -> Any:
        if name in _STANDARD:
            return _STANDARD[name]
        if name.startswith("torch.") and name in self._torch:
            return self._checked.get(name, self._torch[name])
        if name in self._own:
            return self._own[name]
        if name.startswith("numpy.") and name in module("._numpy_types").CHECKED:
            return module("._numpy_types").CHECKED[name]
        raise self._unregistered(name)

    def _unregistered(self, name: str, how: str = "") -> UnregisteredError:
        return UnregisteredError(
            errno.EPERM,
            f"{self._path}: it holds {name!r:.200}, and libgmm runs no code that a file names; "
            f"pass that to libgmm.register_type(){how}, or load another part with key=",
        )

    def convert(self, name: str, state: Any) -> Any:
        if _registered.get(name) not in converters:
            raise self._unregistered(name, " with to_state and from_state")
        return converters[_registered[name]].from_state(state)

    def rebuild(
        self,
        name: str,
        is_new: bool,
        arguments: tuple[Any, ...],
        contents: Callable[[Any], Contents],
    ) -> Any:
        """Calls `name`, or its __new__(), and fills the result.

        `contents` gets the new object, which they may refer to; or None if it cannot exist yet.
        """
        if builder := self.builder(name):
            return builder(arguments, contents(None).state)
        function = self.find(name)
        if is_new and not isinstance(function, type):
            raise ValueError(f"{name} is not a class")
        value = function.__new__(function, *arguments) if is_new else function(*arguments)
        state, items, pairs = contents(value)
        # An allowed function may return an object that others use, such as a class.
        if (state is not None or items or pairs) and not self.name_of(type(value)):
            raise self._unregistered(qualified_name(type(value)))
        for item in items:
            value.append(item)
        for key, item in pairs:
            value[key] = item
        if state is not None:
            _set_state(value, state)
        return value
