# SPDX-License-Identifier: MIT
"""Checks the caller's tensors before this package has PyTorch's operators access them.

On memory that is asleep or read-only, such an operator would make the GPU unusable for the process.
"""

import weakref
from collections.abc import Iterable

import torch

from .. import _abi as c
from .._context import Context
from .._dtypes import DType
from .._errors import Error, error
from .._tensor import extent

# The GPUs that have had an arena or a device entry. No other has memory to refuse.
_contexts: "weakref.WeakValueDictionary[torch.device, Context]" = weakref.WeakValueDictionary()


def enable_checks(context: Context) -> None:
    _contexts[torch.device(context.device)] = context


def _has_address(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_nested)


def check(tensors: Iterable[tuple[str, object]], access: c.Access) -> None:
    """Raises as gmm's own operations would. It passes over whatever is not a tensor."""
    for name, tensor in tensors if _contexts else ():
        if not (isinstance(tensor, torch.Tensor) and _has_address(tensor)):
            continue
        if context := _contexts.get(tensor.device):
            nbytes = extent(DType.U8, tensor.shape, tensor.stride()) * tensor.element_size()
            try:
                c.gmm_check_access(context.handle, tensor.data_ptr(), nbytes, access)
            except Error as failure:
                raise error(failure.errno or 0, f"{name!r}: {failure}") from None
