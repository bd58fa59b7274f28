# SPDX-License-Identifier: MIT
"""Checks the caller's tensors before this package has PyTorch's operators access them.

On memory that is asleep or read-only, such an operator would make the GPU unusable for the process.
"""

import weakref
from collections.abc import Iterable, Iterator

import torch

from .. import _abi as c
from .._context import Context
from .._dtypes import DType
from .._errors import Error, error
from .._tensor import extent
from . import _streams

# The GPUs that have had an arena or a device entry. No other has memory to refuse.
_contexts: "weakref.WeakValueDictionary[torch.device, Context]" = weakref.WeakValueDictionary()


def enable_checks(context: Context) -> None:
    _contexts[torch.device(context.device)] = context


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the tensor if it has an address, or those inside a wrapper such as DTensor."""
    if hasattr(tensor, "__tensor_flatten__"):
        for inner in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
            yield from _parts(inner) if isinstance(inner, torch.Tensor) else ()
    elif (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
    ):
        yield tensor


def check(tensors: Iterable[tuple[str, object]], access: c.Access) -> None:
    """Raises as gmm's own operations would. It passes over whatever is not a tensor."""
    for name, given in tensors if _contexts else ():
        for tensor in _parts(given) if isinstance(given, torch.Tensor) else ():
            if context := _contexts.get(tensor.device):
                nbytes = extent(DType.U8, tensor.shape, tensor.stride()) * tensor.element_size()
                try:
                    c.gmm_check_access(context.handle, tensor.data_ptr(), nbytes, access)
                except Error as failure:
                    raise error(failure.errno or 0, f"{name!r}: {failure}") from None


def check_operand(tensor: torch.Tensor) -> None:
    """For a read by one operator. Under a compiler or a capture, that does not run now."""
    if (
        torch.compiler.is_compiling()
        or not _contexts
        or torch._C._are_functorch_transforms_active()
    ):
        return
    if not _streams.capturing(tensor.device):
        check([("the tensor", tensor)], c.Access.READ)
