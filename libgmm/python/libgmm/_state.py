# SPDX-License-Identifier: MIT
"""save() and load() of a whole training state, which stand in for PyTorch's without pickle."""

from __future__ import annotations

import errno
import functools
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any, ParamSpec, TypeVar
from weakref import WeakSet

from . import _saving
from ._checkpoint import Checkpoint, Path
from ._errors import FormatError, NotFoundError, error
from ._loading import Options
from ._open_state import open_state
from ._progress import Progress, metered
from ._saving import SaveOptions
from ._source import Source
from ._state_encoder import STRUCTURE, flatten
from ._state_reader import Request, key_path, read_at

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")

# A save to a directory would replace the _REPLACED files, and hide any _WEIGHTS from loaders.
_REPLACED = ("model.safetensors", "model.safetensors.index.json")
_WEIGHTS = re.compile(
    r"(|pytorch_|adapter_|diffusion_pytorch_)model(\.\w+)?\.(safetensors|bin)"
    r"(\.index(\.\w+)?\.json)?"
)

_TORCH_NAMES = {"obj": "state", "f": "path"}
_PICKLE_OPTIONS = (
    "pickle_module",
    "pickle_protocol",
    "_use_new_zipfile_serialization",
    "_disable_byteorder_record",
)

_state_saves: WeakSet[Future[None]] = WeakSet()


def _with_torch_arguments(call: Callable[P, T]) -> Callable[P, T]:
    """Accepts PyTorch's names for the first arguments, and ignores its options for pickle."""

    @functools.wraps(call)
    def translated(*args: Any, **keywords: Any) -> T:
        if len(args) > 2 and isinstance(args[2], ModuleType):
            args = args[:2]
        for theirs, ours in _TORCH_NAMES.items():
            if theirs in keywords and ours not in keywords:
                keywords[ours] = keywords.pop(theirs)
        return call(*args, **{k: v for k, v in keywords.items() if k not in _PICKLE_OPTIONS})

    return translated


def _check_directory(path: Path) -> None:
    """Raises if a save to this directory would replace or hide a model's weights."""
    directory = os.fsdecode(path)
    wait([saving for saving in _saving.pending_at(path) if saving not in _state_saves])
    names = os.listdir(directory) if os.path.isdir(directory) else []
    found = sorted(filter(_WEIGHTS.fullmatch, names), key=lambda name: name not in _REPLACED)
    if not found:
        return
    cause = f"it is a model's directory, with {found[0]}"
    if found[0] in _REPLACED:
        try:
            with Checkpoint(directory) as file:
                if STRUCTURE in file.entries:
                    return
        except (FormatError, NotFoundError) as failure:
            cause = f"it may be a model's directory ({failure})"
    example = os.path.join(directory, "state.safetensors")
    raise error(errno.EISDIR, f"cannot save {directory}: {cause}; name a file, such as {example}")


@_with_torch_arguments
def save(
    state: object,
    path: Path | IO[bytes],
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves nested containers of tensors and other values: atomically, or to a file object.

    A state may contain the following, also as keys, and each is restored with its type. Anything
    else, including a subclass, fails the save with an error that names its position in the state.
    As in PyTorch, a subclass of Parameter comes back as a plain one.

    - dict, OrderedDict, Counter, defaultdict, list, tuple, deque, set, frozenset,
      argparse.Namespace and SimpleNamespace
    - None, bool, int, float, complex, str, bytes, bytearray and paths
    - NumPy's arrays, scalars and dtypes. Arrays come back in the machine's byte order.
    - Tensors and parameters of any dtype, including sparse, quantised, nested and meta ones;
      storages, sizes, dtypes, devices, layouts, quantisation schemes and `torch.__version__`
    - Whatever register_type(), torch.serialization.add_safe_globals() or safe_globals() has
      allowed. Jagged tensors need that in the releases of PyTorch that do not allow them by
      default.

    Tensors keep their device, `requires_grad`, a layout such as channels last, and their overlaps
    in memory. Each is stored whole, unless you pass `keep_views`. Attributes of a tensor or an
    OrderedDict are kept; one that cannot be saved is left out with a warning. Unlike torch.save(),
    this applies a lazy conj(), stores a container that occurs twice as two, and refuses one that
    contains itself.

    `path` may be a directory, unless that holds a model: a model.safetensors or an index that is
    not a training state, or the weights of a pytorch_model.bin, an adapter or a diffusers model.
    Such a save raises EISDIR and changes nothing; name a file in the directory instead. A binary
    file object is written at its current position, not atomically, after the whole file has been
    built in memory.

    `options` are those of libgmm.torch.save_file(). PyTorch's names `obj` and `f` are accepted. So
    are `pickle_module`, `pickle_protocol` and `_use_new_zipfile_serialization`, which change
    nothing.
    """
    if isinstance(path, str | bytes | os.PathLike):
        _check_directory(path)
        _saving.save_file(flatten(state), path, metadata, options)
    else:
        _saving.save_stream(flatten(state), path, metadata, options)


@_with_torch_arguments
def save_async(
    state: object,
    path: Path | IO[bytes],
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> Future[None]:
    """save() from a snapshot, in the background. The state may be changed on return.

    A file object is written before the call returns, so it may be closed then.

    It returns a concurrent.futures.Future. Saves to one path commit in the order of the calls, and
    the interpreter waits for them at exit. An error that neither result() nor exception() has
    retrieved is raised by the next save, which writes nothing. If there is no next save, it is
    logged and an exit status of 0 becomes 1.
    """
    saving: Future[None]
    if isinstance(path, str | bytes | os.PathLike):
        _check_directory(path)
        saving = _saving.save_file_async(flatten(state), path, metadata, options)
        _state_saves.add(saving)
    else:
        save(state, path, metadata, **options)
        saving = Future()
        saving.set_result(None)
    return saving


@_with_torch_arguments
def load(
    path: Source,
    device: Any = None,
    *,
    map_location: Any = None,
    key: Any = None,
    variant: str | None = None,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    resizable: bool = False,
    verify: bool = True,
    encoding: str = "utf-8",
    progress: Progress = False,
) -> Any:
    """Loads what save() or torch.save() has saved, zip or legacy. No file can run code.

    It restores the nesting, shared storage and other values. `path` may be a binary file object, at
    its current position. Shards with an index are for load_file().

    - `map_location`: As in PyTorch, a device, a dict from saved devices to new ones, or a function
      of a storage and its saved device. "meta" reads none of PyTorch's tensors. By default tensors
      return to their devices.
    - `device`: For a file from save(), it replaces any device but the CPU, so that RNG states and
      an optimiser's step counts stay where PyTorch needs them. For a file from torch.save(), and as
      a dict or a function, it is `map_location`.
    - `key`: Returns one part, and reads no other tensor: "model", or a list of nested keys and
      indices such as `["optimiser", "state", 0]`. A missing one is a KeyError.
    - `mmap`: Maps the file, as load_file() does with `backend="mmap"`.
    - `encoding`: That of the strings in a pickle from Python 2.
    - `variant`, `resizable`, `verify`, `progress`: As for load_file(). As in PyTorch, no load
      checks a zip archive's CRCs.

    PyTorch's name `f` is accepted. So are `weights_only` and `pickle_module`, which change nothing.

    A class that save() does not list and register_type() has not added raises an Error with EPERM
    that names it. That is also a pickle.UnpicklingError. The other parts of the state still load
    with `key`. An object's own pickling hook, such as `__reduce_ex__`, raises FormatError.
    """
    if device is not None and map_location is not None:
        raise TypeError("pass device or map_location, not both")
    if callable(device) or isinstance(device, Mapping):
        device, map_location = None, device
    with metered(progress, "Loading", path) as meter:
        options = Options(verify=verify, backend="mmap" if mmap else "pread", meter=meter)
        request = Request(options, device, map_location, resizable, encoding)
        with open_state(path, variant, request) as saved:
            if isinstance(saved, Checkpoint):
                message = f"{saved.path}: it is not a training state; use load_file()"
                raise error(errno.EBADMSG, message)
            return read_at(saved, key_path(key))
