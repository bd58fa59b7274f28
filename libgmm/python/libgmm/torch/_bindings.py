# SPDX-License-Identifier: MIT
"""The description of a graph's bindings, and their roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .. import _abi as c
from .._dtypes import DType
from .._tensor import dense_strides
from ._convert import packed_shape, torch_dtype


@dataclass(frozen=True, kw_only=True)
class Binding:
    """Describes the tensor for one name. `role` is "input", "output", "weight" or "state"."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    role: str
    written: bool


def binding_of(binding: c.gmm_binding) -> Binding:
    tensor, role = binding.tensor, c.Role(binding.role).name.lower()
    shape, strides = tuple(tensor.shape[: tensor.ndim]), tuple(tensor.strides[: tensor.ndim])
    if tensor.dtype == DType.F4:
        shape = packed_shape(shape)
        strides = dense_strides(shape)
    dtype = torch_dtype(DType(tensor.dtype))
    written = binding.access == c.Access.WRITE
    return Binding(dtype=dtype, shape=shape, strides=strides, role=role, written=written)


def roles_for(names: Sequence[str], roles: Mapping[str, str]) -> object:
    for name, role in roles.items():
        if name not in names:
            raise ValueError(f"{name!r} has a role, and is not among the tensors")
        if role not in ("input", "output", "weight", "state"):
            raise ValueError(f"{name!r} has the role {role!r}, not input, output, weight or state")
    return c.array(c.u32, (c.Role[roles.get(name, "auto").upper()] for name in names))
