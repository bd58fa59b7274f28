# SPDX-License-Identifier: MIT
"""Loads the library, and lets each module declare the part of the C API that it uses.

    class gmm_cast_opts(c.Sized):           # named as in C; Sized fills in `size`
        _fields_ = [("size", c.size), ("flags", c.u32), ("reserved", c.u32)]

    @c.enum("GMM_CAST_")                    # the prefix of the members' names in C
    class CastFlags(enum.IntFlag):
        SATURATE = 1

    gmm_touch = c.call("gmm_touch", c.pointer, c.u64)   # raises on a negative errno
    gmm_close = c.function("gmm_close", None, c.pointer)    # any other result

Pass a struct or an out-parameter as it is where the argument is `c.to(type)`. Calls release the
GIL. A test compares all that is declared here with the headers.
"""

import ctypes
import os
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from ._errors import Error, error
from ._version import __version__

integer = ctypes.c_int
i32 = ctypes.c_int32
i64 = ctypes.c_int64
u32 = ctypes.c_uint32
u64 = ctypes.c_uint64
size = ctypes.c_size_t
text = ctypes.c_char_p
pointer = ctypes.c_void_p
to = ctypes.POINTER

E = TypeVar("E", bound=type[Enum])

ENUMS: dict[type[Enum], str] = {}
FUNCTIONS: list[Any] = []

PATH = Path(os.environ.get("GMM_LIBRARY") or Path(__file__).parent / "lib/libgmm.so.1").absolute()


def beside(name: str) -> Path:
    """Where a shim such as libgmm_torch.so lies."""
    return PATH.with_name(name)


def _open() -> tuple[ctypes.CDLL, ctypes.PyDLL]:
    """The bridge lies beside the library and has no stable ABI, so no other release will do."""
    try:
        library = ctypes.CDLL(str(PATH))
        library.gmm_version.restype = text
        if (version := library.gmm_version().decode()) == __version__:
            return library, ctypes.PyDLL(str(beside("libgmm_python.so")))
        cause = f"{PATH} is release {version}, and this package is {__version__}"
    except (AttributeError, OSError) as failure:
        cause = str(failure)
    raise ImportError(
        f"{cause}; install libgmm with pip, or set GMM_LIBRARY to the libgmm.so that make has built"
    )


library, bridge = _open()


class Struct(ctypes.Structure):
    """A C struct, whose tag is the name of the class."""


class Sized(Struct):
    """An option or info struct, which starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


def enum(prefix: str) -> Callable[[E], E]:
    """Declares that each member is the C constant of its name behind `prefix`."""

    def declare(cls: E) -> E:
        ENUMS[cls] = prefix
        return cls

    return declare


def function(name: str, result: Any, *arguments: Any, dll: ctypes.CDLL = library) -> Any:
    """A C function whose result is returned as it is."""
    found = dll[name]
    found.restype = result
    found.argtypes = arguments
    FUNCTIONS.append(found)
    return found


_last_error = function("gmm_last_error", text)


def failure(result: int) -> Error:
    """The exception for the negative errno that this thread's latest call has returned."""
    return error(-result, _last_error().decode(errors="replace"))


def _check(result: int, *_: object) -> int:
    if result < 0:
        raise failure(result)
    return result


def call(name: str, *arguments: Any, dll: ctypes.CDLL = library) -> Any:
    """A C function that returns a negative errno on failure, which is raised."""
    found = function(name, integer, *arguments, dll=dll)
    found.errcheck = _check
    return found


def encode(string: str) -> bytes:
    """A name or a label for C, where a NUL would silently end it."""
    if not isinstance(string, str):
        raise TypeError(f"{string!r} is {type(string).__name__}, where a string is needed")
    if "\0" in string:
        raise ValueError(f"{string!r} holds a NUL character")
    return string.encode()


def path(name: "str | os.PathLike[str]") -> bytes:
    """A path for C."""
    encoded = os.fsencode(name)
    if b"\0" in encoded:
        raise ValueError(f"{name!r} holds a NUL character")
    return encoded
