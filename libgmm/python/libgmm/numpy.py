# SPDX-License-Identifier: MIT
"""safetensors.numpy's calls, through gmm. BF16 and the 8-bit floats need ml_dtypes.

The calls and their keywords behave as in `libgmm.torch`, but `shared` cannot be "device", and there
is no `resizable`. `safe_open` is that of `libgmm`. Arrays come back tied only if they were saved
with `keep_views`.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _abi as c
from . import _dtypes, _loading, _saving
from ._checkpoint import Checkpoint, Path
from ._dtypes import DType
from ._loading import Options, Part
from ._progress import Progress, metered
from ._safe_open import safe_open
from ._saving import SaveOptions
from ._shared_cache import Shared, load_shared
from ._source import Source, resolve
from ._storage import Storage
from ._tensor import Tensor, extent

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray
    from typing_extensions import Unpack

__all__ = ["load", "load_file", "safe_open", "save", "save_file", "save_file_async"]

_FROM_NUMPY = {name: dtype for dtype, name in _dtypes.NAMES.items() if dtype != DType.F4}

# The dtypes that NumPy has without ml_dtypes.
_CODES = _loading.export_codes(
    {dtype: code for dtype, code in _dtypes.DLPACK_CODES.items() if code in (0, 1, 2, 5, 6)}
)


def _numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype.bits < 8:
        raise TypeError(f"NumPy has no dtype for {dtype.name}")
    name = _dtypes.NAMES[dtype]
    try:
        module = np if name == "bool" or hasattr(np, name) else importlib.import_module("ml_dtypes")
    except ImportError:
        message = f"NumPy has no dtype for {dtype.name}; install ml_dtypes, or pass dtype='float32'"
        raise TypeError(message) from None
    result: np.dtype[Any] = np.dtype(name if module is np else getattr(module, name))
    return result


def _gmm_dtype(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in _FROM_NUMPY:
        raise TypeError(f"safetensors has no dtype for {dtype}")
    return _FROM_NUMPY[dtype.name]


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Wraps a host tensor without a copy."""
    dtype = _numpy_dtype(tensor.dtype)
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, tensor.storage.buffer(), tensor.offset, strides)


def _from_capsule(capsule: object) -> NDArray[Any]:
    """np.from_dlpack() would make the array read-only."""
    interface = c.gmm_py_array_interface(capsule)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=capsule))


def _wrap(loaded: _loading.Loaded) -> dict[str, NDArray[Any]]:
    return {
        name: _from_capsule(capsule) if capsule else to_numpy(loaded.tensors[name])
        for name, capsule in zip(loaded.names, loaded.capsules, strict=True)
    }


def from_numpy(name: str, array: NDArray[Any]) -> Tensor:
    """Wraps an array for the library. It is copied only if gmm does not support its layout."""
    if not isinstance(array, np.ndarray | np.generic) or isinstance(array, np.ma.MaskedArray):
        raise ValueError(f"{name!r} is {type(array).__name__}, where a plain array is needed")
    array = np.asarray(array)
    try:
        dtype, width = _gmm_dtype(array.dtype), array.itemsize
    except TypeError as error:
        raise TypeError(f"{name!r}: {error}") from None
    unsupported = any(stride < 0 or stride % width for stride in array.strides)
    if unsupported or not array.dtype.isnative or array.ctypes.data % width:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    # Even a copy may keep a negative stride in a dimension that is never stepped along.
    strides = tuple(abs(stride) // width for stride in array.strides)
    storage = Storage.foreign(array, array.ctypes.data, extent(dtype, array.shape, strides))
    return Tensor(storage, dtype, array.shape, strides)


def _prepare_save(
    arrays: Mapping[str, NDArray[Any]], keep_views: bool = False
) -> dict[str, Tensor]:
    """Wraps arrays for a save. safetensors.numpy has no ties, so a repeated array is copied."""
    if not isinstance(arrays, Mapping):
        raise ValueError(f"a dict of arrays is needed, not {type(arrays).__name__}")
    tensors, seen = {}, set()
    for name, array in arrays.items():
        tensor = from_numpy(name, array)
        tie = tensor.address, tensor.dtype, tensor.shape
        tensors[name] = from_numpy(name, array.copy()) if tie in seen and not keep_views else tensor
        seen.add(tie)
    return tensors


def options_for(dtype: DTypeLike | None, **options: Any) -> Options:
    """`options` are the other fields of Options."""
    cast = None if dtype is None else _gmm_dtype(np.dtype(dtype))
    return Options(cast, **options)


def check_device(device: object) -> None:
    if device != "cpu":
        raise ValueError(f"NumPy's arrays are on the CPU, not on {device!r}")


def read(
    file: Checkpoint, parts: Sequence[Part] | None, options: Options, device: object = "cpu"
) -> dict[str, NDArray[Any]]:
    check_device(device)
    return _wrap(_loading.load(file, parts, options, codes=_CODES))


def load_file(
    filename: Source,
    *,
    backend: str = "pread",
    variant: str | None = None,
    dtype: DTypeLike | None = None,
    saturate: bool = False,
    verify: bool = True,
    buffered: bool = False,
    direct: bool = False,
    shared: Shared = False,
    progress: Progress = False,
) -> dict[str, NDArray[Any]]:
    """Loads a file, an index of shards or a directory. `dtype` casts the floating tensors."""
    options = options_for(
        dtype, saturate=saturate, verify=verify, buffered=buffered, direct=direct, backend=backend
    )
    source = resolve(filename, variant)
    with metered(progress, "Loading", filename) as meter:
        options = replace(options, meter=meter)
        if shared:
            return _wrap(load_shared(source, options, shared, _CODES))
        with Checkpoint(source) as file:
            return read(file, None, options)


def load(data: bytes) -> dict[str, NDArray[Any]]:
    """Loads a safetensors file from bytes."""
    with Checkpoint.from_bytes(data) as file:
        return read(file, None, Options())


def save_file(
    tensor_dict: Mapping[str, NDArray[Any]],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Atomically replaces a file, or the shards in a directory."""
    tensors = _prepare_save(tensor_dict, options.get("keep_views", False))
    _saving.save_file(tensors, filename, metadata, options)


def save_file_async(
    tensor_dict: Mapping[str, NDArray[Any]],
    filename: Path,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[SaveOptions],
) -> Future[None]:
    """save_file() from a snapshot, in the background. The arrays may be changed on return.

    The result, the order of saves and their errors are as for libgmm.save_async().
    """
    tensors = _prepare_save(tensor_dict, options.get("keep_views", False))
    return _saving.save_file_async(tensors, filename, metadata, options)


def save(
    tensor_dict: Mapping[str, NDArray[Any]], metadata: Mapping[str, str] | None = None
) -> bytes:
    """Returns the bytes of a safetensors file."""
    return _saving.save_bytes(_prepare_save(tensor_dict), metadata)
