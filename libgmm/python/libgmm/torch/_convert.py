# SPDX-License-Identifier: MIT
"""Converts dtypes, devices and tensors between gmm and PyTorch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import torch

from .._context import Context, default_context
from .._dtypes import NAMES, DType
from .._storage import Storage
from .._tensor import Tensor, dense_strides, extent, overlapping

Device: TypeAlias = "str | int | torch.device"

# One element of torch's F4 is two of gmm's.
TO_TORCH = {ours: getattr(torch, name) for ours, name in NAMES.items() if hasattr(torch, name)}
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


def as_device(device: Device) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def device_name(device: Device) -> str:
    """Returns gmm's name for a PyTorch device. "cuda" means PyTorch's current device."""
    device = as_device(device)
    if device.type == "cpu":
        return "host"
    if device.type != "cuda":
        raise ValueError(f"gmm works on the CPU and on CUDA, not on {device}")
    if device.index is None:
        return f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"
    return f"cuda:{device.index}"


def context_for(device: Device) -> Context:
    """Returns the default context for a PyTorch device. The CPU's does not start CUDA."""
    return default_context(device_name(device))


def bytes_of(storage: Storage) -> torch.Tensor:
    """Wraps a whole storage as uint8, without a copy. It lives as long as any view of the result.

    On a GPU this does not order PyTorch's streams with gmm's, either now or when it is freed.
    """
    if not storage.nbytes:
        device = "cpu" if storage.device == "host" else storage.device
        return torch.empty(0, dtype=torch.uint8, device=device)
    return torch.from_dlpack(Tensor(storage, DType.U8, (storage.nbytes,), (1,)).__dlpack__())


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def to_torch(tensor: Tensor, whole: torch.Tensor | None = None) -> torch.Tensor:
    """Wraps a tensor as bytes_of() does. Views that pass the same `whole` share a storage."""
    if whole is None:
        whole = bytes_of(tensor.storage)
    dtype, shape, strides = torch_dtype(tensor.dtype), tensor.shape, tensor.strides
    if tensor.dtype == DType.F4:
        shape = packed_shape(shape)
        strides = (*(stride // 2 for stride in strides[:-1]), 1)
    result = torch.empty(0, dtype=dtype, device=whole.device)
    return result.set_(whole.untyped_storage(), tensor.offset // dtype.itemsize, shape, strides)


def packed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns PyTorch's shape for a tensor of F4."""
    if not shape or shape[-1] % 2:
        raise ValueError(f"PyTorch packs F4 in pairs, which the shape {list(shape)} does not allow")
    return (*shape[:-1], shape[-1] // 2)


def all_to_torch(tensors: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
    """Wraps tensors. Only those that overlap share a PyTorch storage, which just covers them."""
    result, spans = {}, {name: tensor.span for name, tensor in tensors.items()}
    for names in overlapping(spans):
        first = tensors[names[0]]
        nbytes = max(sum(spans[name]) for name in names) - first.address
        window = Storage.foreign(first.storage, first.address, nbytes, first.storage.device)
        whole = bytes_of(window)
        for name in names:
            view = replace(tensors[name], offset=tensors[name].address - first.address)
            result[name] = to_torch(view, whole)
    return {name: result[name] for name in tensors}


def is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's values are simply its storage, read with its strides."""
    return bool(
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
    )


def view_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns a key that is equal for tied tensors of one device."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def from_torch(tensor: torch.Tensor) -> Tensor:
    """Wraps the memory of a plain tensor and keeps it alive. It does not wait for any stream."""
    dtype, shape, strides = gmm_dtype(tensor.dtype), tuple(tensor.shape), tensor.stride()
    if dtype == DType.F4:
        if not shape or not tensor.is_contiguous():
            raise ValueError("a tensor of F4 must be contiguous, and have a dimension")
        shape = (*shape[:-1], shape[-1] * 2)
        strides = dense_strides(shape)
    memory, nbytes = tensor.untyped_storage(), extent(dtype, shape, strides)
    if nbytes and tensor.storage_offset() * tensor.element_size() + nbytes > memory.nbytes():
        raise ValueError("the tensor reaches past the end of its storage, which has been resized")
    device = "host" if tensor.is_cpu else device_name(tensor.device)
    return Tensor(Storage.foreign(memory, tensor.data_ptr(), nbytes, device), dtype, shape, strides)
