# SPDX-License-Identifier: MIT
"""Caches the casts of weights for as long as the caller declares them frozen.

PyTorch does not count every write: `.data`, NumPy, collectives, fused optimisers and CUDA graphs
all leave `_version` unchanged. So without that declaration no result is reused.
"""

import contextlib
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from .. import _abi as c
from .._context import Context, Handle, place_of
from .._errors import OutOfMemoryError, StaleError
from .._storage import Storage
from .._tensor import make_list
from . import _access, _streams, ids
from ._convert import Device, bytes_of, context_for, gmm_dtype

__all__ = ["CacheInfo", "cache_info", "cached_cast", "frozen", "set_cache_limit"]


# Among these gmm and PyTorch round alike. From float64 and wide integers PyTorch rounds twice.
_DTYPES = {torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}


@functools.cache
def cast_opts(device: str, dtype: torch.dtype) -> c.gmm_cast_opts | None:
    """Matches this PyTorch on overflow in float8_e4m3fn: older ones give NaN, newer ones 448."""
    if dtype != torch.float8_e4m3fn:
        return None
    huge = torch.tensor(1e4, dtype=torch.float32, device="cpu" if device == "host" else device)
    saturates = huge.to(dtype).float().item() == 448
    return c.gmm_cast_opts(flags=c.Flag.CAST_SATURATE if saturates else 0)


class _ResultRef:
    """A reference to one result in the library's cache, released when this object is destroyed."""

    def __init__(self, context: Context, source: c.gmm_tensor, dtype: torch.dtype) -> None:
        stream, results = _streams.current(context), c.to(c.gmm_list)()
        opts = cast_opts(context.device, dtype)
        c.gmm_cast_cached(stream, make_list([source]), gmm_dtype(dtype), opts, results)
        weakref.finalize(self, self._release, context.handle, results).atexit = False
        self.dtype = dtype
        self.result: c.gmm_tensor = results.contents.tensors[0]
        _streams.finish(context, stream)

    def to_torch(self, context: Context) -> torch.Tensor:
        """Returns a tensor that keeps this alive. It is exported as bytes, for any PyTorch."""
        result, address = self.result, c.pointer()
        c.gmm_address(context.handle, result.id, address)
        shape = result.shape[: result.ndim]
        nbytes = math.prod(shape) * self.dtype.itemsize
        storage = Storage.foreign(self, address.value or 0, nbytes, context.device)
        return bytes_of(storage).view(self.dtype).view(shape)

    @staticmethod
    def _release(_: Handle, results: object) -> None:
        c.gmm_list_release(results)


class _Counter(NamedTuple):
    """The version counter that all tensors of one result share. At 0, none has been written."""

    handle: "weakref.ref[Handle]"
    tensor: torch.Tensor


class _Cache:
    """The per-process state that goes with the library's cache."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.counters: dict[int, _Counter] = {}
        self.sweep_at = 64

    def get(self, context: Context, source: c.gmm_tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns the cached cast as a new tensor. Caller holds `lock`."""
        ref = _ResultRef(context, source, dtype)
        counter = self.counters.get(ref.result.id)
        if counter and counter.tensor._version:
            c.gmm_touch(context.handle, ref.result.id)
            ref, counter = _ResultRef(context, source, dtype), None
        data = ref.to_torch(context)
        if counter is None:
            counter = _Counter(weakref.ref(context.handle), data.new_empty(0))
            self.counters[ref.result.id] = counter
            self.sweep()
        result = counter.tensor.detach()
        result.data = data
        return result

    def sweep(self) -> None:
        """Drops the counters of freed results, each time the number of counters has doubled."""
        if len(self.counters) < self.sweep_at:
            return
        for id, counter in [*self.counters.items()]:
            try:
                if handle := counter.handle():
                    c.gmm_check(handle, id)
                    continue
            except StaleError:
                pass
            del self.counters[id]
        self.sweep_at = 2 * len(self.counters) + 64


_cache = _Cache()


class _Weight:
    """A tensor that is declared frozen. Its attributes change under the cache's lock.

    It has an id of its own, apart from that of `ids.id_of()`. Freeing the id drops the results.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.scopes = 0
        self._adoption: ids.Adoption | None = None

    def adopt(self, context: Context) -> ids.Adoption:
        adoption, storage = self._adoption, self.tensor.untyped_storage()
        if not (
            adoption
            and adoption.handle is context.handle
            and adoption.storage() is storage
            and adoption.is_valid()
        ):
            self.drop_results()
            adoption = self._adoption = ids.Adoption(context, storage, ids.label_of(self.tensor))
        adoption.sync_version(self.tensor)
        return adoption

    def drop_results(self) -> None:
        adoption, self._adoption = self._adoption, None
        if adoption:
            adoption.close()


# By id() of the tensor, which its entry keeps alive.
_frozen: dict[int, _Weight] = {}


def _tensors_in(weights: object) -> Iterator[torch.Tensor]:
    single = isinstance(weights, torch.nn.Module | torch.Tensor)
    for each in weights if isinstance(weights, Iterable) and not single else [weights]:
        if isinstance(each, torch.nn.Module):
            yield from each.parameters()
        elif isinstance(each, torch.Tensor):
            yield each
        else:
            raise TypeError(f"frozen() takes modules and tensors, not {type(each).__name__}")


def _unfreeze(weight: _Weight) -> None:
    with _cache.lock:
        weight.scopes -= 1
        if not weight.scopes:
            _frozen.pop(id(weight.tensor), None)
            weight.drop_results()


@contextlib.contextmanager
def frozen(
    weights: torch.nn.Module | torch.Tensor | Iterable[torch.nn.Module | torch.Tensor],
) -> Iterator[None]:
    """Declares that nothing writes these tensors, or their casts, until the block ends.

    Meanwhile cached_cast() reuses their casts, on any thread but not in a forked child. It covers
    their views, such as `weight.t()`, and no other alias. A module stands for the parameters that
    it has on entry, without its buffers.

    Blocks may nest. When the last that names a tensor ends, its casts are evicted; those that you
    hold stay valid. On a GPU that waits for the casts that are still queued.

    If you break the declaration, a write that increments `_version` is still detected, and
    `GMM_DEBUG=verify` turns any other into an error at the next hit.
    """
    with contextlib.ExitStack() as stack:
        for tensor in _tensors_in(weights):
            with _cache.lock:
                weight = _frozen.setdefault(id(tensor), _Weight(tensor))
                weight.scopes += 1
                stack.callback(_unfreeze, weight)
        yield


def _weight_of(tensor: torch.Tensor) -> _Weight | None:
    """Returns the frozen weight that is the tensor or its base."""
    # Sharing a storage with a frozen weight is not enough: its other parts may be written.
    if weight := _frozen.get(id(tensor)):
        return weight
    weight = _frozen.get(id(tensor._base))
    # After `base.data = other`, an older view keeps its base but no longer shares its memory.
    if weight and ids.can_adopt(weight.tensor):
        return weight if weight.tensor.untyped_storage() is tensor.untyped_storage() else None
    return None


def _is_cacheable(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return not (
        # A tracer or a capture must record the cast itself, and Dynamo must read no further.
        torch.compiler.is_compiling()
        or not _frozen
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or _streams.capturing(tensor.device)
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or not ids.can_adopt(tensor)
        or tensor.is_inference()
        or tensor.dtype == dtype
        or not {tensor.dtype, dtype} <= _DTYPES
        or tensor.ndim > c.MAX_DIMS
        or not tensor.numel()
    )


def _cast(tensor: torch.Tensor, dtype: torch.dtype, weight: _Weight) -> torch.Tensor:
    context = context_for(tensor.device)
    # Outside inference mode, so that a write to the result is counted.
    with _cache.lock, torch.inference_mode(False), torch.no_grad():
        if not weight.scopes:  # another thread has just left the block
            return tensor.to(dtype)
        adoption = weight.adopt(context)
        if tensor.is_contiguous():
            return _cache.get(context, adoption.describe(tensor), dtype)
        # Like Tensor.to(), keep the order that the dimensions have in memory.
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        result = _cache.get(context, adoption.describe(tensor.permute(order)), dtype)
        result.data = result.permute([order.index(dim) for dim in range(tensor.ndim)])
        return result


class _CachedCast(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, dtype: torch.dtype, weight: _Weight
    ) -> torch.Tensor:
        ctx.dtypes = tensor.dtype, dtype
        return _cast(tensor, dtype, weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient.to(ctx.dtypes[0]), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        return tangent.to(ctx.dtypes[1])


def cached_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, with its values and gradients. See frozen() for when it is reused.

    Only the data is cached. Each call has its own autograd node, so a first use under no_grad loses
    no gradient, and gradients accumulate in the source's dtype.

    Identical calls for a frozen tensor return the same memory and share one `_version`. If you
    write a result in place, the earlier results change too, a backward pass that needs one fails,
    and the next call casts again. On a GPU, call this on each stream that uses the result:
    record_stream() does not cover gmm's memory.

    These always get `tensor.to(dtype)`: inference tensors, which have no version counter;
    subclasses other than Parameter; dtypes other than float32, float16, bfloat16, float8_e4m3fn and
    float8_e5m2; and calls under torch.compile, a tracer, a dispatch mode, a torch.func transform or
    the capture of a CUDA graph. So does a call that finds the GPU full after the caches have been
    emptied.
    """
    weight = _weight_of(tensor) if _is_cacheable(tensor, dtype) else None
    if weight is None:
        _access.check_operand(tensor)
        return tensor.to(dtype)
    tracked = (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
    cast: Callable[..., torch.Tensor] = _CachedCast.apply if tracked else _cast
    try:
        return cast(tensor, dtype, weight)
    except OutOfMemoryError:
        # PyTorch may still have room, in a segment that is partly in use.
        return tensor.to(dtype)


@dataclass(frozen=True, kw_only=True)
class CacheInfo:
    """The fields of `struct gmm_cast_cache_info`."""

    limit: int
    results: int
    bytes: int
    hits: int
    misses: int


def _place(device: Device) -> tuple[Handle, c.Place]:
    context = context_for(device)
    return context.handle, place_of(context)


def cache_info(device: Device = "cpu") -> CacheInfo:
    """Describes a device's cache of casts."""
    info = c.gmm_cast_cache_info()
    c.gmm_cast_cache_query(*_place(device), info)
    return CacheInfo(**{field.name: getattr(info, field.name) for field in fields(CacheInfo)})


def set_cache_limit(nbytes: int | None, device: Device = "cpu") -> None:
    """Sets a device's budget. None is the default, a quarter of its memory."""
    if nbytes is not None and not 0 <= nbytes < 1 << 63:
        raise ValueError(f"{nbytes} is not a valid budget in bytes")
    c.gmm_cast_cache_set_limit(*_place(device), 0 if nbytes is None else max(nbytes, 1))


def _reset_after_fork() -> None:
    """A child keeps no declaration, since the thread that would end it may not exist there."""
    global _cache
    _cache = _Cache()
    _frozen.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
