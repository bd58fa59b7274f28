# SPDX-License-Identifier: MIT
"""Reads a training state that libgmm.save() wrote."""

import errno
import json
from collections.abc import Iterator
from typing import Any

from . import _loading
from ._checkpoint import Checkpoint
from ._errors import error
from ._lazy import module
from ._loading import Part
from ._source import Path
from ._state_encoder import DICTS, SEQUENCES, STRUCTURE
from ._state_reader import Request, as_format_error
from ._state_types import Allowed, Contents, plain_state
from ._tensor import Tensor

_TORCH_TENSORS = "torch.Tensor", "torch.Parameter"
_WITH_TENSOR = "bytes", "numpy.ndarray", "numpy.scalar", *_TORCH_TENSORS
_SINCE_2 = "attributes", "global", "object", "registered", "torch.Storage"


def check_version(path: Path, found: object, *known: int) -> None:
    if found not in known:
        message = f"{path}: its version is {found!r:.20}, which needs a newer libgmm"
        raise error(errno.EOPNOTSUPP, message)


def _bytes(tensor: Tensor) -> bytes:
    return bytes(tensor.storage.buffer()[tensor.offset : tensor.offset + tensor.extent])


def _tensor_names(node: Any) -> Iterator[str]:
    inside: list[Any] = []
    match node:
        case [str(tag), str(name), *_] if tag in _WITH_TENSOR:
            yield name
        case [str(tag), list(items)] if tag in SEQUENCES:
            inside = items
        case [str(tag), list(pairs), versions] if tag in DICTS:
            inside = [*(each for pair in pairs for each in pair), versions]
        case [str(tag), *parts] if tag in _SINCE_2:
            inside = parts
    for each in inside:
        yield from _tensor_names(each)


class _Decoder:
    def __init__(
        self,
        version: int,
        allowed: Allowed,
        tensors: dict[str, Tensor],
        torch_tensors: dict[str, Any],
    ) -> None:
        self.version, self.allowed = version, allowed
        self.tensors, self.torch_tensors = tensors, torch_tensors
        self.reordered: dict[object, Any] = {}
        self.storages: dict[str, Any] = {}

    def decode(self, node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case [str(tag), list(items)] if tag in SEQUENCES:
                return SEQUENCES[tag](map(self.decode, items))
            case [str(tag), list(pairs), versions] if tag in DICTS:
                result: Any = DICTS[tag]({self.decode(k): self.decode(v) for k, v in pairs})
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
                array = module(".numpy").to_numpy(self.tensors[name])
                return array if tag == "numpy.ndarray" else array[()]
            case ["torch.Size", list(sizes)]:
                return module("torch").Size(sizes)
            case ["torch.device", str(name)]:
                return module("torch").device(name)
            case ["torch.dtype", str(name)] if isinstance(
                dtype := vars(module("torch")).get(name), module("torch").dtype
            ):
                return dtype
            case ["torch.Tensor", name, bool(grad), order]:
                return self.tensor(name, order).requires_grad_(grad)
            case ["torch.Parameter", name, bool(grad), order]:
                return module("torch").nn.Parameter(self.tensor(name, order), grad)
            case _ if self.version < 2:
                pass
            case ["attributes", [str(tag), *_] as plain, attributes] if (
                tag in DICTS or tag in _TORCH_TENSORS
            ):
                result = self.decode(plain)
                vars(result).update(plain_state(self.decode(attributes)))
                return result
            case ["global", str(name)]:
                return self.allowed.find(name)
            case ["object", str(name), bool(is_new), arguments, state, items, pairs]:

                def contents(_: object) -> Contents:
                    filled = self.decode(items), list(self.decode(pairs).items())
                    return Contents(self.decode(state), *filled)

                return self.allowed.rebuild(name, is_new, self.decode(arguments), contents)
            case ["registered", str(name), state]:
                return self.allowed.convert(name, self.decode(state))
            case ["torch.Storage", data, dtype]:
                types, key = module(".torch._state_types"), repr(data)
                if key not in self.storages or self.storages[key].device.type == "meta":
                    self.storages[key] = types.storage_of(self.decode(data))
                storage = self.storages[key]
                return storage if dtype is None else types.typed(storage, self.decode(dtype))
        raise ValueError(f"{node!r:.60} is not a value that libgmm saves")

    def tensor(self, name: str, order: list[int] | None) -> Any:
        """Restores the saved layout, such as channels last, which a fused optimiser requires."""
        tensor = self.torch_tensors[name]
        if order is None or not tensor.is_contiguous():
            return tensor
        tie = tensor.data_ptr() or name, tensor.dtype, tensor.shape, *order
        if tie not in self.reordered:
            self.reordered[tie] = module(".torch._state_layout").with_dim_order(tensor, order)
        return self.reordered[tie].detach()


class StateReader:
    """A Reader whose nodes are those of the structure's JSON."""

    def __init__(self, file: Checkpoint, request: Request) -> None:
        self.file, self.path, self._request = file, file.path, request
        self._allowed = Allowed(file.path, request.device_for)
        text = _bytes(_loading.load(file, [Part(STRUCTURE)], request.options).tensors[STRUCTURE])
        with as_format_error(self.path):
            structure = json.loads(text)
            self._version = structure["version"]
            check_version(self.path, self._version, 1, 2)
            self._devices = {file.entries[k].name: v for k, v in structure["devices"].items()}
            self._aliases = structure.get("aliases", [])
            self.root = structure["state"]

    def children(self, node: Any) -> dict[Any, Any] | list[Any] | None:
        match node:
            case ["list" | "tuple", list(items)]:
                return items
            case [str(tag), list(pairs), _] if tag in DICTS:
                with as_format_error(self.path):
                    return {self.read(key): value for key, value in pairs}
            case ["attributes", plain, _]:
                return self.children(plain)
            case ["object", _, _, _, _, items, pairs]:
                return self.children(pairs) or self.children(items) or None
        return None

    def entry_of(self, node: Any) -> str | None:
        match node:
            case [str(tag), str(name), _, _] if tag in _TORCH_TENSORS and name in self._devices:
                return name
            case ["attributes", plain, _]:
                return self.entry_of(plain)
        return None

    def read(self, node: Any) -> Any:
        if isinstance(node, str | int):
            return node
        with as_format_error(self.path):
            wanted = {self.file.entries[name].name for name in _tensor_names(node)}
        # The library is fastest in the order of the data.
        names = [name for name in self.file.names if name in wanted] if wanted else []
        saved_on = {name: self._devices[name] for name in names if name in self._devices}
        rest = [Part(name) for name in names if name not in saved_on]
        tensors = _loading.load(self.file, rest, self._request.options).tensors if rest else {}
        decoder = _Decoder(self._version, self._allowed, tensors, self._torch_tensors(saved_on))
        with as_format_error(self.path):
            return decoder.decode(node)

    def _torch_tensors(self, saved_on: dict[str, str]) -> dict[str, Any]:
        if not saved_on:
            return {}
        placement, layout = module(".torch._placement"), module(".torch._state_layout")
        tensors = placement.read_entries(self.file, saved_on, self._request)
        with as_format_error(self.path):
            for group in self._aliases:
                tensors |= layout.restore_aliases(group, tensors)
        return dict(placement.relocate_tensors(tensors, saved_on, self._request))
