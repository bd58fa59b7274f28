# SPDX-License-Identifier: MIT
"""Casts that are made again only when their source has changed.

Documentation/pytorch.rst lists the writes that this cannot see.
"""

import enum
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as register_post_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook as register_pre_hook

from .. import _c as c
from .._context import Context, Handle
from .._errors import OutOfMemoryError, StaleError
from .._reclaim import reclaiming
from .._storage import Place, Storage, gmm_address, gmm_check, gmm_touch
from .._tensor import MAX_DIMS, gmm_list, gmm_list_release, gmm_tensor, make_list
from . import _streams, ids
from ._cross import bytes_of, context_for, gmm_dtype

__all__ = ["CacheInfo", "cache_info", "cached_cast", "set_cache_limit"]


@c.enum("GMM_CAST_")
class CastFlags(enum.IntFlag):
    SATURATE = 1


class gmm_cast_opts(c.Sized):
    _fields_ = [("size", c.size), ("flags", c.u32), ("reserved", c.u32)]


class gmm_cast_cache_info(c.Sized):
    _fields_ = [
        ("size", c.size),
        ("limit", c.u64),
        ("results", c.u64),
        ("bytes", c.u64),
        ("hits", c.u64),
        ("misses", c.u64),
    ]


gmm_cast_cached = reclaiming(
    c.call(
        "gmm_cast_cached",
        c.pointer,
        c.to(gmm_list),
        c.u32,
        c.to(gmm_cast_opts),
        c.to(c.to(gmm_list)),
    )
)
gmm_cast_cache_set_limit = c.call("gmm_cast_cache_set_limit", c.pointer, c.u32, c.u64)
gmm_cast_cache_query = c.call("gmm_cast_cache_query", c.pointer, c.u32, c.to(gmm_cast_cache_info))

# Among these gmm and PyTorch round alike. From float64 and wide integers PyTorch rounds twice.
_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}


@functools.cache
def cast_opts(device: str, dtype: torch.dtype) -> gmm_cast_opts | None:
    """Overflow as this PyTorch has it: older ones give NaN in float8_e4m3fn, and newer ones 448."""
    if dtype != torch.float8_e4m3fn:
        return None
    huge = torch.tensor(1e4, dtype=torch.float32, device="cpu" if device == "host" else device)
    return gmm_cast_opts(flags=CastFlags.SATURATE if huge.to(dtype).float().item() == 448 else 0)


class _Loan:
    """Keeps one result of the library's cache, until this object dies."""

    def __init__(self, context: Context, source: gmm_tensor, dtype: torch.dtype) -> None:
        stream, lent = _streams.current(context), c.to(gmm_list)()
        opts = cast_opts(context.device, dtype)
        gmm_cast_cached(stream, make_list([source]), gmm_dtype(dtype), opts, lent)
        weakref.finalize(self, self._release, context.handle, lent).atexit = False
        self.dtype = dtype
        self.result: gmm_tensor = lent.contents.tensors[0]
        _streams.finish(context, stream)

    def to_torch(self, context: Context) -> torch.Tensor:
        """A tensor that keeps the loan. It crosses as bytes, which every PyTorch takes."""
        result, address = self.result, c.pointer()
        gmm_address(context.handle, result.id, address)
        shape = result.shape[: result.ndim]
        nbytes = math.prod(shape) * self.dtype.itemsize
        storage = Storage.foreign(self, address.value or 0, nbytes, context.device)
        return bytes_of(storage).view(self.dtype).view(shape)

    @staticmethod
    def _release(_: Handle, lent: object) -> None:
        gmm_list_release(lent)


class _Counter(NamedTuple):
    """The version counter that all tensors of one result share. At 0, none has been written."""

    handle: "weakref.ref[Handle]"
    tensor: torch.Tensor


class _Cache:
    """What one process knows beside the library's cache."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.counters: dict[int, _Counter] = {}
        self.sweep_at = 64

    def lend(self, context: Context, source: gmm_tensor, dtype: torch.dtype) -> torch.Tensor:
        with self.lock:
            loan = _Loan(context, source, dtype)
            counter = self.counters.get(loan.result.id)
            if counter and counter.tensor._version:
                gmm_touch(context.handle, loan.result.id)
                loan, counter = _Loan(context, source, dtype), None
            data = loan.to_torch(context)
            if counter is None:
                counter = _Counter(weakref.ref(context.handle), data.new_empty(0))
                self.counters[loan.result.id] = counter
                self.sweep()
        result = counter.tensor.detach()
        result.data = data
        return result

    def sweep(self) -> None:
        """Forgets the results that have gone, each time their number has doubled."""
        if len(self.counters) < self.sweep_at:
            return
        for id, counter in [*self.counters.items()]:
            try:
                if handle := counter.handle():
                    gmm_check(handle, id)
                    continue
            except StaleError:
                pass
            del self.counters[id]
        self.sweep_at = 2 * len(self.counters) + 64


_cache = _Cache()
_stepping: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def _touch_all(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            for value in (parameter, parameter.grad, *(state.values() if state else ())):
                if isinstance(value, torch.Tensor):
                    ids.touch(value)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    """Closures and hooks run on both sides of the write, so the cache rests during a step."""
    _stepping.add(optimizer)
    _touch_all(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    _touch_all(optimizer)
    _stepping.discard(optimizer)


@functools.cache
def _hook_optimizers() -> None:
    """A fused step leaves `_version` alone. The hooks stay, as the results do."""
    register_pre_hook(torch._disable_dynamo(_before_step))
    register_post_hook(torch._disable_dynamo(_after_step))


def _is_cacheable(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return not (
        # A tracer or a capture must record the cast itself.
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or _streams.capturing(tensor.device)
        or _stepping
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or not ids.can_adopt(tensor)
        or tensor.is_inference()
        or tensor.dtype == dtype
        or not {tensor.dtype, dtype} <= _DTYPES
        or tensor.ndim > MAX_DIMS
        or not tensor.numel()
    )


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    context = context_for(tensor.device)
    adoption = ids.adopt(tensor, context)
    # Outside inference mode, so that a write to the result is counted.
    with torch.inference_mode(False), torch.no_grad():
        if tensor.is_contiguous():
            return _cache.lend(context, adoption.describe(tensor), dtype)
        # Like Tensor.to(), keep the order that the dimensions have in memory.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        result = _cache.lend(context, adoption.describe(tensor.permute(order)), dtype)
        result.data = result.permute([order.index(dim) for dim in range(tensor.ndim)])
        return result


class _CachedCast(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.dtypes = tensor.dtype, dtype
        return _cast(tensor, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(ctx.dtypes[0]), None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: None) -> torch.Tensor:
        return tangent.to(ctx.dtypes[1])


def cached_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, with its values and gradients, in memory that equal calls share."""
    if not _is_cacheable(tensor, dtype):
        return tensor.to(dtype)
    _hook_optimizers()
    tracked = (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
    cast: Callable[..., torch.Tensor] = _CachedCast.apply if tracked else _cast
    try:
        return cast(tensor, dtype)
    except OutOfMemoryError:
        # PyTorch may still have room, in a segment that is partly in use.
        return tensor.to(dtype)


@dataclass(frozen=True, kw_only=True)
class CacheInfo:
    """As `struct gmm_cast_cache_info`."""

    limit: int
    results: int
    bytes: int
    hits: int
    misses: int


def _place(device: torch.device | str | int) -> tuple[Handle, Place]:
    context = context_for(device)
    return context.handle, Place.HOST if context.device == "host" else Place.DEVICE


def cache_info(device: torch.device | str | int = "cpu") -> CacheInfo:
    """Describes a device's cache of casts."""
    info = gmm_cast_cache_info()
    gmm_cast_cache_query(*_place(device), info)
    return CacheInfo(**{field.name: getattr(info, field.name) for field in fields(CacheInfo)})


def set_cache_limit(nbytes: int | None, device: torch.device | str | int = "cpu") -> None:
    """Sets a device's budget. None is the default, a quarter of its memory."""
    if nbytes is not None and not 0 <= nbytes < 1 << 63:
        raise ValueError(f"{nbytes} bytes are no budget")
    gmm_cast_cache_set_limit(*_place(device), 0 if nbytes is None else max(nbytes, 1))


def _forget() -> None:
    global _cache
    _cache = _Cache()


os.register_at_fork(after_in_child=_forget)
