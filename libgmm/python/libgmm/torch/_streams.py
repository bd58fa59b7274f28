# SPDX-License-Identifier: MIT
"""Orders gmm's work with PyTorch's streams."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch

from .. import _abi as c
from .._context import Context, Handle

# These are destroyed with their context. PyTorch has a fixed set of streams, and destroys none.
_streams: "weakref.WeakKeyDictionary[Handle, dict[int | None, c.pointer]]"
_streams = weakref.WeakKeyDictionary()


def current(context: Context) -> c.pointer:
    """Returns PyTorch's current stream on a GPU; on the host, one that all threads share."""
    handle, on_host = context.handle, context.device == "host"
    custream = None if on_host else torch.cuda.current_stream(context.device).cuda_stream
    known = _streams.setdefault(handle, {})
    if custream not in known:
        stream = c.pointer()
        (c.gmm_stream_create if on_host else c.gmm_stream_adopt)(handle, custream, stream)
        known.setdefault(custream, stream)
    return known[custream]


def finish(context: Context, stream: c.pointer) -> None:
    """Waits for the stream on the host, where PyTorch's operations are synchronous."""
    if context.device == "host":
        c.gmm_stream_sync(stream)


def _gpus_of(tensors: Iterable[object]) -> set[torch.device]:
    return {each.device for each in tensors if isinstance(each, torch.Tensor) and each.is_cuda}


def wait_for(tensors: Iterable[object]) -> None:
    """Waits for every stream of each GPU that has one of these tensors."""
    for gpu in _gpus_of(tensors):
        torch.cuda.synchronize(gpu)


@contextlib.contextmanager
def synchronous(tensors: Iterable[object]) -> Iterator[None]:
    """Waits for the GPUs of these tensors before the block, and again after it."""
    gpus = _gpus_of(tensors)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    try:
        yield
    finally:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)


def capturing(device: torch.device) -> bool:
    """Returns whether PyTorch is capturing its current stream on a device."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())
