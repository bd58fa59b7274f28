# SPDX-License-Identifier: MIT
"""NumPy for safe_open. The methods are described in _framework.py."""

from typing import Any

import numpy as np

from . import numpy as ours
from ._context import default_context
from ._dtypes import DType
from ._tensor import Tensor


class Framework:
    module = np
    codes = ours._CODES
    on_host = True
    options_for = staticmethod(ours.options_for)
    staging_context = staticmethod(default_context)
    read = staticmethod(ours.read)

    def __init__(self, device: object) -> None:
        ours.check_device(device)

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = np.empty(shape, ours._numpy_dtype(dtype))
        return array, array.ctypes.data

    def wrap(self, loaded: Any) -> Any:
        return ours.to_numpy(loaded) if type(loaded) is Tensor else ours._from_capsule(loaded)

    def wrap_all(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {name: ours.to_numpy(tensor) for name, tensor in tensors.items()}

    def is_dense(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def unwrap(self, array: Any) -> Tensor:
        return ours.from_numpy("the slice", array)

    def to_device(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return arrays

    def view(self, array: Any, index: Any) -> Any:
        return np.asarray(array[index])

    def compact(self, part: Any, whole: Any) -> Any:
        is_all = part.size == whole.size or not np.may_share_memory(part, whole)
        return part if is_all and part.flags.c_contiguous else part.copy()

    def copy(self, array: Any) -> Any:
        return array.copy()

    def index_items(self, index: Any) -> list[Any]:
        return list(index) if isinstance(index, tuple) else [index]

    def index_array(self, item: Any) -> Any:
        array = np.asarray(item)
        if array.dtype.kind == "b":
            return array
        return array.astype(np.int64) if array.dtype.kind in "iu" or not array.size else None
