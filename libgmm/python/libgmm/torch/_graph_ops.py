# SPDX-License-Identifier: MIT
"""The operations that a gmm graph can record: copies, casts, fills and kernel launches."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from .. import _abi as c
from .._context import Context
from .._tensor import make_list
from . import ids
from ._convert import Device, context_for, gmm_dtype
from .casts import cast_opts

# Kept alive, since a context may call a host function until it closes.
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
        device: Device = "cpu",
    ) -> None:
        params = {
            field: c.gmm_param(getattr(args, field).offset, access, gmm_dtype(dtype))
            for access, fields in ((c.Access.READ, reads), (c.Access.WRITE, writes))
            for field, dtype in (fields or {}).items()
        }
        self._name, self._args = name, args
        self._context = context_for(device)
        self._pointers = sorted(params, key=lambda field: params[field].offset)
        definition = c.gmm_kernel_def(
            name=c.encode(name),
            host=ctypes.cast(host, c.pointer),
            image=image,
            image_size=len(image or b""),
            args_size=ctypes.sizeof(args),
            params=c.array(c.gmm_param, map(params.get, self._pointers)),
            nr_params=len(params),
        )
        self._as_parameter_ = c.pointer()
        c.gmm_kernel_register(self._context.handle, definition, self._as_parameter_)
        _host_functions.append(host)


@dataclass(frozen=True)
class Scratch:
    """A dense tensor that exists only inside a graph, and is uninitialised in each launch."""

    dtype: torch.dtype
    _value: c.gmm_tensor


Operand: TypeAlias = torch.Tensor | Scratch


class Capture:
    """What Graph.capture() passes to its function. Nothing runs until the graph is launched."""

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

    def _describe(self, operand: Operand) -> c.gmm_tensor:
        if isinstance(operand, Scratch):
            return operand._value
        return ids.adopt(operand, self._context).describe(operand)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Scratch:
        """Returns a temporary of the graph, for use as an operand."""
        value, dims = c.gmm_tensor(), (len(shape), c.array(c.i64, shape))
        c.gmm_capture_scratch(self._stream, c.Place.DEVICE, gmm_dtype(dtype), *dims, value)
        self._scratch_bytes += math.prod(shape) * dtype.itemsize
        return Scratch(dtype, value)

    def copy(self, dst: Operand, src: Operand) -> None:
        """Copies between dense tensors of the same dtype and shape, in any two places."""
        c.gmm_copy(self._stream, self._describe(dst), self._describe(src))

    def cast(self, dst: Operand, src: Operand) -> None:
        """Casts between any views of one shape, in one place. With one dtype, a strided copy."""
        operands = self._describe(dst), self._describe(src)
        c.gmm_cast(self._stream, *operands, cast_opts(self._context.device, dst.dtype))

    def fill(self, dst: Operand, value: float) -> None:
        """Sets every element of a dense tensor."""
        element = torch.full((1,), value, dtype=dst.dtype, device="cpu")
        c.gmm_fill(self._stream, self._describe(dst), element.data_ptr())

    def launch(self, kernel: Kernel, count: int, /, **args: Any) -> None:
        """Runs a kernel for each index below `count`, which must keep it inside its tensors."""
        fields = [field[0] for field in kernel._args._fields_]
        if set(args) != set(fields):
            raise TypeError(f"kernel {kernel._name!r} takes {fields}, and was given {[*args]}")
        if count < 0:
            raise ValueError(f"kernel {kernel._name!r} cannot run {count} times")
        tensors = make_list([self._describe(args.pop(field)) for field in kernel._pointers])
        c.gmm_launch(self._stream, kernel, count, ctypes.byref(kernel._args(**args)), tensors)
