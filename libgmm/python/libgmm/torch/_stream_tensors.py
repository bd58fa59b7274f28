# SPDX-License-Identifier: MIT
"""stream_tensors(). Its generators keep no reference to a tensor that they have yielded."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import torch

from .._checkpoint import Checkpoint
from .._loader import load_batches
from .._loading import Options, Part
from .._reclaim import out_of_memory
from .._saving import _parse_size
from .._source import Source
from . import _selection as selection
from ._background import BackgroundReader
from ._convert import Device
from ._group_load import load_with_group
from ._load_file import _CODES, _wrap, options_for
from ._selection import ByName, Index, Job, Names, Request

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Stream: TypeAlias = Generator[tuple[str, torch.Tensor], None, None]
# It yields None once it has started to read.
_Starting: TypeAlias = Generator[tuple[str, torch.Tensor] | None, None, None]

# As in gmm_loader_open().
_DEFAULT_BUDGET = 256 << 20
_FIRST_BATCH = 4 << 20
_BATCH_TENSORS = 2048


def _on_host(job: Job) -> _Starting:
    parts = [request.part for request in job.requests]
    requests, mapped = iter(job.requests), job.options.backend == "mmap"

    def finish(request: Request, tensor: torch.Tensor) -> torch.Tensor:
        if request.rest is not None:
            tensor = tensor[request.rest] if mapped else selection.apply_rest(request, tensor)
        return tensor if on_cpu else tensor.to(job.device)

    on_cpu = job.device.type == "cpu"
    with closing(load_batches(job.file, parts, job.options, job.budget, codes=_CODES)) as batches:
        yield None
        for tensors in map(_wrap, batches):
            for name in list(tensors):
                yield name, finish(next(requests), tensors.pop(name))


class _Batch(NamedTuple):
    nbytes: int
    requests: Sequence[Request]


def _plan_batches(job: Job, budget: int) -> Iterator[_Batch]:
    """Batches double in size, so that the first is ready soon. Two fit in the budget."""
    batch: list[Request] = []
    nbytes, limit, previous = 0, min(_FIRST_BATCH, budget // 2), None
    for request in job.requests:
        if (source := selection.source_of(request)) != previous:
            size = selection.nbytes_of(job.file, source)
            if batch and (nbytes + size > limit or len(batch) >= _BATCH_TENSORS):
                yield _Batch(nbytes, batch)
                batch, nbytes, limit = [], 0, min(2 * limit, budget // 2)
            nbytes, previous = nbytes + size, source
        batch.append(request)
    if batch:
        yield _Batch(nbytes, batch)


def _on_gpu(job: Job) -> _Starting:
    budget = job.budget or _DEFAULT_BUDGET
    waiting = deque(_plan_batches(job, budget))
    started: deque[tuple[_Batch, deque[torch.Tensor], Future[None]]] = deque()

    def start() -> None:
        sources = list(map(selection.source_of, waiting[0].requests))
        tensors: dict[Part, torch.Tensor] = {
            source: selection.allocate(job.file, source, job.device)
            for source in dict.fromkeys(sources)
        }
        done = reader.submit(list(tensors), list(tensors.values()))
        started.append((waiting.popleft(), deque(map(tensors.__getitem__, sources)), done))

    def read_ahead() -> None:
        while waiting and waiting[0].nbytes + sum(each[0].nbytes for each in started) <= budget:
            try:
                start()
            except out_of_memory():
                return  # the caller may free enough before it needs this batch

    with closing(BackgroundReader(job.file, job.options, job.device)) as reader:
        read_ahead()
        yield None
        while started or waiting:
            if not started:
                start()
            read_ahead()
            batch, tensors, done = started[0]
            done.result()
            for request in batch.requests:
                yield request.entry.name, selection.from_source(request, tensors.popleft())
            started.popleft()


def _start(stream: _Starting) -> Stream:
    """Runs the setup, whose errors belong to the call. Closing the result then undoes it."""
    next(stream)
    return cast(Stream, stream)


def stream_tensors(
    filename: Source,
    device: Device = "cpu",
    *,
    backend: str = "pread",
    names: Names = None,
    slices: ByName[Index] = None,
    dtype: torch.dtype | ByName[torch.dtype] = None,
    budget: int | str | None = None,
    group: ProcessGroup | None = None,
    variant: str | None = None,
    saturate: bool = False,
    verify: bool = True,
    buffered: bool = False,
    direct: bool = False,
) -> Stream:
    """Yields (name, tensor) in the order of the data, as each is ready and verified.

    - `names`: A collection of names, or a predicate.
    - `slices`: A mapping or a function from a name to an index, as for load_into(), or to None.
    - `dtype`: One dtype, as for load_file(). Or a mapping or a function from a name to a dtype or
      None, which also casts the tensors that one dtype exempts.
    - `budget`: The most to read ahead, in bytes or as a size such as "1GiB"; by default 256 MiB. A
      larger tensor is read on request. So is all of a warm file for the CPU, with fewer than four
      CPUs.
    - `backend`: "mmap" yields views of a copy-on-write mapping on the CPU. A slice is then strided.
    - `group`: Every rank of it must make this call, and they share the reading. The tensors are
      copies, whatever `backend` says. In each round a rank reads 32 MiB, or `budget / (4 * ranks)`
      but at least 4 MiB, and its buffers take up to four times that for each rank. A larger row
      travels alone. A tensor is allocated whole when its first rows arrive.
    - `variant`, `saturate`, `verify`, `buffered`, `direct`: As for load_file().

    A misspelt name or a bad argument raises at the call, and damage raises from the iterator.
    Closing or dropping the iterator stops the reading. gmm never reuses a tensor that you keep, and
    keeps none that you drop.

    Each tensor is followed by its ties, which share its memory if their slices and dtypes are
    equal. A view that was saved with `keep_views` may share memory with its base, and with "mmap"
    so may different slices of tied tensors. Clone those before you write to them.

    A CUDA tensor comes from PyTorch's allocator, on the stream that was current when it was read
    ahead, and reading waits only for the work that was queued there by then. Any stream may use it
    at once; for another than that one, call record_stream() as usual.

    With `group`:

    - Gloo carries CPU tensors, and NCCL CUDA ones. If the group has only the other backend, the
      data is staged on that one's device.
    - Only `slices` and the path may differ among the ranks; ask for an empty slice of a tensor that
      a rank does not use. Different names, dtypes, budgets or checkpoints raise on every rank.
      Checkpoints are compared by their entries, the first shard's checksums and 32 samples of their
      data, so without checksums a small difference goes unnoticed.
    - A failure on one rank, or closing its iterator early, raises on all, and the group stays
      usable. A rank that is killed is left to the group's timeout.
    - The collectives run inside next(). If you call others on that group meanwhile, or keep an
      unfinished iterator open, do it on all ranks alike.
    """

    def prepare() -> Job:
        common, each = (dtype, None) if isinstance(dtype, torch.dtype) else (None, dtype)
        options: Options = options_for(
            common,
            saturate=saturate,
            verify=verify,
            buffered=buffered,
            direct=direct,
            backend=backend,
        )
        target, limit = selection.resolve_device(device), _parse_size(budget)
        file = Checkpoint(filename, variant)
        requests = selection.select_tensors(file, names, slices, each, options)
        return Job(file, requests, options, target, limit)

    if group is not None:
        return _start(load_with_group(prepare, group, device))
    job = prepare()
    return _start(_on_gpu(job) if job.device.type == "cuda" else _on_host(job))
