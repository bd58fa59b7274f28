# SPDX-License-Identifier: MIT
"""Finds the storage that owns a block of PyTorch's caching allocator, which cannot say."""

import weakref
from collections.abc import Iterable

import torch

from ._cudagraph_operators import has_subclass
from ._discard import all_tensors
from .ids import label_of

# With a label for each, by address, as of the latest search.
_owners: "dict[int, tuple[weakref.ref[torch.UntypedStorage], str]]" = {}


def is_dense(tensor: object) -> bool:
    """Returns whether this is a tensor whose elements are in its own storage."""
    return (
        isinstance(tensor, torch.Tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and not has_subclass([type(tensor)])
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and torch._C._has_storage(tensor)
    )


def owner_at(address: int) -> tuple[torch.UntypedStorage, str] | None:
    reference, label = _owners.get(address, (None, ""))
    storage = reference() if reference else None
    return (storage, label) if storage is not None and storage.data_ptr() == address else None


def _index(tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    with torch._C.DisableTorchFunction():
        for name, tensor in tensors:
            if is_dense(tensor) and tensor.is_cuda:
                storage = tensor.untyped_storage()
                if storage.resizable() and not owner_at(storage.data_ptr()):
                    label = repr(name) if name else f"a tensor {label_of(tensor)}"
                    _owners[storage.data_ptr()] = weakref.ref(storage), label


def search(blocks: set[int], likely: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Prepares owner_at() for these addresses. Unless `likely` has them, it visits every object."""
    if not all(map(owner_at, blocks)):
        _index(likely)
    if not all(map(owner_at, blocks)):
        _owners.clear()
        _index(all_tensors())
