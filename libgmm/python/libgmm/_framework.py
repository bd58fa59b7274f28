# SPDX-License-Identifier: MIT
"""What safe_open needs from PyTorch or NumPy. An "array" is a tensor of that framework."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol

from ._checkpoint import Checkpoint
from ._context import Context
from ._dtypes import DType
from ._loading import Options, Part
from ._tensor import Tensor


class Framework(Protocol):
    """A framework, with the device that the results go to."""

    module: ModuleType  # torch or numpy
    codes: bytes  # see _loading.take()
    on_host: bool

    def options_for(self, dtype: Any, **options: Any) -> Options: ...

    def staging_context(self) -> Context:
        """Returns the context whose host memory is copied to the device fastest."""

    def read(
        self, file: Checkpoint, parts: Sequence[Part] | None, options: Options
    ) -> dict[str, Any]:
        """Loads onto the device."""

    def empty(self, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        """Returns a new host array and its address."""

    def wrap(self, loaded: Any) -> Any:
        """Returns a host array of a capsule or a Tensor, without a copy."""

    def wrap_all(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Like wrap(), for tensors that may share memory."""

    def is_dense(self, array: Any) -> bool: ...

    def unwrap(self, array: Any) -> Tensor: ...

    def to_device(self, arrays: dict[str, Any]) -> dict[str, Any]: ...

    def view(self, array: Any, index: Any) -> Any:
        """Returns `array[index]`, which is a view wherever the framework makes one."""

    def compact(self, part: Any, whole: Any) -> Any:
        """Returns a result of view(), dense, and keeping no more memory alive than it uses."""

    def copy(self, array: Any) -> Any:
        """Returns a dense copy."""

    def index_items(self, index: Any) -> list[Any] | None:
        """Splits an index into its items, or returns None if their meaning is in doubt."""

    def index_array(self, item: Any) -> Any:
        """Returns a sequence or an array in an index as a host array of bool or int64, or None."""


_MODULES = {
    **dict.fromkeys(["pt", "torch", "pytorch"], ".torch._framework"),
    **dict.fromkeys(["np", "numpy"], "._numpy_framework"),
}


def framework_for(name: str, device: Any) -> Framework:
    if name not in _MODULES:
        raise ValueError(f"framework is {name!r}, and must be 'pt' or 'numpy'")
    framework: Framework = importlib.import_module(_MODULES[name], __package__).Framework(device)
    return framework
