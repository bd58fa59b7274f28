# SPDX-License-Identifier: MIT
"""What the benchmarks of loading and saving share. It needs only Python's own library.

A race is a table of contenders, which each take one turn in every round; paired.py has the order
and the statistics. Each turn is a new process, forked from this one, that times its own work and
so leaves out its start-up. In its first turn it then checks its bytes.

A virtual machine may give free memory back to its host within seconds. The first touch of such
memory then costs more than the whole load, whoever loads. So where the work fills new memory, as
much is touched and freed just before the clock starts, for every contender alike. The file is
warmed or evicted then too, and no earlier, since such a machine may also trim its page cache.

That memory is 1.25 times the file's size, or 2.5 times for a cold load; --idle pauses for 2.5
seconds instead. A warm read's rate depends on who filled the page cache, so each table first
refills it by one sequential read. A row says so if a warm load read from the disk, or a cold one
did not.

A table has 6 rounds, and up to 60 while its time lasts, whatever the results. Every other round
runs in reverse. "The better" contender has the better median. A peer that cannot run is listed with
the reason, and a slow one on which no ratio rests runs only once.

Python's heap is frozen, so that its collector skips PyTorch's objects. fio's buffers are in huge
pages (with glibc 2.35 or later), without which it can be several times slower. When another process
has a core, PyTorch's threads wait for each other, so the machine must be idle.
"""

from __future__ import annotations

import contextlib
import gc
import json
import math
import mmap
import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from paired import LEAST_ROUNDS, order
from report import Ratio

MIB = 1 << 20
TURN_LIMIT = 180  # seconds
PAUSE = 2.5  # seconds, for the host to take free memory back
MOST_ROUNDS = 60


@dataclass
class Model:
    tensors: int
    words: int  # of F32, in each tensor; their mean if the tensors differ

    @classmethod
    def of(cls, mib: int, tensors: int) -> Model:
        mib = int(os.environ.get("GMM_BENCH_MIB", mib))
        return cls(tensors, -(-mib * MIB // (4 * tensors)))

    @property
    def bytes(self) -> int:
        return 4 * self.words * self.tensors

    @property
    def rehearsal(self) -> bool:
        return int(os.environ.get("GMM_BENCH_MIB", 512)) < 512

    def __str__(self) -> str:
        return f"{self.bytes / MIB:.0f} MiB in {self.tensors:,} tensors"


@dataclass
class Turn:
    model: Model
    path: Path
    check: bool = False
    ready: Callable[[], object] = lambda: None  # to be called just before the clock starts


Work = Callable[[Turn], float]  # gives seconds
Memory = Callable[[Model], None]  # prepares free memory, as its docstring tells the reader


def just_freed(model: Model) -> None:
    """touched and freed just before each turn"""
    with mmap.mmap(-1, model.bytes * 5 // 4, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(-(-len(memory) // mmap.PAGESIZE))


def twice_just_freed(model: Model) -> None:
    """touched and freed just before each turn, for both the page cache and the copy"""
    just_freed(Model(2 * model.tensors, model.words))


def as_it_comes(model: Model) -> None:
    """not prepared"""


def after_a_pause(model: Model) -> None:
    """left idle before each turn, for a virtual machine's host to take it back"""
    time.sleep(PAUSE)


@dataclass
class Contender:
    name: str
    work: Work
    path: Path
    before: Callable[[Path], object] = lambda path: None  # prepares the file
    required: bool = False  # its failure ends the run
    aside: bool = False  # it is slow and no ratio rests on it, so it runs only once
    unit: str = "s"  # of what its work returns; or "MiB"
    samples: list[float] = field(default_factory=list)  # one for each round
    from_disk: float = 0  # bytes, in the last turn
    failure: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples) if self.samples else math.inf

    @property
    def figure(self) -> str:
        if not self.samples:
            return ""
        if self.unit != "s":
            return f"{self.median:.0f} {self.unit}"
        return f"{1e3 * self.median:.{int(self.median < 0.1)}f} ms"


def fastest(contenders: Iterable[Contender]) -> Contender:
    return min(contenders, key=lambda each: each.median)


def slowest(*contenders: Contender) -> Contender:
    """One that failed counts as the slowest, so that a limit is never made of only some."""
    return max(contenders, key=lambda each: each.median)


def ratio(what: str, ours: Contender, theirs: Contender, target: float | None = None) -> Ratio:
    result = Ratio.of_speeds(what, ours.samples, theirs.samples, target)
    result.figures = ours.figure, theirs.figure
    return result


def sync(path: Path) -> None:
    for each in (path, path.parent):
        fd = os.open(each, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def warm(path: Path) -> None:
    with path.open("rb") as file:
        mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ).close()


def read_anew(path: Path) -> None:
    """The size of the page cache's folios, and so every rate, depends on who has filled it."""
    cold(path)
    buffer = bytearray(MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def cold(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def absent(path: Path) -> None:
    path.unlink(missing_ok=True)
    sync(path.parent)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def program(command: list[str], *options: str) -> Work:
    """A program that takes the arguments of io.c, and talks as that does."""

    def work(turn: Turn) -> float:
        job = [str(turn.path), str(turn.model.tensors), str(turn.model.words)]
        words = [*command, *job, *options, *["check"] * turn.check]
        pipe = subprocess.PIPE
        with subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
            assert child.stdout
            if child.stdout.readline():
                turn.ready()
            out, err = child.communicate()
        if child.returncode:
            raise RuntimeError(last_line(err) or f"exit status {child.returncode}")
        return float(out)

    return work


def native(build: Path, *options: str) -> Work:
    return program([str(build / "bench/io")], *options)


def then(first: Work, check: Work) -> Work:
    """Has another program read back what the first one wrote."""

    def work(turn: Turn) -> float:
        seconds = first(turn)
        if turn.check:
            check(Turn(turn.model, turn.path, True))
        return seconds

    return work


def fio(direction: str, *options: str, jobs: int = 1) -> Work:
    """fio's own rate over the model's length, with a part of the file for each job."""

    def work(turn: Turn) -> float:
        part = max(turn.model.bytes // jobs // MIB, 1)
        settings = [f"rw={direction}", f"size={part}M", f"offset_increment={part}M", *options]
        settings += [f"numjobs={jobs}", f"filename={turn.path.name}", "group_reporting", "thread"]
        command = ["fio", "--output-format=json", "--name=bench", *(f"--{s}" for s in settings)]
        # Huge pages for its buffers. A disk that takes few segments at once is far slower without.
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        turn.ready()
        done = subprocess.run(command, cwd=turn.path.parent, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(last_line(done.stderr or done.stdout))
        report = json.loads(done.stdout[done.stdout.index("{") :])
        return float(turn.model.bytes / report["jobs"][0][direction]["bw_bytes"])

    return work


def bytes_from_disk() -> int:
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return 512 * sum(resource.getrusage(who).ru_inblock for who in whose)


def play(contender: Contender, model: Model, memory: Memory) -> tuple[float, int]:
    """Gives the sample, and the bytes that were read from the disk."""
    read_before = 0

    def ready() -> None:
        nonlocal read_before
        contender.before(contender.path)
        memory(model)
        read_before = bytes_from_disk()

    sample = contender.work(Turn(model, contender.path, not contender.samples, ready))
    return sample, bytes_from_disk() - read_before


def take_turn(contender: Contender, model: Model, memory: Memory = as_it_comes) -> None:
    reader, writer = os.pipe()
    sys.stdout.flush()
    gc.freeze()  # or else the child's collector would copy every page of the heap
    pid = os.fork()
    if not pid:
        try:
            signal.alarm(TURN_LIMIT)
            os.write(writer, json.dumps(play(contender, model, memory)).encode())
            os._exit(0)
        except Exception as error:
            os.write(writer, f"{type(error).__name__}: {last_line(str(error))}".encode())
        finally:
            os._exit(1)

    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status:
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        contender.failure = answer or f"its process ended: {ending}"
        contender.samples.clear()
        if contender.required:
            sys.exit(f"{contender.name}: {contender.failure}")
        return
    sample, contender.from_disk = json.loads(answer)
    contender.samples.append(sample)


def prepare(model: Model, work: Work, path: Path, required: bool = True) -> str:
    """Does work that is neither timed nor checked. Gives the reason if it failed."""
    writer = Contender(path.name, lambda turn: work(Turn(model, path)), path, required=required)
    take_turn(writer, model)
    return writer.failure


def row(contender: Contender, model: Model) -> str:
    if contender.failure:
        return f"skipped: {contender.failure}"
    samples, timed = contender.samples, contender.unit == "s"
    least, most = (end(samples) * (1e3 if timed else 1) for end in (min, max))
    share = contender.from_disk / model.bytes
    before = contender.before
    surprise = (before is cold and share < 0.9) or (before is warm and share > 0.1)
    return (
        f"{contender.figure:>9}"
        + f" {model.bytes / contender.median / 1e9:7.2f} GB/s" * timed
        + f"  ({least:.1f} to {most:.1f}, median of {len(samples)})"
        + f"  but {share:.0%} came from the disk" * surprise
    )


def chosen(*titles: str) -> bool:
    """Whether --only selects any of these races."""
    return any(re.search(os.environ.get("GMM_BENCH_ONLY", ""), t, re.IGNORECASE) for t in titles)


def rounds(model: Model, seconds: float) -> Iterator[int]:
    """An even number of rounds. It depends on the time that they take, never on their results."""
    if fixed := int(os.environ.get("GMM_BENCH_ROUNDS", model.rehearsal)):
        yield from range(fixed)
        return
    end, pair = time.monotonic() + seconds, 0.0
    for number in range(0, MOST_ROUNDS, 2):
        began = time.monotonic()
        if number >= LEAST_ROUNDS and began + pair > end:
            return
        yield from (number, number + 1)
        pair = time.monotonic() - began


def race(
    title: str,
    model: Model,
    contenders: list[Contender],
    seconds: float,
    memory: Memory = just_freed,
) -> None:
    """Runs the least number of rounds, and more while `seconds` last."""
    memory = after_a_pause if os.environ.get("GMM_BENCH_IDLE") else memory
    print(f"\n{title} ({model})" + "; a rehearsal, too small to judge by" * model.rehearsal)
    print(f"  Free memory is {memory.__doc__}.")
    for path in {each.path for each in contenders if each.before is warm}:
        read_anew(path)
    for number in rounds(model, seconds):
        for each in order(contenders, number):
            if not (each.failure or (each.aside and number)):
                take_turn(each, model, memory)
    for each in contenders:
        print(f"  {each.name:<44} {row(each, model)}", flush=True)
