# SPDX-License-Identifier: MIT
"""PyTorch for safe_open. The methods are described in ../_framework.py."""

from collections.abc import Sequence
from typing import Any

import torch

from .._checkpoint import Checkpoint
from .._context import Context
from .._dtypes import DType
from .._loading import Options, Part
from .._reclaim import retry_on_oom
from .._tensor import Tensor
from . import _convert as convert
from . import _load_file, _streams
from ._load_file import _from_capsule
from ._version_check import is_older_than

# 2.8 applies what follows a mask as if the mask had one dimension. 2.11 is known not to.
_MISCOUNTS_MASKS = is_older_than((2, 11))


def _on_host(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_on_host, index))
    return index.cpu() if isinstance(index, torch.Tensor) else index


def _is_number(item: object) -> bool:
    return hasattr(item, "__index__") and not hasattr(item, "__len__")


class Framework:
    module = torch
    codes = _load_file._CODES
    options_for = staticmethod(_load_file.options_for)
    wrap_all = staticmethod(convert.all_to_torch)
    is_dense = staticmethod(torch.Tensor.is_contiguous)
    unwrap = staticmethod(convert.from_torch)

    def __init__(self, device: convert.Device) -> None:
        self._device = convert.as_device(device)
        self.on_host = self._device.type == "cpu"

    def staging_context(self) -> Context:
        return convert.context_for(self._device if self._device.type == "cuda" else "cpu")

    def read(
        self, file: Checkpoint, parts: Sequence[Part] | None, options: Options
    ) -> dict[str, torch.Tensor]:
        return _load_file.read(file, parts, options, self._device)

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = torch.empty(shape, dtype=convert.torch_dtype(dtype), device="cpu")
        return array, array.data_ptr()

    def wrap(self, loaded: Any) -> Any:
        if type(loaded) is Tensor:
            return convert.all_to_torch({"": loaded})[""]
        return _from_capsule(loaded)

    def to_device(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return arrays if self.on_host else _load_file._move(arrays, self._device)

    @retry_on_oom
    def view(self, array: torch.Tensor, index: Any) -> torch.Tensor:
        return array[_on_host(index) if array.is_cpu else index].detach()

    def compact(self, part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        if not part.is_contiguous() or part.nbytes != part.untyped_storage().nbytes():
            part = self.copy(part)
        if not self.on_host:
            _streams.wait_for([part])
        return part

    @retry_on_oom
    def copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone(memory_format=torch.contiguous_format)

    def _misleads_ellipsis(self, item: Any) -> bool:
        """When it expands an ellipsis, PyTorch counts a list or a NumPy array as one dimension."""
        if isinstance(item, torch.Tensor) or not hasattr(item, "__len__"):
            return False
        try:
            array = self.index_array(item)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return True
        return array is None or (array.dtype == torch.bool and array.ndim != 1)

    def index_items(self, index: Any) -> list[Any] | None:
        if isinstance(index, tuple):
            skips = any(item is ... for item in index[:-1])
            return None if skips and any(map(self._misleads_ellipsis, index)) else list(index)
        # Some releases take a short list that holds anything but numbers as a tuple.
        if isinstance(index, list) and len(index) < 32 and not all(map(_is_number, index)):
            return None
        return [index]

    def index_array(self, item: Any) -> torch.Tensor | None:
        if isinstance(item, torch.Tensor):
            array = item.cpu()
        else:
            # A copy has no negative strides, and is writable.
            array = torch.tensor(item.copy() if hasattr(item, "copy") else item, device="cpu")
        if array.dtype == torch.bool or (array.dtype == torch.uint8 and not _is_number(item)):
            return None if array.ndim > 1 and _MISCOUNTS_MASKS else array.bool()
        is_integer = not (array.is_floating_point() or array.is_complex())
        return array.long() if is_integer or not array.numel() else None
