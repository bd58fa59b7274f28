# SPDX-License-Identifier: MIT
"""A load whose reading the ranks of a group share.

In each round a rank reads its share on another thread, and then sends every rank the bytes that it
wants of that. All collectives are made by the caller's thread. Whatever can fail comes before the
round's check, so a rank that fails can always tell the others in that check's place.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._checkpoint import Checkpoint
from .._fingerprint import fingerprint
from .._loading import Part
from .._reclaim import retry_on_oom
from . import _selection as selection
from ._background import BackgroundReader
from ._convert import Device
from ._group import Group
from ._group_plan import Overlap, Piece, Round, Source, plan_rounds, share_limit
from ._selection import Job, Request

_ALIGN = 16


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


def _common_terms(job: Job) -> dict[str, bytes]:
    """Returns what must be equal on all ranks."""
    options = job.options
    terms = {
        "checkpoints": fingerprint(job.file),
        "names": sorted(each.entry.name for each in job.requests),
        "dtypes": sorted((each.entry.name, each.part.dtype or 0) for each in job.requests),
        "budgets": job.budget,
        "kinds of device": job.device.type,
        "values of verify or saturate": (bool(options.verify), bool(options.saturate)),
        "dims": job.agreed,
    }
    return {what: _digest(value) for what, value in terms.items()}


def _agree(job: Job, terms: dict[str, bytes], group: Group) -> list[list[Part]]:
    """Returns the stored data that each rank wants. Raises on all ranks if they disagree."""
    wants = list(dict.fromkeys(map(selection.source_of, job.requests)))
    every = group.gather((terms, job.file.path, wants))
    first, first_path, _ = every[0]
    for rank, (theirs, path, _) in enumerate(every):
        for what in first:
            if theirs[what] != first[what]:
                paths = f": {first_path} and {path}" if what == "checkpoints" else ""
                raise ValueError(f"ranks 0 and {rank} of the group have different {what}{paths}")
    return [parts for _, _, parts in every]


def _sources(file: Checkpoint, wants: Sequence[Sequence[Part]]) -> list[Source]:
    sources: dict[tuple[str, int], Source] = {}
    for rank, parts in enumerate(wants):
        for part in parts:
            if (key := (part.name, part.dtype or 0)) not in sources:
                entry = file.entries[part.name]
                sources[key] = Source(entry, part.dtype or entry.dtype, [[] for _ in wants])
            sources[key].wants[rank].append(part)
    return list(sources.values())


@retry_on_oom
def _new_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _runs(data: torch.Tensor, overlap: Overlap) -> torch.Tensor:
    start, count, size, period, _ = overlap
    return data.as_strided((count, size), (period, 1), int(data.storage_offset()) + start)


class _Share(NamedTuple):
    data: list[torch.Tensor]  # the bytes of each piece
    done: Future[None]


class _Exchange(NamedTuple):
    send: torch.Tensor
    send_sizes: list[int]
    receive: torch.Tensor
    receive_sizes: list[int]
    # What to copy afterwards: the bytes of a result, and the same among those received.
    copies: list[tuple[torch.Tensor, torch.Tensor]]


class _Load:
    def __init__(self, job: Job, group: Group, reader: BackgroundReader) -> None:
        self._job, self._group, self._reader = job, group, reader
        self._results: dict[Part, torch.Tensor] = {}
        self._shares: deque[_Share] = deque()
        self._requests: dict[tuple[str, int], list[Request]] = {}
        for request in sorted(job.requests, key=lambda each: each.entry.name != each.entry.source):
            key = request.entry.source, request.part.dtype or request.entry.dtype
            self._requests.setdefault(key, []).append(request)

    def read(self, round: Round) -> None:
        """Starts to read this rank's share of a round."""
        pieces = round.shares[self._group.rank]
        sizes = [piece.nbytes for piece in pieces]
        starts = [0, *itertools.accumulate(size + -size % _ALIGN for size in sizes)]
        buffer = _new_bytes(starts.pop(), self._group.wire)
        data = [buffer[at : at + size] for at, size in zip(starts, sizes, strict=True)]
        self._shares.append(_Share(data, self._reader.submit([*map(Piece.part, pieces)], data)))

    def _pack(self, round: Round, data: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
        pieces = list(zip(round.shares[self._group.rank], data, strict=True))
        runs = [
            [_runs(read, overlap) for piece, read in pieces for _, overlap in piece.overlaps(rank)]
            for rank in range(self._group.size)
        ]
        sizes = [sum(each.numel() for each in theirs) for theirs in runs]
        send, at = _new_bytes(sum(sizes), self._group.wire), 0
        for each in itertools.chain(*runs):
            send[at : (at := at + each.numel())].view(each.shape).copy_(each)
        return send, sizes

    def _destination(self, part: Part, overlap: Overlap) -> torch.Tensor:
        result = self._results[part].view(-1).view(torch.uint8)
        return result[overlap.to : overlap.to + overlap.nbytes].view(overlap.runs, overlap.size)

    def prepare(self, round: Round) -> _Exchange:
        """Waits for this rank's share, and allocates all that the exchange needs."""
        rank, wire = self._group.rank, self._group.wire
        for source in round.begins:
            for part in source.wants[rank]:
                self._results[part] = selection.allocate(self._job.file, part, self._job.device)
        data, done = self._shares.popleft()
        done.result()
        incoming = [
            [each for piece in pieces for each in piece.overlaps(rank)] for pieces in round.shares
        ]
        if round.broadcaster is not None:
            row = data[0] if data else _new_bytes(round.shares[round.broadcaster][0].nbytes, wire)
            wanted = incoming[round.broadcaster]
            copies = [(self._destination(*each), _runs(row, each[1])) for each in wanted]
            return _Exchange(row, [], row, [], copies)

        sizes = [sum(overlap.nbytes for _, overlap in theirs) for theirs in incoming]
        receive, at, copies = _new_bytes(sum(sizes), wire), 0, []
        for part, overlap in itertools.chain(*incoming):
            to = self._destination(part, overlap)
            copies.append((to, receive[at : (at := at + overlap.nbytes)].view(to.shape)))
        return _Exchange(*self._pack(round, data), receive, sizes, copies)

    def exchange(self, round: Round, exchange: _Exchange) -> None:
        group = self._group.group
        send, send_sizes, receive, receive_sizes, copies = exchange
        if round.broadcaster is not None:
            dist.broadcast(send, dist.get_global_rank(group, round.broadcaster), group)
        elif any(round.shares):
            dist.all_to_all_single(receive, send, receive_sizes, send_sizes, group)
        for to, received in copies:
            to.copy_(received)
        for device in {self._job.device, self._group.wire}:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()

    def results(self, round: Round) -> Iterator[tuple[str, torch.Tensor]]:
        for source in round.completes:
            requests = self._requests[source.entry.name, source.dtype]
            data = deque(self._results[selection.source_of(each)] for each in requests)
            for part in source.wants[self._group.rank]:
                del self._results[part]
            for request in requests:
                yield request.entry.name, selection.from_source(request, data.popleft())


@contextmanager
def _then_check(group: Group) -> Iterator[None]:
    """Raises on every rank if the block raises on any."""
    try:
        yield
    except BaseException as failure:
        group.fail(failure)
        raise
    group.check()


def load_with_group(
    prepare: Callable[[], Job], process_group: dist.ProcessGroup, device: Device
) -> Generator[tuple[str, torch.Tensor] | None, None, None]:
    """Yields None once all ranks have agreed on the job, and then its names and tensors."""
    group = Group(process_group, device)
    with ExitStack() as stack:
        with _then_check(group):
            job = prepare()
            terms = _common_terms(job)
            reader = stack.enter_context(
                closing(BackgroundReader(job.file, job.options, group.wire))
            )
        sources = _sources(job.file, _agree(job, terms, group))
        rounds = plan_rounds(sources, group.size, share_limit(job.budget, group.size))
        load = _Load(job, group, reader)
        for at, round in enumerate(rounds):
            with _then_check(group):
                if not at:
                    load.read(round)
                if at + 1 < len(rounds):
                    load.read(rounds[at + 1])
                yield from load.results(rounds[at - 1]) if at else [None]
                exchange = load.prepare(round)
            load.exchange(round, exchange)
            del exchange
        yield from load.results(rounds[-1])
