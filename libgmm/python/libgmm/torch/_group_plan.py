# SPDX-License-Identifier: MIT
"""Divides the reading of a checkpoint among the ranks of a group. All compute the same plan.

The rows that any rank needs are cut into pieces. In each round, each rank reads one share: pieces
that follow each other in the file.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._checkpoint import Entry
from .._dtypes import DType
from .._loading import Part

# The library reads and verifies whole chunks, so a cut inside one has two ranks read it.
_CHUNK_BITS = 8 * (256 << 10)
_SHARE_PIECES = 2048
_DEFAULT_SHARE = 32 << 20
_MIN_SHARE = 4 << 20
# What a round may hold of every rank's share: as read, to send, as received, and as results.
_COPIES = 4


@dataclass(eq=False)
class Source:
    """A stored tensor in the dtype that it is loaded as, and the parts that each rank wants."""

    entry: Entry
    dtype: DType
    wants: list[list[Part]]

    def __post_init__(self) -> None:
        self.rows = self.entry.shape[0] if self.entry.shape else 1
        self.row_elements = math.prod(self.entry.shape[1:])

    def nbytes(self, rows: int) -> int:
        return rows * self.row_elements * self.dtype.bits // 8

    def needed_rows(self) -> list[tuple[int, int]]:
        """Returns the disjoint ranges of rows that some rank needs."""
        spans = {
            (part.start, part.stop) if part.dim == 0 else (0, self.rows)
            for parts in self.wants
            for part in parts
            if self.entry.nbytes and (part.dim is None or part.start < part.stop)
        }
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(spans):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            else:
                merged.append((start, stop))
        return merged


class Overlap(NamedTuple):
    """`runs` of `size` bytes, `period` apart from `start` in a piece; at `to` in a part."""

    start: int
    runs: int
    size: int
    period: int
    to: int

    @property
    def nbytes(self) -> int:
        return self.runs * self.size


class Piece(NamedTuple):
    """The rows `start:stop` of a source."""

    source: Source
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.source.nbytes(self.stop - self.start)

    def part(self) -> Part:
        entry = self.source.entry
        dtype = None if self.source.dtype == entry.dtype else self.source.dtype
        return Part(entry.name, 0 if entry.shape else None, self.start, self.stop, dtype)

    def overlaps(self, rank: int) -> Iterator[tuple[Part, Overlap]]:
        """Yields what this piece has of each part that a rank wants."""
        source, shape = self.source, self.source.entry.shape
        for part in source.wants[rank]:
            if part.dim:
                step = math.prod(shape[part.dim + 1 :]) * source.dtype.bits
                size, runs = (part.stop - part.start) * step // 8, math.prod(shape[1 : part.dim])
                count, period = (self.stop - self.start) * runs, shape[part.dim] * step // 8
                found = Overlap(
                    part.start * step // 8, count, size, period, self.start * runs * size
                )
            else:
                first, last = (0, source.rows) if part.dim is None else (part.start, part.stop)
                start, stop = max(first, self.start), min(last, self.stop)
                size, to = source.nbytes(stop - start), source.nbytes(start - first)
                found = Overlap(source.nbytes(start - self.start), 1, size, size, to)
            if found.size > 0:
                yield part, found


@dataclass
class Round:
    shares: list[list[Piece]]  # by rank
    begins: list[Source] = field(default_factory=list)
    completes: list[Source] = field(default_factory=list)
    # The reader of a row that is larger than a share. It is alone in its round.
    broadcaster: int | None = None


def _cut(source: Source, start: int, stop: int, room: int, limit: int | None) -> int:
    """Returns the end of a piece that fits in `room`. With a `limit`, it has at least a row."""
    row_bits = source.row_elements * source.dtype.bits
    aligned = _CHUNK_BITS // math.gcd(_CHUNK_BITS, source.row_elements * source.entry.dtype.bits)
    end = start + 8 * max(room, 0) // row_bits
    if end >= stop:
        return stop
    if (end := end - end % aligned) > start or limit is None:
        return max(end, start)
    return min(stop, start - start % aligned + aligned, start + max(8 * limit // row_bits, 1))


def share_limit(budget: int, ranks: int) -> int:
    """Returns how many bytes a rank reads in a round. A budget of 0 is the default."""
    return max(budget // (_COPIES * ranks), _MIN_SHARE) if budget else _DEFAULT_SHARE


def plan_rounds(sources: Sequence[Source], ranks: int, limit: int) -> list[Round]:
    """Returns at least one round. A share has at most `limit` bytes, or else one row."""
    needed = [source.needed_rows() for source in sources]
    total = sum(
        source.nbytes(stop - start)
        for source, spans in zip(sources, needed, strict=True)
        for start, stop in spans
    )
    share = min(limit, -(-total // ranks))
    rounds = [Round([[] for _ in range(ranks)])]
    reader, room = 0, share

    def next_reader(new_round: bool = False) -> None:
        nonlocal reader, room
        reader, room = (reader + 1) % ranks, share
        if new_round or rounds[-1].shares[reader]:
            rounds.append(Round([[] for _ in range(ranks)]))

    for source, spans in zip(sources, needed, strict=True):
        begins, large = None, source.nbytes(1) > limit
        for start, stop in spans:
            while start < stop:
                if rounds[-1].broadcaster is not None or (large and any(rounds[-1].shares)):
                    next_reader(new_round=True)
                pieces = rounds[-1].shares[reader]
                end = _cut(source, start, stop, room, None if pieces else limit)
                if end == start or len(pieces) >= _SHARE_PIECES:
                    next_reader()
                    continue
                pieces.append(Piece(source, start, end))
                rounds[-1].broadcaster = reader if large else None
                begins = begins or rounds[-1]
                room, start = room - pieces[-1].nbytes, end
        (begins or rounds[-1]).begins.append(source)
        rounds[-1].completes.append(source)
    return rounds
