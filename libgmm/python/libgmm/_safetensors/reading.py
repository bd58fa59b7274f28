# SPDX-License-Identifier: MIT
"""The replacements for safetensors.safe_open and safetensors.deserialize."""

import ctypes
import os
from collections.abc import Callable
from functools import wraps
from typing import IO, Any, ParamSpec, TypeVar

from .. import _abi as c
from .._checkpoint import Checkpoint, Entry, Path
from .._errors import Error
from .._framework import framework_for
from .._lazy import module
from .._loading import Options
from .._reader import FileReader
from . import switch
from .stored import HEAD_BYTES, StoredFile

P = ParamSpec("P")
T = TypeVar("T")

_TORCH, _NUMPY = ("pt", "torch", "pytorch"), ("np", "numpy")


def _with_reference_errors(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except MemoryError:
            raise
        except Error as failure:
            raise switch.refusal(failure) from failure

    return call


class _CopyingReader(FileReader):
    """gmm's own safe_open, whose results never share memory."""

    def __init__(
        self, file: IO[bytes], head: bytes, verify: bool, framework: str, device: Any
    ) -> None:
        checkpoint = Checkpoint(file.name.replace("://", ":/"))  # the same path, and never a URL
        self.stored = StoredFile(checkpoint, head, verify)
        super().__init__(checkpoint, Options(verify=verify), framework_for(framework, device))

    def tensors(self) -> dict[str, Any]:
        if self.stored.has_views:
            return {name: self.tensor(name) for name in self.stored.names}
        return super().tensors()

    def slice(self, entry: Entry, index: Any) -> Any:
        try:
            return super().slice(entry, index)
        except IndexError as failure:
            raise switch.refusal(f"{self.file.path}: {failure}") from failure


def _torch_device(device: object) -> Any:
    try:
        # To the reference, "cuda" is the first GPU and not the current one.
        return module("torch").device("cuda:0" if device == "cuda" else device)
    except (RuntimeError, TypeError) as failure:
        raise switch.refusal(f"device {device} is invalid") from failure


def _open_reader(file: IO[bytes], framework: str, device: Any, backend: str, verify: bool) -> Any:
    head = os.pread(file.fileno(), HEAD_BYTES, 0)
    if framework in _NUMPY:
        if device != "cpu":
            raise switch.refusal(f"device {device} is not supported for NumPy")
        return _CopyingReader(file, head, verify, framework, device)
    device = _torch_device(device)
    # ROCm's devices are called "cuda" too, and PyTorch has to copy to those.
    is_cuda = device.type == "cuda" and module("torch").version.cuda
    if is_cuda or (backend == "pread" and device.type != "cuda"):
        return _CopyingReader(file, head, verify, framework, device)
    target = None if device.type == "cpu" else device
    return module("._safetensors.mapped").MappedReader(file, head, verify, target)


class Slice:
    __slots__ = ("_reader", "_entry")

    def __init__(self, reader: Any, entry: Entry) -> None:
        self._reader, self._entry = reader, entry

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        return self._entry.dtype.name

    @_with_reference_errors
    def __getitem__(self, index: Any) -> Any:
        return self._reader.slice(self._entry, index)


class safe_open:
    """safetensors.safe_open through gmm. Frameworks that gmm lacks get the reference."""

    def __new__(
        cls, filename: Path, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> Any:
        settings = switch.settings
        if settings is None or framework not in _TORCH + _NUMPY:
            return switch.reference().safe_open(filename, framework, device, backend=backend)
        if backend not in ("mmap", "pread"):
            raise switch.refusal(f"backend is {backend!r}, and must be 'mmap' or 'pread'")
        self = super().__new__(cls)
        device = "cpu" if device is None else device
        self._open(os.fsdecode(filename), framework, device, backend, settings.verify)
        return self

    @_with_reference_errors
    def _open(self, path: str, framework: str, device: Any, backend: str, verify: bool) -> None:
        try:
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"No such file or directory: {path}") from None
        with file:
            self._path, self._reader = path, _open_reader(file, framework, device, backend, verify)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, _exc_type: object, _exc_value: object, _traceback: object) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def __reduce__(self) -> str:
        raise TypeError("an open file cannot be copied or pickled; pass its path")

    def _require_open(self) -> Any:
        if (reader := self._reader) is None:
            raise switch.refusal("File is closed")
        return reader

    def keys(self) -> list[str]:
        return sorted(self._require_open().stored.names)

    def offset_keys(self) -> list[str]:
        return list(self._require_open().stored.names)

    @_with_reference_errors
    def metadata(self) -> dict[str, str] | None:
        pairs = self._require_open().stored.metadata
        return None if pairs is None else dict(pairs)

    @_with_reference_errors
    def get_tensor(self, name: str) -> Any:
        reader = self._require_open()
        reader.stored.check_name(name)
        return reader.tensor(name)

    @_with_reference_errors
    def get_tensors(self) -> Any:
        return self._require_open().tensors()

    @_with_reference_errors
    def get_slice(self, name: str) -> Slice:
        reader = self._require_open()
        reader.stored.check_name(name)
        return Slice(reader, reader.file.entry(name))


@_with_reference_errors
def deserialize(bytes: Any) -> Any:
    """safetensors.deserialize through gmm: each name, with its shape, dtype and data."""
    settings = switch.settings
    if settings is None:
        return switch.reference().deserialize(bytes)
    head = memoryview(bytes).cast("B")[:HEAD_BYTES].tobytes()
    flags, result = 0 if settings.verify else int(c.LoadFlags.NO_VERIFY), []
    with Checkpoint.from_bytes(bytes) as file:
        for entry in map(file.entry, StoredFile(file, head, settings.verify).names):
            if data := bytearray(entry.nbytes):
                address = ctypes.addressof(ctypes.c_char.from_buffer(data))
                c.gmm_checkpoint_read(file.handle, entry.source_index, 0, address, len(data), flags)
            fields = {"shape": list(entry.shape), "dtype": entry.dtype.name, "data": data}
            result.append((entry.name, fields))
    return result
