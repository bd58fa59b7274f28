# SPDX-License-Identifier: MIT
"""The helpers that other libraries import from safetensors.torch."""

import torch

from .._dtypes import DType
from ._convert import torch_dtype


def storage_ptr(tensor: torch.Tensor) -> int:
    """Returns the address of the tensor's storage, or 0 if it has none, as on the meta device."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except NotImplementedError:
        return 0


def storage_size(tensor: torch.Tensor) -> int:
    """Returns the bytes in the tensor's storage, or in its elements if it has no storage."""
    try:
        return int(tensor.untyped_storage().nbytes())
    except NotImplementedError:
        return int(tensor.numel() * tensor.element_size())


def _getdtype(dtype_str: str) -> torch.dtype:
    """Returns the dtype for a name in a header, such as "BF16". torch.distributed imports this."""
    return torch_dtype(DType[dtype_str])
