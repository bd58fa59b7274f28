# SPDX-License-Identifier: MIT
"""Saves and loads a whole training state as one checkpoint, without pickle.

Its structure is JSON, stored in a tensor so that checksums cover it. None, booleans, integers,
finite floats and strings are plain JSON, and any other value is an array that starts with a type
tag. A load constructs only the types that are listed here.
"""

from __future__ import annotations

import errno
import importlib
import json
import math
import os
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from . import _loading, _saving
from ._checkpoint import Checkpoint, Path
from ._context import default_context
from ._dtypes import DType
from ._errors import Error, FormatError, NotFoundError, error
from ._loading import Options, Part
from ._reclaim import out_of_memory
from ._saving import SaveOptions
from ._storage import Storage
from ._tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

STRUCTURE = "libgmm.state"
VERSION = 1

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_DICTS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}

# A save to a directory would replace the _REPLACED files, and hide any _WEIGHTS from loaders.
_REPLACED = ("model.safetensors", "model.safetensors.index.json")
_WEIGHTS = re.compile(
    r"(|pytorch_|adapter_|diffusion_pytorch_)model(\.\w+)?\.(safetensors|bin)"
    r"(\.index(\.\w+)?\.json)?"
)

_DECODE_ERRORS = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError
_state_saves: WeakSet[Future[None]] = WeakSet()

KeyPath = tuple[object, ...]


def _module(name: str) -> Any:
    """Imports lazily, so that only a state with a framework's values needs that framework."""
    return importlib.import_module(name, __package__)


def _tensor_of(data: bytes) -> Tensor:
    storage = Storage.alloc(default_context(), len(data))
    storage.buffer()[:] = data
    return Tensor(storage, DType.U8, (len(data),), (1,))


def _format_keys(where: KeyPath) -> str:
    return "state" + "".join(f"[{key!r}]" for key in where)


class _Encoder:
    def __init__(self) -> None:
        self.names = {STRUCTURE, "__metadata__"}
        self.tensors: dict[str, Tensor] = {}
        self.torch_tensors: dict[str, Any] = {}
        self.ancestors: set[int] = set()

    def name(self, where: KeyPath) -> str:
        """Returns a unique, readable tensor name. A load takes it from the structure."""
        stem = ".".join(map(str, where)).encode(errors="replace").decode().replace("\0", "?")
        name = stem or "state"
        while name in self.names:
            name = f"{stem}#{len(self.names)}" if name == stem else name + "#"
        self.names.add(name)
        return name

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
        if kind in _SEQUENCES.values() or kind in _DICTS.values():
            if id(value) in self.ancestors:
                raise ValueError(f"{_format_keys(where)} contains itself")
            self.ancestors.add(id(value))
            encoded = self.container(value, where)
            self.ancestors.remove(id(value))
            return encoded
        foreign = self.from_numpy(value, where) or self.from_torch(value, where)
        if not foreign:
            raise TypeError(
                f"{_format_keys(where)} is {kind.__module__}.{kind.__qualname__}, which cannot be "
                "saved without pickle; turn it into dicts, lists, numbers, strings and tensors"
            )
        return foreign

    def container(self, value: Any, where: KeyPath) -> list[Any]:
        tag = type(value).__name__
        if tag in _SEQUENCES:
            return [tag, [self.encode(item, (*where, at)) for at, item in enumerate(value)]]
        pairs = [[self.encode(k, where), self.encode(v, (*where, k))] for k, v in value.items()]
        # A model's state_dict() keeps its modules' versions in `_metadata`.
        return [tag, pairs, self.encode(getattr(value, "_metadata", None), (*where, "_metadata"))]

    def from_numpy(self, value: Any, where: KeyPath) -> list[Any] | None:
        numpy = sys.modules.get("numpy")
        if not numpy or not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
            return None
        name = self.name(where)
        self.tensors[name] = _module(".numpy").from_numpy(name, value)
        return ["numpy.ndarray" if type(value) is numpy.ndarray else "numpy.scalar", name]

    def from_torch(self, value: Any, where: KeyPath) -> list[Any] | None:
        torch, kind = sys.modules.get("torch"), type(value)
        if not torch:
            return None
        if kind is torch.Size:
            return ["torch.Size", list(value)]
        if kind in (torch.dtype, torch.device):
            return [f"torch.{kind.__name__}", str(value).removeprefix("torch.")]
        if kind not in (torch.Tensor, torch.nn.Parameter):
            return None
        name = self.name(where)
        self.torch_tensors[name] = value
        order = _module(".torch._state_layout").dim_order(value)
        return [f"torch.{kind.__name__}", name, value.requires_grad, order]


def _flatten(state: object) -> dict[str, Tensor]:
    encoder = _Encoder()
    root = encoder.encode(state, ())
    tensors = encoder.tensors
    devices = {name: str(tensor.device) for name, tensor in encoder.torch_tensors.items()}
    structure = {"version": VERSION, "devices": devices, "state": root}
    if devices:
        tensors |= _module(".torch._save_file").prepare_save(encoder.torch_tensors)
        if aliases := list(_module(".torch._state_layout").find_aliases(encoder.torch_tensors)):
            structure["aliases"] = aliases
    # Once escaped, two surrogates would be read back as one character.
    text = json.dumps(structure, ensure_ascii=False).encode(errors="surrogatepass")
    return tensors | {STRUCTURE: _tensor_of(text)}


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


def save(
    state: object,
    path: Path,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves nested dicts, lists and tuples of tensors and scalars, atomically."""
    _check_directory(path)
    _saving.save_file(_flatten(state), path, metadata, options)


def save_async(
    state: object,
    path: Path,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> Future[None]:
    """save() from a snapshot, in the background. The state may be changed on return."""
    _check_directory(path)
    saving = _saving.save_file_async(_flatten(state), path, metadata, options)
    _state_saves.add(saving)
    return saving


def _bytes(tensor: Tensor) -> bytes:
    return bytes(tensor.storage.buffer()[tensor.offset : tensor.offset + tensor.extent])


class _Decoder:
    def __init__(self, tensors: dict[str, Tensor], torch_tensors: dict[str, Any]) -> None:
        self.tensors, self.torch_tensors = tensors, torch_tensors
        self.reordered: dict[object, Any] = {}

    def decode(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case [str(tag), list(items)] if tag in _SEQUENCES:
                return _SEQUENCES[tag](map(self.decode, items))
            case [str(tag), list(pairs), versions] if tag in _DICTS:
                result: Any = _DICTS[tag]({self.decode(k): self.decode(v) for k, v in pairs})
                if versions is not None:
                    result._metadata = self.decode(versions)
                return result
            case ["float", str(text)]:
                return float(text)
            case ["complex", real, imaginary]:
                return complex(self.decode(real), self.decode(imaginary))
            case ["bytes", name]:
                return _bytes(self.tensors[name])
            case ["numpy.ndarray" | "numpy.scalar" as tag, name]:
                array = _module(".numpy").to_numpy(self.tensors[name])
                return array if tag == "numpy.ndarray" else array[()]
            case ["torch.Size", list(sizes)]:
                return _module("torch").Size(sizes)
            case ["torch.device", str(name)]:
                return _module("torch").device(name)
            case ["torch.dtype", str(name)] if isinstance(
                dtype := vars(_module("torch")).get(name), _module("torch").dtype
            ):
                return dtype
            case ["torch.Tensor", name, bool(grad), order]:
                return self.tensor(name, order).requires_grad_(grad)
            case ["torch.Parameter", name, bool(grad), order]:
                return _module("torch").nn.Parameter(self.tensor(name, order), grad)
        raise ValueError(f"{node!r:.60} is not a value that libgmm saves")

    def tensor(self, name: str, order: list[int] | None) -> Any:
        """Restores the saved layout, such as channels last, which a fused optimiser requires."""
        tensor = self.torch_tensors[name]
        if order is None or not tensor.is_contiguous():
            return tensor
        tie = tensor.data_ptr(), tensor.dtype, tensor.shape, *order
        if tie not in self.reordered:
            self.reordered[tie] = _module(".torch._state_layout").with_dim_order(tensor, order)
        return self.reordered[tie].detach()


def check_version(path: Path, found: object, known: int) -> None:
    if found != known:
        message = f"{path}: its version is {found!r:.20}, which needs a newer libgmm"
        raise error(errno.EOPNOTSUPP, message)


def load(path: Path, device: Any = None, *, verify: bool = True) -> Any:
    """Loads what save() has saved.

    Tensors return to their devices. `device` replaces any device but the CPU, so that RNG states
    and an optimiser's step counts stay where PyTorch needs them.
    """
    options = Options(verify=verify)
    with Checkpoint(path) as file:
        if verify:
            file.check_header()
        if STRUCTURE not in file.entries:
            raise error(errno.EBADMSG, f"{file.path}: it is not a training state; use load_file()")
        text = _bytes(_loading.load(file, [Part(STRUCTURE)], options).tensors[STRUCTURE])
        with _as_format_error(file):
            structure = json.loads(text)
            check_version(file.path, structure["version"], VERSION)
            places: dict[Any, list[Part]] = defaultdict(list)
            for name, saved_on in structure["devices"].items():
                part = Part(file.entries[name].name)
                places[saved_on if device is None or saved_on == "cpu" else device].append(part)
        torch_tensors = {}
        for place, parts in places.items():
            try:
                torch_tensors.update(_module(".torch._load_file").read(file, parts, options, place))
            except Error as cause:
                if cause.errno != errno.ENODEV:
                    raise
                raise error(cause.errno, f"{cause}; device='cpu' loads it without a GPU") from None
        rest = [Part(name) for name in file.entries if name not in torch_tensors]
        tensors = _loading.load(file, rest, options).tensors
        with _as_format_error(file):
            for group in structure.get("aliases", []):
                layout = _module(".torch._state_layout")
                torch_tensors |= layout.restore_aliases(group, torch_tensors)
            return _Decoder(tensors, torch_tensors).decode(structure["state"])


@contextmanager
def _as_format_error(file: Checkpoint) -> Iterator[None]:
    try:
        yield
    except out_of_memory():
        raise
    except _DECODE_ERRORS as cause:
        message = f"{file.path}: its training state cannot be restored: {cause!r}"
        raise error(errno.EBADMSG, message) from cause
