# SPDX-License-Identifier: MIT
"""Ids for PyTorch's own storages.

A storage is adopted on first use, and a finalizer frees the id when it is destroyed, on a GPU after
the work that gmm has queued on it. PyTorch gives no notice when it moves or writes a storage, so
each use rereads its address and size, and the tensor's `_version`.
"""

# Finalizers run on any thread and between any two bytecodes, so they take no lock.

import hashlib
import inspect
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from .. import _abi as c
from .._context import Context, Handle
from .._errors import StaleError
from .._tensor import describe, make_list
from ._convert import context_for, device_name, from_torch, is_plain
from ._version_check import require_recent

__all__ = ["alive", "forget", "id_of", "touch", "version_of"]

require_recent()


_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class _BaseRef(weakref.ref[torch.Tensor]):
    """A weak reference that its own callback drops. forget() recognises it by this type."""


class Adoption:
    """The id of one storage in one context, for as long as the storage stays where it is."""

    def __init__(self, context: Context, storage: torch.UntypedStorage, label: str) -> None:
        self.handle = context.handle
        self.storage = weakref.ref(storage)
        self._extent = address, nbytes = storage.data_ptr(), storage.nbytes()
        self._versions: dict[int, tuple[_BaseRef, int]] = {}
        id, labels = c.u64(), {"label": c.encode(label), "origin": _caller()}
        if nbytes:
            c.gmm_adopt(self.handle, address, nbytes, c.gmm_adopt_opts(**labels), id)
        else:
            place = c.Place.DEVICE if storage.device.type == "cuda" else c.Place.HOST
            c.gmm_alloc(self.handle, 0, c.gmm_alloc_opts(place=place, **labels), id)
        self.id = id.value
        self.free_id = weakref.finalize(storage, c.gmm_free, self.handle, self.id)
        self.free_id.atexit = False

    def hold(self) -> torch.UntypedStorage | None:
        """Returns the storage. If that was freed or has moved, frees the id and returns None."""
        storage = self.storage()
        if storage is None or (storage.data_ptr(), storage.nbytes()) != self._extent:
            # Another thread's finalizer may have begun and not finished.
            if self.free_id() is None:
                c.gmm_free(self.handle, self.id)
            return None
        return storage if self.free_id.alive else None

    def is_valid(self) -> bool:
        """Like hold(), but also checks whether gmm.ko or the driver saw the memory replaced."""
        if self.hold() is None:
            return False
        try:
            c.gmm_check(self.handle, self.id)
        except StaleError:
            self.free_id()
            return False
        return True

    def sync_version(self, tensor: torch.Tensor) -> None:
        """Increments the content version, unless the tensor's counter shows no write.

        A storage can have several counters, whose values may be equal by chance. Views share the
        counter of their base, so each base is tracked separately, and a new one counts as a write.
        """
        if tensor.is_inference():
            c.gmm_touch(self.handle, self.id)
            return
        base = tensor if tensor._base is None else tensor._base
        key, version, versions = id(base), tensor._version, self._versions
        seen = versions.get(key)
        if seen is None or seen[1] != version:
            c.gmm_touch(self.handle, self.id)
            versions[key] = _BaseRef(base, lambda _: versions.pop(key, None)), version

    def close(self) -> None:
        """Frees the id, and drops the weak references that swap_tensors() would refuse."""
        self.free_id()
        self._versions.clear()

    def describe(self, tensor: torch.Tensor) -> c.gmm_tensor:
        view = from_torch(tensor)
        offset = view.address - self._extent[0] if view.storage.nbytes else 0
        return describe(self.id, offset, view.dtype, view.shape, view.strides)


# PyTorch keeps one Python object for a storage's whole life.
_adoptions: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Handle, Adoption]]"
_adoptions = weakref.WeakKeyDictionary()
_by_id: "weakref.WeakValueDictionary[int, Adoption]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _caller() -> bytes | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return os.fsencode(f"{frame.f_code.co_filename}:{frame.f_lineno}") if frame else None


def label_of(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def can_adopt(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and (tensor.is_cpu or tensor.is_cuda) and not tensor.is_quantized


def adopt(
    tensor: torch.Tensor, context: Context | None = None, name: str | None = None
) -> Adoption:
    """Returns a tensor's current adoption. The caller keeps the tensor alive while using the id."""
    what = "the tensor" if name is None else repr(name)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{what} is {type(tensor).__name__}, where a torch.Tensor is needed")
    if not can_adopt(tensor):
        raise ValueError(
            f"{what} is not plain memory on the CPU or on CUDA: it is on another device, or is "
            "sparse, nested, quantized, lazily conjugated or a wrapper such as DTensor"
        )
    context = context or context_for(tensor.device)
    if tensor.is_cuda and device_name(tensor.device) != context.device:
        raise ValueError(f"{what} is on {tensor.device}, and the work on {context.device}")
    # gmm would register it with CUDA. After a resize_() that registration would outlast the memory,
    # and PyTorch's own copies from the reused address would read the old pages.
    if tensor.is_cpu and context.device != "host" and tensor.numel() and not tensor.is_pinned():
        raise ValueError(f"{what} is in pageable memory; pin it for work on {context.device}")

    storage = tensor.untyped_storage()
    with _lock:
        known = _adoptions.setdefault(storage, {})
        adoption = known.get(context.handle)
        if adoption is None or not adoption.is_valid():
            adoption = known[context.handle] = Adoption(context, storage, name or label_of(tensor))
            _by_id[adoption.id] = adoption
        adoption.sync_version(tensor)
    return adoption


def id_of(tensor: torch.Tensor) -> int:
    """Returns the id of a tensor's storage in its device's default context.

    - A view, detach() and `.data` share the id, which lives as long as any of them.
    - A write that increments `_version` increments the id's version.
    - After a reallocating resize_() or share_memory_(), the id goes stale at the next use, and the
      storage gets a new one. Reallocating while another thread uses the storage is the caller's
      bug, as in PyTorch.
    - After set_() or `.data = other`, it stays with the old storage.
    - A forked child creates its own.
    - That of a mapped tensor is stale once the file's size or modification time has changed.

    Sparse, nested and quantized tensors and wrappers such as DTensor have none.
    """
    return adopt(tensor).id


def alive(id: int) -> bool:
    """Returns whether the storage with this id from id_of() still exists and has not moved."""
    adoption = _by_id.get(id)
    return adoption is not None and adoption.is_valid()


def touch(tensor: torch.Tensor) -> None:
    """Reports a write that did not increment the tensor's `_version`."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                touch(inner)
    elif tensor.layout == torch.strided:
        for adoption in [*_adoptions.get(tensor.untyped_storage(), {}).values()]:
            if adoption.is_valid():
                c.gmm_touch(adoption.handle, adoption.id)


def version_of(
    weights: torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[torch.Tensor],
) -> str:
    """Returns a version of some weights, to key a cache on. It hashes them on their devices.

    So it changes with any write, and is equal in another process that has the same names, weights
    and strides. The gaps of a view count too.
    """
    if isinstance(weights, torch.nn.Module):
        weights = weights.state_dict()
    version, digest = hashlib.blake2b(digest_size=8), c.u64()
    if isinstance(weights, Mapping):
        version.update("\0".join(sorted(weights)).encode())
        weights = [weights[name] for name in sorted(weights)]
    tensors = [weights] if isinstance(weights, torch.Tensor) else [*weights]
    by_context: dict[Handle, list[c.gmm_tensor]] = {}
    for tensor in tensors:
        adoption = adopt(tensor)
        by_context.setdefault(adoption.handle, []).append(adoption.describe(tensor))
    for handle, views in by_context.items():
        c.gmm_list_digest(handle, make_list(views), digest)
        version.update(digest)
    return version.hexdigest()


def forget(tensor: torch.Tensor) -> None:
    """Lets swap_tensors() take a tensor that has had an id. Its next use counts as a write.

    Such a tensor carries a weak reference, which torch.utils.swap_tensors() rejects, and so does
    Module.to() if it is set to swap. Also drop any graph that it is bound to.
    """
    for reference in weakref.getweakrefs(tensor):
        if isinstance(reference, _BaseRef):
            reference.__callback__(reference)


def counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an empty tensor that shares the version counter of `tensor`, but not its memory."""
    with torch.inference_mode(False):
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
    return counter


def _reset_after_fork() -> None:
    global _adoptions, _by_id, _lock
    _by_id = weakref.WeakValueDictionary()
    _adoptions, _lock = weakref.WeakKeyDictionary(), threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)
