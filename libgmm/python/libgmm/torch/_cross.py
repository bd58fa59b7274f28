# SPDX-License-Identifier: MIT
"""How dtypes, devices and memory cross between gmm and PyTorch."""

import torch

from ..context import Context, default_context
from ..dtypes import DType
from ..storage import Storage
from ..tensor import Tensor

_NAMES = {
    DType.BOOL: "bool",
    DType.F4: "float4_e2m1fn_x2",
    DType.U8: "uint8",
    DType.I8: "int8",
    DType.F8_E5M2: "float8_e5m2",
    DType.F8_E4M3: "float8_e4m3fn",
    DType.F8_E8M0: "float8_e8m0fnu",
    DType.F8_E4M3FNUZ: "float8_e4m3fnuz",
    DType.F8_E5M2FNUZ: "float8_e5m2fnuz",
    DType.I16: "int16",
    DType.U16: "uint16",
    DType.F16: "float16",
    DType.BF16: "bfloat16",
    DType.I32: "int32",
    DType.U32: "uint32",
    DType.F32: "float32",
    DType.C64: "complex64",
    DType.F64: "float64",
    DType.I64: "int64",
    DType.U64: "uint64",
}
# One element of torch's F4 is two of gmm's.
TO_TORCH = {ours: getattr(torch, name) for ours, name in _NAMES.items() if hasattr(torch, name)}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


def torch_dtype(dtype: DType) -> torch.dtype:
    if dtype not in TO_TORCH:
        raise TypeError(f"PyTorch {torch.__version__} has no dtype for {dtype.name}")
    result: torch.dtype = TO_TORCH[dtype]
    return result


def gmm_dtype(dtype: torch.dtype) -> DType:
    if dtype not in FROM_TORCH:
        raise TypeError(f"safetensors has no dtype for {dtype}")
    return FROM_TORCH[dtype]


def device_name(device: torch.device | str | int) -> str:
    """gmm's name for a device of torch. "cuda" is torch's current one."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return "host"
    if device.type != "cuda":
        raise ValueError(f"gmm works on the CPU and on CUDA, not on {device}")
    if device.index is None:
        return f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"
    return f"cuda:{device.index}"


def context_for(device: torch.device | str | int) -> Context:
    """The default context for a device of torch. That of the CPU leaves CUDA alone."""
    return default_context(device_name(device))


def bytes_of(storage: Storage) -> torch.Tensor:
    """A whole storage as uint8, without a copy. It lives until torch's last view of it dies.

    On a GPU nothing here orders torch's streams with gmm's, neither now nor at that death.
    """
    if not storage.nbytes:
        device = "cpu" if storage.device == "host" else storage.device
        return torch.empty(0, dtype=torch.uint8, device=device)
    return torch.from_dlpack(Tensor(storage, DType.U8, (storage.nbytes,), (1,)).__dlpack__())


def to_torch(tensor: Tensor, whole: torch.Tensor | None = None) -> torch.Tensor:
    """A tensor without a copy, as in bytes_of(). Views that pass one `whole` share a storage."""
    if whole is None:
        whole = bytes_of(tensor.storage)
    dtype, shape, strides = torch_dtype(tensor.dtype), tensor.shape, tensor.strides
    if tensor.dtype == DType.F4:
        shape = packed_shape(shape)
        strides = (*(stride // 2 for stride in strides[:-1]), 1)
    result = torch.empty(0, dtype=dtype, device=whole.device)
    return result.set_(whole.untyped_storage(), tensor.offset // dtype.itemsize, shape, strides)


def packed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """torch's shape for a tensor of F4."""
    if not shape or shape[-1] % 2:
        raise ValueError(f"PyTorch packs F4 in pairs, which the shape {list(shape)} does not allow")
    return (*shape[:-1], shape[-1] // 2)
