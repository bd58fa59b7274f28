# SPDX-License-Identifier: MIT
"""Enough of libgmm's public API to cast PyTorch's tensors in place."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import torch

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
}
Dims = c_int64 * 8


class Opts(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("device", c_char_p),
        ("flags", c_uint32),
        ("threads", c_uint32),
        ("cache_bytes", c_uint64),
    ]


class Tensor(ctypes.Structure):
    _fields_ = [
        ("id", c_uint64),
        ("offset", c_uint64),
        ("dtype", c_uint32),
        ("ndim", c_uint32),
        ("shape", Dims),
        ("strides", Dims),
    ]


class Gmm:
    """A context, and one stream."""

    def __init__(self, build: Path, threads: int = 0, device: str = "host") -> None:
        self.library = ctypes.CDLL(str(build / "lib/libgmm.so"))
        self.library.gmm_last_error.restype = self.library.gmm_dtype_name.restype = c_char_p
        self.context, self.stream = c_void_p(), c_void_p()
        self.call(
            "open",
            byref(Opts(ctypes.sizeof(Opts), device.encode(), 0, threads)),
            byref(self.context),
        )
        self.call("stream_create", self.context, None, byref(self.stream))

    def call(self, name: str, *args: object) -> None:
        if self.library[f"gmm_{name}"](*args):
            sys.exit(f"gmm_{name}: {self.library.gmm_last_error().decode()}")

    def adopt(self, tensor: torch.Tensor) -> Tensor:
        names = [(self.library.gmm_dtype_name(n) or b"").decode() for n in range(64)]
        dtype = [DTYPES.get(name) for name in names].index(tensor.dtype)
        storage, id = tensor.untyped_storage(), c_uint64()
        self.call(
            "adopt",
            self.context,
            c_void_p(storage.data_ptr()),
            c_size_t(storage.nbytes()),
            None,
            byref(id),
        )
        offset = tensor.data_ptr() - storage.data_ptr()
        return Tensor(id, offset, dtype, tensor.ndim, Dims(*tensor.shape), Dims(*tensor.stride()))

    def free(self, tensor: Tensor) -> None:
        self.call("free", self.context, c_uint64(tensor.id))

    def cast(self, dst: Tensor, src: Tensor, times: int = 1) -> None:
        for _ in range(times):
            self.call("cast", self.stream, byref(dst), byref(src), None)
        self.call("stream_sync", self.stream)
