# SPDX-License-Identifier: MIT
"""The collectives with which ranks agree on a load, and tell each other of a failure."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._errors import Error, error
from . import _convert as convert

T = TypeVar("T")

_STATUS_BYTES = 2048
_RELAYED = {kind.__name__: kind for kind in (ValueError, TypeError, IndexError, MemoryError)}

# The collectives that fail() has not waited for. If the backend's thread has the last reference to
# one while the interpreter shuts down, freeing its tensors aborts the process.
_unfinished: list[Any] = []
_EXIT_WAIT_SECONDS = 10


@atexit.register
def _wait_at_exit() -> None:
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while time.monotonic() < deadline and not all(work.is_completed() for work in _unfinished):
        time.sleep(0.01)


os.register_at_fork(after_in_child=_unfinished.clear)


def _encode(failure: BaseException) -> bytes:
    if isinstance(failure, GeneratorExit):
        kind, text = "", "it stopped before the last tensor"
    elif isinstance(failure, Error) or type(failure).__name__ in _RELAYED:
        kind, text = type(failure).__name__, str(failure)
    else:
        kind, text = "", f"{type(failure).__name__}: {failure}"
    code = failure.errno if isinstance(failure, Error) else None
    while len(status := json.dumps([code, kind, text]).encode()) > _STATUS_BYTES:
        text = text[: len(text) // 2] + "..."
    return status


def _decode(rank: int, status: bytes) -> Exception:
    code, kind, text = json.loads(status)
    text = f"rank {rank} of the group failed: {text}"
    return error(code, text) if code else _RELAYED.get(kind, RuntimeError)(text)


class Group:
    """A process group. `wire` is the device of the tensors that it exchanges."""

    def __init__(self, group: dist.ProcessGroup, device: convert.Device) -> None:
        self.rank, self.size = rank_and_size(group)
        self.group = group
        backends = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
        gpu = None
        # A bad device is reported later, when the other ranks can be told.
        with contextlib.suppress(RuntimeError, TypeError):
            wanted = convert.as_device(device)
            if wanted.type == "cuda" and (wanted.index or 0) < torch.cuda.device_count():
                gpu = wanted
        cpu = torch.device("cpu")
        if "cpu" not in backends or (gpu and backends.get("cuda", "gloo") != "gloo"):
            self.wire = torch.device(convert.device_name(gpu or "cuda"))
        else:
            self.wire = cpu
        self._control = cpu if "cpu" in backends else self.wire

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        on_gpu = self._control.type == "cuda"
        with torch.cuda.device(self._control) if on_gpu else contextlib.nullcontext():
            dist.all_gather_object(values, value, self.group)
        return values

    def _post(self, failure: BaseException | None) -> tuple[torch.Tensor, Any]:
        status = bytearray((_encode(failure) if failure else b"").ljust(_STATUS_BYTES, b"\0"))
        mine = torch.frombuffer(status, dtype=torch.uint8).to(self._control, copy=True)
        every = mine.new_empty(self.size, _STATUS_BYTES)
        return every, dist.all_gather(list(every), mine, self.group, async_op=True)

    def check(self) -> None:
        """Raises if another rank has called fail() in place of this call."""
        every, work = self._post(None)
        work.wait()
        for rank, failed in enumerate(every[:, 0].tolist()):
            if failed:
                raise _decode(rank, bytes(every[rank].tolist()).rstrip(b"\0"))

    def fail(self, failure: BaseException) -> None:
        """Makes the other ranks' next check() raise."""
        # The group may be gone or broken, and then the others fail without being told.
        with contextlib.suppress(RuntimeError, ValueError):
            if dist.is_initialized():
                _, work = self._post(failure)
                # The garbage collector and Ctrl-C must not wait for other ranks.
                if isinstance(failure, Exception):
                    work.wait()
                else:
                    _unfinished[:] = [each for each in _unfinished if not each.is_completed()]
                    _unfinished.append(work)


def rank_and_size(group: dist.ProcessGroup | None) -> tuple[int, int]:
    if not dist.is_available() or not dist.is_initialized():
        raise ValueError(
            "torch.distributed is not initialised; call init_process_group(), or give "
            "load_slices() a rank and a world_size"
        )
    special = None, dist.GroupMember.NON_GROUP_MEMBER
    if group not in special and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}, and must be a ProcessGroup")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("this process is not in the group")
    return rank, dist.get_world_size(group)
