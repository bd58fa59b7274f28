# SPDX-License-Identifier: MIT
"""Finds the tensors that a sleep discards, and names for them."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, TypeVar

import torch

from ._convert import as_bytes, is_plain
from .ids import label_of

T = TypeVar("T")
Named: TypeAlias = list[tuple[str, torch.Tensor]]
Tensors: TypeAlias = (
    torch.nn.Module
    | torch.Tensor
    | Mapping[str, torch.Tensor]
    | Iterable[torch.Tensor | torch.nn.Module]
)


def _of_module(module: torch.nn.Module) -> Named:
    return [*module.named_parameters(), *module.named_buffers()]


def named(tensors: Tensors) -> Named:
    result: Named = []
    if isinstance(tensors, Mapping):
        result += tensors.items()
    else:
        is_one = isinstance(tensors, torch.Tensor | torch.nn.Module) or not isinstance(
            tensors, Iterable
        )
        for each in [tensors] if is_one else tensors:
            result += _of_module(each) if isinstance(each, torch.nn.Module) else [("", each)]
    for name, tensor in result:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name or 'an item'} is {type(tensor).__name__}, not a tensor")
    return [(name or label_of(tensor), tensor) for name, tensor in result]


def _instances(cls: type[T], objects: Iterable[object]) -> list[T]:
    """isinstance() would ask for `__class__`, which a lazy module or a dead proxy answers badly."""
    return [each for each in objects if issubclass(type(each), cls)]  # type: ignore[misc]


def _all_objects() -> list[object]:
    """Includes those that gc.freeze() has hidden, as engines do once they have started."""
    objects = gc.get_objects()
    if any(each is torch.nn.Module for each in objects):
        return objects
    del objects
    gc.collect()  # or the garbage would be frozen too
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def all_tensors() -> Iterator[tuple[str, torch.Tensor]]:
    """Yields those of modules first, under their names in the outermost."""
    objects = _all_objects()
    modules = [each for each in _instances(torch.nn.Module, objects) if "_modules" in vars(each)]
    inner = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in inner:
            yield from _of_module(module)
    for tensor in _instances(torch.Tensor, objects):
        yield "", tensor


def storages_in(addresses: Iterable[int], names: Mapping[int, str]) -> Named:
    """Returns the whole storages at these addresses that a Python tensor refers to.

    Nobody could refill any other, such as cuBLAS's workspace. `names` has better names, by address.
    """
    wanted, found = set(addresses), []
    for name, tensor in all_tensors():
        if not (is_plain(tensor) and tensor.is_cuda and torch._C._has_storage(tensor)):
            continue
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) in wanted:
            wanted.remove(address)
            found.append((name or names.get(address) or label_of(tensor), as_bytes(storage)))
    return found
