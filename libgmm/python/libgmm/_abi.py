# SPDX-License-Identifier: MIT
"""The ctypes declarations of every C struct and function that the package uses, by header.

Other modules import this one as `c`. Structs and functions have their C names. Where a parameter
is `to(type)`, pass the struct or the out-parameter itself. Calls release the GIL, except those of
the bridge. test_abi.py compares every declaration with the headers.
"""

import ctypes
import os
from collections.abc import Callable, Iterable
from enum import Enum, IntEnum, IntFlag
from typing import Any, TypeVar

from ._errors import error, raised_by_callback
from ._library import bridge, library, sibling
from ._reclaim import retry_on_oom

integer = ctypes.c_int
i32 = ctypes.c_int32
i64 = ctypes.c_int64
u8 = ctypes.c_uint8
u16 = ctypes.c_uint16
u32 = ctypes.c_uint32
u64 = ctypes.c_uint64
size = ctypes.c_size_t
text = ctypes.c_char_p
pointer = ctypes.c_void_p
py_object = ctypes.py_object
to = ctypes.POINTER

E = TypeVar("E", bound=type[Enum])

# What has been declared, for test_abi.py.
ENUMS: dict[type[Enum], str] = {}
FUNCTIONS: list[Any] = []


class Struct(ctypes.Structure):
    """A C struct, whose tag is the name of the class."""


class Sized(Struct):
    """An option or info struct. Its fields follow `size`, which the constructor fills in."""

    _fields_ = [("size", size)]

    def __init__(self, **values: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **values)


def fields(**types: Any) -> list[tuple[str, Any]]:
    """Returns the `_fields_` of a struct, in the order of the arguments."""
    return list(types.items())


def enum(prefix: str) -> Callable[[E], E]:
    """Declares that each member of an enum equals the C constant named `prefix` + its name."""

    def declare(cls: E) -> E:
        ENUMS[cls] = prefix
        return cls

    return declare


def function(name: str, result: Any, *parameters: Any, dll: ctypes.CDLL = library) -> Any:
    """Binds a C function whose result is returned unchecked."""
    bound = dll[name]
    bound.restype = result
    bound.argtypes = parameters
    FUNCTIONS.append(bound)
    return bound


def check(result: int, *_: object) -> int:
    """Raises if `result`, from this thread's latest call, is a negative errno."""
    if result < 0:
        message = gmm_last_error().decode(errors="replace")
        raise raised_by_callback(message) or error(-result, message)
    return result


def call(name: str, *parameters: Any, retry: bool = False) -> Any:
    """Binds a C function that raises on a negative errno. For `retry`, see retry_on_oom()."""
    bound = function(name, integer, *parameters)
    bound.errcheck = check
    return retry_on_oom(bound) if retry else bound


def array(element: Any, items: Iterable[Any]) -> Any:
    """Returns a C array of `items`."""
    values = tuple(items)
    return (element * len(values))(*values)


def encode(string: str) -> bytes:
    """Encodes a name or a label. It refuses NUL, at which C would silently end the string."""
    if not isinstance(string, str):
        raise TypeError(f"{string!r} is {type(string).__name__}, where a string is needed")
    if "\0" in string:
        raise ValueError(f"{string!r} contains a NUL character")
    return string.encode()


def path(name: "str | os.PathLike[str]") -> bytes:
    """Encodes a path. It refuses NUL, as encode() does."""
    encoded = os.fsencode(name)
    if b"\0" in encoded:
        raise ValueError(f"{name!r} contains a NUL character")
    return encoded


@enum("GMM_")
class Flag(IntEnum):
    """Flags of the C enums from which the package uses only one or two."""

    ALLOC_SCRATCH = 1
    CAST_SATURATE = 1
    ENTRY_CHECKSUMS = 1
    ENTRY_COPY = 8
    ENTRY_CRC32 = 16
    GRAPH_SAVE_TEST = 1
    GRAPH_SAVED_GLOBALS = 1
    IMPORT_OPAQUE = 1
    SHARED_REQUIRE = 1
    SHARED_DEVICE = 2
    STORE_OWN_THREAD = 1


# <libgmm/context.h>
@enum("GMM_OPEN_")
class OpenFlags(IntFlag):
    REQUIRE_MODULE = 1
    NO_MODULE = 2
    EXPORTABLE = 8
    RDMA = 16


class gmm_opts(Sized):
    _fields_ = fields(device=text, flags=u32, threads=u32, cache_bytes=u64)


class gmm_info(Sized):
    _fields_ = fields(device=text, model=text, threads=u32, module_abi=u32)


gmm_last_error = function("gmm_last_error", text)
gmm_open = call("gmm_open", to(gmm_opts), to(pointer), retry=True)
gmm_close = function("gmm_close", None, pointer)
gmm_query = call("gmm_query", pointer, to(gmm_info))


# <libgmm/storage.h>
@enum("GMM_")
class Place(IntEnum):
    HOST = 0
    DEVICE = 1


@enum("GMM_ADOPT_")
class AdoptFlags(IntFlag):
    READONLY = 1
    TRUSTED = 4


class gmm_alloc_opts(Sized):
    _fields_ = fields(label=text, origin=text, place=u32, flags=u32, stream=pointer, arena=pointer)


class gmm_adopt_opts(Sized):
    _fields_ = fields(label=text, origin=text, flags=u32, reserved=u32)


class gmm_storage_info(Sized):
    _fields_ = fields(bytes=u64, version=u64, place=u32, guarantee=u32)


gmm_alloc = call("gmm_alloc", pointer, size, to(gmm_alloc_opts), to(u64), retry=True)
gmm_adopt = call("gmm_adopt", pointer, pointer, size, to(gmm_adopt_opts), to(u64))
# Unchecked: a finalizer has no caller to raise to, and its id may belong to a forked parent.
gmm_free = function("gmm_free", integer, pointer, u64)
gmm_check = call("gmm_check", pointer, u64)
gmm_touch = call("gmm_touch", pointer, u64)
gmm_address = call("gmm_address", pointer, u64, to(pointer))
gmm_lookup = call("gmm_lookup", pointer, pointer, to(u64), to(u64))
gmm_storage_query = call("gmm_storage_query", pointer, u64, to(gmm_storage_info))


# <libgmm/pool.h> and <libgmm/arena.h>
class gmm_pool_info(Sized):
    _fields_ = fields(
        limit=u64,
        reserved=u64,
        peak_reserved=u64,
        used=u64,
        peak_used=u64,
        pending=u64,
        largest_free=u64,
        pinned=u64,
    )


class gmm_arena_opts(Sized):
    _fields_ = fields(base=u64, capacity=u64, flags=u32, reserved=u32)


# Unchecked: reclaim() may pass it a context that belongs to a forked parent.
gmm_pool_reclaim = function("gmm_pool_reclaim", integer, pointer, u32)
gmm_pool_set_limit = call("gmm_pool_set_limit", pointer, u32, u64)
gmm_pool_query = call("gmm_pool_query", pointer, u32, to(gmm_pool_info))
gmm_arena_create = call("gmm_arena_create", pointer, to(gmm_arena_opts), to(pointer))
gmm_arena_destroy = function("gmm_arena_destroy", None, pointer)

# <libgmm/tensor.h>; its dtypes are in _dtypes.py.
MAX_DIMS = 8


class gmm_tensor(Struct):
    _fields_ = fields(
        id=u64, offset=u64, dtype=u32, ndim=u32, shape=i64 * MAX_DIMS, strides=i64 * MAX_DIMS
    )


class gmm_list(Struct):
    _fields_ = fields(count=size, tensors=to(gmm_tensor), names=to(text))


_tensor, _list = to(gmm_tensor), to(gmm_list)
gmm_dtype_bits = function("gmm_dtype_bits", u32, u32)
gmm_list_release = function("gmm_list_release", None, _list)
gmm_list_digest = call("gmm_list_digest", pointer, _list, to(u64), retry=True)


# <libgmm/sleep.h>
@enum("GMM_")
class Contents(IntEnum):
    UNUSED = 2


class gmm_sleep_opts(Sized):
    _fields_ = fields(keep=_list, discard=_list, checkpoint=text, rest=u32, reserved=u32)


class gmm_arena_info(Sized):
    _fields_ = fields(
        generation=u64,
        mapped=u64,
        backups=u64,
        copied=u64,
        in_checkpoint=u64,
        asleep=u32,
        reserved=u32,
    )


gmm_arena_sleep = call("gmm_arena_sleep", pointer, to(gmm_sleep_opts))
gmm_arena_wake = call("gmm_arena_wake", pointer, retry=True)
gmm_arena_check = call("gmm_arena_check", pointer, retry=True)
gmm_check_access = call("gmm_check_access", pointer, pointer, size, u32, retry=True)
gmm_arena_declare = call("gmm_arena_declare", pointer, pointer, size)
gmm_arena_pin_backups = call("gmm_arena_pin_backups", pointer, to(gmm_sleep_opts))
gmm_arena_release_backups = call("gmm_arena_release_backups", pointer)
gmm_arena_query = call("gmm_arena_query", pointer, to(gmm_arena_info))


# <libgmm/stream.h> and <libgmm/order.h>
@enum("GMM_")
class Access(IntEnum):
    WRITE = 0
    READ = 1


class gmm_param(Struct):
    _fields_ = fields(offset=u32, access=u32, dtype=u32)


class gmm_kernel_def(Sized):
    _fields_ = fields(
        name=text,
        host=pointer,
        image=text,
        image_size=size,
        args_size=size,
        params=to(gmm_param),
        nr_params=size,
        flags=u32,
        grain=u32,
    )


gmm_stream_create = call("gmm_stream_create", pointer, pointer, to(pointer))
gmm_stream_adopt = call("gmm_stream_adopt", pointer, pointer, to(pointer))
gmm_stream_destroy = call("gmm_stream_destroy", pointer)
gmm_stream_sync = call("gmm_stream_sync", pointer)
# Unchecked, since only finalizers call it.
gmm_device_sync = function("gmm_device_sync", integer, pointer)
gmm_copy = call("gmm_copy", pointer, _tensor, _tensor)
gmm_fill = call("gmm_fill", pointer, _tensor, pointer)
gmm_kernel_register = call(
    "gmm_kernel_register", pointer, to(gmm_kernel_def), to(pointer), retry=True
)
gmm_launch = call("gmm_launch", pointer, pointer, u64, pointer, _list)


# <libgmm/cast.h>
class gmm_cast_opts(Sized):
    _fields_ = fields(flags=u32, reserved=u32)


class gmm_cast_cache_info(Sized):
    _fields_ = fields(limit=u64, results=u64, bytes=u64, hits=u64, misses=u64)


gmm_cast = call("gmm_cast", pointer, _tensor, _tensor, to(gmm_cast_opts))
gmm_cast_cached = call(
    "gmm_cast_cached", pointer, _list, u32, to(gmm_cast_opts), to(_list), retry=True
)
gmm_cast_cache_set_limit = call("gmm_cast_cache_set_limit", pointer, u32, u64)
gmm_cast_cache_query = call("gmm_cast_cache_query", pointer, u32, to(gmm_cast_cache_info))


# <libgmm/checkpoint.h>
class gmm_entry(Sized):
    _fields_ = fields(
        name=text,
        shape=to(i64),
        bytes=u64,
        dtype=u32,
        ndim=u32,
        file=text,
        view_of=text,
        flags=u32,
        reserved=u32,
        offset=u64,
        strides=to(i64),
        file_offset=u64,
        data_index=size,
    )


gmm_checkpoint_open = call("gmm_checkpoint_open", text, to(pointer))
gmm_checkpoint_locate = call("gmm_checkpoint_locate", text, text, pointer, size)
gmm_checkpoint_open_memory = call("gmm_checkpoint_open_memory", pointer, size, to(pointer))
gmm_checkpoint_close = function("gmm_checkpoint_close", None, pointer)
gmm_checkpoint_entry = call("gmm_checkpoint_entry", pointer, size, to(gmm_entry))
gmm_checkpoint_find = call("gmm_checkpoint_find", pointer, text, to(size))
gmm_checkpoint_read = call("gmm_checkpoint_read", pointer, size, u64, pointer, size, u32)
gmm_checkpoint_read_file = call("gmm_checkpoint_read_file", pointer, u64, pointer, size, to(u64))
gmm_checkpoint_digest = call("gmm_checkpoint_digest", pointer, to(u64))
gmm_checkpoint_metadata = call(
    "gmm_checkpoint_metadata", pointer, size, to(text), to(pointer), to(size)
)


# <libgmm/store.h>
store_open = ctypes.CFUNCTYPE(integer, pointer, text, to(size), to(u64))
store_read = ctypes.CFUNCTYPE(integer, pointer, size, pointer, size, u64)
store_describe = ctypes.CFUNCTYPE(pointer, pointer)


class gmm_store(Sized):
    _fields_ = fields(
        arg=pointer,
        open=store_open,
        read=store_read,
        close=pointer,
        describe=store_describe,
        stop=to(integer),
        depth=u32,
        flags=u32,
    )


gmm_checkpoint_open_store = call("gmm_checkpoint_open_store", to(gmm_store), text, to(pointer))
gmm_redact = function("gmm_redact", text, text, pointer, size)


# <libgmm/load.h>
@enum("GMM_LOAD_")
class LoadFlags(IntFlag):
    NO_VERIFY = 1
    BUFFERED = 4
    CONVERT = 8
    SATURATE = 16
    DIRECT = 32
    MAP = 64
    ONE_PASS = 128


class gmm_part(Struct):
    _fields_ = fields(name=text, sliced=u32, dim=u32, start=i64, stop=i64)


class gmm_load_opts(Sized):
    _fields_ = fields(
        place=u32,
        flags=u32,
        dtype=u32,
        reserved=u32,
        parts=to(gmm_part),
        nr_parts=size,
        progress=pointer,
        progress_arg=pointer,
        arena=pointer,
        dtypes=to(u32),
    )


_load_opts = to(gmm_load_opts)
gmm_checkpoint_load = call(
    "gmm_checkpoint_load", pointer, pointer, _load_opts, to(_list), retry=True
)
gmm_checkpoint_load_into = call("gmm_checkpoint_load_into", pointer, pointer, _list, _load_opts)
gmm_checkpoint_verify = call("gmm_checkpoint_verify", pointer, pointer, _load_opts)
gmm_checkpoint_exemption = call("gmm_checkpoint_exemption", pointer, size, to(u32))


# <libgmm/loader.h>
class gmm_loader_opts(Sized):
    _fields_ = fields(budget=u64)


gmm_loader_open = call(
    "gmm_loader_open", pointer, pointer, _load_opts, to(gmm_loader_opts), to(pointer)
)
gmm_loader_next = call("gmm_loader_next", pointer, integer, to(_list))
gmm_loader_close = function("gmm_loader_close", None, pointer)


# <libgmm/save.h>
@enum("GMM_SAVE_")
class SaveFlags(IntFlag):
    NO_CHECKSUMS = 1
    NO_SYNC = 2
    KEEP_VIEWS = 4
    TIES_ONCE = 8


@enum("GMM_SAVED_")
class SaveCaveats(IntFlag):
    NOT_ATOMIC = 1
    BLOCKING = 2


class gmm_save_opts(Sized):
    _fields_ = fields(
        metadata=to(text),
        flags=u32,
        reserved=u32,
        shard_size=u64,
        snapshot_bytes=u64,
        progress=pointer,
        progress_arg=pointer,
        caveats=to(u32),
        index_extras=text,
    )


gmm_save = call("gmm_save", pointer, text, _list, to(gmm_save_opts))
gmm_save_memory = call("gmm_save_memory", pointer, _list, to(gmm_save_opts), pointer, to(size))
gmm_save_async = call("gmm_save_async", pointer, text, _list, to(gmm_save_opts), to(pointer))
gmm_saving_poll = function("gmm_saving_poll", integer, pointer)
gmm_saving_wait = call("gmm_saving_wait", pointer)


# <libgmm/shared.h>
class gmm_shared_opts(Sized):
    _fields_ = fields(folder=text, budget=u64, flags=u32, reserved=u32)


class gmm_shared_info(Sized):
    _fields_ = fields(
        reason=text, bytes=u64, outcome=u32, fd=i32, offset=u64, holders=u32, has_builder=u32
    )


gmm_shared_load = call("gmm_shared_load", pointer, text, _load_opts, to(gmm_shared_opts), to(_list))
gmm_shared_query = call("gmm_shared_query", _list, to(gmm_shared_info))
gmm_parse_size = call("gmm_parse_size", text, to(u64))


# <libgmm/capture.h> and <libgmm/graph.h>
@enum("GMM_ROLE_")
class Role(IntEnum):
    AUTO = 0
    INPUT = 1
    OUTPUT = 2
    WEIGHT = 3
    STATE = 4
    SCRATCH = 5


@enum("GMM_BOUND_")
class Bound(IntEnum):
    IN_PLACE = 1
    BY_COPY = 2


class gmm_capture_opts(Sized):
    _fields_ = fields(roles=to(u32), area=pointer)


class gmm_binding(Sized):
    _fields_ = fields(
        name=text, tensor=gmm_tensor, access=u32, role=u32, place=u32, reserved=u32, slot=gmm_tensor
    )


class gmm_bind_opts(Sized):
    _fields_ = fields(flags=u32, reserved=u32, how=to(u32))


gmm_capture_begin = call("gmm_capture_begin", pointer)
gmm_capture_scratch = call("gmm_capture_scratch", pointer, u32, u32, u32, to(i64), _tensor)
gmm_capture_end = call("gmm_capture_end", pointer, _list, to(gmm_capture_opts), to(pointer))
gmm_graph_binding = call("gmm_graph_binding", pointer, size, to(gmm_binding))
gmm_graph_bind = call("gmm_graph_bind", pointer, _list, to(gmm_bind_opts), retry=True)
gmm_graph_check = call("gmm_graph_check", pointer, pointer, pointer)
gmm_graph_launch = call("gmm_graph_launch", pointer, pointer)
gmm_graph_destroy = function("gmm_graph_destroy", None, pointer)


# <libgmm/graph_file.h>
@enum("GMM_GRAPH_LOAD_")
class GraphLoadFlags(IntFlag):
    ANY_DEVICE = 1
    TEST = 2


class gmm_graph_load_opts(Sized):
    _fields_ = fields(name=text, area=pointer, flags=u32, reserved=u32, weights=pointer)


class gmm_graph_save_opts(Sized):
    _fields_ = fields(flags=u32, reserved=u32, caveats=to(u32))


class gmm_graphs(Struct):
    _fields_ = fields(count=size, graphs=to(pointer), names=to(text))


_graph_opts, _graphs = to(gmm_graph_load_opts), to(gmm_graphs)
gmm_graph_load = call("gmm_graph_load", pointer, text, _graph_opts, to(pointer), retry=True)
gmm_graph_save = call("gmm_graph_save", pointer, text, pointer)
gmm_graphs_load = call("gmm_graphs_load", pointer, text, _graph_opts, to(_graphs), retry=True)
gmm_graphs_save = call("gmm_graphs_save", _graphs, text, to(gmm_graph_save_opts), retry=True)
gmm_graphs_release = function("gmm_graphs_release", None, _graphs)


# <libgmm/import.h>
class gmm_site(Struct):
    _fields_ = fields(kernel=text, offset=u64)


class gmm_extent(Struct):
    _fields_ = fields(start=u64, bytes=u64)


class gmm_operator(Struct):
    _fields_ = fields(
        before=to(pointer), nr_before=size, last=pointer, memory=to(gmm_extent), nr_memory=size
    )


class gmm_operators(Struct):
    _fields_ = fields(
        each=to(gmm_operator),
        count=size,
        kernels=to(text),
        temporaries=to(gmm_extent),
        nr_temporaries=size,
    )


class gmm_import_opts(Sized):
    _fields_ = fields(
        roles=to(u32),
        ignored=to(gmm_site),
        nr_ignored=size,
        flags=u32,
        reserved=u32,
        operators=to(gmm_operators),
    )


gmm_graph_import = call(
    "gmm_graph_import", pointer, pointer, _list, to(gmm_import_opts), to(pointer), retry=True
)
# Unchecked: an error must not break a capture that may never be imported.
gmm_import_position = function(
    "gmm_import_position", integer, pointer, pointer, to(to(pointer)), to(size)
)
pointer_fn = ctypes.CFUNCTYPE(None, pointer, text, u64, size)
gmm_import_list_pointers = call(
    "gmm_import_list_pointers", pointer, pointer, to(gmm_operators), pointer_fn, pointer
)


# bridge.h
@enum("GMM_PY_PROBE_")
class ProbeKind(IntEnum):
    BYTES = 0
    ATTRIBUTE = 1
    ITEM = 2


class gmm_py_probe(Struct):
    _fields_ = fields(at=pointer, key=pointer, size=u32, kind=u32)


class dl_tensor(Struct):
    _fields_ = fields(
        data=pointer,
        device_type=i32,
        device_id=i32,
        ndim=i32,
        code=u8,
        bits=u8,
        lanes=u16,
        shape=to(i64),
        strides=to(i64),
        byte_offset=u64,
    )


class gmm_py_progress(Struct):
    _fields_ = fields(done=u64, total=u64, stop=integer)


gmm_py_store_progress = function("gmm_py_store_progress", integer, pointer, u64, u64, dll=bridge)
gmm_py_unchanged = function("gmm_py_unchanged", integer, pointer, size, text, dll=bridge)
gmm_py_fail_at_exit = function("gmm_py_fail_at_exit", None, integer, dll=bridge)
gmm_py_own_id = function("gmm_py_own_id", py_object, py_object, pointer, u64, integer, dll=bridge)
gmm_py_export = function("gmm_py_export", py_object, py_object, to(dl_tensor), integer, dll=bridge)
gmm_py_keep = function("gmm_py_keep", py_object, py_object, dll=bridge)
gmm_py_array_interface = function("gmm_py_array_interface", py_object, py_object, dll=bridge)
gmm_py_entry = function("gmm_py_entry", py_object, pointer, size, dll=bridge)
gmm_py_find_entry = function("gmm_py_find_entry", py_object, pointer, text, dll=bridge)
gmm_py_entry_names = function("gmm_py_entry_names", py_object, pointer, dll=bridge)
gmm_py_entry_sizes = function("gmm_py_entry_sizes", py_object, pointer, _load_opts, dll=bridge)
gmm_py_name_parts = function("gmm_py_name_parts", None, to(gmm_part), size, text, dll=bridge)
gmm_py_names = function("gmm_py_names", py_object, _list, dll=bridge)
gmm_py_export_list = function(
    "gmm_py_export_list", py_object, py_object, pointer, pointer, _list, pointer, dll=bridge
)


class TorchShim:
    """Opens libgmm_torch.so, which only MemPools need and a build without CUDA does not have."""

    def __init__(self) -> None:
        self.path = sibling("libgmm_torch.so")
        dll = ctypes.CDLL(self.path)
        self.open = function("gmm_torch_open", integer, pointer, to(gmm_alloc_opts), dll=dll)
        self.retire = function("gmm_torch_retire", None, integer, integer, dll=dll)
        self.count_captures = function("gmm_torch_count_captures", None, integer, dll=dll)
        self.close = function("gmm_torch_close", integer, integer, integer, dll=dll)
        self.error = function("gmm_torch_error", integer, integer, integer, text, size, dll=dll)
