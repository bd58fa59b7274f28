# SPDX-License-Identifier: MIT
"""PyTorch's part of what a saved state may name: all that `weights_only=True` allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch.torch_version import TorchVersion

from .. import _abi as c
from .._dtypes import DType
from .._state_types import plain_state
from . import _convert as convert
from . import _streams

_REBUILD = "torch._utils._rebuild_"

# The classes of sparse tensors from before PyTorch 1.0 do not check their indices.
ALLOWED: dict[str, Any] = {
    **{
        name: value
        for name, value in _weights_only_unpickler._get_allowed_globals().items()
        if name.startswith("torch.") and ".sparse." not in name
    },
    _REBUILD + "nested_tensor": torch._utils._rebuild_nested_tensor,
    "torch.torch_version.TorchVersion": TorchVersion,
}
safe_globals = _weights_only_unpickler._get_user_allowed_globals


def is_storable(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor of a checkpoint can hold this one's values, dtype and shape."""
    dtype = convert.FROM_TORCH.get(tensor.dtype)
    if dtype is None or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    if dtype is DType.F4 and not (tensor.ndim and tensor.is_contiguous()):
        return False
    return bool(tensor.ndim <= c.MAX_DIMS)


def storage_of(tensor: torch.Tensor, alignment: int = 16) -> torch.UntypedStorage:
    """Returns a storage of exactly a dense tensor's bytes, by default aligned for any dtype."""
    if tensor.untyped_storage().nbytes() != tensor.nbytes or tensor.data_ptr() % alignment:
        tensor = tensor.clone()
        _streams.wait_for([tensor])
    return tensor.untyped_storage()


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _within_storage(function: Any, storage: Any, *rest: Any) -> torch.Tensor:
    """PyTorch would grow a storage that is too small, with uninitialised memory."""
    nbytes = storage._untyped_storage.nbytes()
    tensor = function(storage, *rest)
    if storage._untyped_storage.nbytes() != nbytes:
        raise ValueError("a tensor reaches outside its storage")
    return tensor


def _sparse(layout: torch.layout, data: tuple[Any, ...]) -> torch.Tensor:
    check = not data[0].is_meta
    if layout != torch.sparse_coo:
        return torch.sparse_compressed_tensor(*data, layout=layout, check_invariants=check)
    coalesced = data[3] if len(data) > 3 else None
    return torch.sparse_coo_tensor(*data[:3], is_coalesced=coalesced, check_invariants=check)


def _nested(buffer: torch.Tensor, *layout: torch.Tensor) -> torch.Tensor:
    sizes, strides, offsets = (each.cpu() for each in layout)
    rows = (
        zip(sizes.tolist(), strides.tolist(), offsets.tolist(), strict=True) if sizes.ndim else ()
    )
    for shape, steps, first in rows:
        last = first + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
        if min(first, 0, *shape, *steps) < 0 or (all(shape) and last >= buffer.numel()):
            raise ValueError("a nested tensor reaches outside its buffer")
    return torch._utils._rebuild_nested_tensor(buffer, sizes, strides, offsets)


def _from_type(function: Any, kind: Any, arguments: Any, state: Any) -> torch.Tensor:
    tensor = function(*arguments)
    if not (isinstance(tensor, torch.Tensor) and issubclass(kind, torch.Tensor)):
        raise ValueError("a tensor's attributes are given to something else")
    return torch._tensor._rebuild_from_type_v2(lambda: tensor, kind, (), plain_state(state))


def _parameter_with_state(data: Any, requires_grad: Any, hooks: Any, state: Any) -> Any:
    return torch._utils._rebuild_parameter_with_state(
        data, requires_grad, hooks, plain_state(state)
    )


def _relocated(function: Any, device_for: Callable[[str], Any], *arguments: Any) -> Any:
    *first, device, requires_grad = arguments
    return function(*first, device_for(str(device)), requires_grad)


def checked(device_for: Callable[[str], Any]) -> dict[str, Any]:
    """Returns what a load calls in place of the functions that trust a file, or name a device."""
    table: dict[str, Any] = {
        _REBUILD + "sparse_tensor": _sparse,
        _REBUILD + "nested_tensor": _nested,
        "torch._tensor._rebuild_from_type_v2": _from_type,
        "torch._utils._rebuild_parameter_with_state": _parameter_with_state,
    }
    for name in "tensor", "tensor_v2", "tensor_v3", "qtensor":
        table[_REBUILD + name] = partial(_within_storage, ALLOWED.get(_REBUILD + name))
    for name in "wrapper_subclass", "device_tensor_from_cpu_tensor", "device_tensor_from_numpy":
        table[_REBUILD + name] = partial(_relocated, ALLOWED.get(_REBUILD + name), device_for)
    return table
