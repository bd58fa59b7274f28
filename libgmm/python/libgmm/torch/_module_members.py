# SPDX-License-Identifier: MIT
"""The parameters and buffers of a module, each with the way to it, to notice a replacement."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import _abi as c
from ._block_owners import is_dense
from ._convert import view_key
from ._snapshot import Step

Path = tuple[Step, ...]


def _through(container: str, key: str) -> Path:
    return Step(c.ProbeKind.ATTRIBUTE, container), Step(c.ProbeKind.ITEM, key)


class Member(NamedTuple):
    """A parameter or buffer under one of its names, and the view that it was."""

    name: str
    modules: "tuple[weakref.ref[torch.nn.Module], ...]"  # from the outermost, two steps apart
    path: Path
    view: tuple[object, ...]
    is_buffer: bool

    def from_root(self) -> tuple[torch.nn.Module, Path] | None:
        """Returns the outermost module that is still alive, and the path from there."""
        for depth, reference in enumerate(self.modules):
            if (module := reference()) is not None:
                return module, self.path[2 * depth :]
        return None

    def is_replaced(self) -> bool:
        if (start := self.from_root()) is None:
            return False
        found: Any = start[0]
        for step in start[1]:
            found = step.follow(found)
        return not is_dense(found) or view_key(found) != self.view


def _plain_parts(name: str, path: Path, tensor: Any) -> Iterator[tuple[str, Path, torch.Tensor]]:
    if hasattr(tensor, "__tensor_flatten__"):
        for key in tensor.__tensor_flatten__()[0]:
            step = Step(c.ProbeKind.ATTRIBUTE, key)
            yield from _plain_parts(f"{name}.{key}", (*path, step), step.follow(tensor))
    elif is_dense(tensor) and tensor.numel():
        yield name, path, tensor


def members_of(
    module: torch.nn.Module, prefix: str = "", outer: tuple[Any, ...] = (), path: Path = ()
) -> Iterator[tuple[Member, torch.Tensor]]:
    if any(each() is module for each in outer):
        return
    modules = (*outer, weakref.ref(module))
    for container in "_parameters", "_buffers":
        for key, value in getattr(module, container).items():
            start = (*path, *_through(container, key))
            for name, steps, tensor in _plain_parts(prefix + key, start, value):
                is_buffer = container == "_buffers"
                yield Member(name, modules, steps, view_key(tensor), is_buffer), tensor
    for key, child in module._modules.items():
        if child is not None:
            steps = (*path, *_through("_modules", key))
            yield from members_of(child, f"{prefix}{key}.", modules, steps)
