# SPDX-License-Identifier: MIT
"""The operations that a graph can record."""

import ctypes
import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from .. import _abi as c
from .._context import Context
from .._reclaim import reclaiming
from .._storage import Place
from .._tensor import gmm_list, gmm_tensor, make_list
from . import ids
from ._convert import context_for, gmm_dtype
from .casts import cast_opts, gmm_cast_opts


@c.enum("GMM_")
class Access(enum.IntEnum):
    WRITE = 0
    READ = 1


class gmm_param(c.Struct):
    _fields_ = [("offset", c.u32), ("access", c.u32), ("dtype", c.u32)]


class gmm_kernel_def(c.Sized):
    _fields_ = [
        ("size", c.size),
        ("name", c.text),
        ("host", c.pointer),
        ("image", c.text),
        ("image_size", c.size),
        ("args_size", c.size),
        ("params", c.to(gmm_param)),
        ("nr_params", c.size),
        ("flags", c.u32),
        ("grain", c.u32),
    ]


_operand = c.to(gmm_tensor)
gmm_kernel_register = reclaiming(
    c.call("gmm_kernel_register", c.pointer, c.to(gmm_kernel_def), c.to(c.pointer))
)
gmm_capture_scratch = c.call(
    "gmm_capture_scratch", c.pointer, c.u32, c.u32, c.u32, c.to(c.i64), _operand
)
gmm_copy = c.call("gmm_copy", c.pointer, _operand, _operand)
gmm_cast = c.call("gmm_cast", c.pointer, _operand, _operand, c.to(gmm_cast_opts))
gmm_fill = c.call("gmm_fill", c.pointer, _operand, c.pointer)
gmm_launch = c.call("gmm_launch", c.pointer, c.pointer, c.u64, c.pointer, c.to(gmm_list))

# A context calls a host function for as long as it lives.
_host_functions: list[object] = []


class Kernel:
    """Registers a kernel that was written with GMM_KERNEL(), for one device.

    `args` is its argument struct, and `reads` and `writes` give the dtype of each pointer in it.
    The CPU needs `host`, its function from a ctypes.CDLL, and a GPU needs `image`.
    """

    def __init__(
        self,
        name: str,
        args: type[ctypes.Structure],
        *,
        reads: Mapping[str, torch.dtype] | None = None,
        writes: Mapping[str, torch.dtype] | None = None,
        host: Any = None,
        image: bytes | None = None,
        device: torch.device | str | int = "cpu",
    ) -> None:
        params = {
            field: gmm_param(getattr(args, field).offset, access, gmm_dtype(dtype))
            for access, fields in ((Access.READ, reads), (Access.WRITE, writes))
            for field, dtype in (fields or {}).items()
        }
        self._name, self._args = name, args
        self._context = context_for(device)
        self._pointers = sorted(params, key=lambda field: params[field].offset)
        definition = gmm_kernel_def(
            name=c.encode(name),
            host=ctypes.cast(host, c.pointer),
            image=image,
            image_size=len(image or b""),
            args_size=ctypes.sizeof(args),
            params=(gmm_param * len(params))(*(params[field] for field in self._pointers)),
            nr_params=len(params),
        )
        self._as_parameter_ = c.pointer()
        gmm_kernel_register(self._context.handle, definition, self._as_parameter_)
        _host_functions.append(host)


@dataclass(frozen=True)
class Scratch:
    """A dense tensor that exists only inside a graph, and starts as junk in each launch."""

    dtype: torch.dtype
    _value: gmm_tensor


Operand: TypeAlias = torch.Tensor | Scratch


class Capture:
    """What Graph.capture() hands to its function. Nothing runs until the graph is launched."""

    def __init__(self, context: Context, stream: c.pointer) -> None:
        self._context = context
        self._capturing: c.pointer | None = stream
        self._scratch_bytes = 0

    @property
    def _stream(self) -> c.pointer:
        if self._capturing is None:
            raise ValueError("the capture has ended")
        return self._capturing

    def _end(self) -> None:
        self._capturing = None

    def _describe(self, operand: Operand) -> gmm_tensor:
        if isinstance(operand, Scratch):
            return operand._value
        return ids.adopt(operand, self._context).describe(operand)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Scratch:
        value, sizes = gmm_tensor(), (c.i64 * len(shape))(*shape)
        gmm_capture_scratch(self._stream, Place.DEVICE, gmm_dtype(dtype), len(shape), sizes, value)
        self._scratch_bytes += math.prod(shape) * dtype.itemsize
        return Scratch(dtype, value)

    def copy(self, dst: Operand, src: Operand) -> None:
        """Between dense tensors of one dtype and shape, in any two places."""
        gmm_copy(self._stream, self._describe(dst), self._describe(src))

    def cast(self, dst: Operand, src: Operand) -> None:
        """Between any views of one shape, in one place. With one dtype it is a strided copy."""
        operands = self._describe(dst), self._describe(src)
        gmm_cast(self._stream, *operands, cast_opts(self._context.device, dst.dtype))

    def fill(self, dst: Operand, value: float) -> None:
        """Sets every element of a dense tensor."""
        element = torch.full((1,), value, dtype=dst.dtype, device="cpu")
        gmm_fill(self._stream, self._describe(dst), element.data_ptr())

    def launch(self, kernel: Kernel, count: int, /, **args: Any) -> None:
        """Runs a kernel for each index below `count`, which must keep it inside its tensors."""
        fields = [field[0] for field in kernel._args._fields_]
        if set(args) != set(fields):
            raise TypeError(f"kernel {kernel._name!r} takes {fields}, and was given {[*args]}")
        if count < 0:
            raise ValueError(f"kernel {kernel._name!r} cannot run {count} times")
        tensors = make_list([self._describe(args.pop(field)) for field in kernel._pointers])
        gmm_launch(self._stream, kernel, count, ctypes.byref(kernel._args(**args)), tensors)
